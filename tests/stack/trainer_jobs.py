"""What test_trainer_mixin.py does with a trainer, on one rank or, as a script, on several."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import datapipes_ext as dx

TOKENIZER = transformers.ByT5Tokenizer()
OPTIONS = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
CHATS = [
    {
        "input_ids": [3 + row, *range(50, 53 + row % 7)],
        "assistant_masks": [0, 0] + [1] * (2 + row % 7),
    }
    for row in range(37)
]
TABLE = dx.Table.from_rows(row | {"labels": row["input_ids"]} for row in CHATS)


class Trainer(dx.TrainerMixin, transformers.Trainer):
    pass


def sft_trainer(model, folder, *datasets, **options):
    import trl

    class SFTTrainer(dx.TrainerMixin, trl.SFTTrainer):
        pass

    config = trl.SFTConfig(folder, bf16=False, gradient_checkpointing=False, **OPTIONS | options)
    return SFTTrainer(model, config, None, *datasets, processing_class=TOKENIZER)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def padded(rows=37, size=4):
    batches = TABLE.take(range(rows)).sample_batches(size)
    return batches.map(dx.PadNested.for_tokenizer(TOKENIZER))


def describe(prediction):
    """Metrics that show a row that is lost, repeated, moved or paired with another's labels."""
    labels, guesses = prediction.label_ids[:, 1:], prediction.predictions[:, :-1]
    scores = np.take_along_axis(guesses, labels.clip(0)[..., None], -1)[..., 0]
    return {
        "first_tokens": prediction.inputs[:, 0].tolist(),
        "score": scores[labels != -100].mean(),
        "losses": len(prediction.losses),
    }


def evaluate(folder):
    model = llama()
    arguments = transformers.TrainingArguments(
        folder, include_for_metrics=["inputs", "loss"], **OPTIONS
    )
    # The ranks get unequal numbers of batches, and of the last set one rank gets none.
    sets = {"all": padded(), "odd": padded(size=8), "few": padded(3)}
    metrics = Trainer(model, arguments, eval_dataset=sets, compute_metrics=describe).evaluate()
    packed = TABLE.pack_sequences(24, 2).join_sequences(model=model)
    metrics |= Trainer(model, arguments).evaluate(packed, metric_key_prefix="packed")
    metrics |= sft_trainer(model, folder, packed, padded(size=8)).evaluate(metric_key_prefix="trl")
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "second"))}


class Recording(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": (self.weight * ids).square().mean()}


def numbers():
    return dx.Table.from_arrow({"ids": range(37)}).sample_batches(3, shuffle=True)


def train(folder, checkpoint=None, pipe=None, **options):
    """The trainer, after two epochs with a checkpoint at each step."""
    defaults = {"num_train_epochs": 2, "save_steps": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(folder, **OPTIONS | defaults | options)
    trainer = Trainer(Recording(), arguments, train_dataset=numbers() if pipe is None else pipe)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    resumed = train(folder / "resumed", folder / "one/checkpoint-5")
    report = {
        "metrics": evaluate(folder),
        "whole": train(folder / "two").model.seen,
        "resumed": resumed.model.seen,
        "steps": [resumed.state.global_step, resumed.state.max_steps],
    }
    (folder / f"{resumed.args.process_index}.json").write_text(json.dumps(report))
    resumed.accelerator.end_training()
