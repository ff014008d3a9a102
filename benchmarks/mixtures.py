"""Hidden types against NumPy and at scale, and the mice in the labyrinth."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxirl as ji
from benchmarks.processes import Row, probe
from jaxirl import baseline
from jaxirl.benchmark.jobs import Options
from jaxirl.benchmark.measure import Case, Rival, Suite

MAZE = Path(__file__).parents[2] / "shared" / "data" / "maze"
WEIGHTS = np.array([[-4.0, -2.5, -5.0], [-8.0, -0.5, -5.0]])


def _drawn(lengths: Any, discounts: tuple[float, float], staying: float, seed: int) -> tuple[ji.Demonstrations, Any]:
    """Two agents of the example's machine, and each episode's first."""
    mdp, rng = ji.envs.make("machine"), np.random.default_rng(seed)
    plans = [
        ji.solve(mdp, mdp.features @ w, discount=d, temperature=1.0) for w, d in zip(WEIGHTS, discounts, strict=True)
    ]
    policies, moves = np.cumsum([plan["policy"] for plan in plans], -1), mdp.dynamics.to_dense().cumsum(-1)
    first = kind = (rng.random(len(lengths)) < 0.35) * 1
    state, episode, rows = rng.integers(12, size=len(lengths)), np.arange(len(lengths)), []
    for step in range(max(lengths)):
        state, kind, episode = (x[lengths[episode] > step] for x in (state, kind, episode))
        action = (policies[kind, state, :-1] < rng.random((len(state), 1))).sum(1)
        rows.append((state, action, episode))
        state, kind = (
            (moves[state, action, :-1] < rng.random((len(state), 1))).sum(1),
            kind ^ (rng.random(len(kind)) > staying),
        )
    log = ji.Demonstrations.from_arrays(*(np.concatenate(column) for column in zip(*rows, strict=True)))
    return replace(log, states=mdp.states[log.states], actions=mdp.actions[log.actions]), first


def mixed_log(episodes: int, length: int = 30, discounts: tuple[float, float] = (0.8, 0.8), seed: int = 0) -> Any:
    return _drawn(np.full(episodes, length), discounts, 1.0, seed)


def switching_log(episodes: int, length: int) -> ji.Demonstrations:
    return _drawn(np.full(episodes, length), (0.8, 0.8), 0.95, 0)[0]


def uneven_log(decisions: int, switching: bool) -> ji.Demonstrations:
    """From 1 decision to 20,000."""
    lengths = np.minimum(np.random.default_rng(0).pareto(1.0, decisions) * 10 + 1, 20_000).astype(int)
    return _drawn(lengths[: np.searchsorted(np.cumsum(lengths), decisions)], (0.8, 0.8), 0.95 if switching else 1.0, 0)[
        0
    ]


def counts_and_start(log: ji.Demonstrations, restart: int = 0) -> tuple[Any, ...]:
    mdp = ji.envs.make("machine")
    episodes = np.split(log.state_code * 3 + log.action_code, np.cumsum(log.lengths)[:-1])
    start = WEIGHTS.mean(0) + 0.3 * np.random.default_rng(restart).standard_normal((2, 3))
    return mdp.dynamics.to_dense(), mdp.features, episodes, 0.8, start


def against_numpy(switching: bool, episodes: int, options: Options) -> Case:
    """Six restarts each. NumPy's begin near the answer, and jaxirl finds its own start."""
    mdp, log = ji.envs.make("machine"), switching_log(episodes, 100) if switching else mixed_log(episodes, 100)[0]
    method, starts = (ji.Switching if switching else ji.Mixture)(2), [counts_and_start(log, at) for at in range(6)]
    return Case(
        lambda: ji.fit(mdp, log, method, discount=0.8, standard_errors=False, **options)["log_likelihood"].values,
        [Rival("NumPy", [lambda: max(baseline.hidden_types(*each, switching=switching)[2] for each in starts)], 5)],
        0.05,
    )


def suite(options: Options) -> Suite:
    return {
        f"{'Switching' if switching else 'Mixture'}(2), {episodes:,} episodes of 100": partial(
            against_numpy, switching, episodes, options
        )
        for switching, episodes in product((False, True), (200, 2_000))
    }


def many_decisions() -> Iterator[Row]:
    script = """
from benchmarks.mixtures import uneven_log
mdp, log, method = ji.envs.make("machine"), uneven_log({}, {}), ji.{}(2, restarts=2)
ji.fit(mdp, log, type(method)(2, restarts=2, max_steps=1), discount=0.8, standard_errors=False)
began = now()
assert ji.fit(mdp, log, method, discount=0.8, standard_errors=False).converged
out["seconds"] = now() - began
"""
    for name, decisions in product(("Mixture", "Switching"), (10**6, 10**7)):
        run = probe(script.format(decisions, name == "Switching", name))
        yield f"{name}(2), {decisions:,} decisions, seconds", run["seconds"], f"{run['peak']:.2f} GB"


def labyrinth() -> Iterator[Row]:
    """Every fifth episode is held out. The settings are chosen on a fifth of the others."""
    if not MAZE.exists():
        return
    log, model = pd.read_csv(MAZE / "log.csv"), ji.read_model(MAZE / "transitions.csv")
    inner, tuning, test = log[log.episode % 5 > 1], log[log.episode % 5 == 1], log[log.episode % 5 == 0]
    method, models = ji.MaxEnt(tolerance=1e-3), {count: ji.with_memory(model, actions=count) for count in (2, 3, 4)}
    tried = {
        count: ji.cross_validate(mdp, inner, method, discount=[0.0, 0.7], prior=[0.3, 0.6, 1.0], held_out=tuning)
        for count, mdp in models.items()
    }
    count = max(tried, key=lambda count: float(tried[count]["best_score"]))
    chosen = {"discount": float(tried[count]["best_discount"]), "prior": float(tried[count]["best_prior"])}
    scores = ji.score(ji.fit(models[count], pd.concat([inner, tuning]), method, **chosen), test, "decision")
    later = test.groupby("episode").cumcount().to_numpy() > 0
    yield (
        f"held-out score with {count} actions remembered, {chosen}",
        float(scores["log_likelihood"][later].mean()),
        "-0.655",
    )


MEASURES = (many_decisions,)
