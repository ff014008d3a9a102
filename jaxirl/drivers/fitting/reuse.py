"""Use a fit, fresh or loaded: score a new log, or plan with its reward in other dynamics."""

import json
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr

from jaxirl.drivers.gathering import as_demonstrations, as_model
from jaxirl.drivers.planning.solvers import solve
from jaxirl.errors import require
from jaxirl.runtime.options import Options


def _settings(fit: xr.Dataset) -> dict[str, Any]:
    is_fit = isinstance(fit, xr.Dataset) and fit.attrs.get("kind") in ("fit", "cross-validation")
    require(is_fit, "expected a result of fit or cross_validate")
    return dict(json.loads(fit.attrs["settings"]))


def score(fit: xr.Dataset, demos: Any) -> xr.Dataset:
    """A log's total `log_likelihood` under a fit's policy, and the `accuracy` of its likeliest actions."""
    _settings(fit)
    policy = fit["policy"]
    log = as_demonstrations(demos).relabelled(policy["state"].values, policy["action"].values)
    core = [dim for dim in ("step", "action", "state") if dim in policy.dims]
    shape = [policy.sizes[dim] for dim in core]
    places = log.pair
    if "step" in core:
        require(
            log.lengths.max() <= shape[0],
            f"an episode has {log.lengths.max()} decisions, and the policy covers {shape[0]}",
        )
        places = places + log.step * shape[1] * shape[2]
    counts = xr.DataArray(log.total(places, int(np.prod(shape))).reshape(shape), dims=core)
    likeliest = policy == policy.max("action")
    with np.errstate(divide="ignore"):
        likelihood = (counts * np.log(policy.where(counts > 0, 1))).sum(core)
    accuracy = (counts * likeliest / likeliest.sum("action")).sum(core) / log.n_decisions
    return xr.Dataset({"log_likelihood": likelihood, "accuracy": accuracy, "decisions": log.n_decisions})


def transfer(fit: xr.Dataset, dynamics: Any, **options: Unpack[Options]) -> xr.Dataset:
    """What the fitted agent would do in other dynamics: its reward, solved at its discount or horizon."""
    settings = _settings(fit)
    mdp = as_model(dynamics, fit["state"].values)
    require("reward" in fit, f"{settings['method']} learns no reward, so it has nothing to transfer")
    matcher = mdp.matcher()
    table = matcher.arrange("the fit", fit["reward"], ("state", "action"), extra_ok=True)
    require(
        not settings["estimated_model"]
        or all(matcher.labels[dim] is getattr(mdp, f"{dim}s") for dim in matcher.labels),
        "the fit took its states and actions from a log, so the new dynamics need labels: pass an MDP that has them",
    )
    values = matcher.complete("the fit's reward", table).values
    live = ~mdp.dynamics.terminal.reshape(-1, *[1] * (len(table.cell_shape) - 1))
    coords = {dim: labels for dim, labels in table.batch.items() if labels is not None}
    reward = xr.DataArray(values * live, coords, (*table.batch, *(table.dims or ())))
    mdp = replace(mdp, horizon=None, final_value=None)  # the agent's own count, not the model's

    def setting(*names: str) -> Any:
        return next((fit[name] for name in names if name in fit.variables), None)

    horizon = setting("best_horizon", "horizon")
    if settings["method"] == "maxent-paper":  # it earns on arrival, and backs up once more for its policy
        horizon = horizon + 2
    temperature = 1.0 if settings["method"] == "maxent" else None
    discount = setting("learned_discount", "best_discount", "discount")
    plan = solve(mdp, reward, discount=discount, horizon=horizon, temperature=temperature, **options)
    return plan if "step" in fit["policy"].dims or horizon is None else plan.isel(step=0)
