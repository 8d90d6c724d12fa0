"""The rules of the look-ahead, against a simulated device."""

import inspect
import threading

import pytest
import torch

from datapipes_ext.device import lookahead
from datapipes_ext.device.target import Target

from .simulation import SimulatedCuda

TARGET = Target("cpu", None, {})
STEPS = 20
LARGE = 20_000


def check_rules(look_ahead):
    cuda = SimulatedCuda()
    reused = cuda.pinned_buffer(8 * LARGE).view(torch.int64)
    cuda.pinned.add(reused.data_ptr())

    class OwnTo:
        def __init__(self, step):
            self.x = torch.tensor([step])

        def to(self, device):
            self.x = cuda.upload(self.x, TARGET)
            kept.append(self.x)

    def batches():
        for step in range(STEPS):
            batch = {"small": [torch.tensor([step]) for _ in range(10)]}
            if step < 4:
                batch["pinned"] = reused.fill_(step)
            if step == 4:
                batch["own"] = OwnTo(step)
            yield batch

    sums, kept, expected = [], [], []
    home, consumer = cuda.current_stream(), cuda.new_stream()
    moved = look_ahead(batches(), TARGET, 2, cuda)
    for step, batch in enumerate(moved):
        tensors = [*batch["small"], batch.get("pinned"), batch["own"].x if step == 4 else None]
        for tensor in tensors:
            if tensor is not None:
                cuda.launch_sum(tensor, sums)
                expected.append(step * len(tensor))
        if step == 0:
            home.run()
            cuda.adopt_thread(consumer)  # from here on, not the stream that iteration began on
    consumer.run()
    assert sums == expected
    assert cuda.uploads == STEPS + 4 + 1
    assert cuda.most_allocated <= 12


def test_every_batch_arrives_whole_in_bounded_memory():
    check_rules(lookahead.look_ahead)


@pytest.mark.parametrize(
    "line",
    [
        "stream.wait_event(item.copied)",
        "cuda.keep_for(stream, allocation)",
        "copied.synchronize()",
        "permit.synchronize()",
        "home.record_event().synchronize()",
    ],
)
def test_the_check_fails_without_any_one_wait(line):
    source = inspect.getsource(lookahead.look_ahead)
    assert source.count(line) == 1
    namespace = dict(vars(lookahead))
    exec(source.replace(line, "pass"), namespace)
    with pytest.raises(AssertionError):
        check_rules(namespace["look_ahead"])


def look_ahead(batches, cuda=None):
    return lookahead.look_ahead(batches, TARGET, 2, cuda or SimulatedCuda())


def threads():
    return [thread for thread in threading.enumerate() if "look-ahead" in thread.name]


def test_earlier_batches_arrive_before_an_exception():
    arrived = []
    with pytest.raises(ZeroDivisionError):
        arrived.extend(look_ahead(6 // step for step in (3, 2, 0, 1)))
    assert arrived == [2, 3]
    assert not threads()


def test_an_exception_in_iter():
    class Broken:
        def __iter__(self):
            raise OSError("no such file")

    with pytest.raises(OSError, match="no such file"):
        next(look_ahead(Broken()))
    assert not threads()


def test_a_consumer_that_stops_early_leaves_nothing_behind():
    pulled, cuda = [], SimulatedCuda()
    for _ in look_ahead((pulled.append(step) or torch.ones(1) for step in range(100)), cuda):
        break
    assert not threads()
    assert len(pulled) <= 3


def test_upstream_runs_in_the_consumers_grad_mode():
    with torch.no_grad():
        assert list(look_ahead(torch.is_grad_enabled() for _ in range(2))) == [False, False]


def test_an_upstream_that_reuses_its_batch():
    def batches(batch={"x": torch.zeros(1)}):  # noqa: B006, B008
        for step in range(5):
            batch["step"] = step
            batch["x"].fill_(step)
            yield batch

    cuda = SimulatedCuda()
    arrived = list(look_ahead(batches(), cuda))
    cuda.default.run()
    assert [(batch["step"], batch["x"].item()) for batch in arrived] == [(s, s) for s in range(5)]
