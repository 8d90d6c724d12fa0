"""`join_sequences(model=...)` on modules that are not from transformers."""

import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import datapipes_ext as dx

DOCUMENTS = [[5, 6, 7, 8], [9], [10, 11, 12]]


class Causal(nn.Module):
    """One layer of attention. A mask that it is given takes the place of its own."""

    is_causal, first_position = True, 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.tokens = nn.Embedding(64, 16), nn.Embedding(20, 16)
        self.mix, self.head, self.drop = nn.Linear(16, 48), nn.Linear(16, 20), nn.Dropout(0.5)
        self.calls = 0

    def forward(self, input_ids, position_ids=None, attention_mask=None):
        self.calls += 1
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
            position_ids = position_ids + self.first_position
        states = self.drop(self.tokens(input_ids) + self.places(position_ids))
        is_causal = self.is_causal and attention_mask is None
        heads = self.mix(states)[:, None].chunk(3, -1)
        seen = F.scaled_dot_product_attention(*heads, attention_mask, is_causal=is_causal)
        return self.head(states + seen[:, 0] + self.beside(states))

    def beside(self, states):
        return 0


class Encoder(Causal):
    is_causal, first_position = False, 2


class TakesBools(Causal):
    def forward(self, input_ids, position_ids=None, attention_mask=None):
        mask = None if attention_mask is None else attention_mask.bool()
        return {"hidden": super().forward(input_ids, position_ids, mask)}


class NeedsBoundaries(Causal):
    def forward(self, input_ids, cu_seq_lens_q):
        documents = input_ids.flatten().split(cu_seq_lens_q.diff().tolist())
        outputs = [Causal.forward(self, ids[None])[0] for ids in documents]
        return (torch.cat(outputs).view(*input_ids.shape, -1),)


class NeedsOneRow(NeedsBoundaries):
    def forward(self, input_ids, cu_seq_lens_q=None):
        if cu_seq_lens_q is None or len(input_ids) > 1:
            return Causal.forward(self, input_ids)
        return super().forward(input_ids, cu_seq_lens_q)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Causal()

    def forward(self, **inputs):
        return self.inner(**inputs)


class NeedsLabels(Causal):
    def forward(self, input_ids, labels, position_ids=None, attention_mask=None):
        logits = super().forward(input_ids, position_ids, attention_mask)
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits


class IgnoresTheMask(Causal):
    def forward(self, input_ids, position_ids=None, **_):
        return super().forward(input_ids, position_ids)


class IgnoresPositions(Causal):
    def __init__(self):
        super().__init__()
        self.places.weight.data *= 0.02

    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids, None, attention_mask)


class LeaksALittle(Causal):
    def beside(self, states):
        return 0.003 * F.pad(states, (0, 0, 1, -1))


class WillLeakOnceTrained(Causal):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 16)
        nn.init.zeros_(self.gate.weight)

    def beside(self, states):
        return self.gate(states.cumsum(1))


def assert_as_alone(model, inputs):
    inputs.pop("labels", None)
    found = torch.utils._pytree.tree_leaves(model.eval()(**inputs))[0][0]
    alone = getattr(model, "inner", model)
    expected = [Causal.forward(alone, torch.tensor([ids]))[0] for ids in DOCUMENTS]
    tolerance = 4 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found, torch.cat(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (Causal, {"labels", "position_ids", "attention_mask"}),
        (Wrapper, {"labels", "position_ids", "attention_mask"}),
        (TakesBools, {"labels", "position_ids", "attention_mask"}),
        (Encoder, {"position_ids", "attention_mask"}),
        (NeedsBoundaries, {"labels", "cu_seq_lens_q"}),
        (NeedsOneRow, {"labels", "cu_seq_lens_q"}),
    ],
)
def test_a_module_gets_the_form_and_the_keys_that_it_takes(kind, keys, dtype):
    model = kind().to(dtype)
    pipe = dx.as_datapipe(DOCUMENTS).batch(3).join_sequences(model=model)
    stage = pickle.loads(pickle.dumps(dx.JoinSequences(model=model)))
    for inputs in (dx.join_sequences(DOCUMENTS, model=model), stage(DOCUMENTS), *pipe):
        assert inputs.keys() == {"input_ids", *keys}
        assert_as_alone(model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (IgnoresTheMask, "sees its neighbours"),
        (LeaksALittle, "sees its neighbours"),
        (WillLeakOnceTrained, "sees its neighbours"),
        (IgnoresPositions, "depend on its place in the row"),
    ],
)
def test_a_module_that_no_form_suits_is_refused(kind, reason, dtype):
    with pytest.raises(ValueError, match=f"(?s)for_tokenizer.*additive mask, [^\n]*{reason}"):
        dx.JoinSequences(model=kind().to(dtype))


def test_a_module_may_require_its_labels():
    model = NeedsLabels().eval()
    _, logits = model(**dx.join_sequences(DOCUMENTS, model=model))
    alone = [Causal.forward(model, torch.tensor([ids]))[0] for ids in DOCUMENTS]
    torch.testing.assert_close(logits[0], torch.cat(alone))


def test_a_module_that_needs_one_row_gets_no_more():
    rows = {"input_ids": dx.pack_nested([DOCUMENTS] * 2)}
    assert len(dx.join_sequences(rows, model=NeedsBoundaries())["input_ids"]) == 2
    with pytest.raises(ValueError, match="batch_size=1"):
        dx.join_sequences(rows, model=NeedsOneRow())


def test_a_form_that_is_given_too_is_checked():
    assert dx.JoinSequences(model=Causal(), attention="mask").attention == "mask"
    for kind, options, message in [
        (Causal, {"attention": "positions"}, "sees its neighbours"),
        (Causal, {"attention": "bidirectional"}, "Causal is causal"),
        (Encoder, {"attention": "mask"}, "Encoder is an encoder"),
        (Encoder, {"first_position": 0}, "outputs change by"),
    ]:
        with pytest.raises(ValueError, match=message):
            dx.JoinSequences(model=kind(), **options)


def test_a_module_on_which_a_leak_would_not_show_is_refused():
    unmixed, broken = Causal(), Causal()
    nn.init.zeros_(unmixed.mix.weight)
    nn.init.constant_(broken.head.weight, torch.nan)
    for model, reason in [
        (unmixed, "do not depend on earlier tokens"),
        (broken, "gives NaN"),
        (nn.Linear(2, 2), "raises TypeError"),
        (Causal().to("meta"), "cannot check Causal"),
    ]:
        with pytest.raises(ValueError, match=f"{reason}.*attention="):
            dx.JoinSequences(model=model)


def test_autocast_is_not_taken_for_a_fault():
    model = Causal()
    inner = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model.forward = lambda **inputs: inner(**inputs).float()
    assert dx.JoinSequences(model=model).attention == "mask"


@pytest.mark.parametrize("refused", [False, True])
def test_the_model_and_the_generators_are_left_as_they_were(refused):
    class Draws(IgnoresTheMask if refused else Causal):
        def beside(self, states):
            return 0 * (random.random() + np.random.normal() + torch.rand(()))

    def draw():
        return random.random(), np.random.normal(), torch.rand(())

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0), draw()

    model = Draws()
    model.head.eval()
    model(torch.tensor([[1, 2]])).sum().backward()
    before = [(each.clone(), each.grad.clone()) for each in model.parameters()]
    seed()
    expected = draw()
    seed()
    try:
        dx.JoinSequences(model=model)
    except ValueError:
        assert refused
    assert draw() == expected
    assert model.training and model.drop.training and not model.head.training
    assert not any(module._forward_hooks for module in model.modules())
    torch.testing.assert_close([(each, each.grad) for each in model.parameters()], before)


def test_the_model_is_tried_once_and_is_not_kept():
    model = Causal()
    stage, calls = dx.JoinSequences(model=model), model.calls
    pipe = dx.as_datapipe(DOCUMENTS).batch(2).join_sequences(model=model)
    dx.join_sequences(DOCUMENTS, model=model)
    assert model.calls == calls
    inputs = dx.join_sequences(DOCUMENTS, model=model.bfloat16())
    assert inputs["attention_mask"].dtype == torch.bfloat16
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and "attention_mask" in stage(DOCUMENTS) and len(list(pipe)) == 2


def test_a_module_that_needs_a_mask_is_checked_once_the_kind_is_named():
    class NeedsMask(Causal):
        def forward(self, input_ids, position_ids, attention_mask):
            return super().forward(input_ids, position_ids, attention_mask)

    with pytest.raises(TypeError, match='attention="mask" or attention="bidirectional"'):
        dx.JoinSequences(model=NeedsMask())
    assert "attention_mask" in dx.join_sequences(DOCUMENTS, model=NeedsMask(), attention="mask")


def test_a_compiled_model_is_not_compiled_for_the_trial():
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    in_place = Causal()
    in_place.compile(**options)
    for model in (torch.compile(Causal(), **options), in_place):
        assert dx.JoinSequences(model=model).attention == "mask"
    assert not graphs
    in_place(torch.tensor([[1, 2]]))
    assert graphs


def test_distributed_wrappers():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed import fake_pg

    dist.init_process_group("fake", rank=0, world_size=1, store=fake_pg.FakeStore())
    try:
        model = nn.parallel.DistributedDataParallel(NeedsBoundaries())
        assert_as_alone(model.module, dx.join_sequences(DOCUMENTS, model=model))
        sharded = fully_shard(Causal(), mesh=dist.init_device_mesh("cpu", (1,)))
        before = list(sharded.parameters())
        assert dx.JoinSequences(model=sharded).attention == "mask"
        assert all(a is b for a, b in zip(sharded.parameters(), before, strict=True))
        sharded(torch.tensor([[1, 2]])).sum().backward()
        assert all(weight.grad is not None for weight in before)
    finally:
        dist.destroy_process_group()


def test_positions_past_an_embedding_are_not_looked_up():
    model = IgnoresPositions()
    with pytest.raises(ValueError, match="past an embedding of 64 rows"):
        dx.JoinSequences(model=model)
    assert not model.places._forward_pre_hooks
