"""The default explorer over 50 seeds, with the actions' names shuffled in each state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

import jaxirl as ji
from benchmarks.processes import Row
from jaxirl import baseline
from jaxirl.envs.changes import renamed
from jaxirl.experiments.aceirl import PRESETS
from jaxirl.exploration.strategies import FollowExpert

WALLS = (7, 12, 17)
explore = partial(ji.explore, progress=False)


def slippery_grid(walls: tuple[int, ...] = ()) -> ji.MDP:
    """5 x 5, from the middle of the left side to a reward in the middle of the right. A fifth of moves go at random."""
    row, column = np.divmod(np.arange(25), 5)
    ends = [np.clip(row + i, 0, 4) * 5 + np.clip(column + j, 0, 4) for i, j in ((0, -1), (-1, 0), (0, 1), (1, 0))]
    moves = np.stack([np.eye(25)[np.where(np.isin(end, walls), np.arange(25), end)] for end in ends], 1)
    dynamics = ji.Dynamics.from_dense(0.8 * moves + 0.2 * moves.mean(1, keepdims=True))
    return ji.MDP(dynamics, np.eye(25)[14], np.eye(25)[10], horizon=20)


def shuffled(name: str) -> Callable[[int], ji.MDP]:
    def make(seed: int) -> ji.MDP:
        mdp = slippery_grid() if name == "slippery-grid" else ji.envs.make(name, seed)
        return renamed(mdp, np.random.default_rng([seed, 1]).random(mdp.dynamics.allowed.shape).argsort(1))

    return make


@dataclass(frozen=True, kw_only=True)
class Following(FollowExpert):
    """With the default's model and IRL step."""

    irl: object = ji.AceIRL().irl
    model = ji.AceIRL.model


def _mean(needed: xr.DataArray) -> tuple[float, str]:
    error = float(needed.std(ddof=1) / np.sqrt(needed.count()))
    return float(needed.mean()), f"se {error:.0f}, {int(needed.isnull().sum())} missed"


def samples() -> Iterator[Row]:
    """To regret 0.4. The target is a quarter of the paper's, and within two standard errors of following."""
    large = ("double-chain", "four-paths")
    cases = [(env, episodes, 0.0) for env, (episodes, _) in PRESETS.items()]
    for env, episodes, error in cases + [(env, *rest) for env in large for rest in ((1, 0.0), (50, 0.1))]:
        for strategy in ("aceirl", "follow-expert"):
            options = {"episodes_per_round": episodes, "expert_error": error, "max_samples": 100_000, "stop": "regret"}
            needed = explore(shuffled(env), strategy, **options)["samples_to_threshold"]
            yield f"{env}, {episodes} a round, errs {error:.0%}, {strategy}", *_mean(needed)


def transfer() -> Iterator[Row]:
    """Regret after 5,000 samples, and the samples after which the worst change's mean regret stays at most 0.1."""
    for env in ("double-chain", "four-paths", "slippery-grid"):
        changes = {name: name for name in ("swapped", "any-start")}
        if env == "slippery-grid":
            changes["walls"] = slippery_grid(WALLS)
        for name, strategy in (("aceirl", "aceirl"), ("following", Following())):
            runs = explore(shuffled(env), strategy, episodes_per_round=5, max_samples=5_000, transfer_to=changes)
            regret = runs["transfer_regret"].mean("seed")
            for change in changes:
                yield f"{env}, {name}, {change}", float(regret.sel(change=change)[-1]), "at most 0.1"
            above = regret["samples"].where(regret.max("change") > 0.1, 0).max()
            yield f"{env}, {name}, samples", float(above + 100) if above < 5_000 else np.nan, ""


def _papers_samples(mdp: ji.MDP, epsilon: float) -> float:
    """A floor: the paper's bound is at least 4 times the sum of the widths along an episode, even if all steps
    take the same pairs, and so at least that for a pair that holds every episode's sample."""
    table = np.ones((mdp.horizon, *mdp.dynamics.allowed.shape))
    episodes = 10 ** np.arange(2, 14, 0.05)
    return next(n for n in episodes if 4 * baseline.width(n * table, 0.1)[:, 0, 0].sum() <= epsilon) * mdp.horizon


def confident() -> Iterator[Row]:
    for env in ("double-chain", "four-paths", "obstacle-grid", "random-mdp"):
        mdp = shuffled(env)(0)
        for error in (0.0, 0.1):
            epsilon = mdp.horizon / 20
            runs = explore(shuffled(env), stop="confident", epsilon=epsilon, expert_error=error)
            last = runs["value_gap"].isel(samples=runs["value_gap"].count("samples") - 1)
            used = runs["samples_used"].where(runs["converged"])
            name, floor = f"{env}, errs {error:.0%}", _papers_samples(mdp, epsilon)
            yield f"{name}, samples", _mean(used)[0], f"{_mean(used)[1]}; the paper's rule: over {floor:.1e}"
            yield f"{name}, wrong stops", int(((last > epsilon) & runs["converged"]).sum()), "at most 5"


MEASURES = (samples, transfer, confident)
