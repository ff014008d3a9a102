"""Check transition matrices and masks on the host, naming the first fault."""

from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import SUM_TOLERANCE, InputError, require


def require_memory(what: str, needed: float, available: float | None = None) -> None:
    """Refuse a job at once, where it would otherwise swap or be killed."""
    if needed < 2**28 and available is None:  # not worth a system call
        return
    available = psutil.virtual_memory().available if available is None else available
    require(
        needed <= available,
        f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is available",
    )


def mask(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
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


def row_scale(matrix: sparse.csr_array, used: NDArray[np.bool_], ending: Any, where: str = "") -> NDArray[np.float64]:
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


def in_standard_order(array: NDArray[np.float64], order: str) -> NDArray[np.float64]:
    """Transpose to `[S, A, S']`, after a leading step axis if there is one."""
    orders = {"SAS": (-3, -2), "ASS": (-2, -3)}
    order = order.upper().replace("'", "")
    require(order in orders, f"order must be 'SAS' or 'ASS', not {order!r}")
    shape = list(array.shape)
    require(
        array.ndim in (3, 4) and array.size, f"transitions must have shape [S, A, S'] or [steps, S, A, S'], not {shape}"
    )
    array = np.moveaxis(array, orders[order], (-3, -2))
    require(
        array.shape[-3] == array.shape[-1],
        f"transitions of shape {shape} are not in the order {'[S, A, S' if order == 'SAS' else '[A, S, S'}'];"
        " the expected order is [S, A, S'], and order='ASS' states that it is [A, S, S']",
    )
    return array
