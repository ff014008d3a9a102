"""Results as netCDF files and as tidy CSV."""

import io
import json
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import xarray as xr

import jaxirl
from jaxirl.errors import InputError, require
from jaxirl.files.agents import with_agent
from jaxirl.files.atomic import replacing

FORMAT_VERSION = 2
_INTEGRITY = "integrity"

_VERSIONS = json.dumps({"jaxirl": jaxirl.__version__} | {name: version(name) for name in ("jax", "optax", "numpy")})


def to_json(settings: Any) -> str:
    return json.dumps(settings, default=lambda array: array.tolist())


def provenance(kind: str, settings: dict[str, Any], device: str) -> dict[str, Any]:
    """The attributes that every result carries."""
    return {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "settings": to_json(settings),
        "versions": _VERSIONS,
        "device": device,
    }


def save(result: xr.Dataset | xr.DataArray, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a driver's result as netCDF. A failed write leaves any old file as it was."""
    path = Path(path)
    require(overwrite or not path.exists(), f"{path} exists already; pass overwrite=True to replace it")
    content = to_netcdf(result)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(content)


def _checksums(result: xr.Dataset) -> dict[str, int]:
    """HDF5 checks its own structure and compressed data, but reads zeroed plain numbers without complaint."""
    plain = {str(name): x.values for name, x in result.variables.items() if x.dtype.kind in "biuf"}
    return {name: zlib.crc32(np.ascontiguousarray(values).data) for name, values in plain.items()}


def to_netcdf(result: xr.Dataset | xr.DataArray) -> memoryview:
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(promote_attrs=True)
    require("format_version" in result.attrs, "this has lost the attributes of a jaxirl result; use xarray's to_netcdf")
    encoding: dict[Any, dict[str, Any]] = {}
    for name, variable in result.data_vars.items():
        if variable.size > 1_000:
            # Variable-length strings cannot be compressed, and a status repeats a million times.
            encoding[name] = {"zlib": True, "complevel": 1} | ({"dtype": "S1"} if variable.dtype == object else {})
    # HDF5 can crash the process when a disk fills, so it writes to memory. That needs no lock, and beside a
    # Dask client `to_netcdf` would ask the cluster for one.
    content = io.BytesIO()
    with xr.backends.H5NetCDFStore.open(content, mode="w", lock=False) as store:
        result.drop_encoding().dump_to_store(store, encoding=encoding)
        # In a group of their own, which xarray leaves behind if the user edits the result and saves that.
        store.ds.create_group(_INTEGRITY).attrs["crc32"] = json.dumps(_checksums(result))
    return content.getbuffer()


def load(path: str | Path) -> xr.Dataset:
    """Read a result from its file, or from the folder that a command wrote."""
    path = Path(path) / "results.nc" if Path(path).is_dir() else Path(path)
    require(path.is_file(), f"{path} is not a file")
    try:
        with h5py.File(path) as file:
            dict(file.attrs)  # h5netcdf would fail on damage here too, and again while it is collected
            written = json.loads(file[_INTEGRITY].attrs["crc32"]) if _INTEGRITY in file else {}
        result = xr.load_dataset(path, engine="h5netcdf")
    except MemoryError:
        raise
    except Exception as error:  # h5py has no one exception for damage
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
            raise
        raise InputError(f"{path} is damaged, or is not a netCDF-4 file") from error
    for name, checksum in _checksums(result).items():
        require(written.get(name, checksum) == checksum, f"{path} is damaged: its {name} is not what was saved")
    found: Any = result.attrs.get("format_version")
    require(found is not None, f"{path} is not a jaxirl result")
    require(
        found <= FORMAT_VERSION,
        f"{path} has format {found}, from a newer jaxirl; this one reads up to {FORMAT_VERSION}",
    )
    return with_agent(result)


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    table = table.rename(columns=_as_text)
    for name in table.columns[[not pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]]:
        table[name] = np.array([_as_text(cell) for cell in table[name]], dtype=object)
    table.to_csv(path, index=False)
