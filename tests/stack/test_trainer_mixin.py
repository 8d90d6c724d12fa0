"""`TrainerMixin` under `Trainer` and TRL's `SFTTrainer`, on one rank and on two."""

import itertools
import json
import subprocess
import sys

import datasets
import pytest
import torch
import transformers

import datapipes_ext as dx

from ..loader.test_distributed import torchrun
from . import trainer_jobs as jobs
from .trainer_jobs import CHATS, OPTIONS, TABLE, Trainer, llama, padded, train

ROWS = list(range(37))


@torch.no_grad()
def loss_alone(model, chats=CHATS):
    """The mean over the assistant's tokens, from one chat at a time."""
    losses = []
    for chat in chats:
        ids, kept = torch.tensor(chat["input_ids"]), torch.tensor(chat["assistant_masks"]) == 1
        logits = model(ids[None]).logits[0, :-1]
        losses.append(
            torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[kept[1:]]
        )
    return torch.cat(losses).mean().item()


def rows_of(*runs):
    return sorted(row for batch in itertools.chain(*runs) for row in batch)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_one = train(folder / "one").model.seen
    result = torchrun(jobs.__file__, folder)
    assert result.returncode == 0, result.stderr
    return folder, on_one, [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_two_ranks_evaluate_as_one_does(two_ranks, tmp_path):
    expected = jobs.evaluate(tmp_path)
    for name in ("eval_all", "eval_odd", "packed", "trl"):
        assert expected[f"{name}_loss"] == pytest.approx(loss_alone(llama()), rel=1e-5)
    assert expected["eval_all_first_tokens"] == [3 + row for row in ROWS]
    assert (expected["eval_odd_losses"], expected["eval_few_losses"]) == (37, 3)
    assert "trl_mean_token_accuracy" in expected
    for report in two_ranks[-1]:
        assert report["metrics"].keys() == expected.keys()
        for name, value in expected.items():
            assert report["metrics"][name] == pytest.approx(value, rel=1e-5), name


@pytest.mark.parametrize("step", [1, 3, 4, 6])
def test_a_run_on_two_ranks_resumes_on_one(two_ranks, tmp_path, step):
    folder, _, reports = two_ranks
    per_epoch = len(reports[0]["whole"]) // 2
    epoch, updates = divmod(step, -(-per_epoch // 2))
    before = [report["whole"][: epoch * per_epoch + 2 * updates] for report in reports]
    resumed = train(tmp_path, folder / f"two/checkpoint-{step}")
    assert rows_of(*before, resumed.model.seen) == sorted(ROWS * 2)
    assert resumed.state.global_step == resumed.state.max_steps


def test_a_run_on_one_rank_resumes_on_two(two_ranks):
    _, on_one, reports = two_ranks
    assert rows_of(on_one[:10], *(report["resumed"] for report in reports)) == sorted(ROWS * 2)
    done, planned = reports[0]["steps"]
    assert done == planned


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (jobs.numbers, {}),
        (jobs.numbers, {"num_train_epochs": 1.5, "dataloader_num_workers": 2}),
        (jobs.numbers, {"max_steps": 16}),
        (lambda: jobs.numbers().cycle(), {"max_steps": 12}),
        (lambda: jobs.numbers().filter(len), {"max_steps": 16}),
    ],
    ids=["epochs", "workers", "steps", "endless", "stream"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, make, options):
    whole = train(tmp_path / "whole", None, make(), **options)
    for step in (2, 7, 9):
        resumed = train(
            tmp_path / "again", tmp_path / f"whole/checkpoint-{step}", make(), **options
        )
        seen = resumed.model.seen
        assert seen and seen == whole.model.seen[-len(seen) :]
        assert resumed.model.weight == whole.model.weight
        assert resumed.state.global_step == whole.state.global_step


def test_a_checkpoint_without_a_state_is_refused(tmp_path):
    train(tmp_path, max_steps=1)
    (tmp_path / "checkpoint-1/loader_0.pt").unlink()
    with pytest.raises(FileNotFoundError, match="ignore_data_skip"):
        train(tmp_path, tmp_path / "checkpoint-1")
    again = train(tmp_path, tmp_path / "checkpoint-1", ignore_data_skip=True, max_steps=2)
    assert len(again.model.seen) == 2


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("packs", [False, True])
def test_it_trains_on_the_assistants_tokens_alone(tmp_path, kind, packs):
    model = llama()
    pipe = TABLE.pack_sequences(32, 3).join_sequences(model=model) if packs else padded(size=10)
    options = {"max_steps": 1, "gradient_accumulation_steps": len(pipe), "eval_on_start": True}
    if kind == "Trainer":
        arguments = transformers.TrainingArguments(tmp_path, **OPTIONS | options)
        trainer = Trainer(model, arguments, train_dataset=pipe, eval_dataset=pipe)
    else:
        trainer = jobs.sft_trainer(model, tmp_path, pipe, pipe, **options)
    expected = pytest.approx(loss_alone(model), rel=1e-5)
    assert trainer.train().training_loss == expected
    assert trainer.state.log_history[0]["eval_loss"] == expected
    assert trainer.evaluate(padded())["eval_loss"] == pytest.approx(loss_alone(model), rel=1e-5)


def test_metrics_by_batch_are_told_of_the_last_one(tmp_path):
    calls = []

    def count(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {"calls": len(calls)}

    arguments = transformers.TrainingArguments(tmp_path, batch_eval_metrics=True, **OPTIONS)
    trainer = Trainer(llama(), arguments, compute_metrics=count)
    assert trainer.evaluate(padded(size=16))["eval_calls"] == 3
    assert calls == [(16, False), (16, False), (5, True)]
    assert trainer.args is arguments and trainer.compute_metrics is count


def test_it_predicts_rows_that_have_no_labels(tmp_path):
    rows = TABLE.select(["input_ids"]).sample_batches(8)
    trainer = Trainer(llama(), transformers.TrainingArguments(tmp_path, **OPTIONS))
    output = trainer.predict(rows.map(dx.PadNested.for_tokenizer(jobs.TOKENIZER)))
    assert output.predictions.shape == (37, 10, 64) and "test_loss" not in output.metrics


def test_other_datasets_work_as_before(tmp_path):
    rows = datasets.Dataset.from_list([{"input_ids": [5, 6], "labels": [5, 6]}] * 3)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, **OPTIONS)
    ours, theirs = (
        kind(llama(), arguments, None, rows, rows) for kind in (Trainer, transformers.Trainer)
    )
    assert ours.train().training_loss == theirs.train().training_loss
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]


def test_misuse_is_explained(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, **OPTIONS)
    for data in (TABLE, dx.Loader(padded())):
        with pytest.raises(TypeError, match="needs a pipe of batches"):
            Trainer(llama(), arguments, train_dataset=data)
    trainer = Trainer(llama(), arguments)
    with pytest.raises(TypeError, match="End the pipe with"):
        trainer.evaluate(dx.as_datapipe(CHATS).batch(4))
    arguments._n_gpu = 2
    with pytest.raises(ValueError, match="torchrun"):
        trainer.evaluate(TABLE.pack_sequences(32).join_sequences(attention="positions"))


def test_the_mixin_does_not_import_transformers():
    code = (
        "import sys, datapipes_ext as dx; dx.TrainerMixin; sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
