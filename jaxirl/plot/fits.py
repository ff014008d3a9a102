"""Figures of one fit to a log."""

import json

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxirl.drivers.fit_report import curve, timescale
from jaxirl.errors import require
from jaxirl.plot import canvas
from jaxirl.plot.canvas import BLUE, GREEN, GREY, ORANGE, label, label_ticks, panels, text

_BASELINES = {
    "cloning_score": ("cloning", GREEN, "--"),
    "memory_score": ("counts with memory", canvas.PURPLE, "-."),
    "uniform_score": ("uniform policy", GREY, ":"),
}


def held_out(result: xr.Dataset) -> Figure:
    """A cross-validation's held-out curve beside the baselines, and in close-up with paired standard errors."""
    x, scores = timescale(result), curve(result)
    figure, axes = panels(1, 2, width=3.8, height=3.1)
    score, plausible = scores["score"].where(scores["converged"]), scores["plausible"].values
    wide, close = axes[0]
    at, best = scores[x].values, result[f"best_{x}"].item()
    if x == "timescale":
        at, best = np.arange(len(at)), at.tolist().index(best)
        for axis in (wide, close):
            label_ticks(axis.xaxis, scores[x].values, rotation=45, ha="right")
    wide.plot(at, score, ".-", color=BLUE, label=text(json.loads(result.attrs["settings"])["method"]))
    top, reach = (
        float(score.max()),
        5 * max(float(score.max() - score.min()), abs(float(score.max() - result["cloning_score"]))),
    )
    for name, (words, colour, style) in _BASELINES.items():
        if name in result and (name != "memory_score" or result["memory_length"]):
            level = float(result[name])
            near = top - level <= reach  # a far one would flatten the curve
            wide.axhline(
                level if near else np.nan,
                color=colour,
                linestyle=style,
                label=words if near else f"{words}: {level:,.0f}",
            )
    shortfall = score - score.max()
    close.errorbar(at, shortfall, scores["score_se"], color=BLUE, elinewidth=0.7)
    close.plot(at[plausible], shortfall[plausible], "o", color=ORANGE, markersize=5, zorder=3, label="plausible")
    close.plot(
        best,
        float(result.get("best_score", score.max()) - score.max()),
        "*",
        color=canvas.RED,
        markersize=12,
        zorder=4,
        label="best",
    )
    label(wide, x, f"held-out {json.loads(result.attrs['settings'])['score']}")
    label(close, x, "difference from the best", "the data cannot choose" if result["flat"] else "")
    if x in ("horizon", "types"):
        for axis in (wide, close):
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(figure, 5)
    return figure


def counterfactual(result: xr.Dataset) -> Figure:
    """The actions' long-run shares and the change in welfare, with 95% intervals, against what was changed."""
    require("action_share" in result, "expected a result of counterfactual")
    changed, curve = json.loads(result.attrs["settings"])["changed"], "scenario" in result.dims
    result = (
        result.sortby("scenario") if curve else result.drop_vars("scenario", errors="ignore").expand_dims(scenario=[0])
    )
    figure, axes = panels(1, 2, width=3.6, height=3.1)
    commonest = np.sort(np.argsort(-result["action_share"].mean("scenario").values)[: len(canvas.COLOURS)])
    series = [
        (axes[0, 0], result.isel(action=at), "action_share", text(result["action"].values[at])) for at in commonest
    ]
    for (axis, part, name, title), colour in zip(
        [*series, (axes[0, 1], result, "welfare_change", None)],
        [*canvas.COLOURS[: len(series)], canvas.BLACK],
        strict=True,
    ):
        x = part["scenario"].values + (0 if curve or title is None else len(axis.lines))
        axis.plot(x, part[name], "o-", color=colour, markersize=3, label=title)
        if f"{name}_low" in part:
            draw = axis.fill_between if len(x) > 1 else axis.vlines
            draw(x, part[f"{name}_low"], part[f"{name}_high"], color=colour, alpha=0.2 if len(x) > 1 else 0.6)
    for axis, name in zip(axes[0], ("long-run share", "change in welfare"), strict=True):
        label(axis, text(changed) if curve else "", name)
        axis.xaxis.set_visible(curve)
    canvas.legend(figure)
    return figure
