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
        return lambda rhs: _on_host(successors, probs, rhs, jnp.stack([shift, inflation]).astype(probs.dtype))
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


def _on_host(successors: Array, *floats: Array) -> Array:
    """A callback may run in a thread where x64 is off and would round, so floats cross as their bits."""
    dtype, bits = floats[0].dtype, [lax.bitcast_convert_type(x, jnp.uint16) for x in floats]

    def callback(successors: Any, *bits: Any) -> NDArray[Any]:
        solution = _sparse_solve(np.asarray(successors), *(np.ascontiguousarray(x).view(dtype)[..., 0] for x in bits))
        return solution.astype(dtype)[:, None].view(np.uint16)

    like_rhs = jax.ShapeDtypeStruct(bits[1].shape, jnp.uint16)
    return lax.bitcast_convert_type(
        jax.pure_callback(callback, like_rhs, successors, *bits, vmap_method="sequential"), dtype
    )


def _sparse_solve(successors: Any, probs: Any, rhs: Any, regularisers: Any) -> NDArray[Any]:
    from scipy.sparse.linalg import splu

    (n_rows, _, n_states), (shift, inflation) = probs.shape, regularisers
    row, slot, state = np.nonzero(probs)
    places = (row * n_states + state, successors[slot, state])
    matrix = sparse.csr_array((probs[row, slot, state], places), (n_rows * n_states, n_states))
    normal = matrix.T @ matrix
    normal += sparse.diags_array(normal.diagonal() * (inflation - 1) + shift)
    try:
        factors = splu(normal.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # singular: NaN tells the interior-point loop, as a failed Cholesky does
        return np.full_like(rhs, np.nan)
    return np.asarray(factors.solve(rhs))
