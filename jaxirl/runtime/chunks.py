"""Which cells run together next, and the outputs so far."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxirl.limits import require_memory
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs, call_width

CHUNK_SECONDS = 2.0  # the most work that an interruption costs a thread
_CHUNK_BYTES = 1 << 21  # outputs this small are still in cache when they are gathered


class Planner:
    """A CPU's chunks are sized by their measured speed, and a GPU's by its memory."""

    def __init__(self, jobs: Sequence[Job], runtime: Runtime, stored: bool) -> None:
        self.jobs, self.runtime, self.stored = jobs, runtime, stored
        self.outputs: list[Outputs] = [{} for _ in jobs]
        self.done = [np.zeros(job.size, bool) for job in jobs]
        self.sizes = [job.first_chunk for job in jobs]

    def left(self) -> int:
        return sum(int(np.count_nonzero(~done)) for done in self.done)

    def add(self, number: int, indices: Indices, outputs: Outputs) -> None:
        kept, size = self.outputs[number], self.jobs[number].size
        if not kept:
            require_memory("the result", sum(x[:1].nbytes for x in outputs.values()) * size)
            kept |= {name: np.empty((size, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        for name, values in kept.items():
            values[indices] = outputs[name]
        self.done[number][indices] = True

    def timed(self, number: int, cells: int, seconds: float) -> None:
        self.sizes[number] = max(1, int(cells * min(16, CHUNK_SECONDS / max(seconds, 1e-9))))

    def chunks(self, count_lanes: Callable[[], int]) -> Iterator[tuple[int, Indices]]:
        runtime, left, total = self.runtime, self.left(), self.left()
        device = runtime.devices()[0] if runtime.client is None else None
        vectorised = device is not None and runtime.vectorised(device)
        for number, job in enumerate(self.jobs):
            waiting = np.flatnonzero(~self.done[number])
            if job.cost and (vectorised or runtime.batching == "vmap"):  # the slow wait for the slow
                waiting = waiting[np.argsort(job.cost(waiting), kind="stable")]
            while len(waiting):
                # Chunks shrink towards the end, so that the lanes finish together.
                lanes = count_lanes()
                share = left if lanes == 1 else -(-max(left, total // 4) // (2 * lanes))
                size = call_width(job, runtime, device) if vectorised else min(self.sizes[number], share)
                if not (vectorised or self.stored or runtime.client):
                    size = min(size, 1 + _CHUNK_BYTES // job.io_bytes)
                size = min(size, runtime.chunk_size or size)
                indices, waiting = waiting[:size], waiting[size:]
                left -= len(indices)
                yield number, indices
