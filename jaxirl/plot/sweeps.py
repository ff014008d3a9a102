"""Figures of a sweep, after the effective-horizon paper's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxirl.drivers.sweeping.experts import experts
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT
from jaxirl.drivers.sweeping.results import one_method, timescale
from jaxirl.errors import require
from jaxirl.inputs.mdp import MDP
from jaxirl.plot import canvas
from jaxirl.plot.canvas import BLUE, COLOURS, GREEN, GREY, ORANGE, band, label, panels, text, with_dims
from jaxirl.plot.maps import arrows, shade

_CURVES = 5
_DATA = "expert data (share of states)"
_ERRORS = "wrong states"


def _cases(grid: xr.Dataset) -> tuple[tuple[int, int], Iterator[tuple[int, int, str, xr.Dataset]]]:
    """The numbers of methods and tasks; and each pair's row, column, title and cells."""
    grid = with_dims(grid, "task", "algorithm")
    tasks, methods = grid["task"].values, grid["algorithm"].values
    cases = (
        (row, column, f"{text(task)}, {text(method)}", with_dims(one_method(grid.sel(task=task), method), "coverage"))
        for row, method in enumerate(methods)
        for column, task in enumerate(tasks)
    )
    return (len(methods), len(tasks)), cases


def _shown(case: xr.Dataset) -> list[tuple[float, Any]]:
    """A few coverages, each with its colour."""
    coverages = case["coverage"].values
    coverages = coverages[coverages != 1] if timescale(case) == "discount" and len(coverages) > _CURVES else coverages
    at = np.unique(np.linspace(0, len(coverages) - 1, _CURVES).round().astype(int))
    return list(zip(coverages[at], colormaps["viridis"](np.linspace(0, 0.85, len(at))), strict=True))


def _curves(axis: Axes, case: xr.Dataset, variable: str) -> None:
    x = timescale(case)
    values = with_dims(case, x)[variable].where(case["converged"])
    for coverage, colour in _shown(case):
        band(axis, values.sel(coverage=coverage), x, colour, f"{coverage:.0%}")
    if x == "horizon":
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=5))
    axis.set_ylim(bottom=0)
    axis.legend(
        title="data",
        fontsize=8,
        title_fontsize=8,
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        handlelength=1,
    )


def error_curves(grid: xr.Dataset, variable: str = "error_count") -> Figure:
    """Errors against the discount or horizon, for several amounts of data. Bands are one standard deviation."""
    shape, cases = _cases(grid)
    figure, axes = panels(*shape, width=4.2, height=3.0)
    for row, column, title, case in cases:
        _curves(axes[row, column], case, variable)
        label(
            axes[row, column],
            timescale(case),
            _ERRORS if variable == "error_count" else variable.replace("_", " "),
            title,
        )
    return figure


def _maps(axes: Any, mdp: MDP, finite_horizon: bool) -> None:
    require(mdp.grid is not None and mdp.reward is not None, "maps need an MDP with a grid and a reward")
    walker, _, value, _ = experts([mdp], finite_horizon)[0]
    reward = mdp.reward if mdp.reward.ndim == 1 else mdp.reward.max(1)
    shade(axes[0], mdp, value, "true value")
    shade(axes[1], mdp, reward, "true reward")
    shade(axes[2], mdp, reward, "expert policy", faint=True)
    arrows(axes[2], mdp, walker.successor)


def task_maps(mdp: MDP) -> Figure:
    """A grid task's true value, true reward and expert policy."""
    figure, axes = panels(1, 3, width=2.8)
    _maps(axes[0], mdp, False)
    return figure


def overview(grid: xr.Dataset, mdps: list[MDP]) -> Figure:
    """The paper's Figures 1 and 4, for one method: each task's maps, its first environment, and all of them."""
    (methods, tasks), cases = _cases(grid)
    require(methods == 1 and tasks == len(mdps), "an overview takes one method, and an MDP for each task")
    figure, axes = panels(tasks, 5, width=2.9, height=2.5, width_ratios=[1, 1, 1, 1.2, 1.2])
    for _, row, _, case in cases:
        x = timescale(case)
        _maps(axes[row, :3], mdps[row], case["algorithm"].item() == "maxent-paper")
        axes[row, 0].set_ylabel(text(case["task"].item()), fontsize=10)
        _curves(axes[row, 3], case.isel(environment=0), "error_count")
        axes[row, 3].get_legend().remove()
        _curves(axes[row, 4], case, "error_count")
        label(axes[row, 3], x, _ERRORS, "this environment")
        label(axes[row, 4], x, "", f"{case.sizes['environment']} environments")
    return figure


def _chooser(case: xr.Dataset) -> str:
    require("oracle_error_count" in case, "this figure needs a sweep over several discounts or horizons")
    return "cv" if "cv_error_count" in case else "oracle"


def _at_longest(case: xr.Dataset, chooser: str) -> xr.DataArray:
    errors = case["error_count"]
    return errors.sortby(timescale(case)).isel({timescale(case): -1}).where(case[f"{chooser}_error_count"].notnull())


def best_discount(grid: xr.Dataset) -> Figure:
    """The paper's Figures 2 and 5: the chosen discount or horizon against the amount of data, and its errors."""
    (methods, tasks), cases = _cases(grid)
    figure, axes = panels(2 * methods, tasks, height=2.3, width=3.4 if tasks > 1 else 4.4)
    for row, column, title, case in cases:
        x, chooser, (upper, lower) = timescale(case), _chooser(case), axes[2 * row : 2 * row + 2, column]
        name = "cross-validated" if chooser == "cv" else "oracle"
        band(upper, case[f"{chooser}_{x}"], "coverage", ORANGE, name, marker="o", markersize=3)
        band(lower, case[f"{chooser}_error_count"], "coverage", ORANGE, marker="o", markersize=3)
        if chooser == "cv":
            band(upper, case[f"oracle_{x}"], "coverage", GREEN, "oracle", linestyle=":")
            band(lower, case["oracle_error_count"], "coverage", GREEN, linestyle=":")
        upper.axhline(float(case[x].max()), color=BLUE, linestyle="--", label="longest tried")
        band(lower, _at_longest(case, chooser), "coverage", BLUE, linestyle="--")
        label(upper, "", f"best {x}", title)
        label(lower, _DATA, _ERRORS)
        lower.set_ylim(bottom=0)
    canvas.legend(figure)
    return figure


def validation_gap(grid: xr.Dataset) -> Figure:
    """The paper's Figures 3 and 6: what cross-validation loses to the oracle, and gains on the longest timescale."""
    shape, cases = _cases(grid)
    figure, axes = panels(*shape, width=3.4 if shape[1] > 1 else 5.0)
    for row, column, title, case in cases:
        require(_chooser(case) == "cv", "this figure needs a sweep with validate=True")
        axis, chosen = axes[row, column], case["cv_error_count"]
        axis.axhline(0, color=GREY, linewidth=0.8)
        band(
            axis,
            chosen - case["oracle_error_count"],
            "coverage",
            ORANGE,
            "cross-validated minus oracle",
            marker="o",
            markersize=3,
        )
        band(
            axis,
            _at_longest(case, "cv") - chosen,
            "coverage",
            BLUE,
            "longest minus cross-validated",
            marker="s",
            markersize=3,
        )
        label(axis, _DATA, f"difference in {_ERRORS}", title)
    canvas.legend(figure, 2)
    return figure


def method_comparison(grid: xr.Dataset) -> Figure:
    """Each method's errors against the amount of data, at the timescale that is best on average."""
    (_, tasks), cases = _cases(grid)
    figure, axes = panels(1, tasks, width=3.4 if tasks > 1 else 5.0, height=3.0)
    for row, column, _, case in cases:
        x = timescale(case)
        errors = with_dims(case, x)["error_count"].where(case["converged"])
        mean = errors.mean([dim for dim in errors.dims if dim not in ("coverage", x)])
        best = errors.isel({x: mean.fillna(np.inf).argmin(x)})
        band(
            axes[0, column],
            best,
            "coverage",
            COLOURS[row % len(COLOURS)],
            text(case["algorithm"].item()),
            marker="o",
            markersize=3,
        )
        label(axes[0, column], _DATA, _ERRORS, text(case["task"].item()))
    canvas.legend(figure, 5)
    return figure


def bound_terms(terms: xr.Dataset) -> Figure:
    """Theorem 4.1's two terms beside the measured loss, from `jaxirl.experiments.horizon.bound_and_loss`."""
    figure, axes = panels(1, terms.sizes["coverage"], height=3.0, sharey=True)
    for axis, coverage in zip(axes[0], terms["coverage"].values, strict=True):
        case = terms.sel(coverage=coverage)
        total = case["estimation"] + case["discount_gap"]
        axis.plot(case["discount"], case["estimation"], color=BLUE, label="estimation term")
        axis.plot(
            case["discount"],
            case["discount_gap"].where(case["discount"] != TRUE_DISCOUNT),
            color=GREEN,
            label="discount term",
        )
        axis.plot(case["discount"], total, color=canvas.BLACK, linestyle="--", label="bound")
        axis.plot(
            case["discount"], case["value_loss"], color=ORANGE, marker="o", markersize=3, label="measured value loss"
        )
        axis.set_yscale("log")
        label(axis, "discount", "value loss", f"{coverage:.0%} of states shown")
    canvas.legend(figure)
    return figure
