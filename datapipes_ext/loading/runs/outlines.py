"""The outline of a pipe: what a state records of it, and what must not change under that state."""

from collections.abc import Mapping
from typing import Any

from ...errors import quote
from ..model.step import Step


def outline(step: Step, *, fixed: bool = False) -> dict[str, Any]:
    """The steps and options that decide which rows go where.

    Unless `fixed`, it leaves out those above the orders that may change in mid-epoch. It never has
    maps, or the names of our classes, which would tie saved states to them.
    """
    fixed = fixed or step.is_order or not step.indexed
    free = () if fixed else step.free_options()
    options = {name: value for name, value in step.options().items() if name not in free}
    inputs = {key: outline(each, fixed=fixed) for key, each in step.named_inputs().items()}
    if len(inputs) == 1 and not options:
        return next(iter(inputs.values()))
    return {"step": step.name, **options, "sources" if "sources" in free else "inputs": inputs}


def merged(saved: Mapping[str, Any], now: Mapping[str, Any], *, data: bool, at: str = "") -> Any:
    """`now`, with any sources that only `saved` has. It raises where the two differ.

    With `data`, it compares the digests of the rows too.
    """
    result, place = dict(now), f" of {saved['step']}{at}"
    for name in dict.fromkeys([*saved, *now]):
        before, after = saved.get(name), now.get(name)
        if name in ("inputs", "sources") and before is not None and after is not None:
            if name == "inputs" and before.keys() != after.keys():
                raise mismatch(f"the sources{place}", list(before), list(after))
            result[name] = before | after
            for key in before.keys() & after.keys():
                inner = (
                    at if len(before) == 1 and name == "inputs" else f" in source {quote(key)}{at}"
                )
                result[name][key] = merged(before[key], after[key], data=data, at=inner)
        elif name == "step" and before != after:
            raise mismatch(f"a step{at}", before, after)
        elif name == "data" and data and before != after:
            cause = "the rows or their order have changed, as after an unseeded split. So "
            raise mismatch(f"the data{place}", before, after, cause)
        elif name != "data" and before != after:
            raise mismatch(f"{name}{place}", before, after)
    return result


def mismatch(name: str, saved: Any, now: Any, cause: str = "") -> ValueError:
    return ValueError(
        f"The state was saved with {name} = {saved!r}, but now it is {now!r}: {cause}resuming "
        "would repeat and lose rows. Restore that, or start a whole epoch with "
        'set_epoch(state["epoch"]).'
    )
