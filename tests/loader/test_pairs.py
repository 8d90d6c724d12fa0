"""Zips whose sides could be shared out, split or shuffled differently."""

import pytest
from torch.utils.data.datapipes.iter import Concater, IterableWrapper, Zipper

import datapipes_ext as dx

from .pipes import ids, parquet
from .ranks import as_rank


def pairs_on_two_ranks(pipe):
    pairs = []
    for rank in range(2):
        with as_rank(rank, 2):
            pairs += dx.Loader(pipe, even=True)
    return pairs


def test_no_side_of_a_zip_inside_torchs_graph_is_split_alone():
    labels = IterableWrapper([[0, 1], [2, 3], [4, 5]]).sharding_filter()
    pipe = Zipper(dx.as_datapipe(range(6)).sample_batches(2), labels).shuffle()
    assert [left == right for left, right in pairs_on_two_ranks(pipe)] == [True] * 4


def test_parquet_behind_a_step_of_torchs_keeps_its_partner(tmp_path):
    left = dx.as_datapipe(Concater(dx.read_parquet(parquet(tmp_path, 8), 2)))
    pairs = pairs_on_two_ranks(left.zip(dx.as_datapipe(range(8)).batch(2)))
    assert [ids([left]) == right for left, right in pairs] == [True] * 4


def test_shuffled_parquet_with_other_options_has_another_order(tmp_path):
    def read(size, **options):
        return dx.read_parquet(parquet(tmp_path, 50), size, shuffle=True, **options)

    with pytest.raises(ValueError, match="do not belong"):
        read(4).zip(read(4, drop_last=True))
    with pytest.raises(ValueError, match="do not belong"):
        read(4).unbatch().zip(read(5).unbatch())
    assert len(read(4).zip(read(5))) == 10
