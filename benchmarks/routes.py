"""Route choice against the SciPy baseline, and on a large network."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxirl as ji
from benchmarks.processes import Row, command, probe
from jaxirl import baseline
from jaxirl.benchmark.jobs import Options
from jaxirl.benchmark.measure import Case, Rival, Suite
from jaxirl.routing.moves import Moves

BORLANGE = Path(__file__).parents[2] / "shared" / "data" / "routes"


def borlange() -> tuple[ji.MDP, ji.Demonstrations]:
    network = ji.read_network(BORLANGE / "turns.csv")
    return network, ji.read_trips(BORLANGE / "trips.csv", network)


def simulated(size: int, goals: int, trips: int) -> tuple[ji.MDP, ji.Demonstrations]:
    rng, city = np.random.default_rng(0), ji.envs.make("city", size=size)
    goal = rng.choice(rng.choice(size**2, goals, replace=False), trips)
    return city, ji.read_trips(ji.routes(city, (goal + rng.integers(1, size**2, trips)) % size**2, goal, draws=1), city)


def scipy_fit(network: ji.MDP, trips: ji.Demonstrations) -> Any:
    """On prepared arrays, from weights of -1.5, where values exist."""
    moves, bounds = Moves(network.dynamics), np.cumsum(trips.lengths)
    places = np.split(
        np.insert(trips.state_code, bounds, trips.goal[bounds - 1]), bounds[:-1] + np.arange(1, len(bounds))
    )
    features = network.features.reshape(-1, network.features.shape[-1])[moves.pair]
    return partial(
        baseline.recursive_logit, moves.source, moves.target, features, places, np.full(features.shape[1], -1.5)
    )


def against_scipy(make: Any, target: float, options: Options) -> Case:
    network, trips = make()
    theirs = scipy_fit(network, trips)
    return Case(
        lambda: ji.fit(network, trips, **options)["log_likelihood"].values,
        [Rival("SciPy", [lambda: theirs()[1]], target)],
        0.01,
    )


def whole_command() -> Case:
    theirs = scipy_fit(*borlange())

    def ours() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            command(folder, f"fit {BORLANGE}/trips.csv --network {BORLANGE}/turns.csv --out fit")
            return ji.load(f"{folder}/fit")["log_likelihood"].values

    return Case(ours, [Rival("SciPy", [lambda: theirs()[1]], 0.1)], 0.01)


def suite(options: Options) -> Suite:
    jobs: Suite = {
        "city, 729 places, 700 goals, 25,000 trips": partial(
            against_scipy, partial(simulated, 27, 700, 25_000), 2, options
        )
    }
    if BORLANGE.exists():
        jobs |= {"Borlänge": partial(against_scipy, borlange, 3, options), "Borlänge, the cold command": whole_command}
    return jobs


def networks() -> Iterator[Row]:
    script = """
from benchmarks.routes import borlange, simulated
network, trips = {}
began = now()
fit = ji.fit(network, trips)
assert fit.converged
out.update(seconds=now() - began, evaluations=int(fit.iterations))
"""
    if BORLANGE.exists():
        yield "Borlänge, peak GB", probe(script.format("borlange()"))["peak"], "under 1"
    for goals in (250, 1_000):
        run = probe(script.format(f"simulated(274, {goals}, {5 * goals})"))
        yield f"a city of 300,000 links, {goals:,} goals, seconds", run["seconds"], f"{run['evaluations']} evaluations"
        yield "the same, peak GB", run["peak"], "under 8"


MEASURES = (networks,)
