"""A cross-validated fit, as tidy tables and in words."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers.fitting import checks
from jaxirl.drivers.fitting.choosing import RANGE
from jaxirl.drivers.fitting.intervals import rests_on_prior
from jaxirl.drivers.fitting.summary import estimates
from jaxirl.errors import require
from jaxirl.numerics.status import Status, usable

_LISTED = 8
_MISFIT = 0.01
_VERDICTS = {
    checks.BETTER: "A reward explains this log better than chance, and better than cloning its choices.",
    checks.SAME: "A reward explains this log better than chance, and about as well as cloning its choices.",
    checks.WORSE: "Cloning the log's choices predicts them better than this reward does. Do not rely on what follows.",
    checks.NO_BETTER: "No reward was found that explains this log better than chance. Do not rely on what follows.",
}


def timescale(result: xr.Dataset) -> str:
    """The candidates' main dimension."""
    require("score" in result, "expected a result of cross_validate")
    for name in {"timescale", "types", "spread"} & set(result.dims):
        return name
    by_discount = "best_horizon" not in result or ("discount" in result.dims and "horizon" not in result.dims)
    return "discount" if by_discount else "horizon"


def curve(result: xr.Dataset) -> xr.Dataset:
    """The best candidate at each discount or horizon."""
    x = timescale(result)
    scores = result[["score", "score_se", "converged", "status"]]
    if others := [dim for dim in scores["score"].dims if dim != x]:
        scores = scores.isel(scores["score"].where(scores["converged"], -np.inf).argmax(others))
    scores["plausible"] = result["plausible"].any([dim for dim in result["plausible"].dims if dim != x])
    if x == "timescale":
        return scores
    return scores.sortby(x) if x in scores.dims else scores.expand_dims({x: [result[f"best_{x}"].item()]})


def _tidy(result: xr.Dataset, names: list[str]) -> pd.DataFrame:
    part = result[[name for name in names if name in result]]
    return part.to_dataframe(list(result[names[0]].dims)).reset_index()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    scores = curve(result).to_dataframe().reset_index()
    written = {
        "summary.csv": scores.assign(**{name: float(result[name]) for name in ("cloning_score", "uniform_score")}),
    }
    if "policy" in result:
        names = ["policy", "reward", "reward_low", "reward_high", "decisions", "information_gain"]
        written["policy.csv"] = _tidy(result, names)
    if "membership" in result:
        written["membership.csv"] = (
            result["membership"].reset_coords(drop=True).to_pandas().add_prefix("type ").reset_index()
        )
    if "weights" in result:
        written["weights.csv"] = _tidy(result, ["weights", "weights_se", "weights_low", "weights_high", "prior_share"])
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


def _count(number: int, noun: str, one: str, many: str) -> str:
    return f"{number:,} {noun} {one}" if number == 1 else f"{number:,} {noun}s {many}"


def _verdict(result: xr.Dataset, settings: dict[str, Any]) -> Iterator[str]:
    if "verdict" in result:
        yield _VERDICTS[result["verdict"].item()]
    best = float(result.get("best_score", result["score"].where(result["converged"]).max()))
    yield (
        f"Held-out {settings['score']}: {best:,.1f}; behaviour cloning {float(result['cloning_score']):,.1f};"
        f" uniform policy {float(result['uniform_score']):,.1f}."
    )
    if result.get("memory_wins", False):
        yield (
            f"Counts that remember the last {_count(int(result['memory_length']), 'action', '', '').strip()} score"
            f" {float(result['memory_score']):,.1f}, which is better. Try a model with memory (--memory), with several"
            " types of agent (--method mixture), or with intentions that change (--method switching)."
        )
    elif result.get("verdict") == checks.WORSE:
        yield "Try more features, several types of agent (--method mixture), or memory (--memory)."
    if "misfit_p" in result and result["misfit_p"] < _MISFIT:
        worst = result["state"].values[
            np.argsort(-result["misfit"].values)[: min(int((result["misfit"] > 0).sum()), 3)]
        ]
        where = _listed(worst)
        yield f"The features miss something: episodes depart from the fit in the same way, most of all in {where}."
    elif "misfit_p" in result:
        yield f"There is no sign that the features miss something (p = {float(result['misfit_p']):.2f})."
    failed = [("candidates", result["status"]), ("final fit", result["fit_status"])]
    for subject, statuses in failed + [("posterior", result[name]) for name in ["posterior_status"] if name in result]:
        for name, count in zip(*np.unique(statuses.values.astype(str), return_counts=True), strict=True):
            if not usable(status := Status[name.upper().replace("-", "_")]):
                yield f"{count} {subject} failed: {name}. {status.advice}"


def _limits(result: xr.Dataset) -> Iterator[str]:
    """What the data cannot say."""
    offered = result["reward_known"].any(result["reward_known"].dims[1:]) if "reward_known" in result else True
    if unvisited := int(((result["decisions"] == 0) & offered).sum()):
        yield f"{_count(unvisited, 'state', 'was', 'were')} never visited, of {result.sizes['state']:,}."
    if result["flat"]:
        yield f"The held-out curve is flat: the data cannot choose the {timescale(result)}."
    if "unidentified_alone" in result:
        yield from _contexts(result)
    if "unidentified" not in result:
        return
    names = result["feature"].values
    directions = [_direction(row, names) for row in result["unidentified"].values]
    if directions:
        more = f"; and {len(directions) - 3} more directions" if len(directions) > 3 else ""
        yield f"The data do not identify: {'; '.join(directions[:3])}{more}."
    sides = result["unbounded"].values if "unbounded" in result else np.zeros(len(names))
    for sign, side in ((1, "above"), (-1, "below")):
        if (sides == sign).any():
            yield f"Unbounded {side}: {_listed(names[sides == sign])}. The figure rests on the prior."
    leaning = rests_on_prior(result).values if "prior_share" in result else sides != 0
    if (leaning & (sides == 0)).any():
        yield f"The prior matters for: {_listed(names[leaning & (sides == 0)])}."
    if not directions and not leaning.any():
        yield "The data identify every weight."


def _contexts(result: xr.Dataset) -> Iterator[str]:
    def known(directions: int, discount: Any) -> str:
        weights = (
            f"all but {directions} direction{'s' * (directions > 1)} of the weights" if directions else "the weights"
        )
        return weights + ("" if discount is None else " and the discount" if discount else ", but not the discount")

    yield f"Together the contexts identify {known(result.sizes['direction'], result.get('discount_identified'))}."
    for name in result["context"].values[:_LISTED]:
        own = result.sel(context=name)
        yield f"Alone, {name} identifies {known(int(own['unidentified_alone']), own.get('discount_identified_alone'))}."


def _timescale(result: xr.Dataset) -> Iterator[str]:
    x, scores = timescale(result), curve(result)
    tried, plausible = scores[x].values, scores["plausible"].values
    if x == "timescale":
        yield f"Best: {result['best_timescale'].item()}. Plausible: {'; '.join(tried[plausible])}."
        return
    if x in ("types", "spread"):
        chosen = f"{'Types' if x == 'types' else 'Spread of the subjects'}: {result[f'best_{x}'].item():g}"
        yield chosen + (f", the least that is plausible among {_listed(tried)}." if len(tried) > 1 else ".")
        if "transition" in result:
            yield (
                "Chance of each type lasting a step: "
                + _listed(f"{x:.3g}" for x in np.diagonal(result["transition"]))
                + "."
            )
        return
    line = f"Best {x}: {result[f'best_{x}'].item():g}. Plausible: {_runs(tried, plausible)}."
    if len(tried) == 1 and "learned_discount" in result:
        line = f"Learned discount: {float(result['learned_discount']):.4g}."
    if len(tried) == 1 and "learned_discount" not in result:
        line = f"The {x} is taken to be {tried[0]:g}."
    elif f"{x}_low" in result:
        line += f" 95% interval: {float(result[f'{x}_low']):.4g} to {float(result[f'{x}_high']):.4g}."
    yield line
    lowest, highest = RANGE if x == "discount" else (1, np.inf)
    if len(tried) > 1 and ((plausible[0] and tried[0] > lowest) or (plausible[-1] and tried[-1] < highest)):
        yield f"That reaches the end of the {x}s tried, so others beyond it may do as well."


def _weights(result: xr.Dataset, settings: dict[str, Any]) -> Iterator[str]:
    for dim in {"type", "subject"} & set(result.get("reward", result["decisions"]).dims):
        for at in range(min(result.sizes[dim], _LISTED)):
            own = result.isel({dim: at})
            facts = [f"{dim.title()} {own[dim].item()}"] + (
                [f"{float(own['share']):.0%} of the log"] if "share" in own else []
            )
            yield ", ".join([*facts, f"discount {float(own.get('learned_discount', own['best_discount'])):.3g}."])
            yield from _weights(own, settings)
        return
    if "feature" not in result.coords:
        return
    weights = estimates(result)[: result.sizes["feature"] + ("discount_se" in result)].drop(columns=["z", "p"])
    largest = weights.iloc[np.sort(np.argsort(-weights["estimate"].abs().to_numpy())[:_LISTED])].dropna(
        axis=1, how="all"
    )
    title = "Weights" if len(weights) <= _LISTED else f"The {_LISTED} largest of {len(weights):,} weights"
    prior = result["best_prior"].item() if "best_prior" in result else settings.get("prior")
    yield title + {None: ":", "none": ", with no prior:"}.get(prior, f", under the prior {prior}:")
    yield largest.to_string(float_format="{:.4g}".format, na_rep="-")
    if "profile_discount" in result:
        yield f"The 95% intervals allow for the choice of {timescale(result)}; se takes it as known."
    if "weights_draws" in result:
        yield f"Where the prior matters, 95% intervals are the posterior's at the best {timescale(result)}."
    elif ("low" in largest and largest["low"].isna().any()) or ("low" not in largest and "prior_share" in result):
        yield "Where the prior matters, intervals need the posterior: ask for them."
    if np.isinf(result.get("clusters", 0)):
        yield "With so few episodes or clusters, the errors take decisions as independent."
    if failures := int(result.get("bootstrap_failures", 0)):
        yield f"{failures} bootstrap replicates failed, and are left out of the intervals."


def _data(result: xr.Dataset, settings: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{float(result['decisions'].sum()):,.10g} decisions in {settings['episodes']:,} episodes;"
        f" {result.sizes['state']:,} states, {result.sizes['action']:,} actions;"
        f" {f'{folds} folds' if (folds := settings['folds']) else 'scored on a held-out log'}."
    )
    if "seen_pairs" in result:
        yield f"Transitions are counted from the log, which shows {float(result['seen_pairs']):.0%} of the pairs."
    if "information_gain" in result:
        order = np.argsort(-result["information_gain"].values)[:5]
        yield f"More demonstrations would help most in these states: {_listed(result['state'].values[order])}."


def describe(result: xr.Dataset) -> str:
    """What the log says about the agent, in a few lines. The verdict comes first."""
    settings = json.loads(result.attrs["settings"])
    parts = [
        _verdict(result, settings),
        _limits(result),
        _timescale(result),
        _weights(result, settings),
        _data(result, settings),
    ]
    return "\n\n".join(filter(None, map("\n".join, parts)))
