"""Factor `G' G + shift I`, where G has a few rows per state in the storage of the dynamics."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Dense, Table
from jaxirl.numerics.linear import Operator, cholesky, cholesky_solve, matmul
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows

# Past this many states, SuperLU on the host beats a dense Cholesky factorisation.
DENSE_STATES = 1_500


def with_own_slot(dynamics: Dynamics) -> tuple[Dense, Array]:
    """The dynamics' table, without endings, and the `[K, S]` row that picks each state's own value."""
    table, states = dynamics.storage, np.arange(dynamics.n_states, dtype=np.int32)
    if isinstance(table, Table):
        index = jnp.concatenate([states[None, None], table.index], axis=1)
        table = Table(jnp.pad(table.probs, ((0, 0), (1, 0), (0, 0))), index)
    successors = jnp.asarray(table.successors()[0])
    own = successors == states
    if hasattr(table, "offsets"):
        own = jnp.broadcast_to(np.array(table.offsets)[:, None] == 0, own.shape)
    own &= jnp.cumsum(own, 0) == 1
    if dynamics.ended is not None:
        table = replace(table, probs=table.probs * ~dynamics.ended[successors])
    return table, own.astype(table.probs.dtype)


def normal_matrix(rows: Dense) -> Array:
    """`G' G`, summed from one small block per state."""
    _, width, n_states = rows.probs.shape
    probs = lax.optimization_barrier(rows.probs)
    successors = jnp.asarray(rows.successors()[0], jnp.int32)
    if width > UNROLL_LIMIT or type(rows) is Dense:
        spelled = jax.vmap(lambda row: _spell_out(replace(rows, probs=row), successors))(probs).reshape(-1, n_states)
        return matmul(spelled.T, spelled)
    blocks = lax.optimization_barrier(sum_rows(probs[:, :, None] * probs[:, None]))
    places = jnp.zeros(n_states**2, probs.dtype).at[(successors[:, None] * n_states + successors[None]).ravel()]
    return places.add(blocks.ravel(), mode="promise_in_bounds", wrap_negative_indices=False).reshape(n_states, n_states)


def normal_solver(rows: Dense, shift: Any) -> Operator:
    probs, n_states = rows.probs, rows.probs.shape[-1]
    # Rounding can cost a nearly singular matrix its definiteness; this much restores it.
    inflation = 1 + 64 * jnp.finfo(probs.dtype).eps
    if n_states > DENSE_STATES and type(rows) is not Dense:
        successors = jnp.asarray(rows.successors()[0], jnp.int32)
        return lambda rhs: _on_host(successors, probs, rhs, jnp.stack([shift, inflation]).astype(probs.dtype))
    matrix = normal_matrix(rows)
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
