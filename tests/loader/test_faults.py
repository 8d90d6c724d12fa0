"""Transport, failures, and what is left behind."""

import collections
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import datapipes_ext as dx
from datapipes_ext.device import transport

from ..reference import assert_same
from ..test_containers import build
from .ranks import as_rank

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
Pair = collections.namedtuple("Pair", "first second")


def loader_of(function, count=50, **options):
    return dx.Loader(dx.as_datapipe(range(count)).map(function), num_workers=2, **options)


def resources():
    gc.collect()
    time.sleep(0.2)  # the threads of multiprocessing's queues end on their own
    descriptors = len(os.listdir("/proc/self/fd"))
    return (
        descriptors,
        threading.active_count(),
        multiprocessing.active_children(),
        set(os.listdir("/dev/shm")),
    )


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_batch_travels_as_one_buffer(size):
    twice = torch.rand(size)
    batch = build() | {
        "pair": Pair(twice, [twice, "text", None]),
        "transposed": torch.rand(2, 3).T,
        "learned": torch.ones(1, requires_grad=True),
        "sparse": torch.eye(2).to_sparse(),
    }
    parcel = transport.pack(batch)
    assert isinstance(parcel.buffer, bytearray) == (size == 1) and len(parcel.skeleton) < 3000
    (arrived,) = loader_of(lambda _: batch, 1)
    assert_same(arrived, batch)
    assert arrived["pair"].first is arrived["pair"].second[0]
    assert arrived["learned"].requires_grad and arrived["transposed"].stride() == (1, 3)


@pytest.mark.parametrize(("count", "size"), [(1000, 1), (300, 2000)])
def test_batches_that_are_kept_do_not_exhaust_file_descriptors(count, size):
    before = resources()[0]
    kept = list(
        loader_of(lambda step: [torch.full((size,), float(step)) for _ in range(100)], count)
    )
    assert [batch[-1][0].item() for batch in kept] == list(range(count))
    assert resources()[0] < before + 100


def fail(step):
    try:
        return {0: 0, 1: 1}[step]
    except KeyError as error:
        raise ValueError("bad sample") from error


def test_an_exception_arrives_with_its_cause():
    arrived = []
    with pytest.raises(ValueError, match=r"(?s)KeyError: 2.*bad sample"):
        arrived.extend(loader_of(fail, persistent_workers=True))
    assert arrived == [0, 1] and not multiprocessing.active_children()


def test_a_batch_that_cannot_be_pickled_raises():
    with pytest.raises(TypeError, match="pickle"):
        list(loader_of(lambda _: threading.Lock()))


def test_a_killed_worker_raises():
    with pytest.raises(RuntimeError, match=r"killed|exited unexpectedly"):
        list(loader_of(lambda step: step == 5 and os.kill(os.getpid(), signal.SIGKILL)))
    assert not multiprocessing.active_children()


def test_an_early_break_leaves_nothing_behind():
    loader = loader_of(lambda _: torch.ones(1 << 20))
    list(loader)
    before = resources()
    for _ in range(5):
        for batch in loader:
            del batch
            break
        assert not multiprocessing.active_children()
    after = resources()
    assert after[0] <= before[0] and after[1] <= before[1] and after[3] <= before[3]


INTERRUPTED = """
import multiprocessing, time, torch, datapipes_ext as dx
def slow(step):
    time.sleep(0.05)
    return torch.ones(1 << 20)
loader = dx.Loader(dx.as_datapipe(range(10_000)).map(slow), num_workers=2)
try:
    for batch in loader:
        print("running", flush=True)
except KeyboardInterrupt:
    print("children:", len(multiprocessing.active_children()))
"""


def interrupted(script):
    process = subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", script],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    return process


def test_ctrl_c_leaves_no_process_behind():
    process = interrupted(INTERRUPTED)
    assert process.communicate(timeout=60)[0].splitlines()[-1] == "children: 0"
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_keeping_labels_does_not_keep_the_images():
    def labels(loader):
        return [batch["label"] for batch in loader]

    loader = loader_of(lambda step: {"image": torch.ones(1 << 20), "label": torch.tensor(step)})
    labels(loader)
    before, kept = resources()[0], labels(loader)
    assert resources()[0] <= before and torch.stack(kept).tolist() == list(range(50))


def test_a_loader_made_before_its_ranks_start():
    def rank(number, results):
        with as_rank(number, 2):
            batches = iter(loader)
            first = next(batches)
            barrier.wait()
            results.put([first, *batches])

    loader = loader_of(abs, persistent_workers=True)
    assert list(loader) == list(range(50))
    context = multiprocessing.get_context("fork")
    results, barrier = context.SimpleQueue(), context.Barrier(2)
    ranks = [context.Process(target=rank, args=(number, results)) for number in (0, 1)]
    for process in ranks:
        process.start()
    assert sorted(results.get() + results.get()) == list(range(50))
    for process in ranks:
        process.join()
        assert process.exitcode == 0
    paused = iter(loader)
    assert next(paused) == 0
    copy = pickle.loads(pickle.dumps(loader))
    assert list(copy) == list(range(50)) and list(paused) == list(range(1, 50))


class Coded(Exception):
    """Torch would rebuild this from the worker's message, which its `str` cannot show."""

    def __str__(self):
        return f"code {self.args[0]:d}"


class Local(Coded):
    def __reduce__(self):
        raise TypeError("cannot be pickled")


@pytest.mark.parametrize("kind", [Coded, Local])
def test_an_exception_whose_str_is_particular_keeps_its_type_and_message(kind):
    def fail(_):
        raise kind(7)

    batches = iter(loader_of(fail))
    with pytest.raises(kind) as caught:
        next(batches)
    assert "code 7" in repr(caught.value.args) + "".join(getattr(caught.value, "__notes__", ()))
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)


def test_a_forked_rank_forgets_the_workers_of_its_parent():
    def rank():
        inherited = id(loader._workers._batches)
        assert list(loader) == list(range(50))
        torch._C._set_worker_pids(inherited, (1,))  # which raises if that id is still taken

    loader = loader_of(abs, persistent_workers=True)
    list(loader)
    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    process.join()
    assert process.exitcode == 0


def test_a_worker_does_not_collect_its_parents_garbage():
    class Cyclic:
        def __del__(self):
            freed.append(os.getpid())

    def collect(_):
        gc.collect()
        return freed

    freed, garbage = [], Cyclic()
    garbage.itself = garbage
    gc.disable()
    try:
        del garbage
        assert list(loader_of(collect, 2)) == [[], []]
    finally:
        gc.enable()
    assert collect(None) == [os.getpid()]


PERSISTENT = """
import time, torch, datapipes_ext as dx
pipe = dx.as_datapipe(range(30)).map(lambda _: torch.ones(1 << 20))
loader = dx.Loader(pipe, num_workers=2, persistent_workers=True)
try:
    for step, batch in enumerate(loader):
        if step == 1:  # so both workers have started
            print("running", flush=True)
            time.sleep(60)
except KeyboardInterrupt:
    print(len(list(loader)))
left_in_mid_epoch = [iter(loader), iter(dx.Loader(pipe, num_workers=2))]
for batches in left_in_mid_epoch:
    next(batches)
"""


def test_persistent_workers_outlive_ctrl_c_and_exit_in_silence():
    process = interrupted(PERSISTENT)
    assert process.communicate(timeout=60) == ("30\n", "")
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
