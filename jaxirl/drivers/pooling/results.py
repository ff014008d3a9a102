"""A pooled fit as a Dataset. It holds its models, as a policy for every goal would be too large."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from jaxirl.drivers.fitting import covariance
from jaxirl.drivers.fitting.covariance import unidentified
from jaxirl.drivers.pooling.newton import Newton, Solution
from jaxirl.drivers.pooling.pool import Pool
from jaxirl.drivers.pooling.worlds import NO_GOAL
from jaxirl.inputs import labels
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.status import usable
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.routing.shared import Points
from jaxirl.shapes import Floats

_SANDWICH_CLUSTERS = 30  # with fewer, the sandwich alone is too small as often as not
_MOVE = ("move_context", "move_state", "move_action", "move_next_state", "move_probability")


def _noise(pool: Pool, slopes: Floats) -> tuple[Floats, float]:
    """The clusters' outer products, and their number. An episode of weight 3 counts as three."""
    demos = pool.demos
    if demos.cluster is not None:
        cluster, names = pd.factorize(demos.cluster[pool.firsts])
        slopes = sparse.csr_array((np.ones(len(cluster)), (cluster, np.arange(len(cluster))))) @ slopes
        copies = np.ones(len(names))
    else:
        copies = demos.weights[pool.firsts] if demos.even_weights else np.ones(len(slopes))
    return slopes.T / copies @ slopes, float(copies.sum())


def errors(newton: Newton, solution: Solution, kind: str) -> dict[str, Any]:
    pool, n, learned = newton.pool, len(solution.weights), newton.method.learn_discount
    (products, clusters), information = _noise(pool, solution.slopes), solution.informations.sum(0)
    prior = np.diag(np.append(np.full(n, newton.prior.inverse_variance), 0))
    clustered = kind == "clustered" or (kind == "auto" and clusters >= _SANDWICH_CLUSTERS)
    noise, free = (
        products * clusters / max(clusters - 1, 1) if clustered else information,
        np.s_[: n + learned, : n + learned],
    )
    precision, ridge = covariance.with_ridge(((products if kind == "scores" else information) + prior)[free], 1e-12)
    bread = np.linalg.inv(precision)
    spread = bread @ (noise + prior)[free] @ bread if clustered else bread
    error = np.where(ridge * np.diag(bread) < 1e-4, np.sqrt(np.abs(np.diag(spread))), np.inf)
    variables = {
        "weights_se/feature": error[:n] / pool.units,
        "covariance/feature/feature_2": spread[:n, :n] / np.outer(pool.units, pool.units),
        "prior_share/feature": np.diag(bread @ prior[free])[:n],
        "design_effect/feature": covariance.design_effects((noise + prior)[free], (information + prior)[free], 1e-12)[
            :n
        ],
        "discount_design_effect": covariance.design_effects(noise + prior, information + prior, 1e-12)[-1],
        "clusters": clusters if clustered else np.inf,
    }
    if learned:
        variables |= {"discount_se": error[-1], "discount_covariance/feature": spread[:n, -1] / pool.units}
    return variables


def identification(pool: Pool, solution: Solution) -> dict[str, Any]:
    """What the contexts leave open, together and each alone. The shared factorisation cannot judge the discount."""
    n, together = len(solution.weights), solution.informations.sum(0)

    def identified(information: Floats) -> tuple[int, bool]:
        directions = len(unidentified(information[:n, :n], pool.units))
        return directions, len(unidentified(information, np.append(pool.units, 1))) == directions

    variables: dict[str, Any] = {"unidentified": (("direction", "feature"), unidentified(together[:n, :n], pool.units))}
    if pool.parts[0].name is None:
        return variables
    informations = iter(solution.informations)
    alone = [identified(0 * together if part.demos is None else next(informations)) for part in pool.parts]
    variables["unidentified_alone"] = ("context", [directions for directions, _ in alone])
    if together[-1, -1] or not pool.with_goals:
        variables["discount_identified"] = identified(together)[1]
        variables["discount_identified_alone"] = ("context", [discount for _, discount in alone])
    return variables


def policies(pool: Pool, solution: Solution, timescale: Timescale) -> Floats:
    """`[context, (step,) S, A]` on the joint labels, for a pool with no goals."""
    (states, rows), (actions, columns) = _axes(pool)
    table = np.full(
        (len(rows), timescale.horizon if timescale.kind == DEADLINE else 1, len(states), len(actions)), np.nan
    )
    for at, part in enumerate(pool.parts if usable(solution.status) else ()):
        ((_, policy, _),) = part.world.agents(solution.weights, timescale, Points(*np.full((2, 1), NO_GOAL)))
        table[at][:, rows[at]] = 0
        table[at][:, rows[at][:, None], columns[at]] = policy
    return table if timescale.kind == DEADLINE else table[:, 0]


def _axes(pool: Pool) -> list[Any]:
    return [labels.joint([getattr(part.world.mdp, axis) for part in pool.parts]) for axis in ("states", "actions")]


def models(pool: Pool) -> xr.Dataset:
    """Features are 0 where a context offers no such action."""
    (states, rows), (actions, columns) = _axes(pool)
    by_action = any(part.world.features.shape[1] > 1 for part in pool.parts)
    features = np.zeros((len(rows), len(states), len(actions) if by_action else 1, len(pool.names)))
    offered, places = (
        np.zeros((len(rows), len(states), len(actions)), bool),
        np.full((len(rows), len(states), 2), np.nan),
    )
    moves, decisions = [], np.zeros(len(states))
    for at, ((_, world, _, demos), row, column) in enumerate(zip(pool.parts, rows, columns, strict=True)):
        features[at][np.ix_(row, column if by_action else [0])] = world.features * pool.units
        offered[at][np.ix_(row, column)] = (own := world.moves).offered
        moves.append(
            (np.full(len(own.pair), at), row[own.source], column[own.pair % own.n_actions], row[own.target], own.chance)
        )
        decisions[row] += 0 if demos is None else demos.total(demos.state_code, len(row))
        places[at, row] = np.nan if world.mdp.coordinates is None else world.mdp.coordinates
    pair = ("context", "state", "action")
    variables: dict[str, Any] = {
        name: ("move", np.concatenate(x)) for name, x in zip(_MOVE, zip(*moves, strict=True), strict=True)
    }
    variables["features"] = ((*pair[: 2 + by_action], "feature"), features if by_action else features[:, :, 0])
    variables |= {
        "offered": (pair, offered),
        "decisions": ("state", decisions),
        "reward_known": ("state", offered.any((0, 2))),
    }
    if np.isfinite(places).any():
        variables["coordinates"] = (("context", "state", "axis"), places)
    result = xr.Dataset(variables, {"state": states, "action": actions, "feature": pool.names})
    if pool.parts[0].name is None:
        return result.isel(context=0)
    return result.assign_coords(
        context=labels.as_labels([part.name for part in pool.parts]), context_number=("context", np.arange(len(rows)))
    )


def stored_models(fit: xr.Dataset) -> dict[Any, MDP]:
    def model(own: xr.Dataset) -> MDP:
        context, state, action, following, chance = (own[name].values for name in _MOVE)
        offered, kept = own["offered"].values, context == int(own.get("context_number", 0))
        entries = (chance[kept], (state[kept] * offered.shape[1] + action[kept], following[kept]))
        matrix = sparse.csr_array(entries, (offered.size, len(offered)))
        ending = (1 - matrix.sum(1)).reshape(offered.shape) * offered
        dynamics = Dynamics.from_sparse(
            matrix, terminal=~offered.any(1), allowed=offered, ending=ending * (ending > 1e-9)
        )
        names: dict[str, Any] = {
            "states": own["state"].values,
            "actions": own["action"].values,
            "feature_names": own["feature"].values,
        }
        coordinates = own["coordinates"].values if "coordinates" in own else None
        return MDP(dynamics, features=own["features"].values, coordinates=coordinates, **names)

    if "context" not in fit.dims:
        return {None: model(fit)}
    return {name: model(fit.sel(context=name)) for name in fit["context"].values.tolist()}


def has_goals(fit: xr.Dataset) -> bool:
    return bool(json.loads(fit.attrs["settings"]).get("goals"))
