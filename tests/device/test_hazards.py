"""What a GPU shows only now and then, the simulator shows every time."""

import collections.abc
import random
import threading
import time
import types

import pytest
import torch
from torch.utils import _pytree as pytree

import datapipes_ext as dx
from datapipes_ext.device import lookahead
from datapipes_ext.device.target import Target
from datapipes_ext.device.transfer import Bundle

from . import simulation
from .simulation import SimulatedCuda

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a real GPU")

STEPS = 12
THREADED = 200_000  # so many int64 are gathered on the helper thread


def look_ahead(batches, prefetch=2, device="cuda"):
    return lookahead.move_batches(batches, Target(device, None, {}), prefetch)


def threads():
    return [thread for thread in threading.enumerate() if "look-ahead" in thread.name]


class OwnTo:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        return OwnTo(self.x.to(device, non_blocking=non_blocking))


class Registered:
    def __init__(self, x):
        self.x = x * 1  # reads the values


pytree.register_pytree_node(Registered, lambda r: ([r.x], None), lambda xs, _: Registered(*xs))


class ReadOnly(collections.abc.Mapping):
    def __init__(self, items):
        self.x = items["x"] * 1

    def __getitem__(self, key):
        return {"x": self.x}[key]

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1


def train(make, *, size=1, pinned=False, switch_stream=False, prefetch=2):
    """Sum each batch of a source that reuses its memory, without waiting until the end."""
    reused = torch.zeros(size, dtype=torch.int64, pin_memory=pinned)
    batches = ([make(reused.fill_(step)), torch.tensor([1])] for step in range(STEPS))
    moved, sums = look_ahead(batches, prefetch), []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    torch.cuda.set_sync_debug_mode("error")
    for step in range(STEPS):
        with torch.cuda.stream(streams[switch_stream and step > 0]):
            item, one = next(moved)
            sums.append(getattr(item, "x", item).sum() * one)
    torch.cuda.set_sync_debug_mode("default")
    assert next(moved, None) is None
    del item, one
    for stream in streams:
        stream.synchronize()
    assert [total.item() for total in sums] == [step * size for step in range(STEPS)]


def same(x):
    return x


def among_many(x):
    return types.SimpleNamespace(x=x, alike=[x + 1 for _ in range(8)])


PINNED = {"pinned": True}
# Each loop, and the fault that follows if a call is left out.
LOOPS = {
    "small": (same, {}, "wait_event", simulation.UNFINISHED),
    "bundled": (among_many, {}, "record_stream", simulation.REUSED),
    "bundled and pinned": (among_many, PINNED, "wait_event", simulation.UNFINISHED),
    "large": (same, {"size": THREADED}, "record_stream", simulation.REUSED),
    "huge": (same, {"size": 1 << 19}, "wait_event", simulation.UNFINISHED),
    "pinned": (same, PINNED, "Event.synchronize", simulation.OVERWRITTEN),
    "own to": (OwnTo, PINNED, "Event.synchronize", simulation.OVERWRITTEN),
    "unflatten": (Registered, {}, "wait_event", simulation.UNFINISHED),
    "constructor": (lambda x: ReadOnly({"x": x}), {}, "wait_event", simulation.UNFINISHED),
    "made on the GPU": (
        lambda x: torch.full((1,), x.item(), device="cuda"),
        {"switch_stream": True},
        "record_stream",
        simulation.REUSED,
    ),
}


@pytest.mark.parametrize("prefetch", [1, 2, 5])
@pytest.mark.parametrize("loop", LOOPS)
def test_every_batch_arrives_whole_in_bounded_memory(simulated_gpu, loop, prefetch):
    make, options, _, _ = LOOPS[loop]
    train(make, prefetch=prefetch, **options)
    copies_per_batch = simulated_gpu.uploads / STEPS
    assert simulated_gpu.most_copying / copies_per_batch <= prefetch + max(prefetch, 2) + 1


@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_that_is_left_out_is_noticed(loop):
    make, options, call, fault = LOOPS[loop]
    with SimulatedCuda() as simulator:
        simulator.ignored.add(call)
        train(make, **options)
    assert fault in simulator.faults


def test_memory_is_unbounded_if_the_host_never_waits():
    with SimulatedCuda() as simulator:
        simulator.ignored.add("Event.synchronize")
        train(among_many)
    assert simulator.most_copying == STEPS


def test_a_plain_batch_does_not_wait_for_the_copies_after_it(simulated_gpu):
    moved = look_ahead({"x": dx.pack_nested([[step]])} for step in range(5))
    next(moved)
    side, consumer = lookahead.copy_stream(0), torch.cuda.current_stream()
    assert simulated_gpu.uploads == 6
    assert 0 < consumer.clock[side] <= side.clock[side] / 3


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_blocking_move_has_ended_when_it_returns(simulated_gpu, count, non_blocking):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        dx.to_device([torch.ones(2) for _ in range(count)], "cuda", non_blocking=non_blocking)
    assert side.is_idle() != non_blocking


def test_epochs_and_pipes_share_one_pool_of_memory(simulated_gpu):
    for _ in range(3):
        list(look_ahead([torch.ones(1)]))
    assert len(simulated_gpu.pools) == 1


@pytest.mark.parametrize("ignored", [None, "device"])
@pytest.mark.parametrize(
    "move",
    [
        lambda: dx.to_device([torch.ones(1) for _ in range(8)], "cuda:1"),
        lambda: dx.pad_nested([[1]], device="cuda:1"),
        lambda: list(look_ahead([torch.ones(THREADED * 2)] * 4, device="cuda:1")),
    ],
)
def test_no_context_is_made_on_another_gpu(move, ignored):
    with SimulatedCuda() as simulator:
        simulator.ignored.add(ignored)
        move()
    assert (0 in simulator.contexts) == bool(ignored)


def test_indices_that_are_not_pinned_would_make_the_host_wait(simulated_gpu):
    ragged = dx.to_device(dx.pack_nested([[1], [2, 3]]), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    assert ragged[[1, 0]].values.is_cuda
    simulated_gpu.ignored.add("pin_memory")
    with pytest.raises(RuntimeError, match="synchronizing"):
        ragged[[1, 0]]


def test_the_simulator_notices_other_threads():
    with SimulatedCuda() as simulator:
        stream = torch.cuda.current_stream()
        thread = threading.Thread(target=stream.record_event)
        thread.start(), thread.join()
    assert simulator.faults == {simulation.OTHER_THREAD}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_large_batches_are_gathered_during_the_step(simulated_gpu, monkeypatch, mode):
    gather, writers = Bundle.gather, []

    def slow_gather(bundle):
        time.sleep(0.005)
        writers.append(threading.current_thread())
        gather(bundle)

    monkeypatch.setattr(Bundle, "gather", slow_gather)
    with mode():
        train(same, size=THREADED)
    assert len(writers) == STEPS and threading.current_thread() not in writers
    assert not threads()


@pytest.mark.parametrize("move", [lambda b: dx.to_device(b, "cuda"), lambda b: [*look_ahead([b])]])
def test_small_tensors_share_a_copy_and_a_large_one_has_its_own(simulated_gpu, move):
    move([torch.ones(size) for size in (*range(50), 1 << 20)])
    assert simulated_gpu.uploads == 2


def test_the_source_runs_on_the_calling_thread_in_its_modes(simulated_gpu):
    def batches():
        for _ in range(4):
            yield torch.ones(THREADED * 2), threading.get_ident(), torch.is_grad_enabled()

    with torch.no_grad():
        seen = {batch[1:] for batch in look_ahead(batches())}
    assert seen == {(threading.get_ident(), False)}


def test_a_loader_leaves_the_generators_of_the_training_loop_alone(simulated_gpu):
    def run(device):
        pipe = dx.as_datapipe(range(8)).sample_batches(1)
        pipe = pipe.map(lambda _: torch.rand(1) + random.random())
        torch.manual_seed(0), random.seed(0)
        return [
            (batch.item(), torch.rand(1).item(), random.random())
            for batch in dx.Loader(pipe, device=device)
        ]

    assert run("cuda") == run(None)


@pytest.mark.parametrize("size", [1, THREADED * 2])
def test_earlier_batches_arrive_before_an_exception(simulated_gpu, size):
    arrived = []
    with pytest.raises(ZeroDivisionError):
        for batch in look_ahead(torch.full((size,), 6 // step) for step in (6, 3, 2, 0, 1)):
            arrived.append(batch[0].item())  # noqa: PERF401
    assert arrived == [1, 2, 3]
    assert not threads()


def test_an_exception_in_iter(simulated_gpu):
    class Broken:
        def __iter__(self):
            raise OSError("no such file")

    with pytest.raises(OSError, match="no such file"):
        next(look_ahead(Broken()))


@pytest.mark.parametrize("prefetch", [1, 2, 4])
def test_a_consumer_that_stops_early_leaves_nothing_behind(simulated_gpu, prefetch):
    pulled = []
    batches = (pulled.append(step) or torch.ones(THREADED * 2) for step in range(100))
    for step, _ in enumerate(look_ahead(batches, prefetch)):
        assert len(pulled) == step + 1 + prefetch
        if step == 3:
            break
    assert not threads()


@pytest.mark.parametrize("size", [1, THREADED * 2])
def test_a_source_that_reuses_its_batch(simulated_gpu, size):
    def batches():
        batch = {"x": torch.zeros(size)}
        for step in range(5):
            batch["step"] = step
            batch["x"].fill_(step)
            yield batch

    arrived = [(batch["step"], batch["x"][-1].item()) for batch in list(look_ahead(batches()))]
    assert arrived == [(step, step) for step in range(5)]
