"""Which cells run together next, and the outputs so far."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxirl.limits import require_memory
from jaxirl.runtime.executors import Executor
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Runtime

CHUNK_SECONDS = 2.0  # the most work that an interruption costs a thread
_CHUNK_BYTES = 1 << 21  # outputs this small are still in cache when they are gathered
_REMOTE_BYTES = 1 << 25
_WINDOW_CHUNKS = 8


class Planner:
    """A CPU's chunks are sized by their measured speed, and a GPU's by its memory."""

    def __init__(self, jobs: Sequence[Job], runtime: Runtime, stored: bool) -> None:
        self.jobs, self.runtime, self.stored = jobs, runtime, stored
        self.outputs: list[Outputs] = [{} for _ in jobs]
        self.done = [np.zeros(job.size, bool) for job in jobs]
        self.sizes = [job.first_chunk for job in jobs]

    def left(self) -> int:
        return sum(len(done) - int(np.count_nonzero(done)) for done in self.done)

    def add(self, number: int, indices: Indices, outputs: Outputs) -> None:
        """The one copy that outputs take on the way from a program to the result."""
        kept, size = self.outputs[number], self.jobs[number].size
        if not kept:
            require_memory("the result", sum(x[:1].nbytes for x in outputs.values()) * size)
            kept |= {name: np.empty((size, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        for name, values in kept.items():
            values[indices] = outputs[name]
        self.done[number][indices] = True

    def timed(self, number: int, cells: int, seconds: float) -> None:
        self.sizes[number] = max(1, int(cells * min(16, CHUNK_SECONDS / max(seconds, 1e-9))))

    def chunks(self, executor: Executor) -> Iterator[tuple[int, Indices]]:
        runtime, left = self.runtime, self.left()
        total = left
        for number, job in enumerate(self.jobs):
            waiting = np.flatnonzero(~self.done[number])
            if len(waiting) and (chunking := executor.chunking(number)):
                for run in _runs(job, waiting, chunking.spans_environments):
                    yield from ((number, indices) for indices in _by_cost(job, run, chunking.width))
                continue
            if job.together:
                yield from ((number, indices) for indices in self._whole_calls(job.together, waiting))
                continue
            while len(waiting):
                # Chunks shrink towards the end, so that the lanes finish together.
                lanes = len(executor.lanes())
                size = min(self.sizes[number], left if lanes == 1 else -(-max(left, total // 4) // (2 * lanes)))
                if not (self.stored or runtime.client):
                    size = min(size, 1 + _CHUNK_BYTES // job.io_bytes)
                size = min(size, runtime.chunk_size or size)
                indices, waiting = waiting[:size], waiting[size:]
                left -= len(indices)
                yield number, indices

    def _whole_calls(self, job: Job, waiting: Indices) -> Iterator[Indices]:
        """The cells that share a call are the same whatever the chunks and workers."""
        calls = [part for run in _runs(job, waiting) for part in _by_cost(job, run, job.columns)]
        room = (_REMOTE_BYTES if self.runtime.client else _CHUNK_BYTES) // job.io_bytes
        count = max(min(room, self.runtime.chunk_size or room) // job.columns, 1)
        return (np.concatenate(calls[first : first + count]) for first in range(0, len(calls), count))


def _runs(job: Job, waiting: Indices, whole: bool = False) -> list[Indices]:
    """Split where the environment changes."""
    if whole or len(job.shared) == 1:
        return [waiting]
    return np.split(waiting, np.flatnonzero(np.diff(job.owners(waiting))) + 1)


def _by_cost(job: Job, waiting: Indices, width: int) -> Iterator[Indices]:
    """Under `vmap` the quick wait for the slow, so like goes with like; but only nearby, where cells share data."""
    for first in range(0, len(waiting), _WINDOW_CHUNKS * width):
        window = waiting[first : first + _WINDOW_CHUNKS * width]
        if job.cost and len(window) > width:
            window = window[np.argsort(job.cost(window), kind="stable")]
        yield from np.split(window, range(width, len(window), width))
