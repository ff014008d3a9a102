"""The public readers. A model may be arrays, an `.npz` file, a transition table or a log."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.errors import InputError, require
from jaxirl.inputs import labels, transitions
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.estimation import logged_model
from jaxirl.inputs.features import arranged_features, read_features
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.sheets import Format
from jaxirl.inputs.tables import Names, Table, as_list, is_table
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByPair

__all__ = ["read_features", "read_log", "read_model", "with_feature_table"]

read_log = Demonstrations.from_table

_MASKS = ("terminal", "allowed", "ending")
_PARTS = ("reward", "start", "features", "final_value", "states", "actions", "feature_names")
_SETTINGS = ("order", "reward_order", "horizon")
_CSR = ("data", "indices", "indptr", "shape")


def read_model(
    source: Any,
    *,
    state: Names = None,
    action: Names = None,
    next_state: Names = None,
    probability: str | None = None,
    reward: str | None = None,
    ended: str | None = None,
    weight: str | None = None,
    ignore: Names = None,
    order: str | None = None,
    reward_order: str | None = None,
    terminal: Any = None,
    known_states: Any = (),
    check_labels: bool = True,
    **form: Unpack[Format],
) -> MDP:
    """An MDP from a transition table, a log with rewards, an `.npz` file, or transition arrays.

    A table is a DataFrame, or a CSV, TSV, Excel or Parquet file. The first keywords name its columns; in an `.npz`
    file, `probability` and `reward` name arrays. A state may be a list of columns.

    Args:
        order: the axes of an array of transitions: "SAS" (the default), "ASS" or "SSA".
        reward_order: the same for an `.npz` file's reward, if that depends on the next state.
        terminal: the labels of the terminal states. By default they are a table's states that have no rows.
        known_states: labels that are real, though they look like slips for others.
        check_labels: refuse labels that look like slips.
        form: as for `read_log`.
    """
    named = {"state": state, "action": action, "next_state": next_state, "ended": ended, "weight": weight}
    terminal = None if terminal is None else labels.as_labels([terminal] if np.ndim(terminal) == 0 else terminal)
    packed = isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz"
    if packed or not is_table(source):
        for keyword, value in (named | {"ignore": ignore}).items():
            require(value is None, f"{keyword} names a column, and this model is not a table")
        if isinstance(source, Demonstrations):
            require(terminal is None, "a log's terminal states are those in which it shows no action")
            return logged_model(source)
        arrays = _read_npz(Path(source), probability, reward) if packed else _labelled(source)
        for name, given in (("order", order), ("reward_order", reward_order)):
            stored = str(arrays.get(name, given or ""))
            require(given in (None, stored), f"{source} says that its {name} is {stored}, not {given}")
            arrays[name] = stored or None
        return _from_arrays(arrays, terminal)
    require(order is None and reward_order is None, "order is for arrays; a table's columns are found by name")
    named |= {"state": state or "state", "action": action or "action", "probability": probability, "reward": reward}
    header = [*as_list(named["state"]), *as_list(named["action"])]
    table = Table.of(source, header, ["episode", *as_list(next_state or "next_state")], form)
    roles = table.roles(named, transitions.USUAL, ignore)
    if "probability" in roles:
        return transitions.from_transitions(table, roles, terminal, labels.as_labels(known_states), check_labels)
    require(terminal is None, "a log's terminal states are those in which it shows no action")
    return transitions.from_log(table, roles, check_labels)


def _labelled(source: Any) -> dict[str, Any]:
    if not isinstance(source, xr.DataArray):
        return {"transitions": source}
    axes = {f"{dim}s": labels.as_labels(source.indexes[dim]) for dim in ("state", "action") if dim in source.indexes}
    if "states" in axes and "next_state" in source.indexes:
        places = labels.locate(axes["states"], labels.as_labels(source.indexes["next_state"]))
        same = places.min() >= 0 and len(places) == source.sizes["next_state"]
        require(same, "the transitions' states and next states have different labels")
        source = source.isel(next_state=places)
    return axes | {"transitions": source.drop_vars(list(source.coords))}


def _from_arrays(arrays: dict[str, Any], terminal: Any) -> MDP:
    matrix, masks = arrays["transitions"], {name: arrays.get(name) for name in _MASKS}
    is_sparse = sparse.issparse(as_list(matrix)[0])
    reward: ByPair = arrays.get("reward")
    if np.ndim(reward) == 2 and np.isneginf(reward).any() and masks["allowed"] is None:
        masks["allowed"] = ~np.isneginf(reward)  # so that their rows may be anything
    if terminal is not None:
        require(masks["terminal"] is None, "the model has its own terminal states")
        count = as_list(matrix)[0].shape[1] if is_sparse else np.shape(matrix)[-1 - ("SSA" in str(arrays["order"]))]
        places = labels.locate(terminal, arrays.get("states", np.arange(count)))
        require(places.min(initial=0) >= 0, "terminal must list states of the model")
        masks["terminal"] = np.isin(np.arange(count), places)
    if is_sparse:
        dynamics = Dynamics.from_sparse(matrix, order=arrays["order"], **masks)
    else:
        dynamics = Dynamics.from_dense(matrix, order=arrays["order"] or "SAS", **masks)
    horizon = int(arrays["horizon"]) if "horizon" in arrays else None
    return MDP(dynamics, horizon=horizon, **{name: arrays.get(name) for name in (*_PARTS, "reward_order")})


def _read_npz(path: Path, probability: str | None, reward: str | None) -> dict[str, Any]:
    require(path.is_file(), f"{path} is not a file")
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(f"reading {path}", 4 * sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is not an .npz file of plain arrays (pickled objects are never loaded): {error}"
        ) from error
    is_sparse = "transitions" not in arrays and ("format" in arrays or set(_CSR) <= set(arrays))
    for role, name in (("transitions", probability or (None if is_sparse else "transitions")), ("reward", reward)):
        if name:
            require(name.lower() in arrays, f"{path} has no array called {name}, only {', '.join(arrays) or 'nothing'}")
            arrays[role] = arrays.pop(name.lower())
    for name in arrays:
        require(
            name
            in ("transitions", *_SETTINGS, *_MASKS, *_PARTS, *_CSR, "format", "_is_array", "row", "col", "offsets"),
            f"{path} holds an unknown array {name!r}; a model has transitions, {', '.join(_MASKS + _PARTS)}",
        )
    return arrays | ({"transitions": _sparse_matrix(path, arrays)} if is_sparse else {})


def _sparse_matrix(path: Path, arrays: dict[str, Any]) -> Any:
    try:
        if "format" in arrays:
            matrix = sparse.load_npz(path)
        else:
            matrix = sparse.csr_array(tuple(arrays[name] for name in _CSR[:3]), shape=tuple(arrays["shape"]))
        if hasattr(matrix, "check_format"):  # SciPy trusts a file's indices
            matrix.check_format(full_check=True)
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} does not hold a valid sparse matrix: {error}") from error
    return matrix


def with_feature_table(mdp: MDP, source: Any, *, own_states: bool = True) -> MDP:
    """The MDP with other features: a table keyed by `state`, or by `state` and `action`, or an array.

    Unless the states are the model's own, as opposed to those that a log happens to show, the table may list more.
    """
    features, names = arranged_features(mdp.matcher(), source, None, extra_ok=not own_states)
    return replace(mdp, features=features, feature_names=names)
