import itertools
import json
import tokenize
from pathlib import Path

import datasets
import pytest
import tokenizers
import torch
import transformers
from torch.utils.data.datapipes.iter import IterableWrapper

import datapipes_ext as dx

from ..loader.ranks import as_rank
from ..reference import assert_same
from .trainer_jobs import Recording

LINES = [line for line in Path(tokenize.__file__).read_text().splitlines() if line.strip()][:64]


@pytest.fixture(scope="module")
def tokenizer():
    model = tokenizers.BertWordPieceTokenizer()
    model.train_from_iterator(LINES, vocab_size=300, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(model.to_str()), pad_token="[PAD]"
    )


@pytest.fixture(scope="module")
def rows(tokenizer):
    encoded = map(tokenizer, LINES)
    return [{**row, "labels": [token % 3 for token in row["input_ids"]]} for row in encoded]


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_same_tensors_as_their_collators(tokenizer, rows, side, monkeypatch):
    monkeypatch.setattr(tokenizer, "padding_side", side)
    theirs = transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=8)
    padding = {"input_ids": tokenizer.pad_token_id, "labels": -100}
    assert_same(dx.pad_nested(rows, padding, side=side, multiple_of=8), dict(theirs(rows)))
    encodings = list(map(tokenizer, LINES))
    ours = dx.pad_nested(encodings, side=side)
    assert type(ours) is transformers.BatchEncoding
    assert_same(ours, dict(transformers.DataCollatorWithPadding(tokenizer)(encodings)))


def test_trainer_reaches_the_same_weights(tokenizer, rows, tmp_path):
    def train(collator):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.BertConfig(num_hidden_layers=1, num_labels=3, **sizes)
        model = transformers.BertForTokenClassification(config)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, report_to=[], save_strategy="no", use_cpu=True
        )
        dataset = datasets.Dataset.from_list(rows)
        transformers.Trainer(model, arguments, collator, dataset).train()
        return model.state_dict()

    theirs = transformers.DataCollatorForTokenClassification(tokenizer)
    assert_same(train(dx.PadNested({"labels": -100})), train(theirs))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (2, 2), (3, 0)])
def test_a_streaming_dataset_is_sharded_and_resumes(ranks, workers):
    source = datasets.Dataset.from_list([{"id": i, "x": [1] * (i % 3)} for i in range(40)])

    def loader():
        stream = source.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
        return dx.Loader(dx.as_datapipe(stream).batch(3).pad_nested(), num_workers=workers)

    seen = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            saving, resumed = loader(), loader()
            first_epoch = [batch["id"].tolist() for batch in saving]
            head = list(itertools.islice(saving, 2))
            resumed.load_state_dict(saving.state_dict())
            second_epoch = [batch["id"].tolist() for batch in head + list(resumed)]
        assert first_epoch != second_epoch
        seen += itertools.chain(*second_epoch)
    assert sorted(seen) == list(range(40))


def test_a_mapped_dataset_under_spawned_workers(tmp_path):
    datasets.Dataset.from_dict({"x": [[i] * (i % 3) for i in range(2500)]}).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).shuffle(0).filter(lambda row: len(row["x"]) != 1)
    pipe = dx.Table.from_arrow(dataset).sample_batches(500)
    loader = dx.Loader(pipe, num_workers=1, multiprocessing_context="spawn")
    assert dx.Ragged.cat([batch["x"] for batch in loader]).tolist() == list(dataset["x"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streaming_dataset_resumes_through_its_state(workers):
    source = datasets.Dataset.from_list([{"id": i} for i in range(40)])

    def loader():
        reads = itertools.count()
        stream = source.to_iterable_dataset(num_shards=4).map(lambda _: {"read": next(reads)})
        return dx.Loader(dx.as_datapipe(stream).batch(3).pad_nested().cycle(2), num_workers=workers)

    saving, resumed = loader(), loader()
    batches = iter(saving)
    list(itertools.islice(batches, 19))
    resumed.load_state_dict(json.loads(json.dumps(saving.state_dict())))
    rest = list(resumed)
    assert rest[0]["read"][0] < 3
    assert [batch["id"].tolist() for batch in rest] == [batch["id"].tolist() for batch in batches]
    resumed.set_epoch(0)
    assert sum(len(batch["id"]) for batch in resumed) == 80


def test_a_workers_cycle_does_not_set_anothers_epoch():
    stream = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(num_shards=4)
    seen = [row["id"] for row in dx.Loader(dx.as_datapipe(stream).cycle(30), num_workers=2)]
    assert sorted(seen) == sorted([*range(8)] * 30) and stream.epoch == 0


def test_a_streaming_dataset_is_not_sharded_twice():
    stream = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(num_shards=2)
    for pipe in (dx.as_datapipe(stream), IterableWrapper(stream)):
        with pytest.raises(RuntimeError, match="Sharding twice"):
            list(dx.Loader(pipe.sharding_filter(), num_workers=2))


@pytest.mark.parametrize(("endless", "workers"), [(False, 0), (False, 2), (True, 0)])
def test_trainer_resumes_in_any_epoch(tmp_path, endless, workers):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            pipe = dx.Table.from_arrow({"ids": range(20)}).sample_batches(4, shuffle=True)
            return dx.Loader(pipe.cycle() if endless else pipe, num_workers=workers)

    def train(folder, checkpoint=None):
        length = {"max_steps": 15} if endless else {"num_train_epochs": 3}
        options = {"save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, **length, **options)
        Trainer(model := Recording(), arguments).train(checkpoint)
        return model

    whole = train("whole")
    assert len(whole.seen) == 15 and whole.seen[:5] != whole.seen[5:10]
    for step in (2, 5, 8):
        resumed = train("resumed", str(tmp_path / f"whole/checkpoint-{step}"))
        assert resumed.seen == whole.seen[step:] and resumed.weight == whole.weight


def test_trainer_evaluates_a_loader(tmp_path):
    class Trainer(transformers.Trainer):
        def get_eval_dataloader(self, dataset=None):
            return dx.Loader(dx.Table.from_arrow({"ids": range(10)}), 4)

    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    Trainer(model := Recording(), arguments).evaluate()
    assert model.seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
