"""Labels: when two are the same, where one stands among others, and which look like slips of the pen."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxirl.shapes import HostArray

Labels = HostArray

_INTEGER = r"^-?(0|[1-9][0-9]{0,17})(\.0+)?$"
_EXPONENT = r"^-?[0-9](\.[0-9]+)?[eE][-+][0-9]{1,2}$"  # with its sign, as R and spreadsheets write it


def matches(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(pa.array(texts, pa.string()), pattern))


def of_parts(parts: Iterable[Any]) -> str:
    """The label of a state that is made of several values, such as "(3, north)"."""
    texts = (_text(part) for part in parts)
    return f"({', '.join(repr(text) if re.search('[,()]', text) else text for text in texts)})"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return of_parts(value)
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)


def as_labels(values: Any) -> Labels:
    """Numbers stay numbers, and anything else becomes text."""
    if not isinstance(values, np.ndarray):
        listed = isinstance(values, list | tuple)
        values = np.asarray(pd.Index(values, tupleize_cols=False) if listed else values)
    if values.dtype.kind in "biufU" or values.ndim != 1:
        return values
    kind = pd.api.types.infer_dtype(values)
    if kind in ("integer", "floating", "boolean"):
        return np.array(values.tolist())
    return values.astype(str) if kind == "string" else np.array([_text(value) for value in values], dtype=str)


def _one_spelling(text: str) -> str:
    if text.isdecimal():  # full-width digits, say
        return "".join(str(int(digit)) for digit in text)
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip("\ufeff")


def tidy(labels: Labels) -> Labels:
    """Text without surrounding spaces, and with one spelling for each accent."""
    if labels.dtype.kind != "U":
        return labels
    labels = np.strings.strip(labels)
    foreign = (labels.view(np.uint32).reshape(len(labels), labels.itemsize // 4) > 127).any(1)
    spelled = [_one_spelling(text) for text in labels[foreign].tolist()]
    labels = labels.astype(np.result_type(labels, np.array(spelled, str)))
    labels[foreign] = spelled
    return labels


def _whole(texts: Labels) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Which texts spell a whole number, and those numbers."""
    cells, numbers = pa.array(texts, pa.string()), np.zeros(len(texts), np.int64)
    whole = matches(cells, _INTEGER).copy()
    numbers[whole] = pc.replace_substring_regex(cells.filter(whole), r"\.0+$", "").cast(pa.int64())
    for at in np.flatnonzero(~whole)[matches(cells.filter(~whole), _EXPONENT)]:
        if (number := float(texts[at])).is_integer() and abs(number) < 2**53:
            whole[at], numbers[at] = True, number
    return whole, numbers


def plain(labels: Labels) -> Labels:
    """Labels as integers if all are whole numbers: 3, 3.0 and "3" name one state, but "03" does not."""
    if labels.dtype.kind == "U":
        whole, numbers = _whole(labels if _whole(labels[:1])[0].all() else labels[:1])  # one word settles it
        return numbers if whole.all() and len(labels) else labels
    fractional = labels.dtype.kind == "f" and not ((labels == np.round(labels)) & (np.abs(labels) < 2**53)).all()
    return (
        labels
        if fractional or (labels.dtype == np.uint64 and labels.max(initial=0) >= 2**63)
        else labels.astype(np.int64)
    )


def sorting(texts: pa.Array) -> NDArray[np.intp]:
    """The order in which `union` is likely to put these."""
    digits = pc.all(pc.ascii_is_decimal(texts)).as_py()
    by = pa.table({"length": pc.binary_length(texts), "text": texts})
    return np.asarray(pc.sort_indices(by, [(key, "ascending") for key in by.column_names[not digits :]]), np.intp)


def keys(labels: Labels) -> Labels:
    """Text that is equal where labels are the same, whatever their types."""
    texts = tidy(labels.astype(str))
    whole, numbers = _whole(texts)
    return np.where(whole, numbers.astype(str), texts) if whole.any() else texts


def union(parts: list[Labels]) -> tuple[Labels, list[NDArray[np.int32]]]:
    """The sorted labels of several lists, and each list's positions in them."""
    parts = [plain(part) for part in parts]
    joined = np.concatenate([part for part in parts if len(part)] or parts)
    if joined.dtype.kind == "U" and _whole(joined)[0].any():
        _, first, same = np.unique(keys(joined), return_index=True, return_inverse=True)
        joined = joined[first][same]
    labels, inverse = np.unique(joined, return_inverse=True)
    return labels, np.split(inverse.astype(np.int32), np.cumsum([len(part) for part in parts])[:-1])


def joint(parts: list[Labels]) -> tuple[Labels, list[Any]]:
    """As `union`, but in the lists' own order where they agree."""
    if all(np.array_equal(part, parts[0]) for part in parts[1:]):
        return parts[0], [np.arange(len(parts[0]))] * len(parts)
    return union(parts)


def locate(labels: Labels, among: Labels) -> NDArray[np.int32]:
    """Each label's position in `among`, or -1."""
    if np.array_equal(labels, among):
        return np.arange(len(labels), dtype=np.int32)
    labels, among = as_labels(labels), as_labels(among)
    if "U" in (labels.dtype.kind, among.dtype.kind) or np.uint64 in (labels.dtype, among.dtype):
        labels, among = keys(labels), keys(among)
    else:
        labels, among = plain(labels), plain(among)
    distinct, first = np.unique(among, return_index=True)
    return np.append(first, -1).astype(np.int32)[pd.Index(distinct).get_indexer(pd.Index(labels))]


def numbered(labels: Labels) -> bool:
    """Whether these are 0, 1, 2 and so on, which is what having no labels looks like."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def _loose(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def twins(labels: Labels) -> tuple[int, int] | None:
    """Two words that differ only in letter case, spacing or a full stop. Short codes, such as a and A, may."""
    seen: dict[str, int] = {}
    for at in np.flatnonzero(matches(labels, r"\pL{3}")).tolist() if labels.dtype.kind == "U" else ():
        if (first := seen.setdefault(_loose(str(labels[at])), at)) != at:
            return first, at
    return None


def _spellings(label: str, mistyped: bool) -> Iterator[str]:
    """The label's words and numbers; and, if it may be `mistyped`, the same less one letter of a longer word."""
    words = [word.lstrip("0") or "0" for word in re.findall(r"[0-9]+|[^\W\d_]+|[-+](?=[0-9])", _loose(label))]
    yield " ".join(words) or label
    for at, word in enumerate(words if mistyped else ()):
        for letter in range(1, len(word)) if word.isalpha() and len(word) > 3 else ():
            yield " ".join([*words[:at], word[:letter] + word[letter + 1 :], *words[at + 1 :]])


def near_miss(suspects: Labels, once: NDArray[np.bool_], among: Labels) -> tuple[str, str] | None:
    """A suspect and a label that differ only in punctuation; or, if it occurs just `once`, by one keystroke.

    Another number, another single letter or another first letter makes another label.
    """
    if suspects.dtype.kind != "U" or not len(suspects):
        return None
    pairs = zip(suspects.tolist(), once, strict=True)
    wanted = {spelling: (label, rare) for label, rare in pairs for spelling in _spellings(label, rare)}
    for label in among.tolist():
        for at, spelling in enumerate(_spellings(label, bool(once.any()))):
            if spelling in wanted and (wanted[spelling][1] or not at):
                return wanted[spelling][0], label
    return None
