"""Score a log with goals or contexts under the models that its fit holds."""

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers.pooling.pool import Pool
from jaxirl.drivers.pooling.prediction import timescale_of
from jaxirl.drivers.pooling.results import has_goals, stored_models
from jaxirl.drivers.pooling.worlds import NO_GOAL
from jaxirl.errors import require
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.planning.timescale import DEADLINE
from jaxirl.routing import following
from jaxirl.routing.shared import Points
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import Floats


def by_decision(fit: xr.Dataset, demos: Demonstrations) -> dict[str, xr.DataArray]:
    """Each decision's log-probability, whether it was the likeliest, and whether it lies on the likeliest route."""
    goals = has_goals(fit)
    require(
        goals == (demos.goal is not None),
        f"this fit was to episodes with{'' if goals else 'out'} goals, unlike this log's",
    )
    pool, cells = Pool(stored_models(fit), demos, Runtime()), fit["weights"].isel(feature=0, drop=True)
    tables = np.array(
        [_scored(pool, fit.isel(dict(zip(cells.dims, at, strict=True)))) for at in np.ndindex(cells.shape)]
    )
    names = ("log_likelihood", "accuracy", "overlap")[: 2 + goals]
    return {
        name: xr.DataArray(tables[:, at].reshape(*cells.shape, -1), cells.coords, (*cells.dims, "decision"))
        for at, name in enumerate(names)
    }


def _scored(pool: Pool, fit: xr.Dataset) -> Floats:
    timescale, weights = (
        timescale_of(fit) if fit["weights"].notnull().all() else None,
        fit["weights"].values * pool.units,
    )
    scores, rng = np.full((3, len(pool.demos)), np.nan), np.random.default_rng(0)
    for world, rows, demos in pool.logged if timescale else ():
        assert timescale
        moves, by_step, longest = world.moves, timescale.kind == DEADLINE, demos.lengths.max()
        require(
            not by_step or longest <= timescale.horizon, f"an episode has {longest} decisions, more than the deadline"
        )
        goal = np.full(len(demos), NO_GOAL) if demos.goal is None else demos.goal
        members = pd.Series(goal).groupby(goal).indices
        known = np.concatenate(
            [at if key == NO_GOAL else at[world.safe(key)[demos.state_code[at]]] for key, at in members.items()]
        )
        scores[:, rows] = [[-np.inf], [0], [0]]
        for target, policy, _ in world.agents(weights, timescale, Points(goal[known], demos.state_code[known])):
            at = members[target]
            state, action = demos.state_code[at].astype(np.int64), demos.action_code[at]
            chances, each = policy[demos.step[at] * by_step, state], np.arange(len(at))
            top = chances >= chances.max(1, keepdims=True) * (1 - 1e-9)
            with np.errstate(divide="ignore"):
                scores[:2, rows[at]] = np.log(chances[each, action]), top[each, action] / top.sum(1)
            if target != NO_GOAL:
                first = demos.step[at] == 0
                best = following.likeliest(moves, np.array([moves.chances(step) for step in policy]), target)
                origins = np.where(chances[first].any(1), state[first], target)
                walk, move = following.walks(moves, best, target, origins, rng)
                own = (np.cumsum(first) - 1) * moves.offered.size + state * moves.n_actions + action
                scores[2, rows[at]] = np.isin(own, walk * moves.offered.size + moves.pair[move])
    return scores
