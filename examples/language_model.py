"""Train a tiny causal model on real text, padded and then packed, and compare their speeds.

    python examples/language_model.py [TEXT_FILE]

Each paragraph is a document, and each of its bytes a token. The default text is Python's own
language reference. It needs the transformers package.
"""

import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import datapipes_ext as dx

LENGTH, ROWS, STEPS = 256, 8, 30


def load_documents(path=None):
    try:
        text = Path(path).read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    paragraphs = (" ".join(paragraph.split()).encode() for paragraph in text.split("\n\n"))
    rows = [{"input_ids": list(paragraph)} for paragraph in paragraphs if len(paragraph) > 1]
    if not rows:
        sys.exit(f"{path} has no text.")
    table = dx.Table.from_rows(rows)
    return table.with_columns(labels=table["input_ids"])


def build_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return dx.to_device(LlamaForCausalLM(config), "auto")


def train(name, model, pipe):
    loader = dx.Loader(pipe.cycle().header(STEPS), device="auto")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    useful, start = 0, time.perf_counter()
    for step, batch in enumerate(loader):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        useful += (batch["labels"][:, 1:] != -100).sum()  # the tokens that the model learns from
        if step in (0, STEPS - 1):
            print(f"{name}, step {step + 1}: loss {loss.item():.3f}")
    print(f"{name}: {int(useful) / (time.perf_counter() - start):,.0f} useful tokens a second\n")


def main(path=None):
    table = load_documents(path)
    padded = table.sample_batches(ROWS, shuffle=True)
    train("padded", build_model(), padded.pad_nested({"labels": -100}, max_length=LENGTH))
    packed = table.pack_sequences(LENGTH, ROWS, overflow="truncate", shuffle=True)
    model = build_model()
    train("packed", model, packed.join_sequences(model=model))
    dx.padding_report(packed)


if __name__ == "__main__":
    main(*sys.argv[1:2])
