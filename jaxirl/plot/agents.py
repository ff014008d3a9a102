"""What a fitted agent wants and does. A batch of fits, or of types, becomes panels."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxirl.drivers.gathering import as_demonstrations
from jaxirl.drivers.remembering import on_states_of
from jaxirl.errors import require
from jaxirl.plot import canvas
from jaxirl.plot.canvas import BLUE, COLOURS, GREY, MAX_TICKS, facets, label, label_ticks, text


def reward(fit: xr.Dataset) -> Figure:
    """The weights or the reward, with its 95% intervals, or else those of its standard errors."""
    name = "weights" if "weights" in fit and "feature" in fit.coords else "reward"
    require(name in fit, "this figure needs a fit with a reward")
    if "action" in fit[name].dims:
        return _tables(fit[name].isel(step=0, missing_dims="ignore"), "reward", "viridis")
    dim = "feature" if name == "weights" else "state"
    at, known = np.arange(fit.sizes[dim]), f"{name}_low" in fit or f"{name}_se" in fit
    size: dict[str, Any] = {
        "width": 4.0,
        "height": 1.2 + 0.16 * min(len(at), MAX_TICKS),
        "sharex": True,
        "sharey": True,
    }
    figure, cells = facets(fit, name, (dim,), **size)
    for axis, cell in cells:
        values = cell[name].values
        axis.axvline(0, color=GREY, linewidth=0.8)
        if known:
            reach = 1.96 * cell.get(f"{name}_se", np.nan)
            low, high = cell.get(f"{name}_low", values - reach), cell.get(f"{name}_high", values + reach)
            axis.hlines(at, low, high, color=BLUE, alpha=0.5)
        axis.plot(values, at, "o", color=BLUE, markersize=4 if len(at) < 100 else 1.5)
        label_ticks(axis.yaxis, fit[dim].values.tolist())
        axis.set_ylim(len(at) - 0.5, -0.5)
        label(axis, name.removesuffix("s") + ", with its 95% interval" * known)
    return figure


def policy(fit: xr.Dataset) -> Figure:
    """The probability of each action in each state, at the first step if that matters."""
    require("policy" in fit, "this fit has a policy for each goal; draw its flows")
    return _tables(fit["policy"].isel(step=0, missing_dims="ignore"), "probability", "Blues", vmin=0, vmax=1)


def _tables(values: xr.DataArray, name: str, colours: str, **limits: Any) -> Figure:
    height = 1.8 + 0.16 * min(values.sizes["action"], MAX_TICKS)
    figure, cells = facets(values.to_dataset(name="table"), "table", ("state", "action"), 2, width=6.0, height=height)
    limits = limits or {"vmin": float(values.min()), "vmax": float(values.max())}
    for axis, cell in cells:
        image = axis.imshow(cell["table"].transpose("action", "state"), aspect="auto", cmap=colours, **limits)
        axis.grid(False)
        label_ticks(axis.xaxis, values["state"].values.tolist(), rotation=90)
        label_ticks(axis.yaxis, values["action"].values.tolist())
        label(axis, "state", "action")
    figure.colorbar(image, ax=[axis for axis, _ in cells], label=name).ax.tick_params(labelsize=8)
    return figure


def choices(fit: xr.Dataset, demos: Any) -> Figure:
    """For states that have an order: each action's fitted probability, over its frequency in the log.

    A dot's area grows with the decisions behind it.
    """
    require("policy" in fit, "this fit has a policy for each goal; draw its flows")
    log = on_states_of(fit, as_demonstrations(demos))
    counts = log.total(log.pair, len(log.states) * len(log.actions)).reshape(len(log.actions), -1)
    seen, commonest = counts.sum(0), np.sort(np.argsort(-counts.sum(1))[: len(COLOURS)])
    figure, cells = facets(
        fit.isel(step=0, missing_dims="ignore"), "policy", ("state", "action"), width=5.0, height=3.2
    )
    for axis, cell in cells:
        at = _ordered_axis(axis, fit["state"].values)
        for action, colour in zip(commonest, COLOURS, strict=False):
            axis.plot(at, cell["policy"].isel(action=action), color=colour, label=text(log.actions[action]))
            shares, sizes = counts[action, seen > 0] / seen[seen > 0], 4 + 60 * seen[seen > 0] / seen.max()
            axis.scatter(at[seen > 0], shares, sizes, color=colour, alpha=0.45, linewidth=0)
        label(axis, "state", "fitted (line) and logged (dots)")
    canvas.legend(figure)
    return figure


def _ordered_axis(axis: Axes, states: Any) -> Any:
    if states.dtype.kind in "iuf" and (np.diff(states) > 0).all():
        return states
    label_ticks(axis.xaxis, states.tolist(), rotation=90)
    return np.arange(len(states))
