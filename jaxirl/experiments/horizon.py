"""The effective-horizon paper: its sweep, its table, its three questions and its bound."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl import envs, theory
from jaxirl.drivers.fitting.cases import METHODS
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT
from jaxirl.drivers.sweeping.results import one_method, timescale
from jaxirl.experiments import published
from jaxirl.inputs.mdp import MDP

FULL: dict[str, Any] = {"task": list(envs.TASKS), "method": list(METHODS)}
QUICK = FULL | {
    "environments": 3,
    "coverage": [0.1, 0.3, 0.4, 0.5, 0.8],
    "discount": list(published.LP_DISCOUNTS),
    "horizon": list(published.MAXENT_HORIZONS),
}


def comparison(grid: xr.Dataset) -> pd.DataFrame:
    """Each published cell that the sweep holds, with our mean and the distance in combined standard errors.

    The published side counts as ten environments with our own standard deviation.
    """
    sources: dict[str, Any] = {
        "lp-paper": (published.LP_DISCOUNTS, published.LP_ERRORS),
        "maxent-paper": (published.MAXENT_HORIZONS, published.MAXENT_ERRORS),
    }
    rows = []
    for method in [name for name in sources if name in np.atleast_1d(grid["algorithm"].values)]:
        case, (columns, table) = one_method(grid, method), sources[method]
        x = timescale(case)
        for (task, coverage), figures in table.items():
            for at, figure in zip(columns, figures, strict=True):
                cell = {"task": task, "coverage": coverage, x: at}
                if all(value in case.indexes[name] for name, value in cell.items()):
                    ours = case["error_count"].sel(cell).dropna("environment").values
                    error = ours.std(ddof=1) * np.sqrt(1 / ours.size + 1 / published.ENVIRONMENTS)
                    rows.append((method, task, coverage, at, figure, ours.mean(), (ours.mean() - figure) / error))
    return pd.DataFrame(rows, columns=["algorithm", "task", "coverage", "timescale", "published", "ours", "z"])


def questions(grid: xr.Dataset) -> pd.DataFrame:
    """The figures behind the paper's Q1 to Q3, pooled over tasks, for each method with a timescale."""
    rows = []
    for method in [name for name in grid["algorithm"].values if name != "cloning"]:
        case = one_method(grid, method)
        x = timescale(case)
        if x == "discount":  # with every state shown there is nothing to infer
            case = case.sel(coverage=case["coverage"] < 1)
        errors = case["error_count"].where(case["converged"]).mean("environment")
        best = errors.idxmin(x).mean("task")
        validated = case["cv_error_count"].notnull()
        rows.append({
            "algorithm": method,
            "errors at longest": float(errors.isel({x: -1}).mean()),
            "errors at best": float(errors.min(x).mean()),
            "best, least data": float(best[0]),
            "best, middling": float(best[len(best) // 2]),
            "best, most data": float(best[-1]),

            "cross-validated": float(case["cv_error_count"].mean()),
            "oracle": float(case["oracle_error_count"].where(validated).mean()),
        })  # fmt: skip
    return pd.DataFrame(rows)


def bound_and_loss(case: xr.Dataset, mdp: MDP, delta: float = 0.1) -> xr.Dataset:
    """Theorem 4.1's terms for one task and method, with the sampled policy class, and the mean value loss."""
    discounts, n_states = case["discount"].values, mdp.dynamics.n_states
    sizes = theory.policy_class_size(mdp.dynamics, discounts)
    estimation, gap = theory.sample_bound(
        discounts,
        TRUE_DISCOUNT,
        samples=case["coverage"].values[:, None] * n_states,
        n_states=n_states,
        log_policies=np.log(sizes),
        delta=delta,
        r_max=float(np.ptp(mdp.reward)),
    )
    terms = {
        "estimation": (("coverage", "discount"), estimation),
        "discount_gap": ("discount", gap),
        "policies": ("discount", sizes),
    }
    return xr.Dataset(terms | {"value_loss": case["value_loss"].mean("environment")})
