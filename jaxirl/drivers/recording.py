"""Run a driver inside a run folder: resume it, refuse other settings, and write what it returns."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.errors import require
from jaxirl.files import results
from jaxirl.model.mdp import MDP
from jaxirl.runtime.folder import RunFolder, open_folder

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
            results.save(result, folder.results)
        write_missing(folder.path, tables(result))
        folder.discard_chunks()
        return result


def write_missing(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        if not (folder / name).exists():
            results.write_csv(table, folder / name)


def fingerprint(*parts: Any) -> str:
    """A digest of arrays and MDPs, by which a run folder knows that its inputs are the same."""
    digest = hashlib.sha256()
    for part in parts:
        for leaf in jax.tree.leaves(list(vars(part).values()) if isinstance(part, MDP) else part):
            array = np.ascontiguousarray(leaf)
            digest.update(str(array.shape).encode())
            digest.update(array.view(np.uint8).data)
    return digest.hexdigest()[:16]


def file_digest(path: Path) -> str:
    require(path.is_file(), f"{path} is not a file")
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
