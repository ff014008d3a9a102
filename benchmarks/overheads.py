"""What a call costs beside its arithmetic: the host's work, and compiling."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import jaxirl as ji
from benchmarks.processes import Row, probe
from jaxirl.benchmark.measure import timed
from jaxirl.drivers.sweeping import cells
from jaxirl.runtime import calls, programs

README_EXAMPLE = """
mdp = ji.envs.make("machine")
agent = ji.solve(mdp, discount=0.8, temperature=1.0)
ji.cross_validate(mdp, ji.envs.simulate(mdp, agent.policy, episodes=500, length=40))
"""
NEW_SIZES = """
for size in np.linspace(20, 200, 30).astype(int).tolist():
    ji.solve(ji.envs.make("garnet", states=size), discount={})
"""


def fixed_cost() -> Iterator[Row]:
    switch = ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    yield "solve on two states, ms", 1e3 * timed(lambda: ji.solve(switch, [0, 1], discount=0.5)), "0.24"


def own_dynamics() -> Iterator[Row]:
    own = [ji.envs.make("garnet", seed, states=50) for seed in range(200)]
    shared = [replace(mdp, dynamics=own[0].dynamics) for mdp in own]
    for batching in ("map", "vmap"):
        seconds = [timed(partial(ji.solve, mdps, discount=0.9, batching=batching)) for mdps in (own, shared)]
        yield f"200 Garnets with their own dynamics, {batching}, ms", 1e3 * seconds[0], ""
        yield "  over 200 that share one", seconds[0] / seconds[1], "at most 2"


def host_time() -> Iterator[Row]:
    """A million fits in chunks of 8,192, on a device that takes no time. The experts are really solved."""
    program_for = calls.program_for

    def instant(kernel: Any, *details: Any) -> Any:
        if not isinstance(kernel, cells.SweepKernel):
            return program_for(kernel, *details)
        names = ("error_count", "value_loss", "validation_error", "objective")
        outputs = dict.fromkeys(names, np.zeros(8192)) | {"status": np.zeros(8192, np.int32)}
        return programs.Program(lambda *_: outputs)

    with mock.patch.multiple(calls, program_for=instant, free_memory=lambda _: 8e10):
        ji.sweep(environments=1, batching="vmap", progress=False)
        began = time.perf_counter()
        ji.sweep(environments=2_500, batching="vmap", chunk_size=8192, progress=False)
        yield "host time for each fit of a million, in a GPU's order, microseconds", time.perf_counter() - began, "18"


def first_calls() -> Iterator[Row]:
    def seconds(script: str, cache: str) -> float:
        imports = f"import os\nos.environ['JAXIRL_CACHE'] = {cache!r}\nji.envs, ji.solve, ji.cross_validate"
        return float(probe(f"{imports}\nbegan = now()\n{script}\nout['seconds'] = now() - began")["seconds"])

    with tempfile.TemporaryDirectory() as folder:
        first, second = (seconds(README_EXAMPLE, folder) for _ in range(2))
    yield "the README's example, after imports, seconds", first, ""
    yield "  how many times quicker in a second process", first / second, "5"
    for name, discount in (("one discount", "0.9"), ("20 discounts", "np.linspace(0.05, 0.99, 20)")):
        cold = seconds(NEW_SIZES.format(discount), "off")
        yield f"solve on 30 Garnets of 20 to 200 states, {name}, cold, over that example", cold / first, "at most 2"


MEASURES = (fixed_cost, own_dynamics, host_time, first_calls)
