"""Factor `G' G + shift I`, where G has a few rows per state in the storage of the dynamics."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxirl.model.storage import Dense, Storage
from jaxirl.numerics.linear import Operator, cholesky, cholesky_solve, matmul
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows
from jaxirl.shapes import HostArray, Scalar

# Past this many states, SuperLU on the host beats a dense Cholesky factorisation.
DENSE_STATES = 1_500


def normal_matrix(rows: Storage) -> Array:
    """`G' G`, summed from one small block per state."""
    _, width, n_states = rows.probs.shape
    probs = lax.optimization_barrier(rows.probs)
    successors = jnp.asarray(rows.successors()[0], jnp.int32)
    if width > UNROLL_LIMIT or type(rows) is Dense:
        spelled = jax.vmap(lambda row: replace(rows, probs=row[None]).matrix())(probs).reshape(-1, n_states)
        return matmul(spelled.T, spelled)
    blocks = lax.optimization_barrier(sum_rows(probs[:, :, None] * probs[:, None]))
    places = jnp.zeros(n_states**2, probs.dtype).at[(successors[:, None] * n_states + successors[None]).ravel()]
    return places.add(blocks.ravel(), mode="promise_in_bounds", wrap_negative_indices=False).reshape(n_states, n_states)


def normal_solver(rows: Storage, shift: Scalar) -> Operator:
    probs, n_states = rows.probs, rows.probs.shape[-1]
    # Rounding can cost a nearly singular matrix its definiteness; this much restores it.
    inflation = 1 + 64 * jnp.finfo(probs.dtype).eps
    if n_states > DENSE_STATES and type(rows) is not Dense:
        successors = jnp.asarray(rows.successors()[0], jnp.int32)
        return lambda rhs: _on_host(successors, probs, rhs, jnp.stack([shift, inflation]).astype(probs.dtype))
    matrix = normal_matrix(rows)
    factor = cholesky(jnp.where(jnp.eye(n_states, dtype=bool), matrix * inflation + shift, matrix))
    return lambda rhs: cholesky_solve(factor, rhs)


def _on_host(successors: Array, *floats: Array) -> Array:
    """A callback may run in a thread where x64 is off and would round, so floats cross as their bits."""
    dtype, bits = floats[0].dtype, [lax.bitcast_convert_type(x, jnp.uint16) for x in floats]

    def callback(successors: Any, *bits: Any) -> HostArray:
        solution = _sparse_solve(np.asarray(successors), *(np.ascontiguousarray(x).view(dtype)[..., 0] for x in bits))
        return solution.astype(dtype)[:, None].view(np.uint16)

    like_rhs = jax.ShapeDtypeStruct(bits[1].shape, jnp.uint16)
    return lax.bitcast_convert_type(
        jax.pure_callback(callback, like_rhs, successors, *bits, vmap_method="sequential"), dtype
    )


def _sparse_solve(successors: Any, probs: Any, rhs: Any, regularisers: Any) -> HostArray:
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
