"""Intervals by the profile likelihood: they span the timescales that the log allows, and need no prior on those."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri, stdtrit

from jaxirl.shapes import Floats

Z = float(ndtri(0.975))
_NODES = 13  # their envelope is within 1% of the whole interval's
_INSIDE = 5  # so many discounts within the interval locate its ends
_ZOOMS = 8


def critical(fit: xr.Dataset) -> Any:
    """The standard errors to each side of a 95% interval. Fewer clusters take more."""
    clusters = np.minimum(fit["clusters"].fillna(np.inf) if "clusters" in fit else np.inf, 1e9)
    return stdtrit(np.maximum(clusters - 1, 1), 0.975)


def discounts_within(
    objective: Callable[[Floats], Floats], tried: Floats, ends: tuple[float, float], drop: float
) -> Floats:
    """Discounts that span those whose `objective`, -inf where a fit fails, lies within `drop` of the best."""
    values = objective(tried)
    for _ in range(_ZOOMS):
        first, last = np.flatnonzero(values >= values.max() - drop)[[0, -1]]
        low, high = tried[first - 1] if first else ends[0], tried[last + 1] if last + 1 < len(tried) else ends[1]
        if (
            last - first + 1 >= _INSIDE
            and tried[0] <= low
            and high <= tried[-1]
            and high - low < 1.5 * (tried[last] - tried[first])
        ):
            break
        more = np.setdiff1d(np.linspace(low, high, 2 * _INSIDE + 3), tried)
        if not len(more):
            break
        order = np.argsort(np.append(tried, more))
        tried, values = np.append(tried, more)[order], np.append(values, objective(more))[order]
    first, last = np.flatnonzero(values >= values.max() - drop)[[0, -1]]
    root = np.sqrt(values.max() - values)  # nearly straight

    def crossing(inside: int, outside: int) -> float:
        if not 0 <= outside < len(tried) or np.isinf(root[outside]):
            return float(tried[inside])
        return float(np.interp(np.sqrt(drop), root[[inside, outside]], tried[[inside, outside]]))

    low, high = crossing(first, first - 1), crossing(last, last + 1)
    return np.unique(np.clip(low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, _NODES))) / 2, low, high))


def intervals(nodes: xr.Dataset, best: xr.Dataset, effect: float, features: Floats | None) -> dict[str, Any]:
    """`nodes` holds fits along `profile`. Each may stray by the standard errors that its own deviance leaves over."""
    nodes = nodes.isel(profile=(nodes["converged"] & np.isfinite(nodes["objective"])).values)
    if not nodes.sizes["profile"]:
        return {}
    deviance = 2 * (np.maximum(nodes["objective"].max(), best["objective"]) - nodes["objective"]) / effect
    left = critical(best) ** 2 - deviance
    kept = (left >= min(-0.2 * float(critical(best)) ** 2, float(left.max()))).values  # the ends were interpolated
    nodes, reach = nodes.isel(profile=kept), np.sqrt(left.isel(profile=kept).clip(1e-12))
    covariance, errors = nodes["covariance"].values, {"weights": nodes["weights_se"]}
    if features is None:
        errors["reward"] = nodes["reward"].copy(data=nodes["weights_se"].values)
    else:
        spread = [np.sqrt(np.abs((features @ each * features).sum(-1))) for each in covariance]
        errors["reward"] = nodes["reward"].copy(data=spread)
    variables = {
        "profile_weights": nodes["weights"].variable,
        "profile_covariance": nodes["covariance"].variable,
        "profile_reach": reach.variable,
    }
    for name, error in errors.items():
        variables[f"{name}_low"] = np.minimum((nodes[name] - reach * error).min("profile"), best[name]).variable
        variables[f"{name}_high"] = np.maximum((nodes[name] + reach * error).max("profile"), best[name]).variable
    for name in ("discount", "horizon"):
        if name in nodes:
            values = variables[f"profile_{name}"] = nodes[name].broadcast_like(reach).variable
            variables |= {f"{name}_low": values.min(), f"{name}_high": values.max()}
    return variables
