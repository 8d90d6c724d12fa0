import pandas as pd
import pytest
from torch.utils.data import DataLoader, Dataset, IterDataPipe, MapDataPipe
from torch.utils.data.graph import traverse_dps

import datapipes_ext as dx


class Faulty(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return [][0] if index == 4 else index


class Endless(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


class Untouchable(list):
    def __reduce_ex__(self, protocol):
        raise AssertionError("copied or pickled")


@pytest.mark.parametrize(
    ("source", "style"),
    [
        ([0, 1, 2], MapDataPipe),
        (range(3), MapDataPipe),
        (Endless(), MapDataPipe),
        (pd.Series([0, 1, 2], index=[2, 1, 0]), MapDataPipe),
        (DataLoader([0, 1, 2], None), IterDataPipe),
        ({0: 0, 1: 1, 2: 2}.values(), IterDataPipe),
    ],
)
def test_style_and_contents(source, style):
    pipe = dx.as_datapipe(source)
    assert isinstance(pipe, style)
    assert (len(pipe), list(pipe), list(pipe.batch(2))) == (3, [0, 1, 2], [[0, 1], [2]])


def test_an_index_error_in_a_dataset_never_shortens_a_batch():
    with pytest.raises(RuntimeError, match="row 4"):
        list(dx.as_datapipe(Faulty()).batch(3))


def test_the_data_is_never_copied():
    pipe = dx.as_datapipe(Untouchable([[1], [2]])).shuffle().batch(2).pad_nested()
    assert traverse_dps(pipe)
    assert [batch.sum() for batch in DataLoader(pipe, None)] == [3]


def test_a_spent_generator_does_not_pass_for_an_empty_epoch():
    pipe = dx.as_datapipe(row for row in range(2))
    assert list(pipe) == [0, 1]
    with pytest.raises(RuntimeError, match="only once"):
        list(pipe)


@pytest.mark.parametrize("source", ["data.parquet", {"a": [1]}, pd.DataFrame({"a": [1]}), 3])
def test_what_has_no_rows_is_refused(source):
    with pytest.raises(TypeError, match="as_datapipe needs"):
        dx.as_datapipe(source)
