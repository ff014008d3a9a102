"""Factor `G' G + shift I`, where G has a few rows per state in the storage of the dynamics."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxirl.irl import superlu
from jaxirl.irl.banded import Blocks
from jaxirl.model.storage import Band, Dense, Storage
from jaxirl.numerics.linear import Operator, cholesky, cholesky_solve, matmul
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows
from jaxirl.shapes import Scalar

# Past this many states, SuperLU on the host beats a dense Cholesky factorisation.
DENSE_STATES = 1_500
BAND_REACH = 300  # and past this reach, a banded one


def layout(rows: Storage) -> Blocks:
    """How the normal matrix is kept. Two successors of one state are coupled, so a band gives a band."""
    n_states = rows.probs.shape[-1]
    return Blocks.covering(n_states, max(rows.offsets) - min(rows.offsets) if isinstance(rows, Band) else n_states)


def is_narrow(rows: Storage) -> bool:
    return 0 < layout(rows).reach <= BAND_REACH


def on_host(rows: Storage) -> bool:
    return rows.probs.shape[-1] > DENSE_STATES and type(rows) is not Dense and not is_narrow(rows)


def factor_bytes(rows: Storage) -> int:
    if on_host(rows):
        return 200 * int(rows.probs.shape[-1] ** 1.5)  # fill-in, as on a grid
    return 32 * layout(rows).entries


def normal_solver(
    rows: Storage, shift: Scalar, inflation: float, *, solves: int = 1, needed: Scalar = True
) -> Operator:
    """Solves `G' G + shift I`, with its diagonal times `inflation`. Call it exactly `solves` times.

    Where it is not `needed`, as for a finished cell under `vmap`, it may give anything.
    """
    _, width, n_states = rows.probs.shape
    rows = replace(rows, probs=lax.optimization_barrier(rows.probs))
    if on_host(rows):
        successors = jnp.asarray(rows.successors()[0], jnp.int32)
        return superlu.solver(successors, rows.probs, shift, inflation, solves, needed)
    if width <= UNROLL_LIMIT and type(rows) is not Dense:
        return layout(rows).solver(_entries(rows, shift, inflation))
    spelled = jax.vmap(lambda row: replace(rows, probs=row[None]).matrix())(rows.probs).reshape(-1, n_states)
    matrix = matmul(spelled.T, spelled)
    factor = cholesky(jnp.where(jnp.eye(n_states, dtype=bool), matrix * inflation + shift, matrix))
    return lambda rhs: cholesky_solve(factor, rhs)


def _entries(rows: Storage, shift: Scalar, inflation: float) -> Array:
    """One triangle of the matrix, summed from a small block for each state."""
    probs, successors, blocks = rows.probs, rows.successors()[0], layout(rows)
    _, width, n_states = probs.shape
    first, second = np.triu_indices(width)
    one, other = successors[first], successors[second]
    xp: Any = np if isinstance(successors, np.ndarray) else jnp  # a band's places are constants
    places = blocks.place(xp.minimum(one, other), xp.maximum(one, other)).astype(np.int32)
    # Two slots that hold the same state meet on the diagonal from both sides.
    scale = xp.where((first == second)[:, None], inflation, 1 + (one == other)).astype(probs.dtype)
    terms = [sum_rows(probs[:, k:] * probs[:, k, None]) * scale[first == k] for k in range(width)]
    entries = blocks.identity(n_states, shift, probs.dtype).at[places.ravel()]
    return entries.add(
        jnp.concatenate(lax.optimization_barrier(terms)).ravel(), mode="promise_in_bounds", wrap_negative_indices=False
    )
