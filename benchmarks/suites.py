"""Run the suites that were named, and print their tables."""

import argparse
import re
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import pandas as pd

import jaxirl as ji
from benchmarks import accuracy, coverage, exploration, mixtures, overheads, peers, routes, sampling, scale
from jaxirl import benchmark
from jaxirl.benchmark import measure

_PLANNING_BATCH = r"(?!MaxEnt).*\| batch"


def taxi() -> ji.MDP:
    return ji.MDP.from_gymnasium(gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi"))))


def _slow_dense(n_states: int) -> ji.MDP:
    """A walk on a ring that now and then jumps anywhere: dense, yet slow to mix."""
    rng, ring = np.random.default_rng(1), np.roll(np.eye(n_states), 1, 1)
    moves = 0.98 * np.stack([ring, ring.T, np.eye(n_states)], 1) + 0.02 * rng.dirichlet(
        np.ones(n_states), (n_states, 3)
    )
    return ji.MDP(ji.Dynamics.from_dense(moves), rng.random((n_states, 3)), np.full(n_states, 1 / n_states))


# Nothing was tuned to these. Keep it so.
HELD_OUT = {
    "grid 49": partial(ji.envs.make, "gridworld-hard", 1, size=7),
    "grid 900": partial(ji.envs.make, "objectworld-nonlinear", 1, size=30),
    "Garnet 70": partial(ji.envs.make, "garnet", 1, states=70, actions=3, successors=2),
    "Garnet 700": partial(ji.envs.make, "garnet", 1, states=700, actions=8, successors=5),
    "Garnet 5,000": partial(ji.envs.make, "garnet", 1, states=5_000, actions=2, successors=10),
    "dense 300": partial(benchmark.dense, 300, 6),
    "slow dense 200": partial(_slow_dense, 200),
}


def held_out(options: dict[str, Any]) -> measure.Suite:
    return {name: job for name, job in benchmark.wide(options, HELD_OUT).items() if re.match(_PLANNING_BATCH, name)}


RATIOS: dict[str, Any] = {
    "paper": benchmark.paper,
    "peers": peers.peers,
    "large": peers.large,
    "wide": partial(benchmark.wide, families=benchmark.FAMILIES | {"Taxi": taxi}),
    "held-out": held_out,
    "routes": routes.suite,
    "mixtures": mixtures.suite,
}
FIGURES = {
    "overheads": overheads.MEASURES,
    "sampling": sampling.MEASURES,
    "exploration": exploration.MEASURES,
    "scale": (*scale.MEASURES, *routes.MEASURES, *mixtures.MEASURES),
    "accuracy": (*accuracy.MEASURES, mixtures.labyrinth),
    "coverage": coverage.MEASURES,
}


def report(arguments: argparse.Namespace) -> bool:
    """Whether every result agreed with its rival's."""
    options, agreed = {"device": arguments.device, "precision": arguments.precision}, True
    print(measure.machine(options))
    for suite in arguments.suites:
        if suite in FIGURES:
            rows = [row for each in FIGURES[suite] if arguments.only in each.__name__ for row in each()]
            table = pd.DataFrame(rows, columns=["measure", "value", "target or reference"])
        else:
            table = measure.run(RATIOS[suite](options), arguments.only)
            table["verdict"] = (table["ratio"] >= table["target"]).map({True: "met", False: "MISSED"})
            agreed &= bool(table["agrees"].all())
        print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
        if suite in RATIOS and len(ratios := table["ratio"][table["job"].str.match(_PLANNING_BATCH)]):
            print(f"Planning batches: geometric mean {np.exp(np.log(ratios).mean()):.2f} (target 5)")
        if arguments.csv:
            table.to_csv(arguments.csv.format(suite), index=False)
    return agreed
