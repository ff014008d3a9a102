"""Which type each part of a log belongs to."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxirl.errors import require
from jaxirl.plot.canvas import COLOURS, label, label_ticks, panels

_EPISODES, _STEPS, _BARS = 40, 2_000, 2_000


def membership(fit: xr.Dataset) -> Figure:
    """Each episode's or subject's chance of each type, in the log's order; or the first episodes' at every step."""
    require("membership" in fit, "expected a fit of Mixture or Switching")
    chances, dim = fit["membership"].values, fit["membership"].dims[0]
    colours = np.array([to_rgb(COLOURS[at % len(COLOURS)]) for at in range(chances.shape[1])])
    figure, axes = panels(1, 1, width=6.5, height=3.6)
    axis = axes[0, 0]
    axis.grid(False)
    if dim == "decision":
        episode, names = pd.factorize(fit["episode"].values)
        step = pd.Series(episode).groupby(episode).cumcount().to_numpy()
        shown = (episode < _EPISODES) & (step < _STEPS)
        image = np.ones((episode[shown].max() + 1, step[shown].max() + 1, 3))
        image[episode[shown], step[shown]] = chances[shown] @ colours
        axis.imshow(image.clip(0, 1), aspect="auto", interpolation="nearest")
        label_ticks(axis.yaxis, names[: len(image)].tolist(), 20)
        label(axis, "step", "episode")
    else:
        at = np.unique(np.linspace(0, len(chances) - 1, _BARS).astype(int))
        axis.stackplot(np.arange(len(at) + 1) - 0.5, chances[[*at, -1]].T, colors=colours, step="post", linewidth=0)
        label_ticks(axis.xaxis, fit[dim].values[at].tolist(), 20, rotation=90)
        axis.margins(0)
        label(axis, str(dim), "chance of each type")
    patches = [Patch(color=colour, label=f"type {at}") for at, colour in enumerate(colours)]
    figure.legend(handles=patches, loc="outside lower center", ncols=8, frameon=False, fontsize=9)
    return figure
