"""Fields with a known meaning: the inputs and labels of language and speech models.

Names alone say which fields belong together, so what holds for one batch holds for all.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..containers import dtypes
from ..errors import Place, quote
from .columns.plan import plan_axes
from .inputs.fields import Field
from .labels import IGNORED, LOSS_MASKS
from .options import PER_AXIS, SIZES, Options, Tokenizer

# Each name also matches after a prefix, as in decoder_attention_mask.
_INPUTS = ("input_ids", "input_values", "input_features")
# These follow the side, cut and size of the input with their prefix, and have their own padding.
_FOLLOWERS = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    **dict.fromkeys(LOSS_MASKS, 0),
    "special_tokens_mask": 1,
    "shift_labels": IGNORED,
}
_KNOWN = (*_INPUTS, *_FOLLOWERS, "labels", "pixel_values")
# The sound and pictures of a prompt, which a size in tokens is not meant for.
_MEDIA = (
    "input_values",
    "input_features",
    "input_features_mask",
    "feature_attention_mask",
    "pixel_values_videos",
    "pixel_mask",
    "pixel_attention_mask",
    "grid_thw",
    "image_sizes",
)
_OTHER_NAMES = {"label": "labels", "label_ids": "labels"}  # which for_tokenizer replaces


class Column(NamedTuple):
    field: Field
    options: Options
    place: Place


def interpret(key: Any, record: Mapping[Any, Column]) -> Options:
    """The options of the column at `key`, given what its name means among those of `record`."""
    field, options, place = record[key]
    if not field.holds_numbers and options.tokenizer:
        return options._replace(keep=options.keep or options.tokenizer.keep)
    if not isinstance(key, str) or not field.holds_numbers:
        return options
    prefix, name = _parse(output_key(key, record))
    source, lead = input_of(prefix, record)
    is_media = key.endswith(_MEDIA) or (name == "attention_mask" and source in _MEDIA)
    if options.tokenizer and is_media and _has_ids(record):
        options = options.without(set(SIZES) - options.named)
    if name == "pixel_values" and _has_ids(record):
        plain = {*PER_AXIS, "padding", "mask", "counts", "ndim", "ragged_axes"} - options.named
        return options.without(plain)
    is_ints = all(map(_is_integer, field.leaf_types))
    if options.tokenizer and is_ints and name in ("input_ids", "labels", *_FOLLOWERS):
        options = _unless_named(options, dtype=torch.int64)
    if not field.axes:
        return options
    if options.tokenizer and name not in ("pixel_values", "input_values", "input_features"):
        options = _on_the_tokenizers_sides(options, options.tokenizer)
    like_lead = lead is not None and field.axes == lead.field.axes
    if name == "input_ids":
        return _as_input_ids(options, f"{prefix}attention_mask", record)
    if name == "labels" and lead and is_ints and (field.axes == 1 or like_lead):
        if options.how != "pack":
            options = _unless_named(options, padding=IGNORED, dtype=torch.int64)
        return _as_tokens(options) if source == "input_ids" and like_lead else options
    if name in _FOLLOWERS:
        padding = _FOLLOWERS[name]
        if name == "token_type_ids" and options.tokenizer:
            padding = options.tokenizer.pad_type_id
        if padding == IGNORED and is_ints and options.how != "pack":
            options = _unless_named(options, dtype=torch.int64)
        if lead and source != "input_features":
            options = _following(options, field, name, lead)
        # This names nothing, so a tensor that is padded already still passes through.
        return options if "padding" in options.named else options._replace(padding=padding)
    is_sequence_mask = key.endswith("mask") and (field.axes == 1 or like_lead)
    is_padded = options.how in ("pad", "concat") and not field.is_dense
    if is_sequence_mask and is_padded and options.padding and "padding" not in options.named:
        raise ValueError(
            f"padding={options.padding!r} is given for all fields, but {place} is a mask, which "
            "it would turn on. Use the dict form, padding={field: value}, and name "
            f"{quote(key)} in it if that mask should not be padded with 0."
        )
    if key.endswith("mask") and like_lead and source == "input_ids":
        return options._replace(focus=(-1,))
    if options.tokenizer and (field.axes > 2 or (name == "labels" and not is_ints)):
        return options.without(set(SIZES) - options.named)  # an image, or a score for each class
    return options


def interpret_bare(options: Options) -> Options:
    """The options of a batch that has no fields. Given a tokenizer, it holds token ids."""
    if not (tokenizer := options.tokenizer):
        return options
    options = _unless_named(options, padding=tokenizer.pad_id)
    return _as_tokens(_on_the_tokenizers_sides(options, tokenizer))


def filler_of(key: Any) -> int:
    """What stands in a field where there is no token, if that is not the tokens' own field."""
    return IGNORED if key == "labels" else _FOLLOWERS.get(_parse(key)[1], 0)


def is_known(key: Any) -> bool:
    return bool(_parse(key)[1])


def is_label(key: Any) -> bool:
    return key == "labels" or key in _OTHER_NAMES


def for_vectors(key: Any, options: Options, record: Mapping[Any, Column]) -> Options:
    """The options of a tensor, or of lists of one fixed size, which plain options do not reshape.

    Tokens are the exception, as rows that came stacked still need their size and mask.
    """
    inputs = _ids_of(key, record)
    owners = [options, record[inputs].options] if inputs else [options]
    has_size = any(getattr(owner, name) is not None for owner in owners for name in SIZES)
    if options.is_tokens and options.tokenizer:
        return options
    # A tensor may hold padding, which a new mask or count would take for tokens.
    plain = {"mask", "counts"}
    if options.is_tokens and has_size:
        options = options._replace(ragged_axes=options.ragged_axes or 1)
    else:
        plain |= {*SIZES, "ndim", "ragged_axes", *(["how"] if options.how == "concat" else [])}
        if all(getattr(options, name) is None for name in options.named.intersection(SIZES)):
            return options.without(plain - options.named | {"side", "keep"})
    return options.without(plain - options.named)


def sizes_of_ids(key: Any, options: Options, record: Mapping[Any, Column]) -> dict[str, Any]:
    """The sizes that a dict gives to the `input_ids` of these labels, and not to them."""
    inputs = _ids_of(key, record)
    if not (inputs and options.is_tokens and options.named.isdisjoint(PER_AXIS)):
        return {}
    theirs = record[inputs].options
    names = () if _is_target(key, options) else theirs.named & {"length", "multiple_of"}
    return {name: getattr(theirs, name) for name in names}


def ids_to_match(key: Any, options: Options, record: Mapping[Any, Column]) -> str | None:
    """The `input_ids` that a column must be as wide as, though its own rows may be shorter.

    That is so if the longest row may lack the column, or if only the ids are given a size.
    """
    inputs = _ids_of(key, record)
    if not (inputs and options.is_tokens and record[key].options.named.isdisjoint(SIZES)):
        return None
    field, ids = record[key].field, record[inputs]
    are_alike = options.how == ids.options.how == "pad" and field.axes == ids.field.axes
    may_be_narrower = options.is_optional or sizes_of_ids(key, options, record)
    return inputs if are_alike and may_be_narrower else None


def check_lines_up(key: Any, options: Options, record: Mapping[Any, Column]) -> None:
    """Refuse a dict that cuts or moves `input_ids`, and leaves out their labels or a mask."""
    field, _, place = record[key]
    inputs = _ids_beside(output_key(key, record), record)
    if not (inputs and field.holds_numbers and field.axes == record[inputs].field.axes):
        return
    if options.how in ("list", "drop") or _is_target(key, options):
        return
    ids = interpret(inputs, record)
    for own, theirs in zip(plan_axes(options, field.axes), plan_axes(ids, field.axes), strict=True):
        differs = {
            "max_length": own.limit != theirs.limit,
            "keep": own.tail != theirs.tail and own.limit == theirs.limit,
            "side": own.left != theirs.left and options.how == ids.how == "pad",
        }
        for name in ids.named - options.named:
            if differs.get(name):
                raise ValueError(
                    f"{name} names {quote(inputs)} and leaves out {quote(key)}, so {place} and "
                    f"{record[inputs].place} would no longer line up. Name {quote(key)} in the "
                    "dict too; None there leaves it as it is."
                )


def _ids_beside(key: Any, record: Mapping[Any, Column]) -> str | None:
    """For labels, and for a mask that follows no input, the `input_ids` that they go with."""
    prefix, name = _parse(key)
    if name == "labels":
        prefixes = [prefix]
    elif (
        isinstance(key, str) and key.endswith("mask") and not (name and input_of(prefix, record)[0])
    ):
        prefixes = [key[:size] for size in reversed(range(len(key)))]
    else:
        return None
    source, prefix = next(
        ((found, p) for p in prefixes if (found := input_of(p, record)[0])), ("", "")
    )
    return prefix + source if source == "input_ids" else None


def _is_target(key: Any, options: Options) -> bool:
    """Whether a field is known to belong to the decoder of an encoder-decoder."""
    is_seq2seq = options.tokenizer is not None and options.tokenizer.is_seq2seq
    return is_seq2seq and (is_label(key) or key.startswith("decoder_"))


def output_key(key: Any, record: Mapping[Any, Column]) -> Any:
    renamed = _OTHER_NAMES.get(key, key) if record[key].options.tokenizer else key
    return key if renamed in record else renamed


def input_of(prefix: str, record: Mapping[Any, Column]) -> tuple[str, Column | None]:
    """The name and the column of the model input that has this prefix, if there is one."""
    for name in _INPUTS:
        if prefix + name in record and record[prefix + name].field.holds_numbers:
            return name, record[prefix + name]
    return "", None


def _ids_of(key: Any, record: Mapping[Any, Column]) -> str | None:
    """If `key` names labels or a follower, the key of the `input_ids` that it belongs to."""
    prefix, name = _parse(output_key(key, record))
    belongs = name in ("labels", *_FOLLOWERS) and input_of(prefix, record)[0] == "input_ids"
    return f"{prefix}input_ids" if belongs else None


@functools.lru_cache(maxsize=4096)
def _parse(key: Any) -> tuple[str, str]:
    for name in _KNOWN if isinstance(key, str) else ():
        if key == name or key.endswith(f"_{name}"):
            return key.removesuffix(name), name
    return "", ""


def _has_ids(record: Mapping[Any, Column]) -> bool:
    return any(_parse(key)[1] == "input_ids" for key in record)


def _is_integer(leaf_type: Any) -> bool:
    if isinstance(leaf_type, type):
        return leaf_type is int
    return dtypes.category(leaf_type) == dtypes.INTEGER


def _unless_named(options: Options, **values: Any) -> Options:
    """Set the options that the user has not set for this column, as if they had."""
    unnamed = {name: value for name, value in values.items() if name not in options.named}
    return options._replace(**unnamed, named=options.named.union(unnamed))


def _on_the_tokenizers_sides(options: Options, tokenizer: Tokenizer) -> Options:
    return options._replace(
        side=options.side or tokenizer.side, keep=options.keep or tokenizer.keep
    )


def _as_tokens(options: Options) -> Options:
    return options._replace(is_tokens=True, focus=(-1,))


def _as_input_ids(options: Options, mask_key: str, record: Mapping[Any, Column]) -> Options:
    if options.tokenizer and "padding" not in options.named:
        options = options._replace(padding=options.tokenizer.pad_id)
    if options.tokenizer and mask_key not in record and not options.mask:
        options = options._replace(mask=mask_key, mask_dtype=torch.int64)
    return _as_tokens(options)


def _following(options: Options, field: Field, name: str, lead: Column) -> Options:
    theirs = lead.options
    inherited = {option: getattr(theirs, option) for option in PER_AXIS if option in theirs.named}
    if field.axes == lead.field.axes:
        if theirs.how == "concat":
            inherited["how"] = theirs.how
        if "ragged_axes" in theirs.named:
            inherited["ragged_axes"] = theirs.ragged_axes
        return _as_tokens(_unless_named(options, **inherited))
    if (lead.field.axes, field.axes) != (1, 2) or name not in ("attention_mask", "position_ids"):
        return options
    # A square mask has tokens on both axes, and positions with several parts on the last.
    singles = {
        option: next(iter(value), None) if type(value) is tuple else value
        for option, value in inherited.items()
    }
    focus = (0, 1) if name == "attention_mask" else (1,)
    return _unless_named(options, **singles)._replace(is_tokens=True, focus=focus)
