# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
KERNELS := $(foreach name,lists buffers,datapipes_ext/kernels/$(name).py datapipes_ext/kernels/$(name).pxd)

.PHONY: demo test lint bench

demo: $(VENV)/.demo $(VENV)/.built
	$(BIN)/python examples/demo.py $(DATA)

test: $(VENV)/.test $(VENV)/.built
	$(BIN)/python -m pytest -q

lint: $(VENV)/.lint $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench $(VENV)/.built
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

# The demo group pins torch, so it goes in before the package can pull another.
$(VENV)/.built: pyproject.toml $(KERNELS) | $(VENV)/.demo
	rm -f datapipes_ext/kernels/*.c datapipes_ext/kernels/*.so
	$(BIN)/pip install --quiet --editable .
	touch $@

$(addprefix $(VENV)/.,demo test lint bench): $(VENV)/.%: pyproject.toml | $(VENV)/.pip
	$(BIN)/pip install --quiet --group $*
	touch $@
