"""Timestamps, dates and durations as int64 counts of a unit, rounded down.

Timestamps and dates count from 1970 in UTC. One without a time zone is taken to be in UTC.
"""

import datetime
import operator
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...collate.inputs.arrow import LIST_TYPES, list_parts
from ...errors import describe

TimeUnit: TypeAlias = Literal["s", "ms", "us", "ns"]
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_IN_UTC = _EPOCH.replace(tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_INT64_MAX = 2**63 - 1


def check_time_unit(unit: Any) -> TimeUnit | None:
    if unit not in (None, "s", "ms", "us", "ns"):
        raise ValueError(f'time_unit must be "s", "ms", "us", "ns" or None, got {describe(unit)}.')
    return unit  # type: ignore[no-any-return]


def holds_times(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.DictionaryType):
        return holds_times(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):  # Awkward writes these; pandas' are intervals
        return not kind.extension_name.startswith("pandas.") and holds_times(kind.storage_type)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return _unit_of(kind) is not None or any(map(holds_times, inner))


def _unit_of(kind: pa.DataType) -> str | None:
    if isinstance(kind, pa.TimestampType | pa.DurationType):
        return str(kind.unit)
    return "D" if pa.types.is_date32(kind) else "ms" if pa.types.is_date64(kind) else None


def count_arrow_times(array: pa.Array, unit: TimeUnit) -> pa.Array:
    """`array` with counts in place of the times in it, at any depth."""
    kind = array.type
    if not holds_times(kind):
        return array
    if (own := _unit_of(kind)) is not None:
        return _rescaled(array.view(pa.int32() if own == "D" else pa.int64()), own, unit)
    if isinstance(kind, pa.DictionaryType):
        return count_arrow_times(array.dictionary_decode(), unit)
    if isinstance(kind, pa.BaseExtensionType):
        return count_arrow_times(array.storage, unit)
    if isinstance(kind, pa.RunEndEncodedType):
        return count_arrow_times(pc.run_end_decode(array), unit)
    mask = array.is_null() if array.null_count else None
    if isinstance(kind, pa.StructType):
        fields = [count_arrow_times(field, unit) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in kind], mask=mask)
    if isinstance(kind, pa.FixedSizeListType):
        items = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        items = count_arrow_times(items, unit)
        return pa.FixedSizeListArray.from_arrays(items, kind.list_size, mask=mask)
    if isinstance(kind, pa.MapType):
        array = array.view(pa.list_(kind.field(0)))
    elif not isinstance(kind, LIST_TYPES):
        return array
    offsets, items = list_parts(array)
    items = count_arrow_times(items, unit)
    if isinstance(kind, pa.MapType):
        return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), *items.flatten(), mask=mask)
    return pa.LargeListArray.from_arrays(offsets, items, mask=mask)


def _rescaled(counts: pa.Array, own: str, unit: TimeUnit) -> pa.Array:
    counts = counts.cast(pa.int64())
    if own == unit:
        return counts
    if _NANOSECONDS[own] > _NANOSECONDS[unit]:
        try:
            return pc.multiply_checked(counts, _NANOSECONDS[own] // _NANOSECONDS[unit])
        except pa.ArrowInvalid:
            raise _too_far(unit) from None
    # Arrow would round toward 1970, and so round earlier times up.
    floors = counts.fill_null(0).to_numpy() // (_NANOSECONDS[unit] // _NANOSECONDS[own])
    missing = counts.is_null().to_numpy(zero_copy_only=False) if counts.null_count else None
    return pa.array(floors, mask=missing)


def count_python_times(value: Any, unit: TimeUnit) -> Any:
    """`value` with counts in place of the times in it, within lists, tuples and dicts.

    It is `value` itself if that has none.
    """
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        counted = [count_python_times(item, unit) for item in items]
        if all(map(operator.is_, counted, items)):
            return value
        return type(value)(zip(value, counted, strict=True) if type(value) is dict else counted)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return count_python_times(list(value) if value.ndim else value[()], unit)
    if not isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return value
    if value != value:  # NaT, the null of NumPy and pandas
        return None
    count = _nanoseconds(value) // _NANOSECONDS[unit]
    if abs(count) > _INT64_MAX:
        raise _too_far(unit)
    return count


def _nanoseconds(time: Any) -> int:
    if isinstance(time, np.datetime64 | np.timedelta64):
        own = np.datetime_data(time.dtype)[0]
        own = own if own in _NANOSECONDS else "s" if own in "YMWhm" else "ns"
        return int(time.astype(f"{time.dtype.kind}8[{own}]").astype(np.int64)) * _NANOSECONDS[own]
    if isinstance(time, datetime.datetime):
        time = time - (_EPOCH if time.utcoffset() is None else _EPOCH_IN_UTC)
    elif isinstance(time, datetime.date):
        time = time - _EPOCH.date()
    finer = getattr(time, "nanoseconds", 0)  # pandas has these
    return int(time // _MICROSECOND * 1000 + finer)


def _too_far(unit: TimeUnit) -> ValueError:
    return ValueError(f'a time does not fit int64 with time_unit="{unit}". Choose a longer unit.')
