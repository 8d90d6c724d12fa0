"""What users do on a GPU. `make gpu` runs this on a real one; elsewhere the simulator stands in."""

import contextlib
import io
import os
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import datapipes_ext as dx

from ..containers.test_ragged_operations import OPERATIONS
from ..reference import assert_same
from ..test_containers import build
from .test_layout import DTYPES, tensors

pytestmark = pytest.mark.usefixtures("gpu")
IS_REAL = torch.cuda.device_count() > 0


def mixed_batch():
    return build() | {
        "small": [torch.rand(3), torch.arange(5), torch.tensor(True), torch.rand(0, 2)],
        "alike": [torch.rand(size, 4) for size in (4, 0, 8, 3, 4) * 2],
        "strided": torch.rand(4, 6).T[::2],
        "image": torch.rand(2, 3, 8, 8).contiguous(memory_format=torch.channels_last),
        "large": torch.rand(2 << 20),
        "large image": torch.rand(2, 256, 256, 3).permute(0, 3, 1, 2),
    }


def on_host(data):
    return dx.to_device(data, "cpu")


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("pinned", [False, True])
def test_there_and_back(dtype, pinned):
    batch = mixed_batch() | ({"pinned": torch.rand(1 << 16).pin_memory()} if pinned else {})
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        for moved in (
            dx.to_device(batch, device, dtype),
            *dx.as_datapipe([batch]).to_device(device, dtype),
        ):
            assert {moved[key].device for key in ("image", "large", "ragged")} == {device}
            assert {tensor.device for tensor in moved["small"]} == {device}
            for key in ("strided", "image", "large image"):
                assert moved[key].stride() == batch[key].to(device).stride()
            assert_same(
                dx.to_device(moved, "cpu", non_blocking=True), dx.to_device(batch, "cpu", dtype)
            )


@given(
    st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=8, max_size=24),
    st.sampled_from([(), (0,), (1,), (3,), (16,), (2, 4, 2)]),
    st.sampled_from(DTYPES),
    st.lists(tensors(), max_size=3),
    st.sampled_from([None, torch.float16]),
)
def test_many_small_tensors_arrive_as_by_tensor_to(rows, dense, dtype, others, cast):
    batch = others + [
        torch.randint(0, 100, (count, *dense)).to(dtype if first else torch.float32).conj()
        for count, first in rows
    ]
    expected = [each.to(cast if each.is_floating_point() else None, copy=True) for each in batch]
    for moved in (
        dx.to_device(batch, "cuda", cast),
        *dx.as_datapipe([batch]).to_device("cuda", cast),
    ):
        assert_same(on_host(moved), expected)
        for copy, original in zip(moved, expected, strict=True):
            assert copy.is_contiguous() == original.is_contiguous() and copy.data_ptr() % 16 == 0


def many_small():
    return [torch.ones(size, dtype=dtype) for size in range(10) for dtype in (float, int)]


@pytest.mark.cuda
def test_tensors_that_shared_a_copy_can_be_saved():
    file = io.BytesIO()
    torch.save(dx.to_device(many_small(), "cuda"), file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu"), many_small())


@pytest.mark.cuda
def test_editing_one_tensor_does_not_break_backward_through_another():
    inputs, labels, *_ = dx.to_device([torch.ones(2) for _ in range(10)], "cuda")
    weight = torch.ones(2, device="cuda", requires_grad=True)
    loss = (weight * inputs).sum()
    labels += 1
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


@pytest.mark.parametrize("count", [2, 20])
def test_record_stream_protects_a_batch_from_a_prefetcher_of_ones_own(count):
    side, sums = torch.cuda.Stream(), []
    for step in range(10):
        with torch.cuda.stream(side):
            batch = dx.to_device([torch.full((3,), step) for _ in range(count)], "cuda")
        torch.cuda._sleep(10_000_000)
        batch[-1].record_stream(torch.cuda.current_stream())
        sums.append(batch[-1].sum())
        del batch
    assert [total.item() for total in sums] == [3 * step for step in range(10)]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("count", "size"), [(1, 8), (20, 8), (1, 100_000), (3, 1 << 20)])
def test_a_source_may_reuse_its_memory(count, size, pinned):
    reused = [torch.zeros(size, pin_memory=pinned) for _ in range(count)]
    steps = range(200 if IS_REAL else 4)
    source = dx.as_datapipe(steps).map(lambda step: [each.fill_(step) for each in reused])
    ends = [torch.stack(batch).aminmax() for batch in source.to_device("cuda")]
    assert [[end.item() for end in pair] for pair in ends] == [[step, step] for step in steps]


def test_gradients_flow_back_to_the_host():
    row = torch.ones(2, requires_grad=True)
    (padded,) = dx.as_datapipe([[row, row[:1]]]).pack_nested().to_device("cuda").pad_nested()
    padded.sum().backward()
    assert row.grad.tolist() == [2, 1]


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("largest", [100_000, 200_000])
def test_a_slow_consumer_sees_every_batch_whole_in_bounded_memory(own_stream, largest):
    steps = 1000 if IS_REAL else 10
    source = dx.as_datapipe(range(steps)).map(
        lambda step: [torch.full((size,), step) for size in (1, *[5] * 10, largest)]
    )
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.current_stream()):
        sums = torch.zeros(steps, dtype=torch.int64, device="cuda")
        reserved = torch.cuda.memory_reserved()
        for step, batch in enumerate(source.to_device("cuda")):
            torch.cuda._sleep(1_000_000)
            sums[step] = sum(tensor.sum() for tensor in batch)
        assert sums.tolist() == [(largest + 51) * step for step in range(steps)]
    assert torch.cuda.memory_reserved() - reserved < 64 << 20


@pytest.mark.cuda
def test_later_epochs_reserve_no_more_memory():
    pipe, reserved = dx.as_datapipe([torch.ones(8 << 20)] * 8).to_device("cuda"), []
    for _ in range(12):
        assert all(batch.sum().item() for batch in pipe)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[1] < 128 << 20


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
    assert_same(on_host(results), expected)


RAGGED_OPERATIONS = OPERATIONS | {
    "logic": lambda r: (r > 1) & ~(r == 3) | (r < 0),
    "rows": lambda r: r[[1, 0, 1]][1:],
    "indices": lambda r: (r.row_ids(), r.positions(), r.lengths()),
    "a value for each row": lambda r: r * r.lengths(),
    "cat of rows": lambda r: dx.Ragged.cat([r, r]),
    "pad": lambda r: dx.pad_nested(r[:, -2:], mask=True, fill_null=-1),
}


@pytest.mark.parametrize("name", RAGGED_OPERATIONS)
@pytest.mark.parametrize("nulls", [None, [False, True, False, False, False, False]])
def test_ragged_operations_never_synchronise(name, nulls):
    offsets = [torch.tensor([0, 2, 3]), torch.tensor([0, 2, 3, 6])]
    nested = dx.Ragged(torch.arange(6.0), offsets, nulls and torch.tensor(nulls))
    operation = RAGGED_OPERATIONS[name]
    for ragged in (nested, nested.merge(0)):
        moved = dx.to_device(ragged, "cuda")
        with no_synchronising():
            result = operation(moved)
        actual, expected = (pytree.tree_leaves(r) for r in (on_host(result), operation(ragged)))
        torch.testing.assert_close(actual, expected)


def test_filtering_within_rows():
    moved = dx.to_device(dx.pack_nested([[1, 5, 2], [], [7]]), "cuda")
    kept = moved[moved > 1]  # this has to wait, to learn the new lengths
    with no_synchronising():
        padded = dx.pad_nested(kept)
    assert padded.tolist() == [[5, 2], [0, 0], [7, 0]]


@pytest.mark.parametrize(
    "options",
    [
        {"attention": "positions"},
        {"attention": "mask", "length": 12, "extra": ["weight", "score"]},
        {"attention": "bidirectional", "first_position": 2},
    ],
)
def test_joining_sequences_never_synchronises(options):
    rows = [
        {"input_ids": ids, "loss_mask": [i % 2 for i in ids], "weight": ids, "score": 0.5}
        for ids in ([5, 6, 7], [], [8], [9, 10, 11, 12])
    ]
    packed = dx.pack_nested(rows)
    moved = dx.to_device(packed, "cuda")
    with no_synchronising():
        joined = dx.join_sequences(moved, **options)
    assert all(value.is_cuda for value in joined.values() if torch.is_tensor(value))
    assert_same(on_host(joined), dx.join_sequences(packed, **options))


@pytest.mark.parametrize("style", [list, iter])
def test_the_state_of_a_pipe_counts_the_batches_handed_out(style):
    def build():
        rows = dx.as_datapipe(style([[row] * (row % 3) for row in range(20)]))
        return dx.Loader(rows.batch(2).pack_nested().to_device("cuda").map(dx.pad_nested))

    saving, resumed = build(), build()
    with no_synchronising():
        batches = iter(saving)
        next(batches), next(batches)
        resumed.load_state_dict(saving.state_dict())
        rests = [list(batches), list(resumed)]
    assert len(rests[0]) == 8
    assert_same(*on_host(rests))


def test_joining_packed_rows_after_the_look_ahead():
    table = dx.Table.from_rows({"input_ids": [row] * (1 + row % 7)} for row in range(40))
    packed = table.pack_sequences(16, 2)
    with no_synchronising():
        joined = [
            dx.join_sequences(batch, attention="positions")
            for batch in dx.Loader(packed, device="cuda")
        ]
    assert_same(
        on_host(joined), [dx.join_sequences(batch, attention="positions") for batch in packed]
    )


def test_lists_of_cuda_tensors():
    rows = [torch.rand(size, 3 + size % 2) for size in (2, 0, 5)]
    on_gpu = [row.cuda() for row in rows]
    assert_same(dx.pad_nested(on_gpu, -1, mask=True).cpu(), dx.pad_nested(rows, -1, mask=True))
    assert dx.pad_nested([rows[0], on_gpu[2]], device="cuda").is_cuda


@pytest.mark.cuda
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
    pipe = dx.Table.from_rows({"x": [row] * (row % 7)} for row in range(80)).sample_batches(8)
    loader = dx.Loader(pipe, num_workers=workers, device="cuda", on_device=dx.PadNested())
    first = next(iter(loader))
    assert not [thread for thread in threading.enumerate() if "look-ahead" in thread.name]
    loader.load_state_dict(loader.state_dict())
    assert_same(on_host([first, *loader]), list(pipe.pad_nested()))


@pytest.mark.cuda
def test_a_graph_can_be_captured_in_every_step():
    source = dx.as_datapipe(range(1, 12)).map(lambda step: torch.full((step << 20,), step))
    given = torch.zeros(1, dtype=torch.int64, device="cuda")
    for step, batch in enumerate(source.to_device("cuda"), 1):
        given.copy_(batch[-1:])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = given * 2
        graph.replay()
        assert doubled.item() == 2 * step


@pytest.mark.cuda
def test_training_under_reduce_overhead():
    step = torch.compile(lambda x: (x * 2).sum(), mode="reduce-overhead")
    batches = dx.as_datapipe(range(8)).map(lambda at: [torch.full((1 << 19,), at), torch.ones(1)])
    sums = [step(x).item() for x, _ in batches.to_device("cuda")]
    assert sums == [at << 20 for at in range(8)]


def run_fresh(code, **environment):
    code = f"import torch, datapipes_ext as dx\n{code}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


@pytest.mark.cuda
def test_the_cuda_malloc_async_allocator():
    run_fresh(
        "batch = [*torch.ones(8, 1), torch.ones(1, requires_grad=True)]\n"
        "batches = iter(dx.as_datapipe([batch] * 4).to_device('cuda'))\n"
        "assert sum(map(sum, next(batches))) == 9\n"
        "with torch.cuda.stream(torch.cuda.Stream()):\n"
        "    assert all(sum(map(sum, batch)) == 9 for batch in batches)",
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_is_made_on_the_first_gpu():
    run_fresh(
        "dx.pad_nested([[1]], device='cuda:1'), dx.to_device([*torch.ones(9, 1)], 'cuda:1')\n"
        "list(dx.as_datapipe([torch.ones(1 << 20)] * 4).to_device('cuda:1'))\n"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )


@pytest.mark.cuda
def test_cuda_in_a_forked_worker_is_explained():
    torch.cuda.init()
    pipe = dx.as_datapipe([torch.ones(1)]).to_device("cuda")
    with pytest.raises(RuntimeError, match="main process"):
        list(torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.cuda
def test_a_batch_that_is_cyclic_garbage_when_workers_are_forked():
    # Freeing the batch calls CUDA, so a forked worker must never collect it.
    run_fresh(
        "import gc\n"
        "gc.disable()\n"
        "def collect(batch):\n"
        "    gc.collect()\n"
        "    return torch.tensor(batch)\n"
        "pipe = dx.as_datapipe(range(8)).batch(2).map(collect)\n"
        "for epoch in range(2):\n"
        "    total = 0\n"
        "    for batch in dx.Loader(pipe, num_workers=2, device='cuda'):\n"
        "        total += batch.sum().item()\n"
        "        cycle = [batch]\n"
        "        cycle.append(cycle)\n"
        "    assert total == 28"
    )
