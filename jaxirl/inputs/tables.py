"""A table's columns as labels, numbers and flags, with every fault named by its row."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxirl.errors import InputError, require, require_choice
from jaxirl.inputs import labels as label
from jaxirl.inputs import numerals, sheets
from jaxirl.inputs.labels import Labels
from jaxirl.inputs.sheets import Format, name_key
from jaxirl.shapes import Floats

Codes = NDArray[np.integer]
Names = str | Sequence[str] | None

# Among numbers these mark a missing value, as R, NumPy and spreadsheets write it. Among words they are labels.
_MISSING = ("NA", "NaN", "nan", "N/A", "n/a", "NULL", "#N/A", "#DIV/0!", "#VALUE!", "#REF!")


def is_table(source: Any) -> bool:
    return isinstance(source, str | Path | pd.DataFrame)


def as_list(names: Any) -> list[Any]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def _factorized(column: pd.Series) -> tuple[Codes, Labels]:
    """Codes, -1 at NaN, into values that may include unused and blank ones."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, values = column.array.codes, column.array.categories  # type: ignore[attr-defined]
    else:
        codes, values = pd.factorize(column)
    return codes, label.tidy(label.as_labels(values))


def _holds(column: pd.Series, test: Any, at_nan: bool) -> NDArray[np.bool_]:
    """Where a test of a cell's text holds."""
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy() & at_nan
    codes, values = _factorized(column)
    found = np.append(test(values.astype(str)), at_nan and codes.min(initial=0) < 0)
    return found[codes] if found.any() else np.zeros(len(codes), bool)


class Cells(NamedTuple):
    codes: Codes  # -1 where blank
    values: Labels


@dataclass(frozen=True, eq=False)
class Table:
    """Columns go by position. The frame's index holds the row numbers for messages."""

    frame: pd.DataFrame
    decimal: str | None = None
    joins: Any = ()  # the rows that follow a repeated header, as where files were joined
    as_parsed: bool = False  # a text file with all of its rows, so that every category is in use

    @classmethod
    def of(cls, source: Any, header: Sequence[str], labelled: Collection[str] = (), form: Format | None = None) -> Self:
        """A DataFrame or a file, without its empty rows and repeated headers."""
        form = form or Format()
        for keyword in form:
            require_choice("keyword", keyword, Format.__annotations__)
        decimal = form.get("decimal")
        require(decimal in (None, ".", ","), f"the decimal mark must be '.' or ',', not {decimal!r}")
        require(is_table(source), f"expected a DataFrame or a path, not {type(source).__name__}")
        if not isinstance(source, pd.DataFrame):
            source = sheets.read_file(Path(source), header, set(map(name_key, [*header, *labelled])), form)
        elif any(source.index.names) and not set(source.index.names) & set(source):
            source = source.reset_index()
        table = cls(source, decimal, as_parsed=source.attrs.get(sheets.PARSED, False))
        first = table.find(header[:1]) or 0
        if not source.shape[1]:
            return table
        names = [str(name).strip().lower() for name in source.columns]
        suspects = np.flatnonzero(
            _holds(source.iloc[:, first], lambda texts: np.isin(np.strings.lower(texts), ["", *names]), True)
        )
        if not len(suspects):
            return table
        rows = source.iloc[suspects]
        empty = np.all([_holds(cells, lambda texts: texts == "", True) for _, cells in rows.items()], axis=0)
        headers = table._repeated_headers(rows[~empty], suspects[~empty])
        kept = np.ones(len(source), bool)
        kept[suspects[empty]] = kept[headers] = False
        return cls(source[kept], decimal, np.cumsum(kept)[headers] if len(headers) else ())

    def _repeated_headers(self, rows: pd.DataFrame, places: Codes) -> Codes:
        names = [name_key(name) for name in self.frame.columns]
        cells = [[name_key(cell) for cell in row] for row in rows.iloc[:10_000].astype(object).fillna("").values]
        headers = [at for at, row in enumerate(cells) if sorted(row) == sorted(names)]
        for at in headers:
            require(cells[at] == names, f"row {rows.index[at]}: the header repeats, with its columns in another order")
        return places[headers]

    def __len__(self) -> int:
        return len(self.frame)

    def name(self, at: int) -> str:
        return str(self.frame.columns[at])

    def take(self, rows: Any) -> Self:
        return replace(self, frame=self.frame.iloc[rows], joins=(), as_parsed=False)

    def refuse(self, faulty: Any, cause: str) -> None:
        if faulty.any():
            raise InputError(f"row {self.frame.index[faulty.argmax()]}: {cause}")

    def find(self, names: Sequence[Any]) -> int | None:
        """The column with the first of these names that there is, in any letter case."""
        columns = self.frame.columns
        for name in names:
            found = [at for at, column in enumerate(columns) if name_key(column) == name_key(name)]
            found = [at for at in found if columns[at] == name] or found
            require(len(found) < 2, f"{len(found)} columns are called {name!r}; rename all but one")
            if found:
                return found[0]
        return None

    def need(self, name: Any) -> int:
        at = self.find([name])
        if at is None:
            raise InputError(sheets.no_column(name, self.frame.columns))
        return at

    def cells(self, at: int, blank_ok: bool = False) -> Cells:
        codes, values = _factorized(self.frame.iloc[:, at])
        used = np.zeros(len(values) + 1, bool)
        if self.as_parsed:
            used[:-1], used[-1] = True, codes.min(initial=0) < 0
        else:
            used[codes] = True
        blank, used = used[-1], used[:-1]
        kept = used & (values != "") if values.dtype.kind == "U" else used
        if values.dtype.kind == "U" and (marked := kept & np.isin(values, _MISSING)).any():
            others = values[kept & ~marked]
            kept = kept & ~marked if len(others) and np.isfinite(numerals.either_way(others)).all() else kept
        if not kept.all():
            codes, values = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[codes], values[kept]
        if not blank_ok and (blank or (used & ~kept).any()):
            self.refuse(codes < 0, f"the {self.name(at)} cell is empty or NaN")
        return Cells(codes, values)

    def encode(self, *roles: Sequence[int], blank_ok: int = -1, check: bool = False) -> tuple[list[Codes], Labels]:
        """Codes for each role, such as state and next state, into their joint labels. A role may span columns.

        The role numbered `blank_ok` may have empty cells, which get -1. `check` refuses labels that look mistyped.
        """
        require(len(set(map(len, roles))) == 1, "a state, a next state and a goal must be made of as many columns")
        parts = [self._encode_part(columns, blank_ok, check) for columns in zip(*roles, strict=True)]
        if len(parts) == 1:
            return parts[0]
        stacked = np.stack([np.concatenate(codes) for codes, _ in parts])
        blank, joint = (stacked < 0).any(0), np.zeros(stacked.shape[1], np.int64)
        self.refuse((blank & (stacked >= 0).any(0)).reshape(len(roles), -1).any(0), "part of the next state is empty")
        for codes, (_, values) in zip(stacked, parts, strict=True):
            joint[~blank] = pd.factorize(joint[~blank] * len(values) + codes[~blank], sort=True)[0]
        members = np.zeros((len(parts), joint.max(initial=0) + 1), np.int64)
        members[:, joint[~blank]] = stacked[:, ~blank]
        texts = zip(
            *(label.keys(values)[at].tolist() for at, (_, values) in zip(members, parts, strict=True)), strict=True
        )
        return np.split(np.where(blank, -1, joint), len(roles)), np.array([label.of_parts(text) for text in texts])

    def _encode_part(self, columns: Sequence[int], blank_ok: int, check: bool) -> tuple[list[Codes], Labels]:
        cells = [self.cells(at, role == blank_ok) for role, at in enumerate(columns)]
        labels, places = label.union([part.values for part in cells])
        width = np.int16 if len(labels) < 32_000 else np.int32  # fresh memory is a third of the time to load a log
        codes: list[Any] = [
            part.codes.astype(width, copy=False) if label.numbered(at) else np.append(at, -1).astype(width)[part.codes]
            for at, part in zip(places, cells, strict=True)
        ]
        if check and (pair := label.twins(labels)):
            rare, common = sorted(pair, key=lambda code: sum((column == code).sum() for column in codes))
            self.refuse(
                np.any([column == rare for column in codes], axis=0),
                f"{labels[rare].item()!r} is probably a slip for {labels[common].item()!r}. If they differ, pass"
                " check_labels=False (--no-check-labels)",
            )
        return codes, labels

    def _marks(self) -> set[str]:
        """The decimal marks that the table's numbers show beyond doubt."""
        if self.decimal:
            return {self.decimal}
        sample = self.take(slice(1_000))
        columns = (sample.cells(at, blank_ok=True).values for at in range(self.frame.shape[1]))
        return {numerals.decimal_mark(values) for values in columns if values.dtype.kind == "U"} - {""}

    def numbers(self, at: int, infinite_ok: bool = False) -> Floats:
        """Percentages, fractions, either decimal mark and true or false all count."""
        codes, values = self.cells(at)
        if values.dtype.kind == "U":
            mark = self.decimal or numerals.decimal_mark(values)
            if not mark and (doubtful := numerals.ambiguous(values)).any():
                marks, commas = self._marks(), label.matches(values, ",")
                mark = marks.pop() if len(marks) == 1 else ""
                if not mark and (marks or commas.any()):
                    self._refuse_cell(at, doubtful[codes], "its mark may be decimal or not; say which with decimal=")
            values = numerals.parse(values, mark or ".")
        faulty = ~np.isfinite(values) & ~((values == -np.inf) & infinite_ok)
        if faulty.any():
            self._refuse_cell(at, faulty[codes], "it must be a finite number")
        return values.astype(np.float64)[codes]

    def decimals(self, at: int) -> Codes:
        """How many decimal places each of a column's numbers shows."""
        codes, values = self.cells(at)
        texts = values.astype(str).tolist()
        shown = [len(m[1]) if (m := re.fullmatch(r"\d*[.,]?(\d*)", text.rstrip("% "))) else 17 for text in texts]
        return np.array([digits + 2 * text.endswith("%") for digits, text in zip(shown, texts, strict=True)])[codes]

    def share_of_numbers(self, at: int) -> float:
        """Among the cells that are not empty."""
        codes, values = self.cells(at, blank_ok=True)
        numeric = np.ones(len(values), bool) if values.dtype.kind != "U" else ~np.isnan(numerals.either_way(values))
        return float(numeric[codes[codes >= 0]].mean()) if len(values) else 0.0

    def flags(self, at: int) -> NDArray[np.bool_]:
        """True and false in their usual spellings; an empty cell is false."""
        codes, values = self.cells(at, blank_ok=True)
        texts = label.keys(values).tolist()
        meanings = np.array([*(numerals.FLAGS.get(text.lower(), np.nan) for text in texts), 0])
        if np.isnan(meanings).any():
            self._refuse_cell(at, np.isnan(meanings)[codes], "it must be true or false")
        return meanings.astype(bool)[codes]

    def _refuse_cell(self, at: int, faulty: NDArray[np.bool_], cause: str) -> None:
        self.refuse(faulty, f"{self.name(at)} is {str(self.frame.iloc[faulty.argmax(), at])!r}; {cause}")

    def roles(
        self, named: Mapping[str, Names], usual: Mapping[str, Sequence[str]], ignore: Names
    ) -> dict[str, list[int]]:
        """Each role's columns: those that the user named, or else a free one with a `usual` name."""
        found = {role: [self.need(name) for name in as_list(names)] for role, names in named.items() if names}
        taken = {at for columns in found.values() for at in columns} | {self.need(name) for name in as_list(ignore)}
        found["ignored"] = [self.need(name) for name in as_list(ignore)]
        for role, names in usual.items():
            places = (self.find([name]) for name in names) if role not in found else ()
            if free := [at for at in places if at is not None and at not in taken]:
                found[role] = free[:1]
        if len(found.get("state", ())) > 1 and "next_state" not in found:
            following = [self.find([f"next_{name}", f"{name}_next"]) for name in map(self.name, found["state"])]
            if None not in following:
                found["next_state"] = following  # type: ignore[assignment]
        return found

    def unclaimed(self, roles: Mapping[str, Sequence[int]]) -> list[int]:
        taken = {at for columns in roles.values() for at in columns}
        return [at for at in range(self.frame.shape[1]) if at not in taken]
