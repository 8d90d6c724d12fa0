"""What only a real GPU can show. Run with `make gpu`."""

import contextlib
import io
import threading

import pytest
import torch

import datapipes_ext as dx

from ..reference import assert_same
from ..test_containers import build

pytestmark = pytest.mark.cuda


def mixed_batch():
    return build() | {
        "small": [torch.rand(3), torch.arange(5), torch.tensor(True), torch.rand(0, 2)],
        "strided": torch.rand(4, 6).T[::2],
        "image": torch.rand(2, 3, 8, 8).contiguous(memory_format=torch.channels_last),
        "large": torch.rand(2 << 20),
        "pinned": torch.rand(1 << 16).pin_memory(),
    }


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("index", range(max(torch.cuda.device_count(), 1)))
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_there_and_back(index, dtype):
    batch, device = mixed_batch(), torch.device("cuda", index)
    for moved in (
        dx.to_device(batch, device, dtype),
        *dx.as_datapipe([batch]).to_device(device, dtype),
    ):
        assert moved["small"][0].device == moved["large"].device == moved["ragged"].device == device
        for key in ("strided", "image"):
            assert moved[key].stride() == batch[key].to(device).stride()
        assert_same(
            dx.to_device(moved, "cpu", non_blocking=True), dx.to_device(batch, "cpu", dtype)
        )
        file = io.BytesIO()
        torch.save(moved["small"], file)
        assert file.tell() < 4000


def test_on_a_side_stream_each_tensor_has_an_allocation_for_record_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        moved = dx.to_device([torch.ones(2), torch.ones(3)], "cuda", non_blocking=True)
    assert all(tensor.untyped_storage().resizable() for tensor in moved)


def test_gradients_flow_back_to_the_host():
    row = torch.ones(2, requires_grad=True)
    (padded,) = dx.as_datapipe([[row, row[:1]]]).pack_nested().to_device("cuda").pad_nested()
    padded.sum().backward()
    assert row.grad.tolist() == [2, 1]


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_consumer_sees_every_batch_whole_in_bounded_memory(own_stream):
    steps = 3000
    source = dx.as_datapipe(range(steps)).map(
        lambda step: [torch.full((size,), step) for size in (1, 50, 100_000)]
    )
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.current_stream()):
        sums = torch.zeros(steps, dtype=torch.int64, device="cuda")
        reserved = torch.cuda.memory_reserved()
        for step, batch in enumerate(source.to_device("cuda")):
            torch.cuda._sleep(1_000_000)
            sums[step] = sum(tensor.sum() for tensor in batch)
        assert sums.tolist() == [100_051 * step for step in range(steps)]
    assert torch.cuda.memory_reserved() - reserved < 64 << 20


def test_the_pipeline_never_synchronises():
    rows = [
        {"ids": [[row] * (row % 5)] * (row % 3), "a": [0.5, row], "b": 1.0} for row in range(64)
    ]
    packed = (
        dx.as_datapipe(rows).batch(8).to_multi_embedding(["a", "b"], into="table").pack_nested()
    )
    options = {"mask": True, "max_length": (None, 3), "side": "left"}
    expected, results = list(packed.pad_nested(**options)), []
    pipe = packed.to_device("cuda").pad_nested(**options)
    list(pipe)  # compiles the kernel
    with no_synchronising():
        for batch in pipe:
            batch["table"][[1, 0], [1, 0]][1:, "a"], batch["ids"].unpad()[[0, 0]]
            results.append(batch)
    assert_same(dx.to_device(results, "cpu"), expected)


def test_lists_of_cuda_tensors():
    rows = [torch.rand(size, 3 + size % 2) for size in (2, 0, 5)]
    on_gpu = [row.cuda() for row in rows]
    assert_same(dx.pad_nested(on_gpu, -1, mask=True).cpu(), dx.pad_nested(rows, -1, mask=True))
    assert dx.pad_nested([rows[0], on_gpu[2]], device="cuda").is_cuda


def test_more_than_2_to_the_31_cells():
    count = 2**21 + 1
    values = (torch.arange(count, device="cuda") % 251).to(torch.uint8)
    padded = dx.pad_nested(
        dx.Ragged(values, [torch.arange(count + 1)]), 255, length=1024, side="left"
    )
    assert padded.numel() > 2**31
    assert torch.equal(padded[:, -1], values) and padded[-1000:, :-1].eq(255).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_moves_and_pads_and_stops_early(workers):
    pytest.importorskip("pyarrow"), pytest.importorskip("torchdata")
    pipe = dx.Table.from_rows({"x": [row] * (row % 7)} for row in range(200)).sample_batches(8)
    loader = dx.Loader(pipe, num_workers=workers, device="cuda", on_device=dx.PadNested())
    first = next(iter(loader))
    assert not [thread for thread in threading.enumerate() if "look-ahead" in thread.name]
    loader.load_state_dict(loader.state_dict())
    assert_same(dx.to_device([first, *loader], "cpu"), list(pipe.pad_nested()))


def test_cuda_in_a_forked_worker_is_explained():
    torch.cuda.init()
    pipe = dx.as_datapipe([torch.ones(1)]).to_device("cuda")
    with pytest.raises(RuntimeError, match="main process"):
        list(torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="fork"))
