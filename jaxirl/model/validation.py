"""Check transition matrices and masks on the host, naming the first fault."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import SUM_TOLERANCE, InputError, require
from jaxirl.shapes import Floats, Mask, Transitions

_ORDERS = {
    "SAS": ("state", "action", "next_state"),
    "ASS": ("action", "state", "next_state"),
    "SSA": ("state", "next_state", "action"),
}


def refuse_labels(name: str, values: Any) -> None:
    """Dynamics have no labels to match these against, so they must be in plain order."""
    indexes = values.indexes.values() if hasattr(values, "indexes") else getattr(values, "axes", ())
    for index in indexes:
        texts = np.asarray(index).astype(str)
        shuffled = set(texts) == set(positions := np.arange(len(texts)).astype(str)) and (texts != positions).any()
        require(not shuffled, f"{name} is numbered in another order than 0, 1, 2; sort it, or pass its .values")


def mask(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    refuse_labels(name, values)
    array = np.asarray(values)
    require(array.shape == shape, f"{name} must be a mask of shape {list(shape)}, not {list(array.shape)}")
    require(np.isin(array, (0, 1)).all(), f"{name} must hold only True and False")
    return array.astype(bool)


def canonical(matrix: Any) -> sparse.csr_array:
    """A CSR matrix with sorted, distinct entries, leaving the caller's matrix as it was."""
    require(sparse.issparse(matrix), "from_sparse takes a SciPy sparse matrix; use from_dense for arrays")
    rows, columns = matrix.shape
    require(
        columns > 0 and rows > 0 and rows % columns == 0,
        f"a sparse transition matrix must have shape [S * A, S], not {list(matrix.shape)}",
    )
    matrix = sparse.csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def row_scale(matrix: sparse.csr_array, used: NDArray[np.bool_], ending: Mask, where: str = "") -> Floats:
    """The factor that removes rounding from each used row's sum, and zeroes the other rows."""
    n_actions = matrix.shape[0] // matrix.shape[1]

    def pair(row: Any) -> str:
        return f"{where}state {row // n_actions}, action {row % n_actions}"

    if matrix.nnz and not (matrix.data.min() >= 0 and np.isfinite(matrix.data.max())):
        entry = np.flatnonzero(~((matrix.data >= 0) & np.isfinite(matrix.data)))[0]
        value = matrix.data[entry]
        fault = "negative" if value < 0 else "NaN" if np.isnan(value) else "infinite"
        row = np.searchsorted(matrix.indptr, entry, side="right") - 1
        raise InputError(f"the probability from {pair(row)} to state {matrix.indices[entry]} is {fault}")
    sums = matrix @ np.ones(matrix.shape[1]) + ending
    wrong = np.flatnonzero(used & (np.abs(sums - 1) > SUM_TOLERANCE))
    if len(wrong):
        raise InputError(f"the probabilities from {pair(wrong[0])} sum to {sums[wrong[0]]:.6g}, not 1")
    return np.divide(1.0, sums, out=np.zeros_like(sums), where=used)


def axis_order(order: str, keyword: str = "order") -> tuple[str, ...]:
    key = str(order).upper().replace("'", "")
    require(key in _ORDERS, f"{keyword} must be 'SAS', 'ASS' or 'SSA', not {order!r}")
    return _ORDERS[key]


def by_name(transitions: Transitions, order: str) -> tuple[Any, str]:
    """A DataArray's named axes state its order."""
    if not set(_ORDERS["SAS"]) <= set(getattr(transitions, "dims", ())):
        return transitions, order
    indexes = transitions.indexes
    require(
        "state" not in indexes or "next_state" not in indexes or indexes["state"].equals(indexes["next_state"]),
        "the transitions list their states and next states differently; read_model matches them by label",
    )
    return transitions.transpose(..., *_ORDERS["SAS"]).values, "SAS"


def in_standard_order(array: Any, order: str) -> Any:
    """Transpose to `[S, A, S']`, after a step axis if there is one."""
    axes, shape = axis_order(order), list(array.shape)
    require(
        array.ndim in (3, 4) and array.size, f"transitions must have shape [S, A, S'] or [steps, S, A, S'], not {shape}"
    )
    array = array.transpose([*range(array.ndim - 3), *(axes.index(axis) + array.ndim - 3 for axis in _ORDERS["SAS"])])
    require(
        array.shape[-3] == array.shape[-1],
        f"transitions of shape {shape} are not in the order {order!r}; the expected order is [S, A, S'],"
        " order='ASS' states that it is [A, S, S'], and order='SSA' that it is [S, S', A]",
    )
    return array


def by_state_and_action(transitions: Transitions, order: str | None) -> list[sparse.csr_array]:
    """Sparse transitions as one matrix for each step, with row `s * A + a`."""
    listed = isinstance(transitions, list | tuple)
    matrices = [canonical(matrix) for matrix in (transitions if listed else [transitions])]
    require(len({matrix.shape for matrix in matrices}) == 1, "every matrix of the list needs the same shape")
    square = matrices[0].shape[0] == matrices[0].shape[1]
    require(
        order or not (square and len(matrices) > 1),
        "a list of [S, S] matrices may have one for each action, or be the steps of a chain with one action;"
        " pass order='ASS' for the first, or order='SAS' for the second",
    )
    axes = axis_order(order or "SAS")
    require(axes != _ORDERS["SSA"], "a sparse matrix has order 'SAS' or 'ASS'")
    if axes == _ORDERS["SAS"]:
        return matrices
    matrices = [sparse.vstack(matrices, format="csr")] if square else matrices
    rows = np.arange(matrices[0].shape[0]).reshape(-1, matrices[0].shape[1]).T.ravel()
    return [canonical(matrix[rows]) for matrix in matrices]
