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
    wide.axhline(float(result["cloning_score"]), color=GREEN, linestyle="--", label="behaviour cloning")
    wide.axhline(float(result["uniform_score"]), color=GREY, linestyle=":", label="uniform policy")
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
    if x == "horizon":
        for axis in (wide, close):
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(figure, 5)
    return figure


def reward(fit: xr.Dataset) -> Figure:
    """The weights or the reward, with its 95% intervals, or else those of its standard errors."""
    name = "weights" if "weights" in fit else "reward"
    require(
        name in fit and set(fit[name].dims) <= {"feature", "state", "action"},
        "this figure needs one fit, with a reward",
    )
    if fit[name].ndim == 2:
        return _table(fit[name], "reward", "viridis")
    values, dim = fit[name].values, fit[name].dims[0]
    figure, axes = panels(1, 1, width=4.6, height=1.2 + 0.16 * min(len(values), canvas.MAX_TICKS))
    axis, at = axes[0, 0], np.arange(len(values))
    axis.axvline(0, color=GREY, linewidth=0.8)
    if f"{name}_low" in fit:
        axis.hlines(at, fit[f"{name}_low"], fit[f"{name}_high"], color=BLUE, alpha=0.5)
    elif f"{name}_se" in fit:
        axis.hlines(at, values - 1.96 * fit[f"{name}_se"], values + 1.96 * fit[f"{name}_se"], color=BLUE, alpha=0.5)
    axis.plot(values, at, "o", color=BLUE, markersize=4 if len(values) < 100 else 1.5)
    label_ticks(axis.yaxis, fit[dim].values.tolist())
    axis.set_ylim(len(values) - 0.5, -0.5)
    label(
        axis,
        name.removesuffix("s") + (", with its 95% interval" if f"{name}_low" in fit or f"{name}_se" in fit else ""),
    )
    return figure


def policy(fit: xr.Dataset) -> Figure:
    """The probability of each action in each state, at the first step if that matters."""
    table = fit["policy"].isel(step=0, missing_dims="ignore")
    require(table.ndim == 2, "this figure needs one fit; select one with .sel")
    return _table(table, "probability", "Blues", vmin=0, vmax=1)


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


def _table(values: xr.DataArray, name: str, colours: str, **limits: float) -> Figure:
    figure, axes = panels(1, 1, width=6.0, height=1.8 + 0.16 * min(values.sizes["action"], canvas.MAX_TICKS))
    axis = axes[0, 0]
    image = axis.imshow(values.transpose("action", "state"), aspect="auto", cmap=colours, **limits)
    axis.grid(False)
    figure.colorbar(image, ax=axis, label=name).ax.tick_params(labelsize=8)
    label_ticks(axis.xaxis, values["state"].values.tolist(), rotation=90)
    label_ticks(axis.yaxis, values["action"].values.tolist())
    label(axis, "state", "action")
    return figure
