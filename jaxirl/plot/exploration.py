"""Learning curves, after the AceIRL paper's."""

import json

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxirl.experiments.aceirl import for_curves
from jaxirl.exploration.strategies import STRATEGIES
from jaxirl.plot import canvas
from jaxirl.plot.canvas import COLOURS, GREY, band, label, panels, text

_COLUMNS = 3


def regret_curves(runs: xr.Dataset, max_samples: float | None = None) -> Figure:
    """Mean regret against samples with its 95% interval: a panel for each environment and round size."""
    threshold = json.loads(runs.attrs["settings"]).get("threshold")
    runs = for_curves(runs)
    cases = list(zip(runs["env"].values, runs["episodes_per_round"].values, strict=True))
    places = list(dict.fromkeys(cases))
    columns = min(len(places), _COLUMNS)
    figure, axes = panels(
        -(-len(places) // columns), columns, width=3.8 if columns > 1 else 5.4, height=3.0, sharey=True
    )
    names = list(dict.fromkeys([*STRATEGIES, *runs["strategy"].values]))
    for run, case in enumerate(cases):
        axis, name = axes.flat[places.index(case)], runs["strategy"].values[run]
        regret = runs["regret"].isel(run=run).dropna("samples", how="all").sel(samples=slice(None, max_samples))
        generative = name in STRATEGIES and STRATEGIES[name].generative
        # A seed that has stopped keeps its last regret, or the mean would show only the slow ones.
        held = regret.copy(data=pd.DataFrame(regret.values).ffill(axis=1).to_numpy())
        colour = COLOURS[names.index(name) % len(COLOURS)] if name != "follow-expert" else COLOURS[-1]
        band(
            axis,
            held,
            "samples",
            colour,
            text(name),
            interval=True,
            linestyle="--" if generative else "-",
            linewidth=1.3,
        )
        label(
            axis,
            "samples",
            "normalised regret" if places.index(case) % columns == 0 else "",
            f"{text(case[0])}, {case[1]:,} a round",
        )
    for at, axis in enumerate(axes.flat):
        axis.set_visible(at < len(places))
        axis.set(ylim=(-0.02, 1.02), xscale="log" if at < len(places) else "linear")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.xaxis.set_minor_formatter("")
        axis.axhline(np.nan if threshold is None else threshold, color=GREY, linewidth=0.8, linestyle=":")
    canvas.legend(figure)
    return figure
