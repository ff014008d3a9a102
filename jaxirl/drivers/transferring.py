"""`transfer`: plan with a learned reward in another MDP."""

from typing import Any, Unpack

import xarray as xr

from jaxirl.drivers.fitting import reuse
from jaxirl.drivers.gathering import as_model
from jaxirl.drivers.planning.solvers import solve
from jaxirl.errors import require
from jaxirl.files.agents import Agent
from jaxirl.files.models import with_feature_table
from jaxirl.inputs.mdp import MDP
from jaxirl.runtime.options import Options
from jaxirl.shapes import ByFeature


def transfer(fit: xr.Dataset, dynamics: Any, *, features: ByFeature = None, **options: Unpack[Options]) -> xr.Dataset:
    """What the fitted agent would do in another MDP, at its timescale and temperature.

    Its reward is the fitted weights on `features`, or on that MDP's own; with neither, it is the fitted reward. The
    result of an exploration gives the optimal plan over its horizon, without the corrections.
    """
    explored = isinstance(fit, xr.Dataset) and fit.attrs.get("kind") in ("explore", "explorer")
    if not explored:
        reuse.require_transferable(fit)
    mdp = as_model(dynamics, fit["state"].values if "state" in fit.dims else ())
    fit = _with_labels(fit, mdp) if explored else fit
    mdp = reuse.without_own_timescale(reuse.labelled(fit, mdp))
    mdp = mdp if features is None else with_feature_table(mdp, features)
    if (table := reuse.features_for(fit, mdp, features is not None)) is not None:
        reward = reuse.reward_from(fit, mdp, table)
    elif explored:
        reward = _explored_reward(fit, mdp)
    else:
        reuse.require_known(fit, mdp)
        reward = reuse.stored_reward(fit, mdp)
    if explored:
        return solve(mdp, reward, horizon=fit.sizes["step"], **options)
    return reuse.plan(Agent.of(fit), mdp, reward, *reuse.timescale_of(fit), **options)


def _with_labels(runs: xr.Dataset, mdp: MDP) -> xr.Dataset:
    """The command pads what a strategy lacks with NaN, and an explorer knows states and actions only by position."""
    runs = runs.drop_vars([name for name in runs.data_vars if runs[name].isnull().all()])
    require("reward" in runs, "this exploration kept no reward, so it has nothing to transfer")
    whole = all(runs[name].notnull().all() for name in ("reward", "weights", "state_reward") if name in runs)
    require(whole, "these runs differ in what they learned; select one environment and one strategy")
    sizes = (runs.sizes["state"], runs.sizes["action"])
    if "state" not in runs.coords:
        require(sizes == mdp.dynamics.allowed.shape, f"the new dynamics need {sizes[0]} states and {sizes[1]} actions")
        return runs.assign_coords(state=mdp.states, action=mdp.actions)
    return runs


def _explored_reward(runs: xr.Dataset, mdp: MDP) -> xr.DataArray:
    runs = runs.reset_coords(drop=True)
    if "state_reward" not in runs:
        return reuse.by_state_of("the reward", runs["reward"].rename(step="at"), mdp).rename(at="step")
    going_on = (mdp.dynamics.at(0).to_sparse() @ ~mdp.dynamics.terminal).reshape(mdp.dynamics.allowed.shape)
    ending = xr.DataArray((1 - going_on) * mdp.dynamics.can_end, dims=("state", "action"))
    own, on_ending = (reuse.by_state_of(name, runs[name], mdp) for name in ("state_reward", "ending_reward"))
    return own + on_ending * ending
