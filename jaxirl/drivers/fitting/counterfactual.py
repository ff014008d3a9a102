"""`counterfactual`: what a fitted agent would do, and be worth, if something changed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.fitting import reuse
from jaxirl.drivers.fitting.draws import Draws, drawn_models, draws_of
from jaxirl.drivers.gathering import as_demonstrations, as_model, with_logs
from jaxirl.drivers.planning.solvers import occupancy
from jaxirl.errors import finite_array, require, require_choice, require_count
from jaxirl.files.agents import Agent
from jaxirl.files.models import with_feature_table
from jaxirl.inputs import labels
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.planning.timescale import DEADLINE
from jaxirl.runtime.options import Options, Runtime
from jaxirl.shapes import ByFeature, ByState, Floats, Numbers

_LONG_RUN = 1 - 1e-6  # visits at this discount are the long-run shares, whether or not the chain mixes or ends
_DRAW = "environment"  # so that each draw of the weights meets its draw of an estimated model


def counterfactual(
    fit: xr.Dataset,
    model: Any,
    *,
    features: ByFeature = None,
    new_features: Any = None,
    new_dynamics: Any = None,
    weights: Mapping[Any, Numbers] | None = None,
    scale: Mapping[Any, Numbers] | None = None,
    discount: Numbers = None,
    start: ByState = None,
    numeraire: Any = None,
    draws: int = 256,
    seed: int = 0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """The `policy`, the long-run `state_share` and `action_share`, and the `welfare` after a change.

    Each also comes as its `_change` from the fitted agent's, and all with 95% intervals, `_low` and `_high`. One of the
    changes may be a list, which becomes the dimension `scenario`.

    Args:
        fit: one fit, fresh or loaded.
        model, features: what it was fitted on. If it had no model, give the log.
        new_features, new_dynamics, discount: replace those.
        weights: new values for some weights, by feature.
        scale: factors for some features, such as `{"price": [0.5, 1, 2]}`.
        start: where episodes begin. By default the model's start, or else the states of the logged decisions.
        numeraire: a feature in whose units welfare is then given. Welfare is the agent's value at the start.
        draws: of the weights, at each plausible discount; 0 gives no intervals.
    """
    agent, settings = Agent.of(fit), json.loads(fit.attrs["settings"])
    reuse.require_transferable(fit)
    extra = set(fit["reward"].dims) - {"state", "action"}
    require(not extra, f"a counterfactual needs one fit; select along {', '.join(map(str, extra))} with .sel")
    require_count("draws", draws, 0)
    log: Any = None
    if settings["estimated_model"] and not isinstance(model, MDP):
        ((mdp, log),) = with_logs([None], [as_demonstrations(model)], features, False)
    else:
        mdp = as_model(model, fit["state"].values)
        mdp = mdp if features is None else with_feature_table(mdp, features)
    world = _World.of(fit, mdp, features is not None)
    changed, values, changes = _scenarios(new_features, new_dynamics, weights or {}, scale or {}, discount)
    scenarios = [world.changed(fit, **change) for change in changes]
    measure = _Measure(fit, agent, _start(fit, world.mdp, start), _place(fit, numeraire), options)

    def outcomes(drawn: Draws, models: list[MDP] | None = None) -> Iterator[dict[str, xr.DataArray]]:
        before = measure(world, drawn, models)
        for scenario in scenarios:
            after = measure(scenario, drawn, models if scenario.mdp.dynamics is world.mdp.dynamics else None)
            usable = after.pop("converged") & before["converged"]
            yield after | {f"{name}_change": x - before[name] for name, x in after.items()} | {"converged": usable}

    point, *nodes = draws_of(fit, draws, seed)
    found: list[dict[str, Any]] = [{name: x.isel({_DRAW: 0}) for name, x in each.items()} for each in outcomes(point)]
    models = drawn_models(world.mdp, log, len(nodes[0].discount), seed) if nodes and log is not None else None
    failures = np.zeros(len(scenarios), int)
    for node in nodes:
        for at, (each, drawn) in enumerate(zip(found, outcomes(node, models), strict=True)):
            usable = drawn.pop("converged").values
            failures[at] += (~usable).sum()
            for name, x in drawn.items() if usable.any() else ():
                low, high = np.quantile(x.values[usable], [0.025, 0.975], axis=0, method="hazen")
                for side, pick, bound in (("low", np.minimum, low), ("high", np.maximum, high)):
                    each[f"{name}_{side}"] = pick(each.get(f"{name}_{side}", each[name]), bound)
    result = xr.concat([xr.Dataset(each) for each in found], "scenario", data_vars="all", join="override")
    result["status"] = result["converged"].copy(data=measure.statuses[1 : len(scenarios) + 1])
    result["failed_draws"] = ("scenario", failures)
    result = result.isel(scenario=0) if values is None else result.assign_coords(scenario=values)
    record = {"changed": changed, "draws": draws, "seed": seed, "numeraire": numeraire}
    return result.assign_attrs(batches.dataset("counterfactual", {}, {}, None, record, Runtime.of(options)).attrs)


def _place(fit: xr.Dataset, feature: Any) -> int | None:
    if feature is None:
        return None
    require("feature" in fit.coords, "this fit has no weights that go with features")
    at = int(labels.locate(labels.as_labels([feature]), fit["feature"].values)[0])
    if at < 0:
        require_choice("feature", feature, fit["feature"].values.astype(str).tolist())
    return at


def _scenarios(
    features: Any, dynamics: Any, weights: Mapping[Any, Any], scale: Mapping[Any, Any], discount: Numbers
) -> tuple[str | None, Any, list[dict[str, Any]]]:
    """The name and the values of the quantity that is a list, if one is; and each scenario's changes."""
    flat: dict[tuple[str, Any], Any] = {("features", None): features, ("dynamics", None): dynamics}
    numbers = {("discount", None): discount} | {("weight", name): x for name, x in weights.items()}
    numbers |= {("scale", name): x for name, x in scale.items()}
    numbers = {key: finite_array(key[0], x) for key, x in numbers.items() if x is not None}
    require(all(x.ndim < 2 and x.size for x in numbers.values()), "each change must be a number or a flat list of them")
    flat |= {key: x.tolist() for key, x in numbers.items()}
    listed = [key for key, value in flat.items() if isinstance(value, list | tuple)]
    names = [f"{kind} of {name}" if name is not None else kind for kind, name in listed]
    require(len(listed) < 2, f"only one change may be a list, not both {' and '.join(names[:2])}")

    def keywords(each: dict[tuple[str, Any], Any]) -> dict[str, Any]:
        plain = {kind: x for (kind, name), x in each.items() if name is None}
        return plain | {kind: {name: x for (k, name), x in each.items() if k == kind} for kind in ("weight", "scale")}

    if not listed:
        return None, None, [keywords(flat)]
    values = flat[listed[0]]
    require(len(values), f"the list of {names[0]} is empty")
    coordinate = numbers.get(listed[0], np.arange(len(values)))
    return names[0], coordinate, [keywords(flat | {listed[0]: value}) for value in values]


def _start(fit: xr.Dataset, mdp: MDP, start: ByState) -> Floats:
    start = mdp.start if start is None else start
    require(start is not None or "decisions" in fit, "give a start distribution")
    return replace(mdp, start=fit["decisions"] / fit["decisions"].sum() if start is None else start).start


@dataclass(frozen=True)
class _World:
    mdp: MDP
    features: Floats | None  # in the order of the fit's weights; None where those go with the states, or there are none
    factors: Floats  # of the weights
    fixed: Floats  # NaN, or a weight's new value
    discount: float | None = None

    @classmethod
    def of(cls, fit: xr.Dataset, mdp: MDP, insist: bool) -> "_World":
        mdp, size = reuse.labelled(fit, mdp), fit.sizes.get("feature", 0)
        features = reuse.features_for(fit, mdp, insist)
        if reuse.has_features(fit):
            advice = "pass the model and the features that it was fitted on, and changes as new_features"
            require(features is not None, f"the fit's weights go with features, and this model lacks them; {advice}")
            own, again = reuse.stored_reward(fit, mdp).values, reuse.reward_from(fit, mdp, features).values
            close = own.shape == again.shape and np.allclose(own, again, 1e-4, 1e-4 * np.abs(own).max())
            require(close, f"these features do not give the fit's reward; {advice}")
        return cls(mdp, features, np.ones(size), np.full(size, np.nan))

    def changed(
        self,
        fit: xr.Dataset,
        features: Any,
        dynamics: Any,
        weight: dict[Any, float],
        scale: dict[Any, float],
        discount: float | None = None,
    ) -> "_World":
        mdp, table, factors, fixed = self.mdp, self.features, self.factors.copy(), self.fixed.copy()
        if dynamics is not None:
            mdp = replace(mdp, dynamics=in_one_order([mdp, as_model(dynamics, mdp.states)])[1].dynamics, reward=None)
        if features is not None:
            table = reuse.features_for(fit, with_feature_table(mdp, features, own_states=False), True)
        elif dynamics is not None:
            reuse.require_known(fit, mdp)
        for changes, numbers in ((scale, factors), (weight, fixed)):
            for name, value in changes.items():
                numbers[_place(fit, name)] = value
        return _World(mdp, table, factors, fixed, discount)


class _Measure:
    """The outcomes of a world for each draw."""

    def __init__(self, fit: xr.Dataset, agent: Agent, start: Floats, numeraire: int | None, options: Options) -> None:
        self.fit, self.agent, self.start, self.numeraire, self.options = fit, agent, start, numeraire, options
        self.statuses: list[str] = []  # of each call's first draw

    def __call__(self, world: _World, drawn: Draws, models: list[MDP] | None) -> dict[str, xr.DataArray]:
        fit, count = self.fit, len(drawn.discount)
        if drawn.weights is None:
            reward = reuse.stored_reward(fit, world.mdp).expand_dims(_DRAW)
        else:
            weights = np.where(np.isnan(world.fixed), drawn.weights, world.fixed) * world.factors
            reward = reuse.reward_from(fit, world.mdp, world.features, weights, drawn.state_weights, _DRAW)
        discount = drawn.discount if world.discount is None else np.full(count, world.discount)
        horizon, mdps = drawn.horizon, [reuse.without_own_timescale(mdp) for mdp in models or [world.mdp]]
        listed = mdps if models else mdps[0]
        plan = reuse.plan(self.agent, listed, reward, xr.DataArray(discount, dims=_DRAW), horizon, **self.options)
        timescale = {"horizon": horizon} if self.agent.timescale == DEADLINE else {"discount": _LONG_RUN}
        policy = plan["policy"].where(plan["converged"], 1 / plan.sizes["action"]).reset_coords(drop=True)
        visits = occupancy(listed, policy, self.start, **timescale, **(self.options | {"precision": "float64"}))
        usable = (plan["converged"] & visits["converged"]).reset_coords(drop=True)
        self.statuses.append((visits if plan["converged"][0] else plan)["status"].values[0])
        shares = (visits / visits.sum(["state", "action"])).reset_coords(drop=True)
        welfare = (plan["value"].isel(step=0, missing_dims="ignore") * self.start).sum("state").reset_coords(drop=True)
        if self.numeraire is not None and drawn.weights is not None:
            welfare = welfare / np.abs(drawn.weights[:, self.numeraire])
        outcomes = {"policy": policy, "state_share": shares.sum("action"), "action_share": shares.sum("state")}
        outcomes = {name: x.where(usable) for name, x in (outcomes | {"welfare": welfare}).items()}
        return {name: x.drop_vars(_DRAW, errors="ignore") for name, x in (outcomes | {"converged": usable}).items()}


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    def table(name: str, *more: str) -> pd.DataFrame:
        part = result[[str(each) for each in result if str(each).startswith(name)] + list(more)]
        return part.to_dataframe().reset_index() if part.dims else part.expand_dims(scenario=[0]).to_dataframe()

    files = {"actions.csv": "action_share", "states.csv": "state_share", "policy.csv": "policy"}
    return {"summary.csv": table("welfare", "status")} | {file: table(name) for file, name in files.items()}
