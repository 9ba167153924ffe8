"""The worker processes: how they start, and that they end cleanly whatever happens."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddpsync import ArgumentError, Loader
from tests.helpers import child_environment, indices_of, refused, wait_until


def describe_worker(samples):
    info = get_worker_info()
    return samples, info.id, info.num_workers, len(info.dataset), torch.get_num_threads()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_take_turns_as_under_dataloader(method):
    options = {"num_workers": 2, "collate_fn": describe_worker}
    loader = Loader(range(5), multiprocessing_context=method, **options)
    assert list(loader) == list(DataLoader(range(5), **options))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


STUCK = """
import os, sys, time, ddpsync
def collate(samples):
    time.sleep(0 if samples[0] < 2 else 1000)
    return os.getpid()
if __name__ == "__main__":
    options = dict(num_workers=2, collate_fn=collate, multiprocessing_context=sys.argv[1])
    batches = iter(ddpsync.Loader(range(9), **options))
    print(next(batches), next(batches), flush=True)
    next(batches)
"""


@pytest.mark.parametrize(
    "method, how",
    [("fork", signal.SIGKILL), ("forkserver", signal.SIGKILL), ("fork", signal.SIGINT)],
)
def test_busy_workers_end_with_their_parent(tmp_path, method, how):
    (tmp_path / "stuck.py").write_text(STUCK)
    with subprocess.Popen(
        [sys.executable, tmp_path / "stuck.py", method],
        env=child_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        workers = list(map(int, parent.stdout.readline().split()))
        parent.send_signal(how)
        wait_until(lambda: parent.poll() is not None and all(map(is_gone, workers)))
    assert len(workers) == 2


class Dying:
    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 3:
            sys.exit(4) if self.how is None else os.kill(os.getpid(), self.how)
        return index


@pytest.mark.parametrize(
    "how, cause",
    [(signal.SIGKILL, "Killed"), (signal.SIGTERM, "Terminated"), (None, "exited with code 4")],
)
def test_a_dead_worker_is_an_error_at_its_batch_and_costs_no_other(how, cause):
    batches = iter(Loader(Dying(how), num_workers=2))
    assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
    with refused(f"worker 1 of rank 0 .*{cause}.* sample 3.*max_failures="):
        next(batches)
    assert indices_of(batches) == [4, 5, 6, 7]


class DyingStream(IterableDataset):
    def __iter__(self):
        return map(Dying(signal.SIGKILL).__getitem__, range(get_worker_info().id, 8, 2))


def test_a_streams_dead_worker_is_one_error_in_each_epoch():
    loader = Loader(DyingStream(), num_workers=2, persistent_workers=True)
    for _ in range(2):
        batches = iter(loader)
        assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
        with refused("worker 1 .* stream"):
            next(batches)
        assert indices_of(batches) == [4, 6]


def test_a_timeout_names_the_sample_and_keeps_its_batch():
    proceed = multiprocessing.Event()

    def collate(samples):
        return samples[0] if samples != [0] or proceed.wait() else None

    batches = iter(Loader(range(3), num_workers=1, collate_fn=collate, timeout=0.2))
    with refused(r"timed out after 0.2 seconds on rank 0.*\[0\]"):
        next(batches)
    proceed.set()
    time.sleep(1)
    assert list(batches) == [0, 1, 2]
    with pytest.raises(ArgumentError, match="needs workers"):
        list(Loader(range(3), timeout=1))


def test_an_error_in_worker_init_fn_arrives():
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        list(Loader(range(3), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def test_an_error_of_a_local_class_arrives():
    class Local(Exception):
        pass

    def collate(samples):
        raise Local("the cause")

    with pytest.raises(RuntimeError, match="Local: the cause"):
        list(Loader(range(3), num_workers=1, collate_fn=collate))


def test_tasks_and_results_may_be_larger_than_any_pipe():
    size = 300_000
    batches = list(Loader(range(5 * size), size, num_workers=2, collate_fn=list))
    assert batches == [list(range(start, start + size)) for start in range(0, 5 * size, size)]


def test_a_forked_child_that_drops_the_iterator_leaves_the_workers_alone():
    batches = [iter(Loader(range(50), num_workers=2, prefetch_factor=8))]
    next(batches[0])
    child = multiprocessing.get_context("fork").Process(target=batches.clear)
    child.start()
    child.join()
    assert indices_of(batches[0]) == list(range(1, 50))


def test_workers_outlive_a_sigterm_that_the_program_handles():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert indices_of(Loader(Dying(signal.SIGTERM), num_workers=2)) == list(range(8))
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_dead_worker_is_noticed_while_a_child_of_its_own_lives():
    reader, writer = os.pipe()

    def collate(samples):
        if os.fork() == 0:
            os.read(reader, 1)
        os._exit(3)

    with refused("exited with code 3"):
        next(iter(Loader([0], num_workers=1, collate_fn=collate)))
    os.write(writer, b"x"), os.close(reader), os.close(writer)


def test_an_interrupt_inside_next_never_gives_another_pass_wrong_batches(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    loader = Loader(range(9), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches), next(batches)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ddpsync.data.seat.SharedBatch", interrupt)
        list(batches)
    with refused("interrupted"):
        next(batches)
    del batches
    assert indices_of(loader) == list(range(9))


class Unopenable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_batch_that_cannot_be_opened_costs_only_itself():
    batches = iter(Loader([0, Unopenable()], None, num_workers=1, prefetch_next_epoch=True))
    assert next(batches) == 0
    with pytest.raises(ValueError, match="no number"):
        next(batches)
    assert list(batches) == []


def test_a_forked_child_starts_workers_of_its_own():
    loader = Loader(range(9), num_workers=1, persistent_workers=True)
    list(loader)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(indices_of(loader) != list(range(9)))
    )
    child.start()
    child.join()
    assert child.exitcode == 0 and indices_of(loader) == list(range(9))


class DyingOnce(IterableDataset):
    def __init__(self):
        self.has_died = torch.zeros(2).share_memory_()

    def __iter__(self):
        for number in range(get_worker_info().id, 1000, 2):
            if number == 3 and not self.has_died[0]:
                self.has_died[0] = 1
                os._exit(1)
            yield number


def test_a_stream_that_carries_on_gets_its_dead_worker_back_in_the_next_epoch():
    loader = Loader(DyingOnce(), num_workers=2, steps_per_epoch=4, check_data=False)
    with refused("worker 1"):
        list(loader)
    assert indices_of(loader) == [4, 5, 6, 7]
