"""Where chunks run: in the caller's thread, on a pool of threads, or on Dask's workers."""

import functools
import importlib
import pickle
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's: load it before the controller looks for it)
from threadpoolctl import ThreadpoolController

from jaxirl.errors import InputError
from jaxirl.identity import code_version
from jaxirl.limits import cores, require_memory
from jaxirl.runtime.calls import Caller, Chunking, free_memory
from jaxirl.runtime.jobs import Job
from jaxirl.runtime.options import Runtime

_SMALL_BYTES = 1 << 26
_THREAD_NAME = "jaxirl"


class Executor(Protocol):
    def lanes(self) -> Sequence[Hashable]:
        """Each holds one chunk at a time. A cluster's come and go."""

    def submit(self, job: int, lane: Any, task: Callable[..., Any], *arguments: Any) -> Any:
        """A future of `task(caller, *arguments)`, with the job's `Caller` on that lane."""

    def chunking(self, job: int) -> Chunking | None:
        """As the device that will run the job has it."""

    def calls_at_once(self, vectorised: bool) -> int: ...


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """As the controller's `limit`, which takes a tenth of a small call's time to describe the libraries."""
    several = [(library, count) for library in _blas().lib_controllers if (count := library.num_threads) > 1]
    try:
        for library, _ in several:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in several:
            library.set_num_threads(count)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, _THREAD_NAME)


class _Done(NamedTuple):
    """A future that is finished from the start."""

    value: Any

    def result(self) -> Any:
        return self.value

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        callback(self)

    def cancel(self) -> None:
        pass


class Threads:
    def __init__(self, jobs: Sequence[Job], runtime: Runtime, cells: int, stack: ExitStack) -> None:
        # A method that calls a driver itself would wait for its own pool.
        nested = threading.current_thread().name.startswith(_THREAD_NAME)
        self.jobs, self.runtime, self.devices = jobs, runtime, runtime.lanes()[: 1 if nested else max(cells, 1)]
        needed = max(job.io_bytes + job.work_bytes for job in jobs)
        if needed > _SMALL_BYTES:
            free = free_memory(self.devices[0])
            require_memory("one cell of this problem", needed, free)
            self.devices = self.devices[: int(free // needed)] if self.devices[0].platform == "cpu" else self.devices
        if len(self.devices) > 1 or needed < _SMALL_BYTES:  # BLAS threads only slow small factorisations down
            stack.enter_context(one_blas_thread())

    def lanes(self) -> range:
        return range(len(self.devices))

    def _caller(self, job: int, lane: int) -> Caller:
        return Caller.of(self.jobs[job], self.runtime, self.devices[lane], self.calls_at_once(True))

    def submit(self, job: int, lane: int, task: Callable[..., Any], *arguments: Any) -> Any:
        if len(self.devices) == 1:
            return _Done(task(self._caller(job, lane), *arguments))
        return _pool(len(self.devices)).submit(task, self._caller(job, lane), *arguments)

    def chunking(self, job: int) -> Chunking | None:
        return self._caller(job, 0).chunking()

    def calls_at_once(self, vectorised: bool) -> int:
        return len(set(self.devices) if vectorised else self.devices)


class Cluster:
    def __init__(self, jobs: Sequence[Job], runtime: Runtime) -> None:
        self.jobs, self.client, self.remote = jobs, runtime.client, replace(runtime, client=None, workers=1)
        self.sent: dict[int, Any] = {}
        self.counted, self.known, self.vectorised = 0, list[Any](), runtime.batching != "map"
        ours = code_version()

        def checked(function: bytes, *arguments: Any) -> Any:
            """Sent by value, and unpickles nothing before it has checked, so that it runs beside any jaxirl."""
            try:
                theirs = importlib.import_module("jaxirl.identity").code_version()
            except ImportError:
                theirs = "an older one"
            if theirs != ours:
                raise InputError(f"a Dask worker has another jaxirl, {theirs}, than this process, {ours}")
            return pickle.loads(function)(*arguments)

        self.call = functools.partial(self.client.submit, checked, pure=False)

    def lanes(self) -> list[Any]:
        """Two for each thread, so that one chunk runs while the next is on its way. With no workers, one waits."""
        if self.counted != (second := int(time.monotonic())):
            threads = self.client.nthreads().items()
            self.counted, self.known = second, [(worker, lane) for worker, n in threads for lane in range(2 * n)]
        return self.known or [None]

    def submit(self, job: int, lane: Any, task: Callable[..., Any], *arguments: Any) -> Any:
        import cloudpickle

        if job not in self.sent:  # as a task, unlike scattered data, a job is rebuilt when the worker that held it dies
            self.sent[job] = self.call(pickle.dumps(pickle.loads), cloudpickle.dumps(self.jobs[job]))
        # Left to itself, Dask would keep a job's chunks on the worker that first held the job.
        where = {"workers": [lane[0]], "allow_other_workers": True} if lane else {}
        remotely = pickle.dumps(functools.partial(_remotely, task, self.remote, self.calls_at_once(True)))
        return self.call(remotely, self.sent[job], *arguments, **where)

    def chunking(self, job: int) -> Chunking | None:
        """Only a worker knows its device. Where that runs cells in turn, it does so for every job."""
        chunking = self.submit(job, None, Caller.chunking).result() if self.vectorised else None
        self.vectorised = chunking is not None
        return chunking

    def calls_at_once(self, vectorised: bool) -> int:
        lanes = self.lanes()
        return len({lane and lane[0] for lane in lanes}) if vectorised else max(len(lanes) // 2, 1)


def _remotely(task: Callable[..., Any], runtime: Runtime, workers: int, job: Job, *arguments: Any) -> Any:
    with one_blas_thread():
        return task(Caller.of(job, runtime, None, workers), *arguments)


def executor_for(jobs: Sequence[Job], runtime: Runtime, cells: int, stack: ExitStack) -> Executor:
    return Cluster(jobs, runtime) if runtime.client else Threads(jobs, runtime, cells, stack)


def spread(task: Callable[..., Any], shares: Callable[[int], list[tuple[Any, ...]]], runtime: Runtime) -> list[Any]:
    """Host work, as `task(*share)` for each of the `shares` into which so many cores or workers divide it."""
    if runtime.client:
        lanes = max(sum(runtime.client.nthreads().values()), 1)
        return list(runtime.client.gather([runtime.client.submit(task, *each, pure=False) for each in shares(lanes)]))
    listed = shares(1 if threading.current_thread().name.startswith(_THREAD_NAME) else runtime.workers or cores())
    return list(_pool(len(listed)).map(lambda each: task(*each), listed)) if len(listed) > 1 else [task(*listed[0])]
