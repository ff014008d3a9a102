"""Run a driver inside a run folder: resume it, refuse other settings, and write what it returns."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from jaxirl.files import results
from jaxirl.files.ownership import OwnFiles
from jaxirl.runtime.folder import RESULTS, RunFolder, open_folder

Tables = Callable[[xr.Dataset], Mapping[str, pd.DataFrame]]


def recorded(
    out: str | Path | None,
    settings: dict[str, Any],
    overwrite: bool,
    compute: Callable[[RunFolder | None], xr.Dataset],
    tables: Tables,
) -> xr.Dataset:
    """`compute`'s result, written to `out` with its CSV tables. A finished run is read, not run again."""
    if out is None:
        return compute(None)
    with open_folder(Path(out), settings, overwrite) as folder:
        if folder.results.exists():
            result = results.load(folder.results)
        else:
            result = compute(folder)
            OwnFiles(folder.path).add(RESULTS, lambda draft: draft.write_bytes(results.to_netcdf(result)))
        write_missing(folder.path, tables(result))
        folder.discard_chunks()
        return result


def write_missing(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    own = OwnFiles(folder)
    for name, table in tables.items():
        own.add(name, partial(results.write_csv, table))
