"""A packed batch gives real models the logits and loss of its documents, run one at a time."""

import itertools

import datasets
import peft
import pytest
import torch
import transformers
import trl

import datapipes_ext as dx

from . import tiny_models

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,  # less than a row, and than its filler
    "initializer_range": 0.5,  # large weights, so that a leak shows
    "intermediate_size": 32,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
TOKENS = torch.Generator().manual_seed(0)
DOCUMENTS = [
    {"input_ids": torch.randint(3, 50, (n,), generator=TOKENS).tolist(), "id": index}
    for index, n in enumerate([9, 1, 1, 12, 5, 3, 11, 7, 2])
]
IMPLEMENTATIONS = pytest.mark.parametrize("implementation", ["eager", "sdpa"])


def build(auto, name, implementation):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL)
    return auto.from_config(config, attn_implementation=implementation).eval()


def batches(documents, form, **options):
    """The model's inputs, and the documents in each of their rows."""
    if form == "collate_fn":
        loader = torch.utils.data.DataLoader(documents, 9, collate_fn=dx.JoinSequences(**options))
        return next(iter(loader)), [documents]
    rows = [documents[:6], documents[6:]]
    names = set(documents[0]) - {"id"}
    packed = {name: dx.pack_nested([[d[name] for d in row] for row in rows]) for name in names}
    return dx.join_sequences(packed, length=40, **options), rows


@torch.no_grad()
def assert_as_one_at_a_time(model, inputs, rows, labels_of):
    output = model(**inputs)
    losses = []
    for logits, row in zip(output.logits, rows, strict=True):
        start = 0
        for document in row:
            names = {"input_ids", "token_type_ids"} & set(document)
            alone = model(**{name: torch.tensor([document[name]]) for name in names}).logits[0]
            torch.testing.assert_close(logits[start:][: len(alone)], alone, atol=2e-4, rtol=1e-4)
            start += len(alone)
            losses += [
                -alone[at].log_softmax(0)[label]
                for at, label in enumerate(labels_of(document))
                if label != -100
            ]
    torch.testing.assert_close(output.loss, torch.stack(losses).mean(), atol=1e-4, rtol=1e-4)


@IMPLEMENTATIONS
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["positions", "mask"])
@pytest.mark.parametrize("form", ["packed", "collate_fn"])
def test_causal_models(name, implementation, attention, form):
    model = build(transformers.AutoModelForCausalLM, name, implementation)
    documents = [
        d | {key: [at >= least for at in range(len(d["input_ids"]))] for key, least in masks}
        for masks in [[("attention_mask", 0), ("completion_mask", 2)]]
        for d in DOCUMENTS
    ]
    inputs, rows = batches(documents, form, attention=attention)
    assert_as_one_at_a_time(model, inputs, rows, lambda d: [-100, *d["input_ids"][2:]])


@IMPLEMENTATIONS
@pytest.mark.parametrize(("name", "first_position"), [("bert", 0), ("roberta", 2)])
@pytest.mark.parametrize("form", ["packed", "collate_fn"])
def test_encoders(name, first_position, implementation, form):
    model = build(transformers.AutoModelForMaskedLM, name, implementation)
    documents = [
        d | {"labels": d["input_ids"][::-1], "token_type_ids": [t % 2 for t in d["input_ids"]]}
        for d in DOCUMENTS
    ]
    inputs, rows = batches(
        documents, form, attention="bidirectional", first_position=first_position
    )
    assert_as_one_at_a_time(model, inputs, rows, lambda document: document["labels"])


CAUSAL = transformers.AutoModelForCausalLM
ENCODER = transformers.AutoModelForMaskedLM
VISION = transformers.AutoModelForImageTextToText
COMMON = {
    **dict.fromkeys(["llama", "gpt2", "qwen3", "mpt", "mistral", "gemma2", "mixtral"], CAUSAL),
    **dict.fromkeys(["bert", "roberta", "modernbert"], ENCODER),
    **dict.fromkeys(["llava", "qwen2_5_vl"], VISION),
}
# Whether these can keep documents apart depends on the version of transformers, and its kernels.
OTHERS = dict.fromkeys(["bloom", "mamba", "rwkv", "jamba", "lfm2", "blenderbot-small"], CAUSAL)
OTHERS["paligemma"] = VISION


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("implementation", ["eager", None])
@pytest.mark.parametrize("name", COMMON | OTHERS)
def test_each_architecture_is_right_or_refused(name, implementation, dtype):
    model = tiny_models.build(name, (COMMON | OTHERS)[name], implementation).to(dtype)
    try:
        join = dx.JoinSequences(model=model)
    except ValueError as error:
        assert name in OTHERS and "for_tokenizer" in str(error)
        return
    assert model(**join(tiny_models.documents())).logits.isfinite().all()
    assert tiny_models.worst_error(model, join) < 2e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["mistral", "gemma2", "llama"])
def test_a_mask_keeps_the_window_and_has_the_models_dtype(name, dtype):
    model = tiny_models.build(name, implementation="eager").to(dtype)
    join = dx.JoinSequences(model=model, attention="mask")
    inputs = join(tiny_models.documents())
    assert "attention_mask" in inputs and model(**inputs).loss.isfinite()
    assert tiny_models.worst_error(model, join) < 2e-5


def test_sizes_that_were_not_tried_are_refused():
    model = tiny_models.build("mistral", sliding_window=2000, max_position_embeddings=4000)
    join = dx.JoinSequences(model=model, attention="mask")
    assert join([[5] * 2000, [6]])["input_ids"].shape == (1, 2001)
    with pytest.raises(ValueError, match="sliding window of 2,000"):
        join([[5] * 2001])
    assert dx.join_sequences([[5] * 2001], model=model)["input_ids"].shape == (1, 2001)
    join = dx.JoinSequences(model=tiny_models.build("llama4_text", attention_chunk_size=32))
    assert join([[5] * 16] * 2)["input_ids"].shape == (1, 32)
    with pytest.raises(ValueError, match="chunks of 32"):
        join([[5] * 16] * 3)


@torch.no_grad()
def test_images_keep_their_positions_on_three_axes():
    model = tiny_models.build("qwen2_5_vl", VISION, image_token_id=2)
    vision, grid = model.config.vision_config, torch.tensor([[1, 4, 4]])
    rows, expected = [], []
    for ids in ([5, 2, 2, 2, 2, 6, 7], [8, 9, 10, 2, 2, 2, 2, 11]):
        pixels = torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2)
        tokens = torch.tensor([ids])
        image = {"image_grid_thw": grid, "mm_token_type_ids": (tokens == 2).int()}
        expected.append(model(tokens, pixel_values=pixels, **image).logits[0])
        positions, _ = model.model.get_rope_index(tokens, **image)
        rows.append({"input_ids": ids, "position_ids": positions[:, 0], "pixel_values": pixels})
    images = {
        "pixel_values": torch.cat([row["pixel_values"] for row in rows]),
        "image_grid_thw": grid.repeat(2, 1),
    }
    found = model(**dx.join_sequences(rows, model=model), **images).logits[0]
    torch.testing.assert_close(found, torch.cat(expected))


def test_rows_from_trls_pack_dataset_keep_their_documents():
    model = build(CAUSAL, "llama", "sdpa")
    rows = datasets.Dataset.from_list([{"input_ids": d["input_ids"]} for d in DOCUMENTS])
    packed = trl.pack_dataset(rows, 16)
    assert len(packed) < len(DOCUMENTS)
    expected = model(**dx.join_sequences(DOCUMENTS, model=model)).loss
    for batch in (packed[:], list(packed), *dx.Table.from_arrow(packed).pack_sequences(32, 4)):
        torch.testing.assert_close(model(**dx.join_sequences(batch, model=model)).loss, expected)


@pytest.mark.parametrize("name", ["llama", "mpt", "bloom"])
def test_a_model_with_adapters_gets_the_form_of_its_base(name):
    base = tiny_models.build(name)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(base, lora).train()
    if name == "bloom":
        with pytest.raises(ValueError, match="Pad its batches instead"):
            dx.JoinSequences(model=model)
    else:
        join = dx.JoinSequences(model=model)
        assert tiny_models.worst_error(model.eval(), join) < 2e-5


def test_a_model_with_no_output_for_each_token_is_refused():
    model = build(transformers.AutoModelForSequenceClassification, "bert", "sdpa")
    with pytest.raises(ValueError, match=r"gives .*shape \(1, 2\)"):
        dx.JoinSequences(model=model)


def test_plain_rows_give_what_the_flattening_collator_of_transformers_gives():
    theirs = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )(DOCUMENTS)
    torch.testing.assert_close(
        dx.join_sequences(DOCUMENTS, attention="positions"), theirs | {"use_cache": False}
    )


@pytest.mark.parametrize(("workers", "shared"), [(0, False), (2, False), (0, True)])
def test_a_packed_mix_of_hugging_face_streams_resumes_through_their_states(workers, shared):
    reads = []

    def stream(first, count):
        columns = {"input_ids": [[n] * (1 + n % 7) for n in range(first, first + count)]}
        rows = datasets.Dataset.from_dict(columns).to_iterable_dataset(2)
        return rows.map(lambda row: reads.append(1) or row)

    def build():
        large = stream(0, 600)
        mixed = dx.mix([large, large if shared else stream(1000, 90)], [3, 1])
        pipe = mixed.pack_sequences(16, 2, shuffle=True, pool=20).join_sequences(
            attention="positions"
        )
        return dx.Loader(pipe, num_workers=workers)

    loader, resumed = build(), build()
    batches = (batch["input_ids"].tolist() for batch in loader)
    list(itertools.islice(batches, 75))
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    reads.clear()
    assert rest and [batch["input_ids"].tolist() for batch in resumed] == rest
    assert shared or len(reads) < 400


def test_trainer_with_the_stage_has_the_loss_of_a_packed_pipe(tmp_path):
    model = build(transformers.AutoModelForCausalLM, "llama", "sdpa")
    rows = datasets.Dataset.from_list(DOCUMENTS)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=9, max_steps=1, use_cpu=True, report_to=[]
    )
    pipe = dx.Table.from_arrow(rows).pack_sequences(24, 3, shuffle=True).join_sequences(model=model)
    (batch,) = dx.Loader(pipe)
    expected = model(**batch).loss.item()
    trainer = transformers.Trainer(model, arguments, dx.JoinSequences(model=model), rows)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
