"""The best run of EM as a Dataset, with its types in a stable order."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import expit, logit

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.fitting import cases, covariance
from jaxirl.drivers.fitting.profile import Z
from jaxirl.drivers.mixing import layout
from jaxirl.drivers.mixing.runs import Runs
from jaxirl.drivers.remembering import history_variables
from jaxirl.files.agents import Agent
from jaxirl.identity import description
from jaxirl.irl.maxent_loss import TOP_DISCOUNT
from jaxirl.irl.priors import Penalty, Prior
from jaxirl.irl.types import Switching
from jaxirl.numerics.status import Status, usable
from jaxirl.planning.timescale import DISCOUNTED, LOOKAHEAD
from jaxirl.shapes import Cell, Floats

_MOST_PARAMETERS = 1_024  # for standard errors
_DIFFERENCE = 1e-4
_FEWEST_UNITS = 0.5
_SAME_POLICY = 0.01  # in total variation, over the logged decisions


def _covariances(runs: Runs, cell: Cell, params: Floats) -> Floats:
    """`[agents, P, P]`, from the Hessian of the objective with the types summed out: differences of its gradient."""
    free, gains, agents = cell["free"], cell["gains"], len(cell["active"])
    used = np.vstack([gains[0] != 0, np.outer(cell["active"], gains[1] != 0)])
    logits = np.tile(
        cell["active"] & (np.arange(agents) > 0), (len(params) - free.size) // agents
    )  # each row's first is its base
    moved = np.flatnonzero(np.append(used, logits))
    steps = _DIFFERENCE * np.eye(len(params))[moved]
    probes = [cell | {"start": params + step, "max_steps": np.int32(1)} for step in (*steps, *-steps)]
    slopes = replace(runs, runtime=replace(runs.runtime, precision="float64")).run(probes, ("gradient",))["gradient"][
        :, moved
    ]
    hessian = np.subtract(*np.split(slopes, 2)) / (2 * _DIFFERENCE)
    sizes, directions = np.linalg.eigh((hessian + hessian.T) / 2)
    root = np.zeros((len(params), len(moved)))
    root[moved] = directions / np.sqrt(sizes.clip(1e-12))  # a flat direction gets a vast error
    rows = root[: free.size].reshape(*free.shape, -1)
    each = rows[0] * gains[0][:, None] + rows[1:] * gains[1][:, None]
    return np.asarray(each @ each.mT)


def _errors(covariances: Floats, fitted: dict[str, Any]) -> dict[str, Any]:
    units, n = fitted["units"], len(fitted["units"])
    spread = covariances[:, :n, :n] / np.outer(units, units)
    error = np.sqrt(covariance.diagonal(spread))
    tables = {
        "weights_se": error,
        "weights_low": fitted["weights"] - Z * error,
        "weights_high": fitted["weights"] + Z * error,
    }
    variables: dict[str, Any] = {name: (("feature",), x) for name, x in tables.items()} | {
        "covariance": (("feature", "feature_2"), spread)
    }
    if covariances.shape[-1] > n:
        discount, error = fitted["discounts"], np.sqrt(covariances[:, -1, -1])
        slope = discount * (1 - discount / TOP_DISCOUNT)
        for side, sign in (("low", -1), ("high", 1)):
            variables[f"discount_{side}"] = (), TOP_DISCOUNT * expit(logit(discount / TOP_DISCOUNT) + sign * Z * error)
        variables["discount_se"] = (), slope * error
        variables["discount_covariance"] = ("feature",), covariances[:, :n, -1] * slope[:, None] / units
    return variables


def _types(runs: Runs, fitted: dict[str, Any], count: int) -> tuple[Any, dict[str, Any], dict[str, Any], bool]:
    """Their order, commonest first; the variables and coordinates of their mixing; and whether one is redundant."""
    demos, units, log_policy = runs.case.demos, runs.units, fitted["log_policy"][:count].reshape(count, -1)
    if chained := isinstance(runs.method, Switching):
        mixing = fitted["mixing"][: count + 1, :count]
        membership = layout.switching_chances(demos, log_policy, mixing, runs.runtime)[1]
        dim, names, copies = "decision", demos.rows.to_numpy(), demos.weights
    else:
        membership, copies = (
            layout.mixture_chances(demos, units, log_policy, fitted["mixing"][0, :count])[1],
            units.copies,
        )
        dim, names = ("episode", demos.episodes) if demos.subject is None else ("subject", demos.subjects)
    sizes = copies @ membership
    order = np.argsort(-sizes, kind="stable")
    variables = {"share": ("type", sizes[order] / sizes.sum()), "membership": ((dim, "type"), membership[:, order])}
    variables["first_share"] = ("type", fitted["mixing"][0, order])
    coords: dict[str, Any] = {"type": np.arange(count), dim: np.arange(len(copies)) if names is None else names}
    if chained:
        variables["transition"] = (("type", "next_type"), mixing[1:][np.ix_(order, order)])
        coords["episode"] = (dim, demos.episode if demos.episodes is None else demos.episodes[demos.episode])
    policy, visits = np.exp(fitted["log_policy"][:count]), demos.total(demos.state_code, len(demos.states))
    apart = [np.abs(one - policy[:at]).sum(1) @ visits / visits.sum() / 2 for at, one in enumerate(policy)]
    empty = sizes.min() < _FEWEST_UNITS * min(copies.mean(), 1)
    return order, variables, coords, bool(empty or (np.concatenate(apart) < _SAME_POLICY).any())


def dataset(runs: Runs, cell: Cell, standard_errors: bool) -> xr.Dataset:
    mdp, demos, method = runs.case.mdp, runs.case.demos, runs.method
    fitted = {name: x[0] for name, x in runs.run([cell]).items()}
    by_agent: dict[str, Any] = {"weights": (("feature",), fitted["weights"])}
    by_agent["reward"] = ("state", "action")[: fitted["reward"].ndim - 1], fitted["reward"]
    by_agent["policy"] = ("state", "action"), np.exp(fitted["log_policy"].mT)
    by_agent |= {"learned_discount": ((), fitted["discounts"])} if runs.learn_discount else {}
    status, coords = int(fitted["status"]), dict[str, Any]()
    if standard_errors and method.linear and usable(status) and len(cell["start"]) <= _MOST_PARAMETERS:
        by_agent |= _errors(_covariances(runs, cell, fitted["params"].astype(float)), fitted)
    if runs.hidden:
        order, variables, coords, redundant = _types(runs, fitted, int(cell["active"].sum()))
        status, dim = Status.REDUNDANT_TYPE if redundant and usable(status) else status, "type"
    else:
        order, dim, coords = slice(-1), "subject", {"subject": demos.subjects, "spread": cell["gains"][1].max()}
        variables = {
            f"population_{name}": (dims, x[-1])
            for name, (dims, x) in by_agent.items()
            if name.startswith(("weights", "policy"))
        }
    variables |= {name: ((dim, *dims), x[order]) for name, (dims, x) in by_agent.items()}
    totals = {"log_likelihood": cell["times"] @ fitted["by_unit"], "status": np.int32(status)}
    totals |= {name: fitted[name] for name in ("objective", "iterations")}
    variables |= Batch().variables({name: np.array([x]) for name, x in totals.items()}) | history_variables(mdp.history)
    variables["decisions"] = ("state", demos.total(demos.state_code, len(demos.states)))
    coords |= {"state": mdp.states, "action": mdp.actions} | {
        name: cell[name] for name in ("discount", "horizon") if name in cell
    }
    if method.linear:
        names = mdp.states if mdp.features is None else mdp.feature_names
        coords |= {"feature": names} | ({"feature_2": names} if "covariance" in variables else {})
    record = {
        "method": method.name,
        "options": description(method),
        "estimated_model": runs.case.estimated,
        "several": dim,
    }
    record |= {
        "features": cases.source_of_features(runs.case),
        "prior": str(Prior.with_penalty(Penalty(*cell["prior"]))),
    }
    attrs = batches.dataset(
        "fit", {}, {}, None, record | {"errors": "hessian", "subject": method.by}, runs.runtime
    ).attrs
    return xr.Dataset(variables, coords, attrs | Agent(1.0, LOOKAHEAD if "horizon" in cell else DISCOUNTED).attrs())
