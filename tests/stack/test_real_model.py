"""A trained chat model has one loss on the assistant's tokens, however its chats are batched."""

import pytest
import torch
import transformers

import datapipes_ext as dx

from ..recipes import run_recipe
from .test_trainer_mixin import loss_alone
from .trainer_jobs import OPTIONS, Trainer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def job():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    recipe = run_recipe("Chats")
    rows = [recipe["encode"](chat, tokenizer) for chat in recipe["chats"]]
    table = dx.Table.from_rows(rows)
    pipes = {
        "padded": table.sample_batches(3).map(dx.PadNested.for_tokenizer(tokenizer)),
        "packed": table.pack_sequences(160).join_sequences(model=model),
    }
    return model, tokenizer, pipes, pytest.approx(loss_alone(model, rows), rel=1e-4)


@pytest.mark.parametrize("kind", ["padded", "packed"])
@torch.no_grad()
def test_the_loss_is_that_of_the_chats_alone(job, kind):
    model, tokenizer, pipes, expected = job
    (batch,) = pipes[kind]
    learned = tokenizer.decode(batch["labels"][batch["labels"] != -100])
    assert sorted(learned.split("<|im_end|>\n")) == ["", "4", "6", "Hello!", "Lima"]
    assert model(**batch).loss.item() == expected


def test_trainer_has_that_loss_too(job, tmp_path):
    model, _, pipes, expected = job
    options = {"max_steps": 1, "learning_rate": 0, "optim": "sgd", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, **OPTIONS, **options)
    trainer = Trainer(model, arguments, train_dataset=pipes["packed"], eval_dataset=pipes["padded"])
    assert trainer.train().training_loss == expected
    assert trainer.evaluate()["eval_loss"] == expected
