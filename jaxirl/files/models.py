"""Models and features from users' files."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxirl.errors import SUM_TOLERANCE, InputError, require
from jaxirl.model import tables
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.mdp import MDP
from jaxirl.model.validation import require_memory

_MASKS = ("terminal", "allowed", "ending")
_PARTS = ("reward", "start", "features", "states", "actions", "feature_names")
_CSR = ("data", "indices", "indptr", "shape")


def read_model(source: Any) -> MDP:
    """A model from an `.npz` file, or from a transition table in a CSV, TSV or Parquet file or a DataFrame."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz":
        return _from_npz(Path(source))
    return _from_table(source)


def _arrays(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path} is not a file")
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(f"reading {path}", 4 * sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as archive:
            return {name.lower(): archive[name] for name in archive.files}
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is not an .npz file of plain arrays (pickled objects are never loaded): {error}"
        ) from error


def _from_npz(path: Path) -> MDP:
    arrays = _arrays(path)
    known = ("transitions", "order", "horizon", *_MASKS, *_PARTS, *_CSR, "format", "_is_array", "row", "col", "offsets")
    require(
        "transitions" in arrays or "format" in arrays or set(_CSR) <= set(arrays),
        f"{path} has no array called transitions, only {', '.join(arrays) or 'nothing'}",
    )
    for name in arrays:
        require(
            name in known,
            f"{path} holds an unknown array {name!r}; a model has transitions, {', '.join(_MASKS + _PARTS)}",
        )
    masks = {name: arrays.get(name) for name in _MASKS}
    if "transitions" in arrays:
        dynamics = Dynamics.from_dense(arrays["transitions"], order=str(arrays.get("order", "SAS")), **masks)
    else:
        dynamics = Dynamics.from_sparse(_sparse_matrix(path, arrays), **masks)
    horizon = int(arrays["horizon"]) if "horizon" in arrays else None
    return MDP(dynamics, horizon=horizon, **{name: arrays.get(name) for name in _PARTS})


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


def _from_table(source: Any) -> MDP:
    """One row per transition. A pair with no row is not allowed, and a state with none is terminal."""
    required = {name: name for name in ("state", "action", "next_state", "probability")}
    columns = tables.read_columns(source, required, {"reward": ["reward"]})
    rows = columns["state"].index
    require(len(rows), "the transition table has no rows")
    (state, successor), states = tables.encode({name: columns[name] for name in ("state", "next_state")})
    (action,), actions = tables.encode({"action": columns["action"]})
    probs = tables.numbers("probability", columns["probability"])
    pairs = (len(states), len(actions))
    require_memory("the model", 100 * pairs[0] * pairs[1])
    pair = state.astype(np.int64) * pairs[1] + action
    sums = np.bincount(pair, probs, pairs[0] * pairs[1])
    for faulty, cause in (
        (probs < 0, "include a negative one"),
        (np.abs(sums[pair] - 1) > SUM_TOLERANCE, "sum to {:.6g}, not 1"),
    ):
        if faulty.any():
            at = faulty.argmax()
            where = f"state {states[state[at]].item()!r}, action {actions[action[at]].item()!r}"
            raise InputError(f"row {rows[at]}: the probabilities from {where} {cause.format(sums[pair[at]])}")
    allowed = sums.reshape(pairs) > 0
    matrix = sparse.coo_array((probs, (pair, successor)), shape=(len(sums), pairs[0]))
    reward = None
    if "reward" in columns:
        reward = np.bincount(pair, probs * tables.numbers("reward", columns["reward"]), len(sums)).reshape(pairs)
    dynamics = Dynamics.from_sparse(matrix, terminal=~allowed.any(1), allowed=allowed)
    return MDP(dynamics, reward, states=states, actions=actions)


def with_feature_table(mdp: MDP, source: Any, *, own_states: bool = True) -> MDP:
    """The MDP with features from a table keyed by `state`, or by `state` and `action`.

    Every other column is a feature. Unless the states are the model's own, as opposed to those that a
    log happens to show, the table may list more.
    """
    if (
        isinstance(source, pd.DataFrame)
        and not any(source.index.names)
        and tables.find_column(source, ["state"]) is None
    ):
        source = source.rename_axis("state")
    table = tables.read_table(source, ["state"])
    keys = {name: at for name in ("state", "action") if (at := tables.find_column(table, [name])) is not None}
    require("state" in keys, "the feature table needs a column called state")
    places = []
    for name, at in keys.items():
        (codes,), labels = tables.encode({name: table.iloc[:, at]})
        places.append(tables.locate(labels, getattr(mdp, f"{name}s"))[codes])
        if own_states and places[-1].min(initial=0) < 0:
            first = places[-1].argmin()
            raise InputError(f"row {table.index[first]}: {name} {labels[codes[first]].item()!r} is not in the model")
    listed = np.all([place >= 0 for place in places], axis=0)
    table, place = table[listed], tuple(place[listed] for place in places)
    names = [
        at
        for at in range(table.shape[1])
        if at not in keys.values() and (str(table.columns[at]) or table.iloc[:, at].notna().any())
    ]
    require(names, "the feature table has no columns besides its keys")
    require(all(str(table.columns[at]) for at in names), "a column of the feature table has no name")
    repeated = pd.MultiIndex.from_arrays(place).duplicated()
    if repeated.any():
        raise InputError(
            f"row {table.index[repeated.argmax()]}: the feature table lists this {' and '.join(keys)} twice"
        )
    needed: Any = mdp.dynamics.allowed & ~mdp.dynamics.terminal[:, None]
    needed = needed if "action" in keys else needed.any(1)
    features = np.zeros((*needed.shape, len(names)))
    needed[place] = False
    if needed.any():
        missing = [
            f"{name} {getattr(mdp, name + 's')[at].item()!r}"
            for name, at in zip(keys, np.argwhere(needed)[0], strict=True)
        ]
        raise InputError(f"the feature table has no row for {', '.join(missing)}")
    features[place] = np.stack([tables.numbers(str(table.columns[at]), table.iloc[:, at]) for at in names], axis=1)
    return replace(mdp, features=features, feature_names=[str(table.columns[at]) for at in names])
