"""Write reference.md from the docstrings. Usage: make reference"""

import inspect
import re
from pathlib import Path

import datapipes_ext as dx

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
# Reference

<!-- `make reference` writes this page from the docstrings. Edit those instead. -->

This page lists every public name. Its examples assume `import torch` and
`from datapipes_ext import *`. To learn a task, start with the [recipes](recipes.md).

A *record* is a sample with fields, such as a dict or a dataclass. A *pipe* is a source of data with
a chain of steps after it. A *stage* is a function on batches whose options are fixed, such as
`PadNested()`. A *rank* is one process of a distributed run, and a *worker* loads data for one.
"""
NAMES = sorted(dx.__all__, key=lambda name: name.lower().replace("_", ""))
CONSTANTS = {"COMPILED": "Whether the hot loops were compiled when the package was installed."}
# Torch, trainers and our own loader reach for these, and programs have no use for them.
HOOKS = {
    "IterPipe": {"apply_sharding", "hand_to_loader", "set_seed", "set_shuffle"},
    "Loader": {"batch_sampler", "collate_fn", "dataset", "generator", "prefetch_factor", "sampler"},
    "MapPipe": {"dataset"},
    "PackNested": {"size_rule"},
    "PadNested": {"size_rule"},
    "TrainerMixin": set(vars(dx.TrainerMixin)),
}
# Users get these from other calls, and do not construct them.
NOT_CONSTRUCTED = {"IterPipe", "MapPipe", "Padded", "Table", "TrainerMixin"}


def call(name, function):
    """How `function` is called, without its annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if str(parameter).split(":")[0] not in ("self", "cls", "**unknown")  # which is refused
    ]
    return f"{name}{inspect.Signature(parameters)}"


def call_block(name, function):
    lines = re.findall(r"\S.{0,100}(?:,(?= )|\)$)", call(name, function))
    return "```text\n" + "\n    ".join(lines) + "\n```"


def table(titles, rows):
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *cells])


def blocks(docstring):
    """A Markdown block for each paragraph, example and list of arguments."""
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>> "):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = re.findall(r"^ {4}(\S[^:]*): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            kind = "Argument" if title == "Args:" else "Attribute"
            yield table([kind, "Meaning"], [(f"`{name}`", text) for name, text in entries])
        else:
            yield paragraph


def members(cls):
    """Each public method and property that this package gives `cls`, by name."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("datapipes_ext"):
            found |= {name: getattr(value, "__func__", value) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in sorted(found.items())
        if not name.startswith("_") and name not in HOOKS.get(cls.__name__, ())
        if inspect.isfunction(value) or isinstance(value, property)
    }


def docstring_of(name, value):
    if name in CONSTANTS:
        return CONSTANTS[name]
    if not value.__doc__:
        raise ValueError(f"{name} is public, so it needs a docstring.")
    return inspect.cleandoc(value.__doc__)


def member_blocks(cls, shown):
    """A table of the short members of `cls`, and a section for each long one.

    `shown` maps each member that the page has already to its class, and is added to.
    """
    short, long, shared = [], [], {}
    for name, member in members(cls).items():
        title = f"{cls.__name__}.{name}"
        docstring = docstring_of(title, member)
        called = title if inspect.ismethod(getattr(cls, name)) else name
        if shown.setdefault(member, cls.__name__) != cls.__name__:
            shared.setdefault(shown[member], []).append(f"`{name}`")
        elif isinstance(member, property) and ">>> " in docstring:
            long += [f"### {title}", *blocks(docstring)]
        elif isinstance(member, property):
            short.append((f"`{name}`", docstring))
        elif ">>> " in docstring or "Args:" in docstring:
            long += [f"### {title}", call_block(called, member), *blocks(docstring)]
        else:
            short.append((f"`{call(called, member)}`", docstring))
    if short:
        yield table(["Member", "Meaning"], short)
    for other, names in shared.items():
        yield f"It shares these with {link(other)}: {', '.join(names)}."
    yield from long


def link(name):
    """Headings that differ only in case, as `Encode` and `encode` do, get numbered anchors."""
    earlier = sum(other.lower() == name.lower() for other in NAMES[: NAMES.index(name)])
    return f"[`{name}`](#{name.lower()}{f'-{earlier}' if earlier else ''})"


def page():
    summaries, sections, shown = [], [], {}
    for name in NAMES:
        value = getattr(dx, name)
        docstring = docstring_of(name, value)
        summaries.append((link(name), docstring.partition("\n")[0]))
        sections.append(f"## {name}")
        if callable(value) and name not in NOT_CONSTRUCTED:
            sections.append(call_block(name, value.__init__ if inspect.isclass(value) else value))
        sections += blocks(docstring)
        if inspect.isclass(value):
            sections += member_blocks(value, shown)
    return "\n\n".join([OPENING.rstrip(), table(["Name", "Summary"], summaries), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
