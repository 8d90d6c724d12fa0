"""The hot loops. They know only lists and buffers, and hold no policy."""

import functools
import warnings

from . import (
    batching,
    buffers,
    file_offsets,
    gather,
    lists,
    nested,
    permuting,
    reductions,
    sequences,
    words,
)

COMPILED: bool = not any(
    str(module.__file__).endswith(".py")
    for module in (
        batching,
        buffers,
        file_offsets,
        gather,
        lists,
        nested,
        permuting,
        reductions,
        sequences,
        words,
    )
)


@functools.cache
def warn_if_uncompiled() -> None:
    """Say, once, that the loops run as plain Python: pip hides a failed compilation."""
    if not COMPILED:
        warnings.warn(
            "datapipes_ext was installed without its compiled loops, so it gives the same "
            "results many times more slowly. Install a C compiler, then reinstall the package "
            "with `pip install --force-reinstall --no-deps --no-cache-dir`.",
            RuntimeWarning,
            stacklevel=2,
        )
