"""A cross-validated fit, as tidy tables and in words."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.errors import require
from jaxirl.numerics.status import Status

_LISTED = 8


def timescale(result: xr.Dataset) -> str:
    require("score" in result, "expected a result of cross_validate")
    by_discount = "best_horizon" not in result or ("discount" in result.dims and "horizon" not in result.dims)
    return "discount" if by_discount else "horizon"


def curve(result: xr.Dataset) -> xr.Dataset:
    """The best candidate at each discount or horizon."""
    x = timescale(result)
    scores = result[["score", "score_se", "converged", "status"]]
    if others := [dim for dim in scores["score"].dims if dim != x]:
        scores = scores.isel(scores["score"].where(scores["converged"], -np.inf).argmax(others))
    scores["plausible"] = result["plausible"].any([dim for dim in result["plausible"].dims if dim != x])
    return scores.sortby(x) if x in scores.dims else scores.expand_dims({x: [result[f"best_{x}"].item()]})


def _tidy(result: xr.Dataset, names: list[str]) -> pd.DataFrame:
    part = result[[name for name in names if name in result]]
    return part.to_dataframe(list(result[names[0]].dims)).reset_index()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    scores = curve(result).to_dataframe().reset_index()
    written = {
        "summary.csv": scores.assign(**{name: float(result[name]) for name in ("cloning_score", "uniform_score")}),
        "policy.csv": _tidy(result, ["policy", "reward", "reward_low", "reward_high", "decisions", "information_gain"]),
    }
    if "weights" in result:
        written["weights.csv"] = _tidy(result, ["weights", "weights_se", "weights_low", "weights_high"])
    return written


def _listed(items: Any) -> str:
    items = [str(item) for item in items]
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED} more" if len(items) > _LISTED else "")


def _runs(values: Any, kept: Any) -> str:
    """The kept values, with neighbours joined into ranges."""
    edges = np.flatnonzero(np.diff([False, *kept, False])).reshape(-1, 2)
    return ", ".join(f"{values[a]:g}" if b == a + 1 else f"{values[a]:g} to {values[b - 1]:g}" for a, b in edges)


def _direction(row: Any, names: Any) -> str:
    moved = np.flatnonzero(row)
    if len(moved) > 1 and np.allclose(row[moved], 1):
        return "a constant shift of " + ("all weights" if len(moved) == len(row) else _listed(names[moved]))
    return (
        _listed(f"{row[at]:+.3g} {names[at]}" for at in moved) if len(moved) > 1 else f"the weight of {names[moved[0]]}"
    )


def describe(result: xr.Dataset) -> str:
    """What the log says about the agent, in a few lines."""
    settings, x, scores = json.loads(result.attrs["settings"]), timescale(result), curve(result)
    lines = [
        f"{float(result['decisions'].sum()):,.10g} decisions in {settings['episodes']:,} episodes;"
        f" {result.sizes['state']:,} states, {result.sizes['action']:,} actions; {settings['folds']} folds."
    ]
    if "seen_pairs" in result:
        lines.append(
            f"Transitions are counted from the log, which shows {float(result['seen_pairs']):.0%} of the pairs."
        )
    prior = f" (prior {result['best_prior'].item()})" if "best_prior" in result else ""
    plausible = _runs(scores[x].values, scores["plausible"].values)
    lines.append(f"Best {x}: {result[f'best_{x}'].item():g}{prior}. Plausible: {plausible}.")
    if result["flat"]:
        lines.append(f"The held-out curve is flat: the data cannot choose the {x}.")
    best = float(scores["score"].where(scores["converged"]).max())
    lines.append(
        f"Held-out {settings['score']}: {best:,.1f}; behaviour cloning {float(result['cloning_score']):,.1f};"
        f" uniform policy {float(result['uniform_score']):,.1f}."
    )
    for subject, statuses, fine in (
        ("candidates", result["status"], result["converged"]),
        ("final fit", result["fit_status"], result["fit_converged"]),
    ):
        for name, count in zip(*np.unique(statuses.values[~fine.values].astype(str), return_counts=True), strict=True):
            lines.append(f"{count} {subject} failed: {name}. {Status[name.upper().replace('-', '_')].advice}")
    if result.get("bootstrap_failures", 0):
        lines.append(
            f"{int(result['bootstrap_failures'])} bootstrap replicates failed, and are left out of the intervals."
        )
    if "weights" in result:
        weights = tables(result)["weights.csv"].rename(columns=lambda name: name.removeprefix("weights_"))
        largest = weights.loc[weights["weights"].abs().nlargest(_LISTED).index.sort_values()]
        title = "Weights" if len(weights) <= _LISTED else f"The {_LISTED} largest of {len(weights):,} weights"
        lines += [
            "",
            f"{title} (se at the best {x}; 95% bootstrap interval over the plausible ones):",
            largest.to_string(index=False, float_format="{:.4g}".format),
            "",
        ]
    if "unidentified" in result:
        directions = [_direction(row, result["feature"].values) for row in result["unidentified"].values]
        more = f"; and {len(directions) - 3} more directions" if len(directions) > 3 else ""
        lines.append(
            f"The data do not identify: {'; '.join(directions[:3])}{more}."
            if directions
            else "The data identify every weight."
        )
    if "information_gain" in result:
        order = np.argsort(-result["information_gain"].values)[:5]
        lines.append(f"More demonstrations would help most in these states: {_listed(result['state'].values[order])}.")
    return "\n".join(lines)
