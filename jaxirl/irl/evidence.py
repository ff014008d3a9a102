"""A log's likelihood by unit, with the hidden types summed out. Its gradient is EM's expected counts.

`log_policy` is `[types, pairs]`. `log_mixing[0]` is the types' shares, and any further rows their transitions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.numerics.linear import matmul
from jaxirl.numerics.loops import max_rows, sum_rows

_LEAST_LOG = -80.0  # of a decision's chance, so that no step of the filter is 0 / 0 even in float32


def _mixed(by_type: Array, log_mixing: Array) -> Array:
    joint = by_type + log_mixing[0][:, None]
    top = lax.stop_gradient(max_rows(joint))
    return top + jnp.log(sum_rows(jnp.exp(joint - top)))


class DenseCounts(NamedTuple):
    table: Any  # [pairs, units]

    def by_unit(self, log_policy: Array, log_mixing: Array, units: int) -> Array:
        return _mixed(matmul(log_policy, self.table), log_mixing)


class SparseCounts(NamedTuple):
    unit: Any
    place: Any  # among the pairs; or where the types are known, and so nothing is mixed, among all types' pairs
    count: Any

    def by_unit(self, log_policy: Array, log_mixing: Array, units: int) -> Array:
        columns = log_policy.T if len(log_mixing) else log_policy.reshape(-1, 1)
        totals = jax.ops.segment_sum(
            columns[self.place] * self.count[:, None], self.unit, units, indices_are_sorted=True
        )
        return _mixed(totals.T, log_mixing) if len(log_mixing) else totals[:, 0]


class Sequences(NamedTuple):
    """Episodes laid end to end in lanes, `[steps, lanes]`, so that uneven lengths waste at most half."""

    pair: Any
    first: Any  # where an episode begins
    unit: Any  # past the last, in the padding

    def emitted(self, log_policy: Array) -> Array:
        """`[steps, types, lanes]`."""
        return jnp.exp(jnp.maximum(log_policy, _LEAST_LOG))[:, self.pair].swapaxes(0, 1)

    def filtered(self, emitted: Array, log_mixing: Array) -> tuple[Array, Array]:
        """Each decision's log-probability, and its type's chances, given the decisions before it."""
        shares, transition = jnp.exp(log_mixing[0]), jnp.exp(log_mixing[1:])

        @jax.checkpoint
        def step(after: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            before = jnp.where(inputs[1], shares[:, None], sum_rows(transition[:, :, None] * after[:, None]))
            joint = before * inputs[0]
            return joint / (total := sum_rows(joint)), (total, before)

        totals, before = lax.scan(step, jnp.ones_like(emitted[0]), (emitted, self.first))[1]
        return jnp.log(totals), before

    def by_unit(self, log_policy: Array, log_mixing: Array, units: int) -> Array:
        return jax.ops.segment_sum(
            self.filtered(self.emitted(log_policy), log_mixing)[0].ravel(), self.unit.ravel(), units
        )
