"""The look that all figures share."""

import io
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxirl.shapes import HostArray

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY, BLACK = COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#888888", "#000000",
)  # fmt: skip
MAX_TICKS = 40


class Sheet(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=90)
        return image.getvalue()


def panels(
    rows: int, columns: int, width: float = 3.4, height: float = 2.7, **options: Any
) -> tuple[Figure, HostArray]:
    figure = Sheet(figsize=(width * columns + 1.2, height * rows + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25, linewidth=0.5)
        axis.set_axisbelow(True)
        axis.tick_params(labelsize=8)
    return figure, axes


def text(label: Any) -> str:
    """A user's label, which Matplotlib must not read as mathematics."""
    label = str(label)
    return (label if len(label) <= 40 else label[:39] + "…").replace("$", r"\$")


def label(axis: Axes, x: str = "", y: str = "", title: str = "") -> None:
    axis.set_xlabel(x, fontsize=9)
    axis.set_ylabel(y, fontsize=9)
    axis.set_title(title, fontsize=10)


def label_ticks(axis: Any, labels: Any, **style: Any) -> None:
    at = np.arange(0, len(labels), -(-len(labels) // MAX_TICKS))
    axis.set_ticks(at, [text(labels[index]) for index in at], **style)


def legend(figure: Figure, columns: int = 4) -> None:
    """One legend below the panels, with each label once."""
    entries = {
        name: handle for axis in figure.axes for handle, name in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )


def band(
    axis: Axes,
    values: xr.DataArray,
    x: str,
    colour: Any,
    name: str | None = None,
    *,
    interval: bool = False,
    **style: Any,
) -> None:
    """The mean along `x` over every other dimension, with one standard deviation, or the mean's 95% interval."""
    table = values.transpose(x, ...).values.reshape(values.sizes[x], -1)
    kept = np.isfinite(table).any(1)
    table, at = np.ma.masked_invalid(table[kept]), values[x].values[kept]
    mean, spread = table.mean(1), table.std(1) * (1.96 / np.sqrt(table.count(1)) if interval else 1)
    style = {"linewidth": 1.6, "marker": "o" if len(at) == 1 else None} | style
    axis.plot(at, mean, color=colour, label=name, **style)
    axis.fill_between(at, mean - spread, mean + spread, color=colour, alpha=0.14, linewidth=0)


def with_dims(result: xr.Dataset, *names: str) -> xr.Dataset:
    """Make scalar coordinates dimensions again, so that one loop serves both."""
    return result.expand_dims([name for name in names if name not in result.dims])
