"""Finding the form of a packed batch that is right for a model, by trying the forms on it.

A leak can be far smaller than the rounding of bfloat16. So it is not sought by comparing two runs,
but two rows of one run, which hold the same document between other neighbours. Those are rounded
alike, and so they are equal unless the neighbours are seen.
"""

import contextlib
import inspect
import math
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..containers.runs import offsets_of
from ..errors import describe, listed
from .forms import BOUNDARY_KEYS, Attention, Form
from .segments import Segments

Rows = Sequence[Sequence[list[int]]]  # of documents, of tokens

_BEFORE, _SIZE, _AFTER = 5, 6, 3  # the tokens of a document, and of its neighbours
_MIDDLE = slice(_BEFORE, _BEFORE + _SIZE)
_ROWS = 5
_ROW = 16  # tokens, so that all rows lie alike in the tiles of a matrix product
_EQUAL = 1e-5
_LONGEST_WINDOW = 1024  # a longer one takes too much time and memory to try
_FIRST_POSITIONS = range(4)
_PAD_INSTEAD = "Pad its batches instead, with PadNested.for_tokenizer(tokenizer)."


class _Unfit(Exception):
    """Says why a form is not right for the model."""


def find_form(model: Any, attention: Attention | None, first_position: int | None) -> Form:
    """The cheapest form in which documents come out of `model` as they do alone, or an error."""
    model = _unwrapped(model)
    with _left_as_it_was(model), _checked_lookups(model):
        return _Probe(model, attention).find_form(first_position)


def traits_of(model: Any) -> tuple[Any, ...]:
    """What can be changed in a model after it is built, and bears on its form."""
    weight = _first_weight(_unwrapped(model))
    return weight.dtype, weight.device, _implementation(_text_config(model))


class _Probe:
    def __init__(self, model: nn.Module, attention: Attention | None) -> None:
        self.model, self.attention = model, attention
        self.name, self.config = type(model).__name__, _text_config(model)
        weight = _first_weight(model)
        # A model whose weights are offloaded moves its inputs itself.
        self.device = torch.device("cpu") if weight.is_meta else weight.device
        self.dtype = weight.dtype
        self.refused_keys: set[str] = set()
        parameters = inspect.signature(model.forward).parameters.values()
        self.required_keys = {each.name for each in parameters if each.default is each.empty}
        if attention is None and "attention_mask" in self.required_keys:
            raise TypeError(
                f"{self.name} cannot run without an attention_mask, so nothing shows whether it "
                'is causal. Pass attention="mask" or attention="bidirectional" beside model.'
            )
        self.before, self.other_before, self.document, self.after, self.other_after = _documents(
            _vocabulary_size(model, self.config), [_BEFORE, _BEFORE, _SIZE, _AFTER, _AFTER]
        )
        try:
            with _dtypes_computed_in(model) as dtypes:
                self.alone = self._run_whole([self.document])[0]
            self._calibrate()
        except _Unfit as reason:
            raise ValueError(
                f"join_sequences cannot check {self.name} on a single document: {reason}. It needs "
                "a model that takes input_ids, gives an output for each token, and is on the "
                "device that it runs on. For another, pad the batches, or leave out model and "
                "say with attention= how it keeps documents apart."
            ) from reason.__cause__
        if self.device.type != "cpu":
            dtypes.add(torch.float16)  # TensorFloat-32 is no more exact
        # Between two runs, rounding alone moves the outputs of a trained model by a tenth of this.
        rounding = max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float32})
        self.tolerance = 3 * math.sqrt(rounding)
        self.takes_three_axes = self._error_alone(torch.arange(_SIZE).expand(3, 1, -1)) <= _EQUAL

    def find_form(self, first_position: int | None) -> Form:
        if self.attention and self.causal == (self.attention == "bidirectional"):
            kind = "causal" if self.causal else "an encoder"
            raise ValueError(f'attention="{self.attention}" is given, but {self.name} is {kind}.')
        first = self._first_position() if first_position is None else first_position
        chunk = getattr(self.config, "attention_chunk_size", None)
        reasons, cause = [], None
        for label, tried in self._forms_to_try(Form(self.causal, None, first)).items():
            try:
                form = self._checked(tried)
            except _Unfit as reason:
                reasons.append(f"With {label}, {reason}.")
                cause = cause or reason.__cause__
            else:
                return form._replace(refused_keys=frozenset(self.refused_keys), longest_row=chunk)
        summary = f"Packed documents do not come out of {self.name} as they do alone."
        raise ValueError("\n".join([f"{summary} {_PAD_INSTEAD}", *reasons])) from cause

    def _forms_to_try(self, plain: Form) -> dict[str, Form]:
        forms = {
            "positions and boundaries": plain,
            "an additive mask": plain._replace(mask_dtype=self.dtype),
            "a bool mask": plain._replace(mask_dtype=torch.bool),
            "boundaries in a single row": plain._replace(needs_one_row=True),
        }
        # Flash attention would take a square mask for one of padding, and read out of bounds.
        takes_masks = "flash" not in str(_implementation(self.config))
        return {
            label: form
            for label, form in forms.items()
            if self.attention in (None, form.attention) and (takes_masks or not form.mask_dtype)
        }

    def _calibrate(self) -> None:
        """Find how equal the outputs of equal rows are, and whether the model is causal."""
        row, other_before, other_after = (
            (before + self.document + after * 2)[:_ROW]
            for before, after in [
                (self.before, self.after),
                (self.other_before, self.after),
                (self.before, self.other_after),
            ]
        )
        with _inner_changes(self.model) as changes:
            outputs = self._run_whole([row, row, other_before, other_after, row])[:, _MIDDLE]
        _, again, by_before, by_after, once_more = (
            self._errors(outputs, outputs[0]).amax(1).tolist()
        )
        self.noise = max(4 * again, 4 * once_more, _EQUAL)
        self.inner_noise = max(4 * max(changes), _EQUAL)
        if by_before <= self.noise:
            raise _Unfit(
                "its outputs do not depend on earlier tokens, as with weights that start at zero, "
                "so a leak would not show"
            )
        self.causal = by_after <= self.noise

    def _first_position(self) -> int:
        """The one with which a document comes out as it does without positions."""
        errors = {}
        for first in _FIRST_POSITIONS:
            errors[first] = self._error_alone(torch.arange(first, first + _SIZE)[None])
            if errors[first] <= _EQUAL:
                break
        return min(errors, key=errors.__getitem__)

    def _checked(self, form: Form) -> Form:
        """`form`, with the model's sliding window in its mask."""
        window = _sliding_window(self.config)
        if form.mask_dtype is None or window is None:
            self._check(form)
            return form
        if window <= _LONGEST_WINDOW:
            with contextlib.suppress(_Unfit):
                windowed = self._with_window(form, window)
                self._check(windowed)
                return windowed
        self._check(form)
        return form._replace(longest_document=window)

    def _with_window(self, form: Form, window: int) -> Form:
        """Of the ways to apply the window, the one that best matches the model's own."""
        # The first tokens differ from all others, so it shows plainly whether they are seen.
        size = window + max(window // 2, _SIZE)
        if positions := getattr(self.config, "max_position_embeddings", None):
            size = min(size, positions - form.first_position)
        if size <= window + 1:
            raise _Unfit
        document = self.before[:1] * (size - window - 1) + self.after[:1] * (window + 1)
        alone = self._run_whole([document])[0]
        # Encoders differ on whether a token at just the window's distance is seen.
        reaches = [window] if form.causal else [window + 1, window]
        candidates = [form] + [
            form._replace(window=reach, has_full_layers=has_full_layers)
            for reach in reaches
            for has_full_layers in (False, True)
        ]
        errors = {}
        for candidate in candidates:
            with contextlib.suppress(_Unfit):
                found = self._run_packed(candidate, [[document]])[0]
                errors[candidate] = self._errors(found, alone)[window:].mean().item()
        fitting = [each for each in errors if errors[each] <= self.tolerance]
        if not fitting:
            raise _Unfit
        return min(fitting, key=errors.__getitem__)

    def _check(self, form: Form) -> None:
        row = [self.before, self.document, self.after]
        other_row = [self.other_before, self.document, self.other_after]
        other_end = [self.before, self.document[:-1] + self.other_after[:1], self.after]
        rows = [row, other_row, other_end, row, [self.document[:1]] * _ROW]
        for axes in (1, 3) if self.takes_three_axes else (1,):
            with _inner_changes(self.model) as changes:
                outputs = self._run_packed(form, rows, _ROW, axes)
            same = outputs[0, _MIDDLE]
            other, ended, again = self._errors(outputs[1:4, _MIDDLE], same)
            if max(changes) > self.inner_noise or max(other.max(), again.max()) > self.noise:
                raise _Unfit("a document sees its neighbours")
            if (ended[:-1].max() <= self.noise) != form.causal:
                raise _Unfit("its tokens do not see each other as they do alone")
            # A document of one token sums nothing in attention, so it is rounded alike anywhere.
            if self._errors(outputs[4, 1:], outputs[4, 0]).min() > self.noise:
                raise _Unfit("a document's outputs depend on its place in the row")
            # Some models treat a batch of one row differently.
            single = self._run_packed(form, [row], None, axes)[0, _MIDDLE]
            for found in (same, single):
                # The median, since rounding may send a token to another expert.
                error = self._errors(found, self.alone).median().item()
                if error > self.tolerance:
                    raise _Unfit(f"a document's outputs change by {error:.1%}")

    def _errors(self, found: Tensor, expected: Tensor) -> Tensor:
        """The error at each token, as a share of how much the outputs of two tokens differ."""
        spread = torch.linalg.vector_norm(self.alone - self.alone.mean(0), dim=-1).mean()
        errors: Tensor = torch.linalg.vector_norm(found - expected, dim=-1) / spread.clamp(
            min=1e-30
        )
        return errors

    def _error_alone(self, positions: Tensor) -> float:
        """How much the outputs of the document change when it is given these positions."""
        try:
            found = self._run_whole([self.document], position_ids=positions.to(self.device))[0]
        except _Unfit:
            return math.inf
        is_taken = "position_ids" not in self.refused_keys
        return self._errors(found, self.alone).max().item() if is_taken else math.inf

    def _run_whole(self, documents: Sequence[list[int]], **given: Tensor) -> Tensor:
        """The outputs for a document in each row, with no more inputs than the model needs."""
        form = Form.named(self.attention or "positions", 0)
        form = form._replace(mask_dtype=form.mask_dtype and self.dtype)
        inputs = self._inputs(form, [[document] for document in documents], None)
        keys = self.required_keys | {"input_ids", "use_cache"}
        return self._run({key: inputs[key] for key in inputs.keys() & keys} | given)

    def _run_packed(
        self, form: Form, rows: Rows, length: int | None = None, axes: int = 1
    ) -> Tensor:
        count = len(rows)
        if form.needs_one_row and length:
            fillers = ([0] * (length - sum(map(len, row))) for row in rows)
            rows = [[each for row, end in zip(rows, fillers, strict=True) for each in (*row, end)]]
            length = None
        inputs = self._inputs(form, rows, length)
        if axes > 1:
            inputs["position_ids"] = inputs["position_ids"].expand(axes, -1, -1)
        outputs = self._run(inputs)
        return outputs.reshape(count, -1, outputs.shape[-1])

    def _inputs(self, form: Form, rows: Rows, length: int | None) -> dict[str, Any]:
        documents = [document for row in rows for document in row]
        offsets = (offsets_of(np.array([*map(len, each)])) for each in (rows, documents))
        segments = Segments(next(offsets), next(offsets), length, self.device)
        tokens = torch.tensor([token for each in documents for token in each], device=self.device)
        inputs = {"input_ids": segments.spread_as_int64(tokens, 0), **form.boundaries(segments)}
        if "labels" in self.required_keys:
            inputs["labels"] = inputs["input_ids"].clone()
        return inputs

    def _run(self, inputs: Mapping[str, Any]) -> Tensor:
        """The model's outputs, as ``[rows, tokens, values]``."""
        inputs = {key: value for key, value in inputs.items() if key not in self.refused_keys}
        try:
            output = self.model(**inputs)
        except Exception as error:
            # A wrapper's signature takes any key, so only the call tells which the model takes.
            refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if refused and refused[1] in BOUNDARY_KEYS.intersection(inputs):
                self.refused_keys.add(refused[1])
                return self._run(inputs)
            message = str(error).partition("\n")[0].rstrip(".")
            raise _Unfit(f"it raises {type(error).__name__}: {message}") from error
        return _for_each_token(output, inputs["input_ids"].shape)


def _for_each_token(output: Any, shape: torch.Size) -> Tensor:
    if isinstance(output, Mapping):
        parts = list(output.values())
    else:
        parts = list(output) if isinstance(output, tuple | list) else [output]
    for part in [getattr(output, "logits", None), *parts]:
        if isinstance(part, Tensor) and part.is_floating_point() and part.shape[:2] == shape:
            if part.is_meta:
                raise _Unfit("it is on the meta device")
            if part.isnan().any():
                raise _Unfit("it gives NaN")
            # Some models rule a token out with a logit of minus infinity.
            return part.reshape(*shape, -1).float().clamp(-1e6, 1e6)
    found = listed(describe(part) for part in parts if isinstance(part, Tensor))
    raise _Unfit(f"for tokens of shape {tuple(shape)} it gives {found or describe(output)}")


def _documents(vocabulary: int, sizes: Sequence[int]) -> list[list[int]]:
    """Tokens from the middle of the vocabulary, as the special ones are at its ends."""
    ordinary = range(vocabulary // 4, vocabulary * 3 // 4)
    drawn = random.Random(0).sample(ordinary, min(len(ordinary), sum(sizes)))
    tokens = np.resize(drawn, sum(sizes))
    return [each.tolist() for each in np.split(tokens, np.cumsum(sizes[:-1]))]


def _vocabulary_size(model: nn.Module, config: Any) -> int:
    if size := getattr(config, "vocab_size", None):
        return int(size)
    # One of these embeds the tokens, so ids that all of them hold are safe.
    sizes = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    return min((size for size in sizes if size >= 8), default=4)


def _sliding_window(config: Any) -> int | None:
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    is_used = not kinds or any("sliding" in str(kind) for kind in kinds)
    return window if is_used and isinstance(window, int) and window > 0 else None


def _text_config(model: nn.Module) -> Any:
    config: Any = next((each.config for each in model.modules() if hasattr(each, "config")), None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def _first_weight(model: nn.Module) -> Tensor:
    """That of the token embedding, if the model says which it is."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings().weight  # type: ignore[no-any-return,operator]
    return next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))


def _unwrapped(model: Any) -> nn.Module:
    """The model inside the wrappers that would compile it, or wait for other ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


@contextlib.contextmanager
def _dtypes_computed_in(model: nn.Module) -> Iterator[set[torch.dtype]]:
    """Under autocast, neither the weights nor the outputs show how coarse the rounding is."""
    dtypes = set()

    def note(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.itemsize > 1:
            dtypes.add(output.dtype)

    with _watched(model.modules(), note):
        yield dtypes


@contextlib.contextmanager
def _inner_changes(model: nn.Module) -> Iterator[list[float]]:
    """How much the document's input to each linear layer changes, from the first row to the second.

    A leak through a layer whose weights are still small is rounded away before it reaches the
    outputs, and would grow in training.
    """
    changes = [0.0]

    def note(_module: nn.Module, inputs: tuple[Any, ...], _output: Any) -> None:
        if inputs and inputs[0].shape[:-1] in ((_ROWS, _ROW), (1, _ROWS * _ROW)):
            first, second = inputs[0].reshape(_ROWS, _ROW, -1)[:2, _MIDDLE].float()
            changes.append(
                ((second - first).abs().max() / first.abs().max().clamp(min=1e-30)).item()
            )

    with _watched([each for each in model.modules() if isinstance(each, nn.Linear)], note):
        yield changes


@contextlib.contextmanager
def _watched(modules: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield


@contextlib.contextmanager
def _checked_lookups(model: nn.Module) -> Iterator[None]:
    """On a GPU, an index past the end of an embedding makes every later CUDA call fail."""

    def check(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        is_known = inputs and type(inputs[0]) is Tensor and not inputs[0].is_meta
        if is_known and (inputs[0] >= module.num_embeddings).any():
            raise IndexError(f"an index is past an embedding of {module.num_embeddings} rows")

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward is nn.Embedding.forward:  # another may not take indices
                hooks.enter_context(module.register_forward_pre_hook(check))
        yield


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and it is slow to import
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            # Not `eval()`, in which some modules merge their weights.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if callable(reshard := getattr(module, "reshard", None)):
                undo.callback(reshard)  # FSDP keeps the weights gathered for a backward pass
        yield
