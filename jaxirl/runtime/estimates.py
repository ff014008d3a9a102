"""How long some jobs would take, from a sample of their cells on the devices that would run them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from jaxirl.runtime.calls import Caller
from jaxirl.runtime.executors import executor_for
from jaxirl.runtime.jobs import Job
from jaxirl.runtime.options import Runtime


def estimate(jobs: Sequence[Job], runtime: Runtime) -> tuple[float, int]:
    """The seconds, and the bytes of working memory."""
    seconds, memory, samples = 0.0, 0, {}
    with ExitStack() as stack:
        executor = executor_for(jobs, runtime, sum(job.size for job in jobs), stack)
        for number, job in enumerate(jobs):
            if (key := (job.kernel, job.work_bytes)) not in samples:
                samples[key] = executor.submit(number, executor.lanes()[0], _sample).result()
                seconds += samples[key][0]
            _, per_cell, width = samples[key]
            at_once = executor.calls_at_once(width is not None)
            seconds += per_cell * job.size / at_once
            memory = max(memory, at_once * (width or 1) * (job.io_bytes + job.work_bytes))
    return seconds, memory


def _sample(caller: Caller) -> tuple[float, float, int | None]:
    """The seconds to compile and for one cell, and the width of a call under `vmap`."""
    size, began, chunking = caller.job.size, time.perf_counter(), caller.chunking()
    caller(np.zeros(1, np.int64))
    compiling, width = time.perf_counter() - began, chunking.width if chunking else None
    # Ever longer runs of neighbouring cells, which share their data as they do in the real run.
    rng, spent, timed, count = np.random.default_rng(0), 0.0, 0, width or 1
    while spent < 1 and timed < size:
        spent += caller((rng.integers(size) + np.arange(count)) % size)[1]
        timed, count = timed + count, 2 * count
    return compiling, spent / (min(timed, size) if chunking else timed), width
