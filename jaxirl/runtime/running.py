"""Hand a planner's chunks to an executor, and store and gather what comes back."""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from jaxirl.runtime.calls import Caller
from jaxirl.runtime.chunks import Planner
from jaxirl.runtime.executors import executor_for
from jaxirl.runtime.jobs import Indices, Job, Outputs, Part, joined
from jaxirl.runtime.options import Runtime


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
        executor = executor_for(jobs, runtime, left, stack)
        advance = progress_bar(runtime, sum(job.size for job in jobs), left, stack)
        pending = planner.chunks(executor)
        finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        running: dict[Any, Any] = {}  # each busy lane's future
        stack.callback(lambda: [future.cancel() for future in running.values()])

        def hand_out() -> None:
            idle = [lane for lane in executor.lanes() if lane not in running]
            for lane, (number, indices) in zip(idle, pending, strict=False):
                running[lane] = executor.submit(number, lane, Caller.__call__, indices)
                running[lane].add_done_callback(lambda _, tag=(number, lane): finished.put(tag))

        def gather(number: int, parts: list[Part]) -> None:
            if store:
                indices, outputs = zip(*parts, strict=True)
                store.save(number, np.concatenate(indices), joined(outputs))
            for part in parts:
                planner.add(number, *part)
                advance(len(part[0]))
            parts.clear()  # large outputs go before the next are made

        hand_out()
        while running:
            number, lane = finished.get()
            parts, seconds = running.pop(lane).result()
            planner.timed(number, sum(len(indices) for indices, _ in parts), seconds)
            if running:  # else this thread may be the one that computes, and a checkpoint should not wait for that
                hand_out()
            gather(number, parts)
            hand_out()
    return planner.outputs


def progress_bar(runtime: Runtime, total: int, left: int, stack: ExitStack, unit: str = "cell") -> Callable[[int], Any]:
    if not runtime.progress:
        return lambda count: None
    from tqdm import tqdm

    return stack.enter_context(tqdm(total=total, initial=total - left, unit=unit, leave=False, mininterval=0.5)).update
