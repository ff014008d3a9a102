"""Memory, start-up and scaling, each measured in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import jaxirl as ji
from benchmarks.peers import large_mdp
from benchmarks.processes import Row, command, probe
from jaxirl.benchmark import environments
from jaxirl.benchmark.jobs import on_device
from jaxirl.benchmark.measure import timed
from jaxirl.cli.benchmark import level_field
from jaxirl.drivers.fitting.cases import DISCOUNTS
from jaxirl.planning import backups as steps
from jaxirl.runtime.programs import compiler_options


def start_up() -> Iterator[Row]:
    def seconds(source: str) -> float:
        return timed(lambda: subprocess.run([sys.executable, "-c", source], check=True))

    yield "import jaxirl, seconds over import jax", seconds("import jax, jaxirl") - seconds("import jax"), "at most 0.3"
    with tempfile.TemporaryDirectory() as folder:
        yield "jaxirl --help, seconds", command(folder, "--help"), ""
        command(folder, "example .")
        lines = {
            "sweep": "sweep",
            "fit, on the example": "fit log.csv --model transitions.csv --features features.csv",
            "explore, 10 rounds of aceirl": "explore --strategy aceirl --max-samples 10000",
        }
        for name, line in lines.items():
            for cache in ("empty", "filled"):
                yield (
                    f"jaxirl {name}, seconds with the cache {cache}",
                    command(folder, f"{line} --overwrite --out {line[:3]}"),
                    "",
                )
    yield "the default sweep, peak GB", probe("ji.sweep(progress=False)")["peak"], "under 2"


def cores() -> Iterator[Row]:
    mdps = environments("gridworld-hard")
    jobs = {
        "the default sweep": partial(ji.sweep, progress=False),
        "planning, 10 x 20": partial(ji.solve, mdps, discount=DISCOUNTS),
    }
    for name, job in jobs.items():
        with level_field(1):
            alone = timed(job)
        yield f"{name}, two cores over one", alone / timed(job), "1.7"


def cells() -> Iterator[Row]:
    script = """
axes = dict(method="cloning", size=4, discount=np.linspace(0, 0.99, 100), validate=False, progress=False)
ji.sweep(environments=1, **axes)
began = now()
grid = ji.sweep(environments={}, out={!r}, **axes)
out.update(seconds=now() - began, result=grid.nbytes / 1e9)
"""
    with tempfile.TemporaryDirectory() as folder:
        small, big = (probe(script.format(count, f"{folder}/{count}")) for count in (100, 1_000))
    yield "1,000,000 cells over 100,000, time", big["seconds"] / small["seconds"], "at most 11"
    yield (
        "the same, peak memory beyond the result",
        (big["peak"] - big["result"]) / (small["peak"] - small["result"]),
        "at most 1.2",
    )


def states() -> Iterator[Row]:
    build = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    build += "from benchmarks.peers import large_mdp, DISCOUNTS\nmdp = large_mdp({!r}, {})\n"
    solve = """
plan = ji.solve(mdp, discount=DISCOUNTS, tolerance=1e-6)
assert plan.converged.all()
out.update(size=mdp.dynamics.nbytes / 1e9, result=plan.nbytes / 1e9)
"""
    for family in ("garnet", "grid"):
        run = probe(build.format(family, 10**6) + solve)
        yield f"{family}, 1,000,000 states, 20 discounts, peak GB", run["peak"], f"under {3 * run['size'] + 1:.2f}"
        yield "  of which the result", run["result"], ""
    fit = """
policy = ji.solve(mdp, discount=0.9, temperature=1.0).policy
demos = ji.envs.simulate(mdp, policy, episodes=mdp.dynamics.n_states // 4, length=20)
method = ji.MaxEnt(optimiser="lbfgs")  # the same steps at both sizes
ji.fit(mdp, demos.subset(demos.episode == 0), method, discount=0.1, prior=1.0)
began = now()
fit = ji.fit(mdp, demos, method, discount=0.9, prior=1.0)
assert fit.converged
out.update(step=(now() - began) / int(fit.iterations))
"""
    small, big = (probe(build.format("grid", count) + fit) for count in (10**4, 10**5))
    yield "MaxEnt on a grid of 100,000 states, peak GB", big["peak"], "under 4"
    yield "the same, time per step over that at 10,000", big["step"] / small["step"], "about 10"


def rows() -> Iterator[Row]:
    rng, count = np.random.default_rng(0), 10**7
    table = pd.DataFrame({"episode": np.arange(count) // 50, "state": rng.integers(500, size=count)})
    with tempfile.TemporaryDirectory() as folder:
        table.assign(action=pd.Categorical.from_codes(rng.integers(3, size=count), ["left", "right", "wait"])).to_csv(
            f"{folder}/log.csv", index=False
        )
        script = f"import pandas\nread = {{}}\nbegan = now()\nread('{folder}/log.csv')\nout['seconds'] = now() - began"
        runs = [[probe(script.format(read)) for read in ("ji.read_log", "pandas.read_csv")] for _ in range(7)]
    ours, theirs = np.median([[run["seconds"] for run in pair] for pair in runs], axis=0)
    yield "ten million rows, seconds", ours, ""
    yield "the same over pandas.read_csv", ours / theirs, "at most 3"
    yield "the same, peak GB", max(pair[0]["peak"] for pair in runs), "under 2"


def dask() -> Iterator[Row]:
    """Each worker is pinned to a core of its own."""
    from distributed import Client, LocalCluster

    seconds = []
    for count in (1, 2):
        with (
            LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
            Client(cluster) as client,
        ):
            for pid, core in zip(client.run(os.getpid).values(), sorted(os.sched_getaffinity(0)), strict=False):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    os.sched_setaffinity(int(thread), {core})
            began = time.perf_counter()
            ji.sweep(environments=150, client=client, progress=False)
            seconds.append(time.perf_counter() - began)
    yield "a sweep on one Dask worker, seconds", seconds[0], ""
    yield "two workers over one", seconds[0] / seconds[1], "1.7"


def backups() -> Iterator[Row]:
    """One core's backups, against a large matrix product's arithmetic and a long dot product's reading."""
    square, long = np.ones((2_000, 2_000)), np.ones((2, 5 * 10**7))
    with threadpool_limits(1):
        flops = 2 * 2_000**3 / timed(lambda: square @ square)
        reading = long.nbytes / timed(lambda: long[0] @ long[1])
    yield "arithmetic limit, GFLOP/s", flops / 1e9, ""
    yield "memory limit, GB/s", reading / 1e9, ""

    def repeated(soft: bool, dynamics: Any, reward: Any, count: int) -> Any:
        def backup(_: Any, value: Any) -> Any:
            q = steps.action_values(dynamics, reward, 0.9, value)
            return steps.soft_max(dynamics, q, 1.0) if soft else steps.hard_max(dynamics, q)

        return jax.lax.fori_loop(0, count, backup, jax.numpy.zeros(dynamics.n_states))

    for family, n_states, count in (("grid", 225, 20_000), ("grid", 10**6, 10), ("garnet", 10**6, 10)):
        mdp = large_mdp(family, n_states)
        for soft in (False, True):
            program = jax.jit(partial(repeated, soft), compiler_options=compiler_options("cpu", split=False))
            seconds = timed(on_device({}, program, mdp.dynamics, mdp.reward.T, count)) / count
            name = f"{'soft' if soft else 'hard'} backup, {family}, {n_states:,} states"
            if n_states < 10**4:
                yield f"{name}: share of arithmetic", 2 * mdp.dynamics.storage.probs.size / seconds / flops, ""
            else:
                yield f"{name}: share of memory", (mdp.dynamics.nbytes + mdp.reward.nbytes) / seconds / reading, ""


MEASURES = (backups, start_up, cores, cells, states, rows, dask)
