"""Bringing Arrow data of several types to one, without losing a value."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..containers.runs import offsets_of

Decoding: TypeAlias = Literal["nothing", "dictionaries", "all"]  # "all" takes in extension types
# Arrow cannot take rows from views, which is how Polars writes text.
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType | None:
    """A type that holds the values of all these, if there is one."""
    if len(kinds) == 1:
        return plain_type(kinds[0])
    # Arrow does not unify a dictionary with its own values, so those are decoded if need be.
    for decode in ("nothing", "all"):
        schemas = [pa.schema({"": plain_type(kind, decode)}) for kind in kinds]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            continue
    return None


def plain_type(kind: Any, decode: Decoding = "nothing") -> pa.DataType:
    """A type with no views that holds the values of this one, and nulls too."""
    if isinstance(kind, pa.DictionaryType):
        values = plain_type(kind.value_type, decode)
        return pa.dictionary(pa.int32(), values) if decode == "nothing" else values
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type, decode) if decode == "all" else kind
    if isinstance(kind, pa.StructType):
        return pa.struct({field.name: plain_type(field.type, decode) for field in kind})
    if isinstance(kind, pa.MapType):
        return pa.map_(plain_type(kind.key_type, decode), plain_type(kind.item_type, decode))
    if isinstance(kind, pa.LargeListType | pa.ListViewType | pa.LargeListViewType):
        return pa.large_list(plain_type(kind.value_type, decode))
    if isinstance(kind, pa.ListType | pa.FixedSizeListType):
        return pa.list_(plain_type(kind.value_type, decode), getattr(kind, "list_size", -1))
    return _WITHOUT_VIEWS.get(kind.id, kind)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's own cast loses items of list views, and cannot decode a dictionary of views."""
    if array.type == kind:
        return array
    if "_view" in str(array.type):
        array = _without_list_views(array)
        array = array.cast(plain_type(array.type))
    return array.cast(kind)


def _without_list_views(array: Any) -> pa.Array:
    if not array.type.num_fields or "list_view" not in str(array.type):
        return array
    mask = array.is_null() if array.null_count else None
    if isinstance(array, pa.StructArray):
        fields = [*map(_without_list_views, array.flatten())]
        return pa.StructArray.from_arrays(fields, [field.name for field in array.type], mask=mask)
    if isinstance(array, pa.MapArray):
        parts = map(_without_list_views, (array.keys, array.items))
        return pa.MapArray.from_arrays(array.offsets.to_numpy(), *parts, mask=mask)
    offsets = offsets_of(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
    return pa.LargeListArray.from_arrays(offsets, _without_list_views(array.flatten()), mask=mask)
