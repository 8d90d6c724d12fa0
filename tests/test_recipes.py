"""Each recipe runs by itself, and its batch gives what its rows give one at a time."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from .recipes import RECIPES, run_recipe


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(title):
    return SimpleNamespace(**run_recipe(title))


def alone(row):
    """A batch of one row, which needs no padding."""
    return {
        key: value if key == "pixel_values" else torch.as_tensor(value)[None]
        for key, value in row.items()
    }


def assert_same_loss(model, batch, rows, shift):
    counts = [sum(int(label != -100) for label in row["labels"][shift:]) for row in rows]
    losses = [model.eval()(**alone(row)).loss for row in rows]
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert_close(model(**batch).loss, expected)


@pytest.mark.parametrize("title", RECIPES)
def test_it_needs_no_other_recipe(title):
    assert "dx" in run_recipe(title)


def test_causal_fine_tuning():
    r = recipe("Causal fine-tuning")
    rows = [r.encode(*chat) for chat in r.chats]
    assert_same_loss(r.llama, r.collate(r.table[:]), rows, shift=1)


def test_chats():
    r = recipe("Chats")
    rows = [r.encode(chat, r.tokenizer) for chat in r.chats]
    for row in rows:
        kept = torch.tensor(row.pop("assistant_masks")) == 1
        row["labels"] = torch.tensor(row["labels"]).where(kept, -100)
    for batch in (*r.padded, *r.packed):
        assert_same_loss(r.llama, batch, rows, shift=1)


def test_gradient_accumulation():
    r = recipe("Gradient accumulation")
    batches = next(iter(r.pipe))
    r.llama.zero_grad()
    r.accumulate(batches)
    names = "input_ids", "labels", "position_ids"
    whole = {name: torch.cat([batch[name] for batch in batches]) for name in names}
    weights = list(r.llama.parameters())
    expected = torch.autograd.grad(r.llama(**whole, use_cache=False).loss, weights)
    assert_close([weight.grad for weight in weights], expected)


def test_rollouts():
    r = recipe("Rollouts with rewards")
    total = count = 0
    for ids, kept, advantage in zip(*r.rollouts.values(), strict=True):
        labels = ids.where(kept == 1, -100)
        total += advantage * r.llama(ids[None], labels=labels[None]).loss * kept.sum()
        count += kept.sum()
    assert_close(r.loss, total / count)


def test_seq2seq():
    r = recipe("Seq2seq")
    assert_same_loss(r.t5, r.batch, r.rows, shift=0)


def test_multiple_choice():
    r = recipe("Multiple choice")
    expected = [
        [r.bert.eval()(torch.tensor([[ids]])).logits.item() for ids in row["input_ids"]]
        for row in r.rows
    ]
    assert_close(r.bert(**r.batch).logits, torch.tensor(expected))


def test_packed_pre_training():
    r = recipe("Packed pre-training from a mix")
    lengths = r.batch["cu_seq_lens_q"].diff().tolist()
    documents = r.batch["input_ids"].flatten().split(lengths)
    rows = [{"input_ids": ids, "labels": ids} for ids in documents if len(ids) > 1 and ids.all()]
    assert_same_loss(r.llama, r.batch, rows, shift=1)


def test_preference_pairs():
    r = recipe("Preference pairs")

    def log_probability(prompt, answer):
        row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        return -r.llama(**alone(row)).loss * len(answer)

    for side in ("chosen", "rejected"):
        expected = [log_probability(row["prompt"], row[side]) for row in r.rows]
        assert_close(getattr(r, side), torch.stack(expected))


def test_retrieval():
    r = recipe("Retrieval with hard negatives")
    r.encoder.eval()
    firsts = [torch.tensor(row["passage_input_ids"][:1]) for row in r.rows]
    expected = torch.cat([r.encoder(ids).pooler_output for ids in firsts])
    assert_close(r.embed("passage")[r.right], expected)


def test_images_in_a_prompt():
    r = recipe("Images in a prompt")
    assert_same_loss(r.llava, r.batch, r.rows, shift=1)


def test_ctc():
    r = recipe("Speech with CTC")

    def loss(mel, text, frames, letters):
        log_probs = r.model(mel).permute(2, 0, 1).log_softmax(-1)
        return F.ctc_loss(log_probs, text, frames, letters, reduction="sum")

    expected = sum(
        loss(clip["mel"][None], clip["text"][None], [clip["mel"].shape[1]], [len(clip["text"])])
        for clip in r.clips
    )
    keys = "mel", "text", "frames", "letters"
    assert_close(sum(loss(*map(batch.get, keys)) for batch in r.pipe), expected)


def test_graphs():
    r = recipe("Graphs")

    def logits(graph):
        states = graph["x"].clone()
        for sender, receiver in graph["edge_index"].T:
            states[receiver] += r.layer(graph["x"][sender])
        return r.head(states.relu().sum(0))

    by_size = sorted(r.graphs, key=lambda graph: len(graph["x"]))
    assert_close(r.logits, torch.stack([*map(logits, by_size)]))


def test_a_spike_is_traced_to_the_rows_of_its_batch():
    r = recipe("The rows behind a spike in the loss")
    loss = F.mse_loss(r.model(torch.tensor([[1, 2, 3]] * 8))[:, 0], r.table[r.rows]["price"])
    assert loss.item() == max(r.losses.values())


def test_inference_sorted_by_length():
    r = recipe("Inference sorted by length")
    expected = [r.encoder(**alone(r.tokenizer(text))).pooler_output for text in r.texts]
    assert_close(r.vectors, torch.cat(expected))
