"""Hand a planner's chunks to an executor, and store and gather what comes back."""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from jaxirl.runtime.chunks import Planner
from jaxirl.runtime.executors import Cluster, Executor, Threads
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs


class Store(Protocol):
    def load(self, job: int) -> Iterator[tuple[Indices, Outputs]]: ...
    def save(self, job: int, indices: Indices, outputs: Outputs) -> None: ...


def run(jobs: Sequence[Job], runtime: Runtime, store: Store | None = None) -> list[Outputs]:
    """Every job's outputs, stacked in the order of its cells. `store` keeps each chunk as it ends."""
    planner = Planner(jobs, runtime, store is not None)
    for number in range(len(jobs)):
        for chunk in store.load(number) if store else ():
            planner.add(number, *chunk)
    with ExitStack() as stack:
        left = planner.left()
        executor: Executor = Cluster(jobs, runtime) if runtime.client else Threads(jobs, runtime, left, stack)
        advance = progress_bar(runtime, sum(job.size for job in jobs), left, stack)
        pending = planner.chunks(lambda: len(executor.lanes()))
        finished: queue.SimpleQueue[tuple[int, Indices, Any]] = queue.SimpleQueue()
        running: dict[Any, Any] = {}  # each busy lane's future
        stack.callback(lambda: [future.cancel() for future in running.values()])

        def hand_out() -> None:
            for lane, chunk in zip([lane for lane in executor.lanes() if lane not in running], pending, strict=False):
                running[lane] = executor.submit(*chunk, lane)
                running[lane].add_done_callback(lambda _, tag=(*chunk, lane): finished.put(tag))

        hand_out()
        while running:
            number, indices, lane = finished.get()
            outputs, seconds = running.pop(lane).result()
            planner.timed(number, len(indices), seconds)
            hand_out()
            if store:
                store.save(number, indices, outputs)
            planner.add(number, indices, outputs)
            advance(len(indices))
    return planner.outputs


def progress_bar(runtime: Runtime, total: int, left: int, stack: ExitStack, unit: str = "cell") -> Callable[[int], Any]:
    if not runtime.progress:
        return lambda count: None
    from tqdm import tqdm

    return stack.enter_context(tqdm(total=total, initial=total - left, unit=unit, leave=False, mininterval=0.5)).update
