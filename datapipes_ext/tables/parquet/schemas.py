"""The one schema of Parquet files whose own schemas may differ."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from ...errors import describe, listed, quote
from ..casting import common_type, plain_type

Path: TypeAlias = tuple[str, ...]
SchemaLike: TypeAlias = pa.Schema | Mapping[str, pa.DataType | str]
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Unifier:
    """Collects the types of the chosen columns, a file at a time."""

    def __init__(self, columns: Sequence[str] | None, schema: SchemaLike | None) -> None:
        if isinstance(columns, str) or (columns is not None and len(set(columns)) != len(columns)):
            raise TypeError(f"columns must be a list of distinct names, got {describe(columns)}.")
        if columns is not None and not len(columns):
            raise ValueError("columns is empty. Pass None to read all columns.")
        self._columns = None if columns is None else dict.fromkeys(columns)
        self._wanted = _wanted_types(schema)
        self._types: dict[str, dict[pa.DataType, str]] = {}  # with the first file that has each
        self._last: pa.Schema | None = None

    def chooses(self, name: str) -> bool:
        if self._columns is None:
            return not _PANDAS_INDEX.fullmatch(name)
        return name in self._columns

    def add(self, path: str, schema: pa.Schema) -> None:
        if self._last is not None and schema.equals(self._last):
            return
        if len(set(schema.names)) != len(schema):
            raise ValueError(f"{path} has a column name twice: {listed(schema.names)}.")
        for field in schema:
            self._types.setdefault(field.name, {}).setdefault(field.type, path)
        self._last = schema

    def unify(self, keys: Mapping[str, pa.DataType], where: str) -> pa.Schema:
        """The schema. A folder's key has the type in `keys`, unless a file holds that column."""
        known = dict.fromkeys([*self._types, *keys])
        for name in self._columns or self._wanted:
            if name not in known:
                raise ValueError(
                    f"There is no column {quote(name)} in {where}, only {listed(known)}."
                )
        types = {}
        for name in self._columns or filter(self.chooses, known):
            if name in self._wanted:
                types[name] = plain_type(self._wanted[name])
            else:
                stored = _unify_column(name, self._types.get(name, {pa.null(): ""}))
                types[name] = keys.get(name, stored) if pa.types.is_null(stored) else stored
        return pa.schema(types)


def _wanted_types(schema: SchemaLike | None) -> dict[str, pa.DataType]:
    if schema is None:
        return {}
    try:
        if isinstance(schema, pa.Schema | Mapping):
            return {field.name: field.type for field in pa.schema(schema)}
    except (TypeError, ValueError):
        pass
    raise TypeError(
        'schema must be a pyarrow schema, or a dict such as {"price": pyarrow.float32()}; '
        f"got {describe(schema)}."
    )


def _unify_column(name: str, files: dict[pa.DataType, str]) -> pa.DataType:
    if (kind := common_type(list(files))) is not None:
        return kind
    pairs = itertools.combinations(files, 2)
    first, second = next((pair for pair in pairs if common_type(pair) is None), [*files][-2:])
    raise ValueError(
        f"Column {quote(name)} is {second} in {files[second]}, but {first} in {files[first]}. "
        "Give its type with schema=, or leave it out with columns=."
    )


def leaf_paths(kind: Any, path: Path) -> Iterator[Path]:
    """For each column that Parquet stores for a type, in order, the struct fields down to it."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaf_paths(kind.storage_type, path)
    elif isinstance(kind, pa.StructType):
        for field in kind:
            yield from leaf_paths(field.type, (*path, field.name))
    elif isinstance(kind, pa.MapType):
        yield from leaf_paths(kind.key_type, (*path, "keys"))
        yield from leaf_paths(kind.item_type, (*path, "values"))
    elif kind.num_fields:
        yield from leaf_paths(kind.value_type, path)
    else:
        yield path
