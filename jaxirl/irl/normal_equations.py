"""Factor `G' G + shift I`, where G has a few rows per state in the storage of the dynamics."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.model.storage import Dense
from jaxirl.numerics.linear import Operator, cholesky, cholesky_solve, matmul
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows

# Past this many states, SuperLU on the host beats a dense Cholesky factorisation.
DENSE_STATES = 1_500


def normal_solver(rows: Dense, shift: Any) -> Operator:
    _, width, n_states = rows.probs.shape
    probs = lax.optimization_barrier(rows.probs)
    successors = jnp.asarray(rows.successors()[0], jnp.int32)
    # Rounding can cost a nearly singular matrix its definiteness; this much restores it.
    inflation = 1 + 64 * jnp.finfo(probs.dtype).eps
    if n_states > DENSE_STATES and type(rows) is not Dense:
        shape = jax.ShapeDtypeStruct((n_states,), probs.dtype)
        return lambda rhs: jax.pure_callback(
            _sparse_solve, shape, probs, successors, rhs, shift, inflation, vmap_method="sequential"
        )
    if width > UNROLL_LIMIT or type(rows) is Dense:
        spelled = jax.vmap(lambda row: _spell_out(replace(rows, probs=row), successors))(probs)
        spelled = spelled.reshape(-1, n_states)
        matrix = matmul(spelled.T, spelled)
    else:
        blocks = sum_rows(probs[:, :, None] * probs[:, None])
        places = successors[:, None] * n_states + successors[None]
        matrix = (
            jnp.zeros(n_states**2, probs.dtype)
            .at[places.ravel()]
            .add(lax.optimization_barrier(blocks).ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
        )
        matrix = matrix.reshape(n_states, n_states)
    factor = cholesky(jnp.where(jnp.eye(n_states, dtype=bool), matrix * inflation + shift, matrix))
    return lambda rhs: cholesky_solve(factor, rhs)


def _spell_out(row: Dense, successors: Array) -> Array:
    if type(row) is Dense:
        return row.probs.T
    n_states = successors.shape[-1]
    return jnp.zeros((n_states, n_states), row.probs.dtype).at[np.arange(n_states)[None], successors].add(row.probs)


def _sparse_solve(probs: Any, successors: Any, rhs: Any, shift: Any, inflation: Any) -> NDArray[Any]:
    from scipy.sparse.linalg import splu

    n_rows, _, n_states = probs.shape
    row = np.arange(n_rows * n_states).reshape(n_rows, 1, n_states)
    row, column, data = (x.ravel() for x in np.broadcast_arrays(row, np.asarray(successors), np.asarray(probs)))
    matrix = sparse.csr_array((data[data != 0], (row[data != 0], column[data != 0])), (n_rows * n_states, n_states))
    normal = matrix.T @ matrix
    normal += sparse.diags_array(normal.diagonal() * (np.asarray(inflation) - 1) + np.asarray(shift))
    try:
        factors = splu(normal.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # singular: NaN tells the interior-point loop, as a failed Cholesky does
        return np.full_like(np.asarray(rhs), np.nan)
    return np.asarray(factors.solve(np.asarray(rhs)), rhs.dtype)
