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


# A GPU copies the test of a loop of unknown length to the host at every turn. This is part of `jit`'s cache key.
sparing_tests = jax.make_user_context(None)


def _spares_tests() -> bool:
    return bool(jax.default_backend() != "cpu" if sparing_tests.value is None else sparing_tests.value)


def iterate(
    step: Callable[[State], State], state: State, until: Callable[[State], Array], limit: Scalar, stride: int = 1
) -> tuple[State, Array]:
    """Apply `step` until `until` holds or `limit` steps are spent. Returns the state and the count.

    A GPU tests for the end every `stride` steps, and discards those that it took past it. That suits a step with no
    loop of its own.
    """

    def going(carry: tuple[State, Array]) -> Array:
        return ~until(carry[0]) & (carry[1] < limit)

    def once(carry: tuple[State, Array]) -> tuple[State, Array]:
        return step(carry[0]), carry[1] + 1

    def several(carry: tuple[State, Array]) -> tuple[State, Array]:
        return lax.fori_loop(0, stride, lambda _, carry: select(going(carry), once(carry), carry), carry)

    return lax.while_loop(going, several if stride > 1 and _spares_tests() else once, (state, jnp.int32(0)))


def repeat(step: Callable[[State], State], state: State, count: Scalar, stride: int = 16) -> State:
    """Apply `step` a traced number of times."""
    return iterate(step, state, lambda _: jnp.array(False), count, stride)[0]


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
