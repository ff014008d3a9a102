"""A sweep's result: the paper's cross-validation (Section 5.2) and oracle, and the tidy tables."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.outputs import parse
from jaxirl.numerics import status
from jaxirl.numerics.status import Status
from jaxirl.runtime.jobs import Outputs

_REPEATS = ("seed", "environment")
# Where a sweep mixes discounts and horizons, each method sits at the value that switches the other off.
_NEUTRAL = {"discount": 1.0, "horizon": np.inf}


def piece(batch: Batch, outputs: Outputs, inputs: dict[str, Batched], mdp: MDP | None) -> xr.Dataset:
    """One method on one task, with `mdp` to label any tables. Statuses are still codes."""
    dims, shape, variables = tuple(batch.sizes), tuple(batch.sizes.values()), {}
    for key, values in outputs.items():
        name, core = parse(key)
        if name != "status":  # a failed cell holds NaN, which means skip
            values[~status.usable(outputs["status"])] = np.nan
        variables[name] = (dims + core, values.reshape(shape + values.shape[1:]))
    both = xr.Dataset(variables, batch.coords | ({"state": mdp.states, "action": mdp.actions} if mdp else {}))
    timescale = "horizon" if "horizon" in inputs else "discount"
    fixed = {name: inputs[name].values for name in ("seed", "coverage", timescale) if not inputs[name].dims}
    result = both.isel(split=0).drop_vars("validation_error").assign_coords(fixed)
    if batch.sizes["split"] > 1:
        trained = both.isel(split=1)
        result["validation_error"] = trained["validation_error"]
        result["train_error_count"] = trained["error_count"]
        result["train_status"] = trained["status"]
    if timescale in dims:
        result = result.assign(
            select("oracle", result["error_count"], result["error_count"], result["status"], timescale)
        )
        if "validation_error" in result:
            worst = result["status"].clip(min=result["train_status"])
            result = result.assign(select("cv", result["validation_error"], result["error_count"], worst, timescale))
    return result


def select(name: str, criterion: xr.DataArray, errors: xr.DataArray, codes: xr.DataArray, dim: str) -> dict[str, Any]:
    """The first candidate with the least `criterion`, among those that did not fail, and its errors."""
    usable = status.usable(codes)
    at = {dim: criterion.where(usable, np.inf).argmin(dim)}
    found = usable.any(dim)
    chosen = {dim: criterion[dim].isel(at), "error_count": errors.isel(at)}
    variables = {f"{name}_{key}": value.drop_vars(dim).where(found) for key, value in chosen.items()}
    return variables | {f"{name}_status": codes.isel(at).drop_vars(dim)}


def merge(pieces: dict[tuple[str, str], xr.Dataset], listed: dict[str, bool]) -> xr.Dataset:
    """Lay every task and method on one grid. Cells that a method does not use are `not-run`."""
    methods = {method for _, method in pieces}
    mixed = all(any(name in piece.coords for piece in pieces.values()) for name in _NEUTRAL)
    laid = []
    for (task, method), piece in pieces.items():
        if mixed:
            piece = _with_both_timescales(piece)
        laid.append(piece.expand_dims(task=[task], algorithm=[method]))
    if any("prior" in piece.dims for piece in laid):
        priors = next(piece["prior"] for piece in laid if "prior" in piece.dims)
        laid = [
            piece
            if "prior" in piece.dims
            else piece.expand_dims(prior=priors.values).transpose(
                ..., "prior", "state", "action", missing_dims="ignore"
            )
            for piece in laid
        ]
    rows = [laid[at : at + len(methods)] for at in range(0, len(laid), len(methods))]
    merged = laid[0] if len(laid) == 1 else _joined([_joined(row, "algorithm") for row in rows], "task")
    for name in [str(name) for name in merged.data_vars if str(name).endswith("status")]:
        codes = merged[name].fillna(int(Status.NOT_RUN)).values.astype(np.int8)
        if name == "status":
            merged["converged"] = (merged[name].dims, status.usable(codes))
        merged[name] = xr.Variable(merged[name].dims, status.labels(codes), fastpath=True)
    return merged.squeeze([name for name, is_list in listed.items() if not is_list])


def _joined(parts: list[xr.Dataset], dim: str) -> xr.Dataset:
    return xr.concat(parts, dim, data_vars="all", coords="minimal", compat="override", join="outer")


def _with_both_timescales(piece: xr.Dataset) -> xr.Dataset:
    per_cell = [name for name in piece.data_vars if not str(name).startswith(("cv_", "oracle_"))]
    cells = piece[per_cell]
    for name, neutral in _NEUTRAL.items():
        if name not in cells.dims:
            cells = cells.expand_dims(name if name in cells.coords else {name: [neutral]})
    cells = cells.assign_coords(horizon=cells["horizon"].astype(float))
    cells = cells.transpose(..., "discount", "horizon", "prior", "state", "action", missing_dims="ignore")
    return cells.assign({name: piece[name].variable for name in piece.data_vars if name not in per_cell})


def _means(result: xr.Dataset, names: list[str], where: Any = None) -> pd.DataFrame:
    repeats = [dim for dim in _REPEATS if dim in result.dims]
    columns: dict[str, Any] = {}
    for name in names:
        values = result[name] if where is None else result[name].where(where)
        count = values.notnull().sum(repeats)
        mean = values.sum(repeats) / count.where(count > 0)
        columns[name] = mean
        columns[f"{name}_sd"] = np.sqrt(((values - mean) ** 2).sum(repeats) / (count - 1).where(count > 1))
    if where is not None:
        columns["cells"] = (result["status"] != Status.NOT_RUN.label).sum(repeats)
        columns["converged"] = where.sum(repeats)
    means = xr.Dataset(columns)
    means = means.expand_dims([name for name in ("task", "algorithm") if name not in means.dims])
    dims = list(dict.fromkeys(["task", "algorithm", *map(str, means[names[0]].dims)]))
    return means.to_dataframe(dims).reset_index()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Means and standard deviations over the environments and seeds, leaving out failed cells."""
    metrics = json.loads(result.attrs["settings"]).get("metrics") or ()
    summary = _means(result, ["error_count", "value_loss", *metrics], result["converged"])
    chosen = [
        str(name) for name in result.data_vars if str(name).startswith(("cv_", "oracle_")) and "status" not in str(name)
    ]
    written = {"summary.csv": summary[summary["cells"] > 0]}
    if chosen:
        written["selection.csv"] = _means(result, chosen).dropna(subset="oracle_error_count")
    return written


def one_method(grid: xr.Dataset, method: str) -> xr.Dataset:
    """A method's own cells, without the coordinates that only other methods use."""
    case = grid.sel(algorithm=method) if "algorithm" in grid.dims else grid
    ran = case["status"] != Status.NOT_RUN.label
    for dim in {"coverage", *_NEUTRAL} & set(case.dims):
        case = case.isel({dim: ran.any([other for other in ran.dims if other != dim]).values})
    if all(name in case.dims for name in _NEUTRAL):
        unused = "horizon" if np.isinf(case["horizon"]).all() else "discount"
        case = case.squeeze(unused, drop=True).drop_vars([f"cv_{unused}", f"oracle_{unused}"], errors="ignore")
    return case


def timescale(case: xr.Dataset) -> str:
    return "horizon" if "horizon" in case.coords else "discount"
