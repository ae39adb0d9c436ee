"""Runs each test that is marked `ranks(n)` in n real processes, joined by gloo over loopback.

The processes are forked once, after everything is imported, and then serve test after test.
"""

import datetime
import functools
import gc
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("parallel")
torch.set_num_threads(1)

with warnings.catch_warnings():  # torch's own use of torch.jit
    warnings.filterwarnings("ignore", "`torch.jit", DeprecationWarning)
    import torch.distributed.optim

LIMIT = 400  # seconds for one test, on a machine that may be very busy
GRACE = 5  # how long the other ranks get once one has failed, as they may be waiting for it
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

OWN_WARNINGS = [
    "`load_state_dict` is deprecated",
    "Please use DTensor instead and we are deprecating ShardedTensor",
    r"FSDP.state_dict_type\(\) and .* are being deprecated",
    "`_get_pg_default_device` will be deprecated",
    "Multiple backends are registered with this ProcessGroup",
    ".*`NO_SHARD` sharding strategy is deprecated",
    "DTensor random operators may not have complete support on cpu",
]

_pools = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(n): run the test on each of n ranks")
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in wanted}
    _run_on(marker.args[0], pyfuncitem, functools.partial(pyfuncitem.obj, **arguments))
    return True


@pytest.fixture
def on_ranks(request):
    """For a test that needs more than one number of ranks: `on_ranks(n, function, *arguments)`."""
    return lambda size, *call: _run_on(size, request.node, functools.partial(*call))


def _run_on(size, item, call):
    if size not in _pools:
        _pools[size] = Pool(size)
    marked = [x for mark in item.iter_markers("filterwarnings") for x in mark.args]
    if failures := _pools[size].run(call, [x.removeprefix("ignore:") for x in marked]):
        _pools.pop(size).close()
        pytest.fail("\n".join(failures), pytrace=False)


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()


class Pool:
    def __init__(self, size):
        context = multiprocessing.get_context("fork")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, self._folder.name, theirs
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
                self._processes[-1].start()
            theirs.close()

    def run(self, call, ignored):
        for pipe in self._pipes:
            pipe.send((call, ignored))
        waiting, failures, deadline = list(self._pipes), [], time.monotonic() + LIMIT
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                if failure := _reply(pipe):
                    failures.append(f"Rank {self._pipes.index(pipe)}: {failure}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        return failures + [f"Rank {self._pipes.index(pipe)} did not finish." for pipe in waiting]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _reply(pipe):
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return "the process died."


def _serve(rank, size, folder, pipe):
    gc.freeze()  # or each collection would walk, and so copy, all that the parent imported
    if hasattr(os, "SCHED_BATCH"):
        # gloo's polling thread may preempt one whose lock it needs, and spin for a whole time
        # slice. Threads of this policy do not preempt, which makes a collective 4 times as fast.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    store, limit = dist.FileStore(f"{folder}/store", size), datetime.timedelta(seconds=LIMIT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    while True:
        call, ignored = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                for message in [*OWN_WARNINGS, *ignored]:
                    warnings.filterwarnings("ignore", message)
                call()
            dist.barrier()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
