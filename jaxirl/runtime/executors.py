"""Where chunks run: in the caller's thread, on a pool of threads, or on Dask's workers."""

import functools
import importlib
import pickle
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol

import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's: load it before the controller looks for it)
from threadpoolctl import ThreadpoolController

from jaxirl.errors import InputError
from jaxirl.identity import code_version
from jaxirl.limits import require_memory
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs, free_memory, run_chunk

_SMALL_BYTES = 1 << 26
_THREAD_NAME = "jaxirl"


class Executor(Protocol):
    def lanes(self) -> Sequence[Hashable]:
        """Each holds one chunk at a time. A cluster's come and go."""

    def submit(self, job: int, indices: Indices, lane: Any) -> Any:
        """A future of the chunk's outputs and seconds."""


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, _THREAD_NAME)


class Threads:
    def __init__(self, jobs: Sequence[Job], runtime: Runtime, cells: int, stack: ExitStack) -> None:
        # A tiny job saves the hand-over. A method that calls a driver itself would wait for its own pool.
        self.inline = cells == 1 or threading.current_thread().name.startswith(_THREAD_NAME)
        self.jobs, self.runtime, self.devices = jobs, runtime, runtime.lanes()[: 1 if self.inline else max(cells, 1)]
        needed = max(job.io_bytes + job.work_bytes for job in jobs)
        if needed > _SMALL_BYTES:
            free = free_memory(self.devices[0])
            require_memory("one cell of this problem", needed, free)
            self.devices = self.devices[: free // needed] if self.devices[0].platform == "cpu" else self.devices
        if len(self.devices) > 1 or needed < _SMALL_BYTES:  # BLAS threads only slow small factorisations down
            stack.enter_context(_blas().limit(limits=1, user_api="blas"))

    def lanes(self) -> range:
        return range(len(self.devices))

    def submit(self, job: int, indices: Indices, lane: int) -> Future[tuple[Outputs, float]]:
        work = functools.partial(run_chunk, self.jobs[job], indices, self.runtime, self.devices[lane])
        if not self.inline:
            return _pool(len(self.devices)).submit(work)
        done: Future[tuple[Outputs, float]] = Future()
        done.set_result(work())
        return done


class Cluster:
    def __init__(self, jobs: Sequence[Job], runtime: Runtime) -> None:
        self.jobs, self.client, self.remote = jobs, runtime.client, replace(runtime, client=None, workers=1)
        self.sent: dict[int, Any] = {}
        self.counted, self.known = 0, list[Any]()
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

    def submit(self, job: int, indices: Indices, lane: Any) -> Any:
        import cloudpickle

        if job not in self.sent:  # as a task, unlike scattered data, a job is rebuilt when the worker that held it dies
            self.sent[job] = self.call(pickle.dumps(pickle.loads), cloudpickle.dumps(self.jobs[job]))
        # Left to itself, Dask would keep a job's chunks on the worker that first held the job.
        where = {"workers": [lane[0]], "allow_other_workers": True} if lane else {}
        return self.call(pickle.dumps(_run_remotely), self.sent[job], indices, self.remote, **where)


def _run_remotely(job: Job, indices: Indices, runtime: Runtime) -> tuple[Outputs, float]:
    with _blas().limit(limits=1, user_api="blas"):
        return run_chunk(job, indices, runtime)
