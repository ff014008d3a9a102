"""Flows on a map."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from jaxirl.errors import require
from jaxirl.inputs import labels
from jaxirl.plot.canvas import BLACK, BLUE, panels

_BUSY = LinearSegmentedColormap.from_list("busy", ["lightgrey", BLUE, BLACK])


def flows(result: xr.Dataset) -> Figure:
    """The flows that `ji.flows` gives, and beside them any change. Each direction keeps to its right."""
    require("flow" in result, "expected a result of flows")
    require("coordinates" in result, "a map needs the network's coordinates; give them to read_network")
    ends = np.stack(
        [result["coordinates"].values[labels.locate(result[x].values, result["state"].values)] for x in ("from", "to")],
        1,
    )
    lines = ends + 0.06 * (np.diff(ends, axis=1)[..., ::-1] * [1, -1])
    names = [name for name in ("flow", "flow_change") if name in result]
    figure, axes = panels(1, len(names), width=4.4, height=4.0)
    for axis, name in zip(axes[0], names, strict=True):
        values, changed = result[name].values, name != "flow"
        widths = (0.15 + np.abs(values) / max(np.abs(values).max(), 1e-12)) * np.clip(60 / len(values) ** 0.5, 1, 4)
        style: dict[str, Any] = (
            {"cmap": "coolwarm", "norm": CenteredNorm()} if changed else {"cmap": _BUSY, "norm": Normalize(0)}
        )
        drawn = axis.add_collection(LineCollection(list(lines), array=values, linewidths=widths, **style))
        figure.colorbar(drawn, ax=axis, shrink=0.8, label="change in trips" if changed else "trips")
        axis.autoscale()
        axis.set(aspect="equal")
        axis.set_axis_off()
    return figure
