"""The steps that apply one of our stages to each batch, for pipes of either style."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar, Unpack

from ..collate.options import PackOptions, PadOptions
from ..features.encoding import Encode, Encoders
from ..features.jagged import ToKeyedJagged
from ..sequences.joining import JoinOptions, JoinSequences
from ..stages import PackNested, PadNested, ToMultiEmbedding

Pipe = TypeVar("Pipe")


class StageSteps(Generic[Pipe]):
    def _stage(self, stage: Callable[[Any], Any], label: str = "") -> Pipe:
        raise NotImplementedError

    def pad_nested(self, padding: Any = 0, **options: Unpack[PadOptions]) -> Pipe:
        """Pad each batch. The options are those of `datapipes_ext.pad_nested`."""
        label = _label("pad_nested", _unless_zero(padding), options)
        return self._stage(PadNested(padding, **options), label)

    def pack_nested(self, **options: Unpack[PackOptions]) -> Pipe:
        """Pack each batch. The options are those of `datapipes_ext.pack_nested`."""
        return self._stage(PackNested(**options), _label("pack_nested", (), options))

    def join_sequences(self, padding: int = 0, **options: Unpack[JoinOptions]) -> Pipe:
        """Make a model's inputs from each batch. The options are those of `join_sequences`."""
        shown = {name: value for name, value in options.items() if name != "model"}
        label = _label("join_sequences", _unless_zero(padding), shown)
        return self._stage(JoinSequences(padding, **options), label)

    def to_multi_embedding(self, *columns: Any, **options: Any) -> Pipe:
        """Join each batch's vectors. The options are those of `to_multi_embedding`."""
        label = _label("to_multi_embedding", columns, options)
        return self._stage(ToMultiEmbedding(*columns, **options), label)

    def encode(self, encoders: Encoders) -> Pipe:
        """Replace the named fields of each batch with ids, as `datapipes_ext.encode` does."""
        return self._stage(Encode(encoders), _label("encode", [encoders], {}))

    def to_keyed_jagged(self, keys: Iterable[Any], *, into: Any = None) -> Pipe:
        """Join each batch's ids for TorchRec, as `datapipes_ext.to_keyed_jagged` does."""
        return self._stage(ToKeyedJagged(keys, into=into), "to_keyed_jagged(...)")


def _label(name: str, arguments: Iterable[Any], options: Mapping[str, Any]) -> str:
    shown = [*map(reprlib.repr, arguments)]
    shown += [f"{key}={reprlib.repr(value)}" for key, value in options.items()]
    return f"{name}({', '.join(shown)})"


def _unless_zero(padding: Any) -> list[Any]:
    return [] if type(padding) is int and not padding else [padding]
