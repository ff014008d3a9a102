"""Use a fit, fresh or loaded: lay its reward out on another MDP."""

import json
import zlib
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr

from jaxirl.drivers.planning.solvers import solve
from jaxirl.errors import InputError, require
from jaxirl.files.agents import Agent
from jaxirl.inputs import labels
from jaxirl.inputs.mdp import MDP
from jaxirl.planning.timescale import DISCOUNTED, LOOKAHEAD
from jaxirl.runtime.options import Options
from jaxirl.shapes import Floats

_PAIR = ("state", "action")


def require_transferable(fit: xr.Dataset) -> None:
    agent, method = Agent.of(fit), json.loads(fit.attrs["settings"])["method"]
    bound = json.loads(fit.attrs["settings"]).get("goals")
    require(not bound, "this fit's agents have goals; use routes or flows, which take closed places or another model")
    require("reward" in fit, f"{method} learns no reward, so it has nothing to transfer")
    require(
        agent.temperature is not None,
        f"{method}'s policy is neither optimal for its reward nor soft at temperature 1, so its agent is"
        " unknown; set temperature in its class, and fit again",
    )


def labelled(fit: xr.Dataset, mdp: MDP) -> MDP:
    """The MDP, with the fit's labels where it has none."""
    matcher = mdp.matcher()
    matcher.arrange("the fit", fit["reward"], ("step", *_PAIR), extra_ok=True)
    if all(matcher.labels[dim] is getattr(mdp, f"{dim}s") for dim in _PAIR):
        return mdp
    require(
        not json.loads(fit.attrs["settings"]).get("estimated_model"),
        "the fit took its states and actions from a log, so the new dynamics need labels: pass an MDP that has them",
    )
    return replace(mdp, states=matcher.labels["state"], actions=matcher.labels["action"])


def digest(features: Floats) -> str:
    """It does not depend on their order."""
    return f"crc32 {zlib.crc32(np.sort(features, axis=None).astype(float).data)}"


def has_features(fit: xr.Dataset) -> bool:
    """Whether the fit has weights that go with features, as opposed to states."""
    if "weights" not in fit or "feature" not in fit.coords:
        return False
    by_state = "action" not in fit["reward"].dims and np.array_equal(fit["feature"], fit["state"])
    return not (by_state and ((fit["weights"].values == fit["reward"].values) | (fit["reward"].values == 0)).all())


def features_for(fit: xr.Dataset, mdp: MDP, insist: bool) -> Floats | None:
    """The MDP's features in the order of the fit's weights, or None if they are not the ones that were fitted."""
    source = json.loads(fit.attrs["settings"]).get("features") or ""
    if mdp.features is None or not (insist or source != "replaced"):
        return None
    if not has_features(fit):
        changed = source.startswith("crc32") and source != digest(mdp.features)
        require(not insist and not changed, "this fit's reward is not linear in features, so it cannot take new ones")
        return None
    names = fit["feature"].values
    places = labels.locate(names, mdp.feature_names)
    if len(names) == len(mdp.feature_names) and (labels.numbered(names) or labels.numbered(mdp.feature_names)):
        places = places if places.min() >= 0 else np.arange(len(names), dtype=np.int32)
    elif labels.numbered(names) and not insist:
        return None
    require(
        places.min() >= 0 or not (insist or places.max() >= 0), f"the features lack {names[places.argmin()].item()!r}"
    )
    return mdp.features[..., places] if places.min() >= 0 else None


def require_known(fit: xr.Dataset, mdp: MDP) -> None:
    """A fit's reward is a placeholder where its own model offered no choice."""
    if "reward_known" in fit:
        unknown = mdp.matcher().arrange("the fit", fit["reward_known"] * 1.0, _PAIR, extra_ok=True).values == 0
        offered = mdp.dynamics.allowed & ~mdp.dynamics.terminal[:, None]
        for state, action in np.argwhere(unknown.reshape(len(unknown), -1) & offered)[:1]:
            raise InputError(
                f"the fit has no reward for action {mdp.actions[action].item()!r} in state"
                f" {mdp.states[state].item()!r}, which its own model did not offer; fit on features, and give that"
                " pair's too"
            )


def by_state_of(name: str, values: xr.DataArray, mdp: MDP) -> xr.DataArray:
    """In the MDP's order, with nothing in its terminal states."""
    matcher = mdp.matcher()
    table = matcher.arrange("the fit", values, _PAIR, extra_ok=True)
    live = ~mdp.dynamics.terminal.reshape(-1, *[1] * (len(table.cell_shape) - 1))
    coords = {dim: given for dim, given in table.batch.items() if given is not None}
    return xr.DataArray(matcher.complete(name, table).values * live, coords, (*table.batch, *(table.dims or ())))


def stored_reward(fit: xr.Dataset, mdp: MDP) -> xr.DataArray:
    return by_state_of("the fit's reward", fit["reward"], mdp)


def reward_from(
    fit: xr.Dataset, mdp: MDP, features: Floats | None, weights: Any = None, by_state: Any = None, dim: str = ""
) -> xr.DataArray:
    """The reward of the fit's weights, or of others that run along `dim`. With no features they go with the states."""
    if weights is None:
        weights, by_state = fit["weights"].reset_coords(drop=True), fit.get("state_weights")
    else:
        weights = xr.DataArray(weights, dims=(dim, "feature"))
        if by_state is not None:
            by_state = xr.DataArray(by_state, {"state": fit["state"].values}, (dim, "state")[-by_state.ndim :])
    if features is None:
        return by_state_of("the weights", weights.rename(feature="state").assign_coords(state=fit["state"].values), mdp)
    table = xr.DataArray(features, dims=(*_PAIR[: features.ndim - 1], "feature"))
    reward = by_state_of("the fit's reward", xr.dot(weights, table, dim="feature", optimize=True), mdp)
    return reward if by_state is None else reward + by_state_of("the fit's weight", by_state, mdp)


def timescale_of(fit: xr.Dataset) -> tuple[Any, Any]:
    """The agent's discount, and its horizon or None."""

    def setting(*names: str) -> Any:
        return next(fit[name] for name in names if name in fit.variables)

    agent = Agent.of(fit)
    horizon = None if agent.timescale == DISCOUNTED else setting("best_horizon", "horizon") + agent.extra_backups
    return setting("learned_discount", "best_discount", "discount"), horizon


def without_own_timescale(mdp: MDP) -> MDP:
    """The agent's horizon and reward count, not the model's."""
    return replace(mdp, horizon=None, final_value=None)


def plan(agent: Agent, mdps: Any, reward: Any, discount: Any, horizon: Any, **options: Unpack[Options]) -> xr.Dataset:
    planned = solve(mdps, reward, discount=discount, horizon=horizon, temperature=agent.temperature, **options)
    return planned.isel(step=0) if agent.timescale == LOOKAHEAD else planned


def shown_agent(fit: xr.Dataset, mdps: list[MDP], agent: Agent) -> Agent:
    """For a method that declares no temperature: 0 if its policies are greedy, or 1 if a soft plan gives them."""
    if not fit["converged"].any():
        return agent
    policy = fit["policy"].where(fit["converged"], 0).isel(state=~mdps[0].dynamics.terminal)
    if ((policy == 0) | (policy == policy.max("action"))).all() and (policy == 0).where(fit["converged"], False).any():
        return agent._replace(temperature=0.0)
    at = dict(zip(fit["converged"].dims, np.argwhere(fit["converged"].values)[-1], strict=True))
    cell, mdp, soft = fit.isel(at), mdps[at.get("environment", 0)], agent._replace(temperature=1.0)
    live = xr.DataArray(~mdp.dynamics.terminal, dims="state")
    timescale = timescale_of(cell.assign_attrs(soft.attrs()))
    planned = plan(soft, without_own_timescale(mdp), cell["reward"].fillna(0) * live, *timescale)["policy"]
    return soft if (abs(planned - cell["policy"]) * live).max() < 1e-4 else agent
