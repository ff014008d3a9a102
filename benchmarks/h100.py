"""Compile every driver for an H100 on a machine with no GPU, and print its memory, calls and loop turns.

XLA's GPU compiler needs only a description of the card, and the `cuda` extra. It gives no timings. The drivers plan
their chunks for that card. A few cells of each call then run on the CPU, batched as on a GPU, to count the turns of
loops of unknown length: on a GPU, each is a round trip to the host. A whole call can only take more.
"""

import argparse
import functools
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_gpu_autotune_level=0", "JAXIRL_CACHE": "off"}

import jax
import numpy as np
import pandas as pd
from jax import lax
from jax.experimental import topologies

import jaxirl as ji
from jaxirl.benchmark.jobs import analyse
from jaxirl.drivers.fitting.cases import DISCOUNTS
from jaxirl.numerics.loops import sparing_tests
from jaxirl.runtime import calls, programs
from jaxirl.runtime.options import Runtime

SAMPLE = 16
MEMORY = 0.75 * 84_942_979_072  # the share of the card that JAX takes by default
LIMITS = {  # NVIDIA's published figures for the H100 SXM, under XLA's names
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": int(MEMORY / 0.75),
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "device_address_bits": 64,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.9.0"',
    "compile_time_toolkit_version": '"12.9.0"',
    "dnn_version": '"9.10.0"',
    **{f"block_dim_limit_{axis}": most for axis, most in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": most for axis, most in zip("xyz", (1024, 1024, 64), strict=True)},
}


@dataclass
class Tally:
    """Of one job."""

    calls: int = 0
    cells: int = 0
    width: int = 0
    device_bytes: int = 0
    turns: int = 0
    programs: set[Any] = field(default_factory=set)


class StandIn:
    """In place of `program_for`, wherever a driver asks for a wide program."""

    def __init__(self) -> None:
        fields = " ".join(f"{name}: {value}" for name, value in LIMITS.items())
        spec = f'gpu_device_info {{{fields}}} platform_name: "CUDA" dnn_version_info {{major: 9 minor: 10}}'
        card = topologies.get_topology_desc(platform="cuda", target_config=spec, topology="1x1x1").devices[0]
        self.sharding = jax.NamedSharding(jax.sharding.Mesh([card], "card"), jax.P())
        self.tally, self.turns = Tally(), 0
        self.compiling = threading.Lock()

    def __call__(self, kernel: Any, vectorised: bool, split: bool, device: Any, arguments: Any) -> programs.Program:
        if not vectorised:  # a sweep's experts, which stay on the host
            return programs.program_for(kernel, vectorised, split, device, arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding) for x in leaves)
        with self.compiling:
            needed, on_host = _memory_needs(kernel, structure, shapes)

        def call(shared: Any, cells: Any, count: int) -> Any:
            tally, width = self.tally, len(jax.tree.leaves(cells)[0])
            tally.programs.add((kernel, structure, shapes))
            tally.calls, tally.cells, tally.width = tally.calls + 1, tally.cells + int(count), max(tally.width, width)
            tally.device_bytes, self.turns = max(tally.device_bytes, needed), 0
            some = np.linspace(0, count - 1, min(SAMPLE, width)).round().astype(int)
            outputs = self._counted(kernel)(shared, jax.tree.map(lambda x: x[some], cells), count)
            nearest = np.linspace(0, len(some) - 1, count).round().astype(int)
            outputs = {name: np.asarray(x)[nearest] for name, x in outputs.items()}
            jax.effects_barrier()
            tally.turns = max(tally.turns, self.turns)
            return outputs

        return programs.Program(call, needed, on_host)

    @functools.cache  # noqa: B019  (it lives as long as the process)
    def _counted(self, kernel: Any) -> Callable[..., Any]:
        program, loop, counted = programs.batched(kernel, True), lax.while_loop, lax.fori_loop

        def count() -> None:
            self.turns += 1

        def counting(step: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *state: (jax.debug.callback(count), step(*state))[1]

        def while_loop(going: Any, step: Any, state: Any) -> Any:
            return loop(going, counting(step), state)

        def fori_loop(first: Any, last: Any, step: Any, state: Any, **options: Any) -> Any:
            known = not any(isinstance(bound, jax.Array) for bound in (first, last))
            return counted(first, last, step if known else counting(step), state, **options)

        def as_on_a_gpu(*arguments: Any, default: Any, **others: Any) -> Any:
            return others.get("cuda", default)(*arguments)

        def traced(*arguments: Any) -> Any:
            patches = {"while_loop": while_loop, "fori_loop": fori_loop, "platform_dependent": as_on_a_gpu}
            with mock.patch.multiple(lax, **patches), sparing_tests("counted"):  # so that no other trace is reused
                return program(*arguments)

        return jax.jit(traced)


@functools.cache
def _memory_needs(kernel: Any, structure: Any, shapes: Any) -> tuple[int, int]:
    return programs.memory_needs(programs.lowered(kernel, True, False, "gpu", structure.unflatten(shapes))[0].compile())


def jobs() -> dict[str, Callable[..., Any]]:
    garnets = [ji.envs.make("garnet", seed) for seed in range(100)]
    uniform, large = np.full((100, 4), 0.25), ji.envs.make("garnet", states=700)
    features = np.random.default_rng(0).normal(size=(700, 4, 3))
    logs = [ji.envs.simulate(mdp, uniform, episodes=20, length=10) for mdp in garnets]
    log = ji.envs.simulate(large, np.full((700, 4), 0.25), episodes=100, length=10)
    own = "100 Garnets x 20 discounts"
    partial = functools.partial
    return {
        f"solve, {own}": partial(ji.solve, garnets, discount=DISCOUNTS),
        f"soft solve, {own}": partial(ji.solve, garnets, discount=DISCOUNTS, temperature=1.0),
        f"evaluate, {own}": partial(ji.evaluate, garnets, uniform, discount=DISCOUNTS),
        f"occupancy, {own}": partial(ji.occupancy, garnets, uniform, discount=DISCOUNTS),
        f"fit, {own}": partial(ji.fit, garnets, logs, discount=DISCOUNTS),
        "fit, 700 states, 3 features, 20,000 discounts": partial(
            ji.fit, large, log, features=features, discount=np.linspace(0, 0.99, 20_000), standard_errors=False
        ),
        "cross_validate, 100 states": partial(ji.cross_validate, garnets[0], logs[0]),
        "sweep, the default": ji.sweep,
        "sweep, lp-paper, 100 Garnets": partial(ji.sweep, garnets),
        "sweep, lp-paper, 200,000 fits": partial(ji.sweep, environments=500),
        "sweep, lp": partial(ji.sweep, method="lp"),
        "sweep, maxent with features": partial(ji.sweep, "objectworld-linear", "maxent"),
        "sweep, maxent-paper": partial(ji.sweep, method="maxent-paper"),
        f"fuse, {own}": partial(ji.fuse, analyse, garnets, discount=DISCOUNTS),
        "explore, aceirl, 50 seeds, 2 rounds": partial(ji.explore, "four-paths", max_samples=40),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.h100", description=__doc__)
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this text")
    only, chosen, rows = parser.parse_args().only, jobs(), []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(calls, program_for=(card := StandIn()), free_memory=lambda _: MEMORY))
        stack.enter_context(mock.patch.dict(calls.FREE_BYTES, cpu=calls.FREE_BYTES["gpu"]))
        stack.enter_context(mock.patch.object(Runtime, "vectorised", lambda self, _: self.batching != "map"))
        for name in (name for name in chosen if only in name):
            tally = card.tally = Tally()
            chosen[name](progress=False, workers=1)
            figures = tally.cells, len(tally.programs), tally.calls, tally.width, tally.device_bytes / 1e9, tally.turns
            rows.append((name, *figures))
    table = pd.DataFrame(rows, columns=["job", "cells", "programs", "calls", "width", "GB", "loop turns"])
    print(f"Compiled for an H100 by JAX {jax.__version__}")
    print(table.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
