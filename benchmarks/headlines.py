"""The cases that the benchmark page shows."""

from typing import NamedTuple


class Row(NamedTuple):
    label: str
    suite: str
    case: str
    usual: str | None = None  # the peer that most people use; the fastest peer is shown beside it
    chart: str | None = None  # its label in the README's chart, if it is in there


# These peers do less than the job, so they are not ways to do it.
FLOORS = {"cloning the output", "decoding alone", "one table"}

_HUGGING_FACE, _TRL = "Hugging Face's collator", "TRL's pack_dataset alone"
_PACKED = "an epoch from Arrow to model inputs, batches of"
_TOKENS, _MEGATRON = "20,000 shuffled rows from", "a Megatron-style loop"
_WORDS = "30 columns of lists of up to 12 words"
_TABLE = "32,768 rows, 8 list columns, batches of"

SECTIONS = {
    "Collating one batch": [
        Row(
            "12 tokenized rows of 5-40 tokens, with masks and labels",
            "records",
            "12 records of 3 token fields of 5-40",
            _HUGGING_FACE,
            "12 short tokenized rows",
        ),
        Row(
            "256 such rows of 50-512 tokens",
            "records",
            "256 records of 3 token fields of 50-512",
            _HUGGING_FACE,
            "256 long tokenized rows",
        ),
        Row("8 lists of 1-10 ints", "lists", "8 rows of 1-10, ints", "pad_sequence"),
        Row("1,024 lists of 10-512 ints", "lists", "1,024 rows of 10-512, ints", "pad_sequence"),
        Row(
            "32 real documents of sentences of words of bytes",
            "lists",
            "32 NER documents, 4 levels",
            None,
            "text nested 4 levels deep",
        ),
        Row(
            "400 tensors of 1-40 ints",
            "arrays",
            "400 short tensors",
            "pad_sequence",
            "400 short tensors",
        ),
        Row(
            "32 spectrograms of 200-1,600 frames",
            "arrays",
            "32 spectrograms of 200-1,600 by 80",
            "pad_sequence",
        ),
        Row(
            "4,096 Arrow lists of 100-400 ints",
            "arrays",
            "Arrow, 4,096 rows of 100-400",
            "jagged to_padded_tensor",
        ),
        Row(
            "12 pairs of a small image and a label",
            "records",
            "12 pairs of a small image and a label",
            "default_collate",
            "12 images of one size",
        ),
        Row(
            "`to_multi_embedding`, 512 rows of 24 vectors",
            "embedding",
            "512 by 24: build from rows",
            "np.array for each column",
        ),
    ],
    "Packing documents into rows of 2,048 tokens": [
        Row(
            "planning a million documents",
            "sequences",
            "plan a million documents, with the first batch",
        ),
        Row(
            "an epoch of 9 million tokens, 4 rows a batch",
            "sequences",
            f"{_PACKED} 4, through Loader",
            _TRL,
        ),
        Row(
            "the same, 32 rows a batch",
            "sequences",
            f"{_PACKED} 32",
            _TRL,
            "a packed epoch, 32 rows a batch",
        ),
        Row(
            "`JoinSequences` on 16 Python rows",
            "sequences",
            "JoinSequences as a collate_fn, 16 Python rows",
            "DataCollatorWithFlattening",
        ),
    ],
    "Pre-training from token files, where the peers give no labels or boundaries": [
        Row(
            "20,000 shuffled rows of 2,048 tokens, 8 rows a batch",
            "corpora",
            f"{_TOKENS} Megatron's files, 8 by 2,048",
            _MEGATRON,
        ),
        Row(
            "the same, 32 rows a batch",
            "corpora",
            f"{_TOKENS} Megatron's files, 32 by 2,048",
            _MEGATRON,
            "token files, 32 rows a batch",
        ),
        Row(
            "a mix of two sources, 8 rows a batch",
            "corpora",
            f"{_TOKENS} a mix of two sources, 8 by 2,048",
            _MEGATRON,
        ),
    ],
    "From text to ids, for recommenders": [
        Row(
            "30 columns of lists of words, hashed, in batches of 1,024",
            "features",
            f"{_WORDS}, hashed, batches of 1,024",
            None,
            "hashing lists of words",
        ),
        Row(
            "the same, through a vocabulary of 50,000",
            "features",
            f"{_WORDS}, a vocabulary of 50,000, batches of 1,024",
        ),
        Row(
            "150 id columns to keyed jagged, in batches of 128",
            "features",
            "150 id columns to keyed jagged, batches of 128",
        ),
        Row("one request of 30 fields, as Python rows", "features", "one request of 30 fields"),
    ],
    "An epoch of padded batches, with no workers": [
        Row(
            "20,000 Python rows, in shuffled batches of 64",
            "pipelines",
            "Loader",
            "DataLoader and NumPy",
            "an epoch of Python rows",
        ),
        Row(
            "an Arrow table of 8 list columns, in shuffled batches of 32", "tables", f"{_TABLE} 32"
        ),
        Row(
            "the same, in batches of 1,024",
            "tables",
            f"{_TABLE} 1,024",
            "datasets and pad_sequence",
            "an epoch of an Arrow table",
        ),
        Row(
            "a table of 150 list columns, in batches of 128",
            "tables",
            "32,768 rows, 150 list columns, batches of 128",
        ),
        Row(
            "Parquet of 132 columns, in batches of 512",
            "parquet",
            "120 scalar and 12 list columns, batches of 512, Loader",
            None,
            "an epoch of wide Parquet",
        ),
        Row(
            "a `.map` of each row, in batches of 16, with our collation on both sides",
            "loading",
            "no workers, batches of 16, a map of rows, then batch",
            "DataLoader",
        ),
    ],
    "Other work": [
        Row(
            "200 batches of 50 small fields, out of a worker",
            "workers",
            "200 batches of 50 small fields",
            "DataLoader",
        ),
        Row(
            "the mean of each of 1,000 `Ragged` rows",
            "ragged",
            "mean, 1,000 rows of 1-40",
            "Awkward",
        ),
    ],
    "Training on the CPU, with the model's time": [
        Row(
            "a recommender on 8 list columns",
            "training",
            "a recommender on 8 list columns, batches of 256",
            "DataLoader, datasets and pad_sequence",
        ),
        Row(
            "a TorchRec model, from 30 columns of text in Parquet",
            "features",
            "training a TorchRec model from 30 columns of text in Parquet",
        ),
        Row(
            "a two-layer Llama",
            "training",
            "a two-layer Llama, batches of 8",
            "DataLoader and DataCollatorForSeq2Seq",
        ),
    ],
}
