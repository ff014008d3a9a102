"""Run a driver inside a run folder: resume it, refuse other settings, and write what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from jaxirl.files import results
from jaxirl.files.ownership import OwnFiles, file_digest
from jaxirl.runtime.folder import RESULTS, RunFolder, open_folder

Tables = Callable[[xr.Dataset], Mapping[str, pd.DataFrame]]


@dataclass(frozen=True)
class Run:
    """All that a run's result depends on. A folder keeps it as settings.json, and refuses any other."""

    kind: str
    precision: str
    settings: Mapping[str, Any]
    files: Mapping[str, Path | Sequence[Path] | None] = field(default_factory=dict)  # count by their contents

    def serialised(self) -> dict[str, Any]:
        def digest(paths: Any) -> Any:
            return file_digest(paths) if isinstance(paths, Path) else paths and list(map(file_digest, paths))

        files = {name: digest(paths) for name, paths in self.files.items()}
        return {"kind": self.kind, "precision": self.precision, **files, **self.settings}


def recorded(
    out: str | Path | None,
    run: Run,
    overwrite: bool,
    compute: Callable[[RunFolder | None], xr.Dataset],
    tables: Tables,
) -> xr.Dataset:
    """`compute`'s result, written to `out` with its CSV tables. A finished run is read, not run again."""
    if out is None:
        return compute(None)
    with open_folder(Path(out), run.serialised(), overwrite) as folder:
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
