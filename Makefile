# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
WHEELS ?= build/wheels
GPU_PYTHON_VERSION ?= 3.12
KERNELS := $(foreach types,$(wildcard datapipes_ext/kernels/*.pxd),$(types) $(types:.pxd=.py))

.PHONY: demo test test-stack sweep lint reference bench asan gpu gpu-build gpu-wheels

demo: $(VENV)/.demo $(VENV)/.built
	$(BIN)/python examples/demo.py $(DATA)

test: $(VENV)/.test $(VENV)/.built
	$(BIN)/python -m pytest -q

# Against Hugging Face's Trainer, Accelerate, Lightning, Ray and TorchRec.
test-stack: $(VENV)/.stack $(VENV)/.torchrec $(VENV)/.built
	PYTHONPATH=$(CURDIR)/$(VENV)/torchrec $(BIN)/python -m pytest -q tests/stack

# join_sequences(model=...) on every causal architecture of transformers. It takes some minutes.
sweep: $(VENV)/.test $(VENV)/.built
	$(BIN)/python -m tests.stack.sweep $(ONLY)

lint: $(VENV)/.lint $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.built
	$(BIN)/python docs/reference.py

bench: $(VENV)/.bench $(VENV)/.torchrec $(VENV)/.litdata $(VENV)/.built
	PYTHONPATH=$(CURDIR)/$(VENV)/torchrec:$(CURDIR)/$(VENV)/litdata $(BIN)/python -m benchmarks $(ONLY)

# The compiled loops under AddressSanitizer, built in a copy of the package. Needs gcc.
asan: $(VENV)/.lint
	rm -rf build/asan && mkdir -p build/asan && cp -r datapipes_ext tests build/asan
	cd build/asan && rm -f datapipes_ext/kernels/*.c datapipes_ext/kernels/*.so
	cd build/asan && CFLAGS="-fsanitize=address -fwrapv -O1 -g" LDFLAGS=-fsanitize=address \
		../../$(BIN)/cythonize -i -q $(filter %.py,$(KERNELS))
	cd build/asan && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		EXAMPLES=300 ../../$(BIN)/python -m pytest -q -c /dev/null -p no:cacheprovider \
		tests/kernels/test_loops.py tests/tables/test_token_files.py tests/features tests/collate tests/sequences tests/containers tests/batching

# Tests and benchmarks on a GPU, offline, with the Python at hand. That needs torch, Triton, pyarrow,
# Cython, pytest and Hypothesis. It needs torchdata and TensorDict too, or the wheels of `gpu-wheels`.
GPU_PYTHON = PYTHONPATH=$(CURDIR)/build/gpu/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
GPU_TESTS := tests/device/test_cuda.py tests/device/test_cuda_models.py tests/kernels/test_triton.py

gpu: gpu-build
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(GPU_PYTHON) -m pytest -q $(GPU_TESTS)
	$(GPU_PYTHON) -m benchmarks.gpu

# The loops are built in a copy, since an old setuptools would refuse our pyproject.toml.
gpu-build:
	rm -rf build/gpu && mkdir -p build/gpu && cp -r datapipes_ext build/gpu
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--target build/gpu/site $(WHEELS)/*.whl)
	$(GPU_PYTHON) -c "import torchdata.stateful_dataloader, tensordict, triton" \
		|| { echo "A package is missing. For torchdata and TensorDict, see gpu-wheels."; exit 1; }
	cd build/gpu && rm -f datapipes_ext/kernels/*.c datapipes_ext/kernels/*.so
	cd build/gpu && CFLAGS="-O3 -fwrapv -g0" $(PYTHON) -m Cython.Build.Cythonize -i -q -j 16 $(filter %.py,$(KERNELS))
	cp build/gpu/datapipes_ext/kernels/*.so datapipes_ext/kernels
	$(GPU_PYTHON) -c "import datapipes_ext as dx; assert dx.COMPILED"

# Run this where there is a network, and take the folder along.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--dest $(WHEELS) torchdata tensordict pyvers cloudpickle

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

# The demo group pins torch, so it goes in before the package can pull another.
$(VENV)/.built: pyproject.toml $(KERNELS) | $(VENV)/.demo
	rm -f datapipes_ext/kernels/*.c datapipes_ext/kernels/*.so
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --editable .
	touch $@

# TorchRec asks for FBGEMM's GPU build and for an old torchmetrics, so pip must not resolve it.
# Its version goes with that of torch in the demo group.
$(VENV)/.torchrec: | $(VENV)/.pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/torchrec \
		"torchrec==1.8.*" "fbgemm-gpu-cpu==1.8.*" pyre-extensions typing-inspect mypy-extensions
	touch $@

# LitData asks for torchvision, which it can do without, and which fails beside a CPU build of torch.
$(VENV)/.litdata: | $(VENV)/.pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/litdata \
		"litdata==0.2.*" boto3 botocore jmespath lightning-utilities obstore s3transfer tifffile
	touch $@

$(addprefix $(VENV)/.,demo test stack lint bench): $(VENV)/.%: pyproject.toml | $(VENV)/.pip
	$(BIN)/pip install --quiet --group $*
	touch $@
