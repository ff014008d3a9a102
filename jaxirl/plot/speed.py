"""The figure of a benchmark run."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxirl.plot.canvas import BLUE, GREY, RED, label, panels


def speed_ratios(table: pd.DataFrame) -> Figure:
    """How many times faster each job runs than its rival, from the table that `jaxirl benchmark` writes."""
    figure, axes = panels(1, 1, width=6.5, height=0.7 + 0.22 * len(table))
    axis, ratios = axes[0, 0], table["ratio"].to_numpy()
    bars = axis.barh(np.arange(len(table)), ratios - 1, left=1, color=np.where(ratios < 1, RED, BLUE))
    axis.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios], padding=2, fontsize=8)
    axis.set_yticks(np.arange(len(table)), table["job"])
    axis.set(xscale="log", ylim=(len(table) - 0.5, -0.5), xlim=(min(0.9, ratios.min() / 2), 2 * ratios.max()))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.xaxis.set_minor_formatter("")
    axis.axvline(1, color=GREY)
    label(axis, f"times faster than {' or '.join(table['rival'].unique())}, warm")
    return figure
