"""How often the 95% intervals hold the truth, over simulated logs of the example's machine."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

import jaxirl as ji
from benchmarks.processes import Row
from jaxirl import baseline
from jaxirl.shapes import Floats

WEIGHTS = np.array([-4.0, -2.5, -5.0])
SEEDS = range(1_000, 1_200)
EPISODES, LENGTH = 200, 30
_TARGET = "0.92 to 0.98"


def long_run_shares(transitions: Floats, policy: Floats) -> Floats:
    """`[S, A]`, for a chain that mixes."""
    return np.linalg.matrix_power(np.einsum("sa,sat->st", policy, transitions), 2**16)[0, :, None] * policy


def unlike_log(mdp: ji.MDP, discount: float, episodes: int, seed: int) -> ji.Demonstrations:
    """Each episode's agent has weights of its own, which vary by 25%."""
    rng, moves, each = np.random.default_rng(seed), mdp.dynamics.to_dense(), np.arange(episodes)
    weights = WEIGHTS * (1 + 0.25 * rng.standard_normal((episodes, 3)))
    rewards = xr.DataArray(mdp.features @ weights.T, dims=("state", "action", "agent"))
    policies = ji.solve(mdp, rewards, discount=discount, temperature=1.0)["policy"].values

    def drawn(chances: Floats) -> Any:
        return (chances.cumsum(1)[:, :-1] < rng.random((episodes, 1))).sum(1)

    states, actions = [rng.choice(len(moves), episodes, p=mdp.start)], []
    for _ in range(LENGTH):
        actions.append(drawn(policies[each, states[-1]]))
        states.append(drawn(moves[states[-1], actions[-1]]))
    state, action = np.ravel(states[:-1], "F"), np.ravel(actions, "F")
    return ji.Demonstrations.from_arrays(mdp.states[state], mdp.actions[action], each.repeat(LENGTH))


def _rows(
    name: str, logs: Any, weights: Floats, discount: float, estimated: bool = False, **more: Any
) -> Iterator[Row]:
    """The counterfactual is the long-run share of replacements at half their price."""
    mdp, held = ji.envs.make("machine"), []
    moves = mdp.dynamics.to_dense()
    demand = long_run_shares(moves, baseline.soft_values(moves, mdp.features @ (weights * [1, 1, 0.5]), discount)[1])
    coords = {"state": mdp.states, "action": mdp.actions, "feature": mdp.feature_names}
    features = xr.DataArray(mdp.features, coords) if estimated else None
    for log in logs:
        best = ji.cross_validate(None if estimated else mdp, log, features=features, **more)
        asked = ji.counterfactual(best, log if estimated else mdp, features=features, scale={"replace": 0.5}, draws=128)
        truths = [(best, "weights", weights), (best, "discount", discount)]
        truths.append((asked.sel(action="replace"), "action_share", demand[:, 2].sum()))
        held.append(np.hstack([(of[f"{x}_low"] <= true) & (true <= of[f"{x}_high"]) for of, x, true in truths]))
    for what, share in zip([*mdp.feature_names, "discount", "counterfactual"], np.mean(held, 0), strict=True):
        yield f"{name}: {what}", share, _TARGET


def _logs(discount: float) -> Iterator[ji.Demonstrations]:
    mdp = ji.envs.make("machine")
    policy = ji.solve(mdp, discount=discount, temperature=1.0)["policy"]
    return (ji.envs.simulate(mdp, policy, episodes=EPISODES, length=LENGTH, seed=seed) for seed in SEEDS)


def plain() -> Iterator[Row]:
    return _rows("discount 0.8", _logs(0.8), WEIGHTS, 0.8)


def bootstrapped() -> Iterator[Row]:
    return _rows("with bootstrap=200", _logs(0.8), WEIGHTS, 0.8, bootstrap=200)


def far_sighted() -> Iterator[Row]:
    return _rows("discount 0.999", _logs(0.999), WEIGHTS, 0.999)


def estimated_model() -> Iterator[Row]:
    return _rows("estimated model", _logs(0.8), WEIGHTS, 0.8, estimated=True)


def unlike_episodes() -> Iterator[Row]:
    """The truth is the one agent that best explains the population: a fit to 300,000 episodes."""
    mdp = ji.envs.make("machine")
    pooled = ji.fit(mdp, unlike_log(mdp, 0.8, 300_000, 0), ji.MaxEnt(prior=None, learn_discount=True), discount=0.8)
    logs = (unlike_log(mdp, 0.8, EPISODES, seed) for seed in SEEDS)
    return _rows("unlike episodes", logs, pooled["weights"].values, float(pooled["learned_discount"]))


MEASURES = (plain, bootstrapped, far_sighted, estimated_model, unlike_episodes)
