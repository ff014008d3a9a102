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
_FOLDED_STATES = 1_024  # its reductions of one long vector do not vectorise either


# A GPU copies the test of a loop of unknown length to the host at every turn. This is part of `jit`'s cache key.
sparing_tests = jax.make_user_context(None)


def spares_tests() -> bool:
    return bool(jax.default_backend() != "cpu" if sparing_tests.value is None else sparing_tests.value)


def iterate(
    step: Callable[[State], State], state: State, until: Callable[[State], Array], limit: Scalar, stride: int = 1
) -> tuple[State, Array]:
    """Apply `step` until `until` holds or `limit` steps are spent. Returns the state and the count.

    Where `until` gives a flag for each column of the state, each stops, and is counted, on its own. A GPU tests for
    the end every `stride` steps, and discards those that it took past it. That suits a step with no inner loop.
    """

    def going(carry: tuple[State, Array]) -> Array:
        return ~until(carry[0]) & (carry[1] < limit)

    def advanced(carry: tuple[State, Array]) -> tuple[State, Array]:
        return step(carry[0]), carry[1] + 1

    def masked(carry: tuple[State, Array]) -> tuple[State, Array]:
        return select(going(carry), advanced(carry), carry)

    first = (state, jnp.int32(0))
    if (flags := going(first)).ndim:
        return lax.while_loop(lambda carry: going(carry).any(), masked, (state, jnp.zeros_like(flags, jnp.int32)))
    if stride > 1 and spares_tests():
        return lax.while_loop(going, lambda carry: lax.fori_loop(0, stride, lambda _, x: masked(x), carry), first)
    return lax.while_loop(going, advanced, first)


def repeat(step: Callable[[State], State], state: State, count: Scalar, stride: int) -> State:
    """Apply `step` a traced number of times."""
    return iterate(step, state, lambda _: jnp.array(False), count, stride)[0]


def once(x: Array, own_axes: int = 0) -> Array:
    """Keep XLA from working columns' numbers out again, unvectorised, inside every loop that uses them.

    One cell's have `own_axes` axes, and are left alone.
    """
    return lax.optimization_barrier(x) if jnp.ndim(x) > own_axes else x


def select(condition: Array, chosen: State, otherwise: State) -> State:
    condition = once(condition)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def sum_terms(term: Callable[[Any], Array], count: int) -> Array:
    if count <= UNROLL_LIMIT:
        return functools.reduce(jnp.add, map(term, range(count)))
    return lax.fori_loop(1, count, lambda k, total: total + term(k), term(0), unroll=8)


def _reduce_rows(combine: Callable[[Array, Array], Array], rows: Array) -> Array:
    """Many rows are first folded to an eighth, which keeps the program short."""
    if len(rows) <= UNROLL_LIMIT:
        return functools.reduce(combine, rows)
    folded, rest = _folded(combine, rows)
    return functools.reduce(combine, rest, _reduce_rows(combine, folded))


def _folded(combine: Callable[[Array, Array], Array], rows: Array) -> tuple[Array, Array]:
    whole = len(rows) // 8 * 8
    return lax.optimization_barrier(functools.reduce(combine, jnp.split(rows[:whole], 8))), rows[whole:]


def sum_rows(rows: Array) -> Array:
    return _reduce_rows(jnp.add, rows)


def max_rows(rows: Array) -> Array:
    return _reduce_rows(jnp.maximum, rows)


def over_states(reduce: str, x: Array) -> Array:
    """The "max", "min" or "sum" of values `[S]`, or of each column of `[S, cells]`."""
    if jnp.ndim(x) < 2 and jnp.size(x) < _FOLDED_STATES:
        return getattr(jnp, reduce)(x)  # type: ignore[no-any-return]
    combine = {"max": jnp.maximum, "min": jnp.minimum, "sum": jnp.add}[reduce]
    if x.dtype == bool:  # flags reduce far faster as numbers
        return over_states(reduce, lax.optimization_barrier(x.astype(jnp.result_type(float)))) > 0
    if x.ndim == 1:
        folded, rest = _folded(combine, x)
        return over_states(reduce, jnp.concatenate([folded, rest]))
    return once(_reduce_rows(combine, x))


def argmax_rows(rows: Array) -> Array:
    """The first row that holds each column's maximum."""
    if len(rows) > UNROLL_LIMIT:
        numbers = lax.broadcasted_iota(jnp.int32, rows.shape, 0)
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
