"""Numbers as tables spell them: with either decimal mark, as percentages or fractions, or as true and false."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxirl.inputs.labels import Labels, matches
from jaxirl.shapes import Floats

FLAGS = dict.fromkeys(("1", "true", "yes", "t", "y"), 1.0) | dict.fromkeys(("0", "false", "no", "f", "n"), 0.0)

_PLAIN = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity))$"
_GROUPED = r"^[-+]?[1-9][0-9]{0,2}([, '][0-9]{3})+(\.[0-9]*)?$"
_SWAP = str.maketrans(",.", ".,")


def parse(texts: Labels, mark: str = ".") -> Floats:
    """NaN where a text is no number with this decimal mark."""
    cells = pa.array([text.translate(_SWAP) for text in texts.tolist()] if mark == "," else texts, pa.string())
    numbers, simple = np.full(len(texts), np.nan), matches(cells, _PLAIN)
    numbers[simple] = pc.utf8_ltrim(cells.filter(simple), "+").cast(pa.float64())
    numbers[~simple] = [_spelled(text) for text in cells.filter(~simple).to_pylist()]
    return numbers


def _spelled(text: str) -> float:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/").strip()
    if text.lower() in ("true", "false", "yes", "no"):
        return FLAGS[text.lower()]
    if text.endswith("%"):
        return _spelled(text[:-1]) / 100
    if fraction := re.fullmatch(r"([-+]?[0-9]+) ?/ ?([1-9][0-9]*)", text):
        return int(fraction[1]) / int(fraction[2])
    text = re.sub("[, ']", "", text) if re.match(_GROUPED, text) else text
    return float(text) if re.match(_PLAIN, text) else np.nan


def either_way(texts: Labels) -> Floats:
    numbers = parse(texts)
    return np.where(np.isnan(numbers), parse(texts, ","), numbers) if matches(texts, ",").any() else numbers


def ambiguous(texts: Labels) -> NDArray[np.bool_]:
    """1,234 and 1.234 are a little over one, or over a thousand."""
    return matches(texts, r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3} ?%?$")


def decimal_mark(texts: Labels) -> str:
    """The mark that most of these numbers show beyond doubt, or nothing."""
    sure = texts[~ambiguous(texts)]
    pattern = r"^[-+\x{{2212}}]?[0-9]*([{1} ][0-9]{{3}})*[{0}][0-9]+([eE][-+]?[0-9]+)? ?%?$"
    shown = {marks[0]: matches(sure, pattern.format(*marks)).sum() for marks in (".,", ",.")}
    return max(shown, key=lambda mark: shown[mark]) if any(shown.values()) else ""
