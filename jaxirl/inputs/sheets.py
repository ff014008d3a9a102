"""Files as people save them, to DataFrames of their cells. The index holds the row numbers for messages."""

import csv
import io
import itertools
import mmap
import re
import zipfile
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jaxirl.errors import InputError, require
from jaxirl.inputs import labels
from jaxirl.limits import cores, require_memory

HEADER_ROWS = 100  # how far down a header may stand
PARSED = "parsed by jaxirl"
_HEAD_BYTES = 1 << 20
_SNIFFED_CHARACTERS = 1 << 16
_PIECE_BYTES = 1 << 21
_LINE_END = re.compile(rb"\n")
_MEMORY_PER_FILE_BYTE = 8
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Format(TypedDict, total=False):
    """How a file is written. What is not given is detected."""

    encoding: str | None
    separator: str | None
    decimal: str | None
    sheet: str | None


def name_key(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff").casefold())


def no_column(name: str, columns: Any) -> str:
    found = ", ".join(repr(str(column).strip()[:40]) for column in list(columns)[:20])
    return f"the table has no column {name!r}; its columns are {found or 'missing'}. Say which of them is meant"


def read_file(path: Path, header: Sequence[str], labelled: Collection[str], form: Format) -> pd.DataFrame:
    """The header is the row that names `header`. The `labelled` columns hold few distinct cells."""
    require(path.is_file(), f"{path} is not a file")
    require_memory(f"reading {path}", _MEMORY_PER_FILE_BYTE * path.stat().st_size)
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            table = pd.read_parquet(path)
            table = table.reset_index(drop=not any(table.index.names))
            return table.set_axis(pd.RangeIndex(1, len(table) + 1))
        if path.suffix.lower() in _SPREADSHEETS:
            return _read_spreadsheet(path, header, form.get("sheet"))
        require(path.stat().st_size, "the file is empty")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # a copy takes as long as parsing
        return _read_text(_as_utf8(content, form.get("encoding")), header, labelled, form.get("separator"))
    except (ValueError, LookupError, csv.Error) as error:
        raise InputError(f"{path}: {str(error).strip().splitlines()[0]}") from error


def _header_row(rows: Sequence[Sequence[Any]], header: Sequence[str]) -> int:
    """The first row that names most of the columns, and among those the fullest: a title may name one too."""
    wanted = set(map(name_key, header))
    ranks = [(len(wanted & set(map(name_key, row))), sum(bool(str(cell).strip()) for cell in row)) for row in rows]
    require(any(filled for _, filled in ranks), "the file is empty")
    return ranks.index(max(ranks))


def _read_spreadsheet(path: Path, header: Sequence[str], sheet: str | None) -> pd.DataFrame:
    from python_calamine import CalamineError

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_memory(f"reading {path}", 4 * sum(member.file_size for member in archive.infolist()))
    try:
        options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False, "engine": "calamine"}
        sheets = pd.read_excel(path, sheet_name=sheet and [sheet], **options)
    except CalamineError as error:
        raise InputError(f"this is not a spreadsheet that can be read ({error})") from error
    tables = {}
    for name, cells in sheets.items():
        if len(cells):
            at = _header_row(cells.values[:HEADER_ROWS].tolist(), header)
            names = [str(cell).strip() for cell in cells.iloc[at]]
            tables[name] = cells.set_axis(names, axis=1).set_axis(cells.index + 1).iloc[at + 1 :]
    require(tables, "the file is empty")
    fitting = [name for name, table in tables.items() if set(map(name_key, header)) <= set(map(name_key, table))]
    require(len(fitting) < 2, f"the sheets {', '.join(fitting)} all have the columns; name one with sheet=")
    return tables[(fitting or list(tables))[0]]


def _legacy_encoding(sample: bytes) -> str:
    """A table has few words to go by, so the encoding of Western Excel gets the benefit of the doubt."""
    import chardet

    words = b" ".join(cell for cell in re.split(rb'[,;\t\r\n"]', sample) if not cell.isascii())
    guesses = chardet.detect_all(words, ignore_threshold=True, encoding_era=chardet.EncodingEra.MODERN_WEB)
    best = max(guesses, key=lambda guess: guess["confidence"] * (4 if guess["encoding"] == "Windows-1252" else 1))
    require(best["encoding"], "this is not text in any known encoding; name one with encoding=")
    return str(best["encoding"])


def _as_utf8(content: mmap.mmap, encoding: str | None) -> mmap.mmap | bytes:
    if encoding is None:
        if np.frombuffer(content, np.int8).min() > 0:  # ASCII with no NUL
            return content
        try:
            text = str(content, "utf-8")
        except UnicodeDecodeError as error:
            line = content.rfind(b"\n", 0, error.start) + 1
            text = str(content, _legacy_encoding(content[line : line + _HEAD_BYTES]))
    else:
        text = str(content, encoding)
    return text.removeprefix("\ufeff").replace("\0", "").encode()


def _separator(head: str, header: Sequence[str]) -> str:
    name = re.escape(name_key(header[0])).replace("_", r"[ _-]+")
    head = "".join(head[:_SNIFFED_CHARACTERS].splitlines(keepends=True)[: 2 * HEADER_ROWS])
    beside = [m for m in ",;\t|" if re.search(rf'[{m}] *"?{name}\b|\b{name} *"? *[{m}]', head, re.IGNORECASE)]
    if len(beside) == 1:  # no other mark ever stands next to the column's name
        return beside[0]
    from clevercsv import Detector

    dialect = Detector().detect(head, delimiters=beside or list(",;\t|"))
    return str((dialect and dialect.delimiter) or [*beside, ","][0])


def _read_text(
    content: mmap.mmap | bytes, header: Sequence[str], labelled: Collection[str], separator: str | None
) -> pd.DataFrame:
    head = content[:_HEAD_BYTES].decode(errors="ignore")
    separator = separator or _separator(head, header)
    require(len(separator) == 1, f"the separator must be one character, not {separator!r}")
    lines = io.StringIO(head, newline="")
    records = csv.reader(iter(lines.readline, ""), delimiter=separator, skipinitialspace=True)
    top = [(row, lines.tell()) for row in itertools.islice(records, HEADER_ROWS + 10)]
    at = _header_row([row for row, _ in top[:HEADER_ROWS]], header)
    names, below = [name.strip() for name in top[at][0]], [row for row, _ in top[at + 1 : -1] or top[at + 1 :] if row]
    counted = [row[0] for row in below] == [str(number + 1) for number in range(len(below))]
    if below and counted and all(len(row) == len(names) + 1 and row[-1].strip() for row in below) and '"1"' in head:
        names.insert(0, "")  # R's write.table gives its row names no header
    body = memoryview(content)[len(head[: top[at][1]].encode()) :]
    quoted = content.find(b'"') >= 0
    try:
        require(
            not quoted
            or (np.count_nonzero(np.frombuffer(body, np.uint8) == ord('"')) % 2 == 0 and f'{separator} "' not in head),
            "irregular quotes",
        )
        table = _regular(body, separator, [name_key(name) in labelled for name in names], quoted)
    except ValueError:
        table = _ragged(body, separator, len(names), max(map(len, below), default=0), at + 2)
    table.columns, table.index, table.attrs[PARSED] = pd.Index(names), pd.RangeIndex(at + 2, at + 2 + len(table)), True
    return table


def _regular(body: memoryview, separator: str, labelled: list[bool], quoted: bool) -> pd.DataFrame:
    """Arrow parses on every core, and keeps each cell's text, such as "NA" or "007". It needs rows of one length."""
    kinds = {str(at): pa.dictionary(pa.int32(), pa.string()) if few else pa.string() for at, few in enumerate(labelled)}

    def parse(piece: memoryview) -> list[list[Any]]:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(piece),
            pyarrow.csv.ReadOptions(column_names=list(kinds), use_threads=quoted, block_size=2 * _PIECE_BYTES),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=quoted, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=kinds, check_utf8=False),
        )
        return [list(map(_compact, cells.chunks)) for cells in table.columns]

    # Piece by piece, the parser reuses its memory, and takes half the time. A quoted line break is no place to cut.
    ends = (_LINE_END.search(body, at) for at in range(_PIECE_BYTES, 0 if quoted else len(body), _PIECE_BYTES))
    cuts = sorted({0, len(body), *(end.end() for end in ends if end)})
    require(len(body), "no rows")
    with ThreadPoolExecutor(cores()) as pool:
        pieces = pool.map(parse, (body[first:last] for first, last in itertools.pairwise(cuts)))
        columns = pool.map(_column, ([*itertools.chain(*blocks)] for blocks in zip(*pieces, strict=True)))
        return pd.DataFrame(dict(enumerate(columns)), copy=False)


def _compact(block: pa.Array) -> Any:
    if block.type == pa.string():
        return block
    return block.dictionary, block.indices.to_numpy().astype(np.min_scalar_type(len(block.dictionary)))


def _column(blocks: list[Any]) -> Any:
    """Each block has a dictionary of its own. Joining them in the labels' order spares a second pass over the rows."""
    if isinstance(blocks[0], pa.Array):
        return pd.arrays.ArrowExtensionArray(pa.chunked_array(blocks))
    listed = pa.concat_arrays([dictionary for dictionary, _ in blocks]).dictionary_encode()
    order = labels.sorting(listed.dictionary)
    places = np.argsort(order).astype(np.min_scalar_type(-len(order) - 2))[listed.indices.to_numpy()]
    codes, row = np.empty(sum(len(indices) for _, indices in blocks), places.dtype), 0
    for dictionary, indices in blocks:
        own, places = np.split(places, [len(dictionary)])
        own.take(indices, out=codes[row : (row := row + len(indices))], mode="clip")
    return pd.Categorical.from_codes(codes, pd.Index(listed.dictionary.take(order).to_pandas()), validate=False)


def _ragged(body: memoryview, separator: str, width: int, widest: int, first_row: int) -> pd.DataFrame:
    """pandas pads short rows. The blank ones put first make its line numbers those of the file."""
    padding = (separator * (max(width, widest) + 8) + "\n").encode() * (first_row - 1)
    options: dict[str, Any] = {"keep_default_na": False, "skipinitialspace": True, "skip_blank_lines": False}
    table = pd.read_csv(io.BytesIO(padding + body), sep=separator, header=None, dtype="category", **options)
    table = table.iloc[first_row - 1 :]
    for _, column in table.iloc[:, width:].items():
        filled = np.flatnonzero(column.isin([cell for cell in column.cat.categories if cell.strip()]))
        require(not len(filled), f"line {first_row + filled[:1].sum()} has more cells than the header's {width}")
    return table.iloc[:, :width]
