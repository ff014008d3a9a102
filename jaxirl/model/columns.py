"""Many cells on the same dynamics at once, as the columns of one matrix.

Values are `[S, cells]` and tables `[A, S, cells]`, so the solvers run unchanged. A stored probability is then read once
for all cells, a lookup fetches a whole row, and a dense backup is one matrix product.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import sum_rows


@register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Columns(Dynamics):
    """Stationary dynamics whose masks have a trailing axis for the cells."""

    policy: Any = None  # [A, S, cells] makes this each cell's chain, which is never formed

    cell_axes = 1

    @classmethod
    def of(cls, dynamics: Dynamics) -> Self:
        ended, permitted = jax.tree.map(lambda mask: mask[..., None], (dynamics.ended, dynamics.permitted))
        return cls(dynamics.storage, dynamics.extras, ended, permitted, dynamics.can_end)

    @property
    def for_one(self) -> Dynamics:
        return Dynamics(self.storage, self.extras)

    def expect(self, value: Array) -> Array:
        extras = (jax.vmap(extra.expect, (-1, None), -1)(value, self.n_actions) for extra in self.extras)
        ahead = sum(extras, self.storage.expect_columns(value))
        return ahead if self.policy is None else sum_rows(self.policy * lax.optimization_barrier(ahead))[None]

    def push(self, flow: Array) -> Array:
        flow = flow if self.policy is None else flow * self.policy
        return sum((jax.vmap(extra.push, -1, -1)(flow) for extra in self.extras), self.storage.push_columns(flow))

    def under(self, policy: Array) -> Self:
        if policy.shape[-1] > 1:
            return replace(self, policy=policy, permitted=None)
        chain = self.for_one.under(policy[..., 0])
        return replace(self, storage=chain.storage, extras=chain.extras, permitted=None)
