"""Registering ``pipe.name(...)`` with torch."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch.utils.data import IterDataPipe, MapDataPipe

Build: TypeAlias = Callable[..., Any] | None


def register(operations: Mapping[str, tuple[Build, Build]]) -> None:
    """Register the iter and map form of each operation, where its name is free."""
    taken = []
    bases: tuple[Any, Any] = IterDataPipe, MapDataPipe
    for name, forms in operations.items():
        for base, build in zip(bases, forms, strict=True):
            if build is not None and name in base.functions:
                taken.append(f"{base.__name__}.{name}")
            elif build is not None:
                base.register_function(name, build)
    if taken:
        warnings.warn(
            f"Another package has registered {', '.join(taken)}, so datapipes_ext leaves that "
            "alone. Its own versions are in datapipes_ext.datapipes.",
            stacklevel=2,
        )
