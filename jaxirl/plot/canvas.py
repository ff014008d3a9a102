"""The look that all figures share."""

import io
import math
from functools import cache
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from jaxirl.shapes import HostArray

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY, BLACK = COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#888888", "#000000",
)  # fmt: skip
MAX_TICKS = 40
MAX_PANELS = 24


def _usual_font() -> str:
    return FontProperties().get_name()


@cache
def _font_with(letter: str) -> str | None:
    """An installed font that can draw it. Last Resort draws only a box."""
    paths = [
        findfont(FontProperties()),
        *(font.fname for font in fontManager.ttflist if "Last Resort" not in font.name),
    ]
    return next((font.family_name for font in map(get_font, paths) if font.get_char_index(ord(letter))), None)


class Sheet(Figure):
    """A figure that a notebook shows without pyplot."""

    def draw(self, renderer: Any) -> None:
        for each in self.findobj(Text):
            if others := {font for letter in each.get_text() if (font := _font_with(letter))} - {_usual_font()}:
                each.set_fontfamily([_usual_font(), *sorted(others)])
        super().draw(renderer)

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


def facets(
    result: xr.Dataset, name: str, core: tuple[str, ...], columns: int = 3, **options: Any
) -> tuple[Figure, list[tuple[Axes, xr.Dataset]]]:
    """A titled panel for each cell of a variable, whose own dimensions are `core`. Of many, the first."""
    sizes = {dim: size for dim, size in result[name].sizes.items() if dim not in core}
    places = [dict(zip(sizes, at, strict=True)) for at in islice(np.ndindex(*sizes.values()), MAX_PANELS)]
    columns = min(columns, len(places))
    figure, axes = panels(-(-len(places) // columns), columns, **options)
    for axis, place in zip_longest(axes.flat, places):
        axis.set_visible(place is not None)
        label(axis, title=", ".join(text(f"{dim} {result[dim].values[at]}") for dim, at in (place or {}).items()))
    if (total := math.prod(sizes.values())) > len(places):
        figure.suptitle(f"the first {len(places)} of {total:,}", fontsize=10)
    return figure, [(axis, result.isel(place)) for axis, place in zip(axes.flat, places, strict=False)]


def text(label: Any) -> str:
    """A user's label, which Matplotlib must not read as mathematics. A letter that no font has is spelled in code."""
    label = "".join(letter if _font_with(letter) else letter.encode("unicode_escape").decode() for letter in str(label))
    return (label if len(label) <= 40 else label[:39] + "…").replace("$", r"\$")


def label(axis: Axes, x: str = "", y: str = "", title: str = "") -> None:
    axis.set_xlabel(x, fontsize=9)
    axis.set_ylabel(y, fontsize=9)
    axis.set_title(title or axis.get_title(), fontsize=10)


def label_ticks(axis: Any, labels: Any, most: int = MAX_TICKS, **style: Any) -> None:
    at = np.arange(0, len(labels), -(-len(labels) // most))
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
