"""The iterate-until loop, and short reductions written so that XLA fuses them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.shapes import Scalar

State = TypeVar("State")

# XLA's CPU reductions over a leading axis are up to 8 times slower than the same terms written
# out, which fuse into one vectorised loop. Past this many terms, compile time outweighs that.
UNROLL_LIMIT = 32


def iterate(
    step: Callable[[State], State], state: State, until: Callable[[State], Array], limit: Scalar
) -> tuple[State, Array]:
    """Apply `step` until `until` holds or `limit` steps are spent. Returns the state and the count."""
    return lax.while_loop(
        lambda carry: ~until(carry[0]) & (carry[1] < limit),
        lambda carry: (step(carry[0]), carry[1] + 1),
        (state, jnp.int32(0)),
    )


def select(condition: Array, chosen: State, otherwise: State) -> State:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def sum_terms(term: Callable[[Any], Array], count: int) -> Array:
    if count <= UNROLL_LIMIT:
        return functools.reduce(jnp.add, map(term, range(count)))
    return lax.fori_loop(1, count, lambda k, total: total + term(k), term(0), unroll=8)


def _reduce_rows(combine: Callable[[Array, Array], Array], rows: Array) -> Array:
    """Many rows are first folded to an eighth, which keeps the program short."""
    if len(rows) <= UNROLL_LIMIT:
        return functools.reduce(combine, rows)
    whole = len(rows) // 8 * 8
    folded = lax.optimization_barrier(functools.reduce(combine, jnp.split(rows[:whole], 8)))
    return functools.reduce(combine, rows[whole:], _reduce_rows(combine, folded))


def sum_rows(rows: Array) -> Array:
    return _reduce_rows(jnp.add, rows)


def max_rows(rows: Array) -> Array:
    return _reduce_rows(jnp.maximum, rows)


def argmax_rows(rows: Array) -> Array:
    """The first row that holds each column's maximum."""
    if len(rows) > UNROLL_LIMIT:
        numbers = jnp.arange(len(rows), dtype=jnp.int32)[:, None]
        return _reduce_rows(jnp.minimum, jnp.where(rows == max_rows(rows), numbers, len(rows) - 1))
    best, index = rows[0], jnp.zeros(rows.shape[1:], jnp.int32)
    for row in range(1, len(rows)):
        index = jnp.where(rows[row] > best, row, index)
        best = jnp.maximum(best, rows[row])
    return index


def pick_rows(rows: Array, index: Array) -> Array:
    """`rows[index[s], ..., s]` for every s."""
    if len(rows) > UNROLL_LIMIT:
        return jnp.take_along_axis(rows, jnp.broadcast_to(index, rows[:1].shape), 0)[0]
    picked = rows[0]
    for row in range(1, len(rows)):
        picked = jnp.where(index == row, rows[row], picked)
    return picked
