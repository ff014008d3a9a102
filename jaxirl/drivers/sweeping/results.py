"""A sweep's result: the paper's cross-validation (Section 5.2) and oracle, and the tidy tables."""

import json
from functools import partial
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
from jaxirl.shapes import HostArray

_REPEATS = ("seed", "environment")
# Where a sweep mixes discounts and horizons, each method sits at the value that switches the other off.
_NEUTRAL = {"discount": 1.0, "horizon": np.inf}


def piece(batch: Batch, outputs: Outputs, inputs: dict[str, Batched], mdp: MDP | None) -> xr.Dataset:
    """One method on one task, with `mdp` to label any tables. Statuses are still codes."""
    *dims, _ = batch.sizes  # the split is the last
    shape, timescale = tuple(batch.sizes.values()), "horizon" if "horizon" in inputs else "discount"
    whole, trained = {}, {}
    for key, values in outputs.items():
        name, core = parse(key)
        if name != "status":  # a failed cell holds NaN, which means skip
            values[~status.usable(outputs["status"])] = np.nan
        splits = np.moveaxis(values.reshape(shape + values.shape[1:]), len(dims), 0)
        whole[name], trained[name] = (xr.Variable((*dims, *core), splits[at]) for at in (0, -1))
    del whole["validation_error"]
    if validated := batch.sizes["split"] > 1:
        whole["validation_error"] = trained["validation_error"]
        whole |= {"train_error_count": trained["error_count"], "train_status": trained["status"]}
    if timescale in dims:
        choose = partial(select, errors=whole["error_count"], dim=timescale, candidates=batch.coords[timescale])
        whole |= choose("oracle", whole["error_count"].values, whole["status"].values)
        if validated:
            worst = np.maximum(whole["status"].values, trained["status"].values)
            whole |= choose("cv", trained["validation_error"].values, worst)
    fixed = {name: inputs[name].values for name in ("seed", "coverage", timescale) if not inputs[name].dims}
    return xr.Dataset(whole, batch.coords | ({"state": mdp.states, "action": mdp.actions} if mdp else {}) | fixed)


def select(
    name: str, criterion: HostArray, codes: HostArray, errors: xr.Variable, dim: str, candidates: HostArray
) -> dict[str, xr.Variable]:
    """The first candidate with the least `criterion`, among those that did not fail, and its errors."""
    axis, usable = errors.dims.index(dim), status.usable(codes)
    at, found = np.where(usable, criterion, np.inf).argmin(axis, keepdims=True), usable.any(axis, keepdims=True)
    chosen = {
        dim: np.where(found, candidates[at], np.nan),
        "error_count": np.where(found, np.take_along_axis(errors.values, at, axis), np.nan),
        "status": np.take_along_axis(codes, at, axis),
    }
    others = [other for other in errors.dims if other != dim]
    return {f"{name}_{key}": xr.Variable(others, value.squeeze(axis)) for key, value in chosen.items()}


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
        codes = np.nan_to_num(merged[name].values, nan=Status.NOT_RUN).astype(np.int8)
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
