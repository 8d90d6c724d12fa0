"""The plan of a whole batch: a step for each column, and how records are put together again."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..containers.runs import UNLIMITED
from ..errors import Place, listed, quote
from ..kernels import warn_if_uncompiled
from ..kernels.gather import Rule
from . import meanings
from .columns import packed
from .columns.plan import ColumnPlan, complete, plan_axes
from .columns.steps import ColumnStep, plan_step
from .inputs.fields import Field, Kind, Record
from .meanings import Column
from .options import Settings

_RESULT, _MASK, _COUNTS = range(3)


class Slot(NamedTuple):
    """Where a record gets the value of `key`: from the result `at` an index, or a part of that."""

    key: Any
    at: int
    part: int | None


class _Node(NamedTuple):
    at: int
    entry: Any
    children: list["_Node"]


class BatchPlan:
    """All that is decided for batches of one schema, whose entries are referred to by index."""

    def __init__(self, schema: Sequence[Any], settings: Settings, place: Place) -> None:
        warn_if_uncompiled()
        self.steps: dict[int, ColumnStep] = {}
        self.records: list[tuple[int, list[Any]]] = []  # the slots of each, after those inside it
        self.counted: list[int] = []  # the columns that could differ in their number of rows
        self.widened: list[tuple[int, int]] = []  # columns, with the input_ids that they match
        root = _as_tree(schema)
        if root.entry[0] is Kind.RECORD:
            _check_tokens_are_named(schema, settings)
            self._plan_record(root, settings, place)
        else:
            self._plan_bare_column(Field(*root.entry), settings, place)
        self.steps = {index: step for index, step in sorted(self.steps.items()) if step.run}
        self.counted = self.counted if len(self.counted) > 1 else []
        self.takes_first = not self.records and self.steps[0].gives_tuple
        self.rules: list[Rule] = []  # for the columns that one compiled call gathers
        self.runs: list[tuple[int, Any, Any]] = []  # the other steps, in their quickest form
        for index, step in self.steps.items():
            is_read = type(step.plan) is ColumnPlan and step.plan.reader is packed
            rule = (
                packed.compiled_rule(step.plan, index, is_plain=step.is_plain) if is_read else None
            )
            if rule is None:
                self.runs.append((index, step.run, step.plan))
            else:
                self.rules.append(rule)

    def _plan_bare_column(self, field: Field, settings: Settings, place: Place) -> None:
        options = settings.for_column()
        field = complete(field, options, place)
        options = meanings.interpret_bare(options) if field.axes else options
        for name in settings.by_field:
            if field.kind is Kind.EMPTY:
                raise ValueError(
                    f"The batch is empty, so it does not show the fields that {name} names. "
                    "Skip empty batches, or pass a sample as example."
                )
            raise _has_no_fields(name, place)
        for name in ("mask", "counts"):
            if isinstance(key := getattr(options, name), str):
                fix = "Pass mask=True" if name == "mask" else "Use Padded.lengths"
                raise ValueError(f"{name}={key!r} needs mapping rows to store it in. {fix}.")
        if not settings.is_read:
            raise ValueError(
                f'how="{options.how}" is for the fields of records, but there are none.'
            )
        self.steps[0] = plan_step(field, options, place)

    def _plan_record(
        self, node: _Node, settings: Settings, place: Place, lists: int = 0
    ) -> list[Slot]:
        """Plan a record that lies within at least so many `lists`.

        Return the masks and counts of it that belong in the record around it.
        """
        record = Record(*node.entry)
        _check_names(record.keys, settings, place)
        lists = max(lists, record.indices - 1, _lists_of_map(node) if place.keys else 0)
        if lists:
            settings = settings.together(lists)
        children = dict(zip(record.keys, node.children, strict=True))
        columns = {
            key: _column(
                Field(*child.entry), settings.for_field(key), place.field(key, record.indices)
            )
            for key, child in children.items()
            if child.entry[0] is not Kind.RECORD and not _is_absent(key, child, settings)
        }
        if not place.keys and not record.indices:
            _refuse_single_sample(columns)
        # The fields of a list of records line up, so one mask and one count serve them all.
        shared = {"mask", "counts"} & settings.named if lists and place.keys else set()
        shared = {name for name in shared if isinstance(settings.given.get(name), str)}
        slots: list[Slot] = []
        outer: list[Slot] = []
        for key in sorted(columns, key=lambda key: _sharing_order(columns[key]))[1:]:
            columns[key] = columns[key]._replace(options=columns[key].options.without(shared))
        for key, child in children.items():
            if child.entry[0] is Kind.RECORD:
                inner = self._plan_record(
                    child, settings.for_field(key), place.field(key, record.indices), lists
                )
                slots += [Slot(key, child.at, None), *inner]
            elif key in columns:
                for name, slot in self._plan_field(key, children, columns, record):
                    (outer if name in shared else slots).append(slot)
        _check_keys(slots, record, place)
        self.records.append((node.at, [tuple(slot) for slot in slots]))
        return outer

    def _plan_field(
        self, key: Any, nodes: Mapping[Any, _Node], columns: Mapping[Any, Column], record: Record
    ) -> list[tuple[str, Slot]]:
        """Plan a column. Return its slots, each with the name of the option that made it."""
        (field, _, place), index = columns[key], nodes[key].at
        options = meanings.interpret(key, columns)
        meanings.check_lines_up(key, options, columns)
        if field.is_dense:
            options = meanings.for_vectors(key, options, columns)
        if ids := meanings.ids_to_match(key, options, columns):
            self.widened.append((index, nodes[ids].at))
        step = self.steps[index] = plan_step(field, options, place)
        if options.how == "drop":
            return []
        if type(step.plan) is ColumnPlan and field.holds_numbers and not record.indices:
            self.counted.append(index)
        name = meanings.output_key(key, columns)
        if not step.gives_tuple:
            return [("", Slot(name, index, None))]
        slots = [("", Slot(name, index, _RESULT))]
        if step.plan.masks and isinstance(options.mask, str):
            slots.append(("mask", Slot(options.mask, index, _MASK)))
        if options.counts and step.plan.axes:
            slots.append(("counts", Slot(options.counts, index, _COUNTS)))
        return slots


def size_rule(
    settings: Settings, path: tuple[Any, ...], axes: int, beside: Collection[tuple[Any, ...]]
) -> list[tuple[int | None, int | None, int | None]]:
    """The cut, the fixed size and the multiple of each axis of the field at `path`."""
    for key in path[:-1]:
        settings = settings.for_field(key)
    options = settings.for_column()
    if path:
        keys = {path[-1], *(other[-1] for other in beside if other and other[:-1] == path[:-1])}
        keys.update(key for by_key in settings.by_field.values() for key in by_key)
        record = {
            k: Column(Field(int, axes), settings.for_field(k).for_column(), Place()) for k in keys
        }
        record[path[-1]] = record[path[-1]]._replace(
            options=record[path[-1]].options._replace(padding=0)
        )
        options = meanings.interpret(path[-1], record)
        options = options._replace(**meanings.sizes_of_ids(path[-1], options, record))
    return [
        (
            None if axis.limit == UNLIMITED else axis.limit,
            axis.length,
            axis.multiple if axis.multiple > 1 else None,
        )
        for axis in plan_axes(options, axes)
    ]


def _as_tree(schema: Sequence[Any]) -> _Node:
    nodes: list[_Node] = []
    for index, entry in enumerate(schema):
        first = len(nodes) - (len(entry[2]) if entry[0] is Kind.RECORD else 0)
        nodes[first:] = [_Node(index, entry, nodes[first:])]
    return nodes[0]


def _lists_of_map(node: _Node) -> int:
    """In every form a map is lists of `keys` and of `values`, which stands for a list of pairs."""
    if Record(*node.entry).keys != ("keys", "values") or node.children[0].entry[0] is Kind.RECORD:
        return 0
    return Field(*node.children[0].entry).depth


def _column(field: Field, settings: Settings, place: Place) -> Column:
    options = settings.for_column()
    for name in settings.by_field if settings.is_read else ():
        if field.kind is not Kind.EMPTY:
            raise _has_no_fields(name, place)
    return Column(complete(field, options, place), options, place)


def _has_no_fields(option: str, place: Place) -> ValueError:
    return ValueError(
        f"{option} is a dict by field, but {place} has no fields. Pass a plain value."
    )


def _is_absent(key: Any, node: _Node, record: Settings) -> bool:
    """Whether an optional field is empty in every row, and nothing gives it a type."""
    field, settings = Field(*node.entry), record.for_field(key)
    # Test sets have None for a label, and a model must then get no labels.
    is_unlabelled = "tokenizer" in settings.fixed and meanings.is_label(key) and not field.axes
    is_optional = settings.fixed["is_optional"] or is_unlabelled
    return field.kind is Kind.EMPTY and not field.dtype and is_optional and not settings.example


def _check_tokens_are_named(schema: Sequence[Any], settings: Settings) -> None:
    keys = [key for entry in schema if entry[0] is Kind.RECORD for key in entry[2]]
    if "tokenizer" in settings.fixed and not any(map(meanings.is_known, keys)):
        raise ValueError(
            'for_tokenizer pads the tokens in "input_ids", or in a field whose name ends in '
            f'"_input_ids", but the fields of this batch are {listed(keys)}. Rename that field, '
            "or use PadNested(padding={field: tokenizer.pad_token_id})."
        )


def _sharing_order(column: Column) -> tuple[bool, int]:
    return not column.field.holds_numbers, column.field.axes


def _check_names(keys: Sequence[Any], settings: Settings, place: Place) -> None:
    examples = (settings.example and settings.example.fields) or {}
    named = settings.by_field | {"example": {k: e for k, e in examples.items() if e.dtype}}
    for name, by_key in named.items():
        for key in by_key:
            is_label = "tokenizer" in settings.fixed and meanings.is_label(key)  # test rows lack it
            if key not in keys and key not in settings.optional and not is_label:
                raise ValueError(
                    f"{name} names the field {quote(key)}, but the fields of {place} are "
                    f"{listed(keys)}."
                )


def _check_keys(slots: list[Slot], record: Record, place: Place) -> None:
    taken = {slot.key for slot in slots if not slot.part}
    is_mapping = issubclass(record.type, Mapping)
    if not is_mapping and len(taken) < len(record.keys) and record.type is not tuple:
        raise ValueError(
            f"A field of {place} cannot be left out of a {record.type.__name__}. Use mapping "
            'rows, or how={field: "list"}.'
        )
    for key, _, part in slots:
        option = "mask" if part == _MASK else "counts"
        if part and not is_mapping:
            raise ValueError(
                f"{option}={key!r} needs a mapping to store it in, but the rows of {place} are "
                f"of the type {record.type.__name__}. Pass mask=True, which gives lengths too."
            )
        if part and key in taken:
            raise ValueError(
                f"{option}={key!r} would overwrite the key {quote(key)} in {place}, which a field "
                f"or the {option} of another field has. Give each field a key of its own, with "
                f"{option}={{field: key}}; dicts nest as records do."
            )
        taken.add(key)


def _refuse_single_sample(columns: Mapping[Any, Column]) -> None:
    ids = columns.get("input_ids")
    has_single_ids = ids is not None and ids.field[:2] == (int, 0) and ids.options.how != "list"
    if has_single_ids:
        raise ValueError(
            'The field "input_ids" has a single number for each row, so this looks like one '
            "sample. If this is one document, put it in a list, or call .batch(size) on the pipe."
        )
