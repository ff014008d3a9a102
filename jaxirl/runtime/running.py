"""Cut jobs into chunks, hand them to threads or Dask workers, and gather what comes back."""

import functools
import importlib
import pickle
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's: load it before the controller looks for it)
from threadpoolctl import ThreadpoolController

from jaxirl.errors import InputError
from jaxirl.identity import code_version
from jaxirl.limits import require_memory
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs, call_width, free_memory, run_chunk

CHUNK_SECONDS = 2.0  # the most work that an interruption costs a thread
_SMALL_BYTES = 1 << 26
_CHUNK_BYTES = 1 << 21  # outputs this small are still in cache when they are gathered

Submit = Callable[[int, Indices, Any], Any]  # a job's number, its cells and a lane, to a future
Lanes = Callable[[], Sequence[Any]]  # each holds one chunk at a time; a cluster's come and go


class Store(Protocol):
    def load(self, job: int) -> Iterator[tuple[Indices, Outputs]]: ...
    def save(self, job: int, indices: Indices, outputs: Outputs) -> None: ...


class _Gathering:
    """One job's outputs so far, and the cells that are still to be handed out."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.outputs: Outputs = {}
        self.done = np.zeros(job.size, bool)
        self.waiting: Indices = np.empty(0, np.int64)
        self.chunk = job.first_chunk

    def add(self, indices: Indices, outputs: Outputs) -> None:
        if not self.outputs:
            require_memory("the result", sum(x[:1].nbytes for x in outputs.values()) * self.job.size)
            self.outputs = {name: np.empty((self.job.size, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        for name, kept in self.outputs.items():
            kept[indices] = outputs[name]
        self.done[indices] = True

    def take(self, count: int) -> Indices:
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return taken


def run(jobs: Sequence[Job], runtime: Runtime, store: Store | None = None) -> list[Outputs]:
    """Every job's outputs, stacked in the order of its cells. `store` keeps each chunk as it ends."""
    gatherings = [_Gathering(job) for job in jobs]
    device = runtime.devices()[0] if runtime.client is None else None
    vectorised = device is not None and runtime.vectorised(device)
    for number, gathering in enumerate(gatherings):
        for indices, outputs in store.load(number) if store else ():
            gathering.add(indices, outputs)
        gathering.waiting = np.flatnonzero(~gathering.done)
        if gathering.job.cost and (vectorised or runtime.batching == "vmap"):  # the slow wait for the slow
            gathering.waiting = gathering.waiting[np.argsort(gathering.job.cost(gathering.waiting), kind="stable")]
    total = sum(len(gathering.waiting) for gathering in gatherings)

    with ExitStack() as stack:
        submit, lanes = _on_dask(jobs, runtime) if runtime.client else _on_threads(jobs, runtime, total, stack)
        advance = progress_bar(runtime, sum(job.size for job in jobs), total, stack)
        finished: queue.SimpleQueue[tuple[int, Indices, Any]] = queue.SimpleQueue()
        running: dict[Any, Any] = {}  # each busy lane's future
        stack.callback(lambda: [future.cancel() for future in running.values()])

        def chunks() -> Iterator[tuple[int, Indices]]:
            left = total
            for number, gathering in enumerate(gatherings):
                while len(gathering.waiting):
                    # Chunks shrink towards the end, so that the lanes finish together.
                    n_lanes = len(lanes())
                    share = left if n_lanes == 1 else -(-max(left, total // 4) // (2 * n_lanes))
                    size = call_width(gathering.job, runtime, device) if vectorised else min(gathering.chunk, share)
                    if not (vectorised or store or runtime.client):
                        size = min(size, 1 + _CHUNK_BYTES // gathering.job.io_bytes)
                    indices = gathering.take(min(size, runtime.chunk_size or size))
                    left -= len(indices)
                    yield number, indices

        def hand_out(pending: Iterator[tuple[int, Indices]]) -> None:
            for lane, chunk in zip([lane for lane in lanes() if lane not in running], pending, strict=False):
                running[lane] = submit(*chunk, lane)
                running[lane].add_done_callback(lambda _, tag=(*chunk, lane): finished.put(tag))

        hand_out(pending := chunks())
        while running:
            number, indices, lane = finished.get()
            outputs, seconds = running.pop(lane).result()
            gathering = gatherings[number]
            gathering.chunk = max(1, int(len(indices) * min(16, CHUNK_SECONDS / max(seconds, 1e-9))))
            hand_out(pending)
            if store:
                store.save(number, indices, outputs)
            gathering.add(indices, outputs)
            advance(len(indices))
    return [gathering.outputs for gathering in gatherings]


def progress_bar(runtime: Runtime, total: int, left: int, stack: ExitStack, unit: str = "cell") -> Callable[[int], Any]:
    if not runtime.progress:
        return lambda count: None
    from tqdm import tqdm

    return stack.enter_context(tqdm(total=total, initial=total - left, unit=unit, leave=False, mininterval=0.5)).update


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "jaxirl")


class _Done:
    """A chunk that ran in the caller's thread, which saves a tiny job the hand-over."""

    def __init__(self, value: tuple[Outputs, float]) -> None:
        self.result, self.cancel = lambda: value, lambda: None

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        callback(self)


def _on_threads(jobs: Sequence[Job], runtime: Runtime, total: int, stack: ExitStack) -> tuple[Submit, Lanes]:
    lanes = runtime.lanes()[: max(total, 1)]
    needed = max(job.io_bytes + job.work_bytes for job in jobs)
    if needed > _SMALL_BYTES:
        free = free_memory(lanes[0])
        require_memory("one cell of this problem", needed, free)
        lanes = lanes[: free // needed] if lanes[0].platform == "cpu" else lanes
    if len(lanes) > 1 or needed < _SMALL_BYTES:  # BLAS threads only slow small factorisations down
        stack.enter_context(_blas().limit(limits=1, user_api="blas"))
    if total == 1:
        return lambda job, indices, lane: _Done(run_chunk(jobs[job], indices, runtime, lanes[0])), lambda: range(1)
    pool = _pool(len(lanes))

    def submit(job: int, indices: Indices, lane: int) -> Any:
        return pool.submit(run_chunk, jobs[job], indices, runtime, lanes[lane])

    return submit, lambda: range(len(lanes))


def _on_dask(jobs: Sequence[Job], runtime: Runtime) -> tuple[Submit, Lanes]:
    import cloudpickle

    client, remote = runtime.client, replace(runtime, client=None, workers=1)

    ours = code_version()

    def checked(function: bytes, *arguments: Any) -> Any:
        """Sent by value, and unpickles nothing before it has checked, so that it runs beside any jaxirl."""
        try:
            theirs = importlib.import_module("jaxirl.identity").code_version()
        except ImportError:
            theirs = "an older one"
        if theirs != ours:
            raise InputError(f"a Dask worker has another jaxirl, {theirs}, than this process, {ours}; install the same")
        return pickle.loads(function)(*arguments)

    @functools.cache
    def sent(job: int) -> Any:
        # As a task, unlike scattered data, a job is rebuilt when the worker that held it dies.
        return client.submit(checked, pickle.dumps(pickle.loads), cloudpickle.dumps(jobs[job]), pure=False)

    def submit(job: int, indices: Indices, lane: Any) -> Any:
        # Left to itself, Dask would keep a job's chunks on the worker that first held the job.
        where = {"workers": [lane[0]], "allow_other_workers": True} if lane else {}
        return client.submit(checked, pickle.dumps(_run_remotely), sent(job), indices, remote, pure=False, **where)

    @functools.lru_cache(maxsize=1)
    def lanes_at(second: int) -> Sequence[Any]:
        """Two for each thread, so that one chunk runs while the next is on its way. With no workers, one waits."""
        return [(worker, lane) for worker, threads in client.nthreads().items() for lane in range(2 * threads)] or [
            None
        ]

    return submit, lambda: lanes_at(int(time.monotonic()))


def _run_remotely(job: Job, indices: Indices, runtime: Runtime) -> tuple[Outputs, float]:
    with _blas().limit(limits=1, user_api="blas"):
        return run_chunk(job, indices, runtime)
