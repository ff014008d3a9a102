"""Read columns from tables as people save them, and turn their labels into codes."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxirl.errors import InputError, require
from jaxirl.model.validation import require_memory

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100  # how far down a header may stand
_MEMORY_PER_FILE_BYTE = 10
# Among numbers these mark a missing value, as R, NumPy and spreadsheets write it. Among words they are labels.
_MISSING = ("NA", "NaN", "nan", "N/A", "n/a", "NULL", "#N/A", "#DIV/0!", "#VALUE!", "#REF!")
_FLAGS = dict.fromkeys(("1", "true", "yes", "t", "y"), True) | dict.fromkeys(("0", "false", "no", "f", "n"), False)


def _key(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def read_columns(
    source: Any, required: Mapping[str, str], optional: Mapping[str, Sequence[str]]
) -> dict[str, pd.Series]:
    """The columns of a DataFrame or a file, by role. Their index holds the row numbers for messages."""
    used = {_key(name) for names in (required.values(), *optional.values()) for name in names}
    table = read_table(source, list(required.values()), used)
    columns = {}
    for role, names in ({**optional} | {role: [name] for role, name in required.items()}).items():
        position = find_column(table, names)
        if position is not None:
            columns[role] = table.iloc[:, position]
        require(position is not None or role not in required, _missing(names[0], table.columns))
    return columns


def find_column(table: pd.DataFrame, names: Sequence[str]) -> int | None:
    for name in names:
        found = [at for at, column in enumerate(table.columns) if _key(column) == _key(name)]
        found = [at for at in found if table.columns[at] == name] or found
        require(len(found) < 2, f"{len(found)} columns are called {name!r}; rename all but one")
        if found:
            return found[0]
    return None


def _missing(name: str, columns: Any) -> str:
    found = ", ".join(repr(str(column).strip()[:40]) for column in list(columns)[:20])
    return f"the table has no column {name!r}; its columns are {found or 'missing'}"


def read_table(source: Any, header: Sequence[str], used: set[str] | None = None) -> pd.DataFrame:
    """A table without its empty rows. In a text file, the header is the first line that names `header`.

    Where `used` is given, only those columns are sure to hold their whole text.
    """
    if isinstance(source, pd.DataFrame):
        table = (
            source.reset_index() if any(source.index.names) and not set(source.index.names) & set(source) else source
        )
    else:
        require(isinstance(source, str | Path), f"expected a DataFrame or a path, not {type(source).__name__}")
        path = Path(source)
        require(path.is_file(), f"{path} is not a file")
        require_memory(f"reading {path}", _MEMORY_PER_FILE_BYTE * path.stat().st_size)
        try:
            parquet = path.suffix.lower() in (".parquet", ".pq")
            table = _read_parquet(path) if parquet else _read_text(path, header, used)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
        except (ValueError, csv.Error) as error:
            raise InputError(f"{path}: {str(error).strip().splitlines()[0]}") from error
    empty = np.ones(len(table), bool)
    for _, column in table.items():
        empty[empty] = _blank(column if empty.all() else column[empty])
        if not empty.any():
            return table
    return table[~empty]


def _blank(column: pd.Series) -> NDArray[np.bool_]:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    codes, labels = pd.factorize(column)
    return np.append([isinstance(x, str | bytes) and not x.strip() for x in labels], True).astype(bool)[codes]


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except ImportError as error:
        raise InputError("reading Parquet needs the parquet extra: pip install pyarrow") from error
    table = table.reset_index(drop=not any(table.index.names))
    return table.set_axis(pd.RangeIndex(1, len(table) + 1))


def _read_text(path: Path, header: Sequence[str], used: set[str] | None) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _HEADER_LINES))
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    require(any(line.strip() for line in lines), "the file is empty")
    wanted = {_key(name) for name in header}
    number, separator, names = max(
        candidates, key=lambda line: (len(wanted & set(map(_key, line[2]))), len(line[2]) > 1, -line[0], len(line[2]))
    )
    for name in header:
        require(_key(name) in map(_key, names), _missing(name, names))
    # Categories keep each cell's text, such as "NA" or "007", in little memory. pandas 3.1 turns them into
    # numbers where all can be, so the header is read as a row too. Other columns only show that a row is not empty.
    kinds = {
        at: "S1" if used is not None and _key(name) not in used else "category" if name[:1].isalpha() else object
        for at, name in enumerate(map(str.strip, names))
    }
    table = pd.read_csv(
        path,
        encoding="utf-8-sig",
        compression=None,
        sep=separator,
        skiprows=number,
        header=None,
        dtype=kinds,
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,  # merging the categories of many pieces is slower
    )
    table.columns = pd.Index([name.strip() for name in names])
    return table.set_axis(pd.RangeIndex(number + 1, number + 1 + len(table))).iloc[1:]


def _distinct(name: str, column: pd.Series, blank_ok: bool = False) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Codes, -1 at blanks, into the column's distinct values. Text loses its surrounding spaces."""
    codes, uniques = pd.factorize(column)
    values = np.asarray(uniques)
    if values.dtype.kind not in "biuf":
        values = np.array([unicodedata.normalize("NFC", str(value).strip()) for value in values], dtype=str)
        blank = values == ""
        marked = np.isin(values, _MISSING)
        if marked.any() and pd.notna(pd.to_numeric(values[~blank & ~marked], errors="coerce")).all():
            blank |= marked & (~blank & ~marked).any()
        if blank.any():
            codes, values = np.append(np.where(blank, -1, np.cumsum(~blank) - 1), -1)[codes], values[~blank]
    if not blank_ok and codes.min(initial=0) < 0:
        raise InputError(f"row {column.index[codes.argmin()]}: the {name} cell is empty or NaN")
    return codes, values


def plain(labels: NDArray[Any]) -> NDArray[Any]:
    """Labels as integers if all are whole numbers: 3, 3.0 and "3" name one state, but "03" does not."""
    if labels.dtype.kind == "U":
        integers = pd.Series(labels, dtype=object).str.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.0+)?").all()
        return np.strings.partition(labels, ".")[0].astype(np.int64) if integers and len(labels) else labels
    whole = labels.dtype.kind != "f" or bool(((labels == np.round(labels)) & (np.abs(labels) < 2**53)).all())
    return labels.astype(np.int64) if whole else labels


def encode(columns: Mapping[str, pd.Series], blank_ok: str = "") -> tuple[list[NDArray[np.int32]], NDArray[Any]]:
    """Codes for several columns into their joint, sorted labels."""
    parts = [_distinct(name, column, name == blank_ok) for name, column in columns.items()]
    values = [plain(part[1]) for part in parts]
    labels, inverse = np.unique(np.concatenate([v for v in values if len(v)] or values), return_inverse=True)
    positions = np.split(inverse, np.cumsum([len(v) for v in values])[:-1])
    return [np.append(at, -1).astype(np.int32)[part[0]] for at, part in zip(positions, parts, strict=True)], labels


def locate(labels: NDArray[Any], among: NDArray[Any]) -> NDArray[np.int32]:
    """Each label's position in `among`, or -1."""
    if np.array_equal(labels, among):
        return np.arange(len(labels), dtype=np.int32)
    labels, among = (plain(x.astype(str) if x.dtype == object else x) for x in (labels, among))
    if "U" in (labels.dtype.kind, among.dtype.kind):
        labels, among = labels.astype(str), among.astype(str)
    return pd.Index(among).get_indexer(pd.Index(labels)).astype(np.int32)


def _converted(name: str, column: pd.Series, codes: Any, values: Any, expected: str) -> NDArray[np.float64]:
    converted = np.asarray(values, np.float64)[codes]
    if not np.isfinite(converted).all():
        at = int(np.isfinite(converted).argmin())
        raise InputError(f"row {column.index[at]}: {name} is {str(column.iloc[at])!r}; it must be {expected}")
    return converted


def numbers(name: str, column: pd.Series) -> NDArray[np.float64]:
    codes, values = _distinct(name, column)
    expected = "a number, written with a decimal point and no separators"
    return _converted(name, column, codes, pd.to_numeric(values, errors="coerce"), expected)


def flags(name: str, column: pd.Series) -> NDArray[np.bool_]:
    """True and false in their usual spellings; an empty cell is false."""
    codes, values = _distinct(name, column, blank_ok=True)
    meanings = [_FLAGS.get(str(value).lower(), np.nan) for value in plain(values)]
    return _converted(name, column, codes, [*meanings, False], "true or false").astype(bool)
