"""Several copies of banded dynamics as one, so that a backup reads each probability once for all of them."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Band
from jaxirl.numerics.loops import sum_rows

FEWEST_COPIES = 4  # fewer gain nothing
MOST_COPIES = 8  # they fill one vector register. With more, XLA's loop is four times slower
_MOST_TERMS = 256  # a backup is written out for every action and slot


def can_interleave(dynamics: Dynamics) -> bool:
    return type(dynamics.storage) is Band and not dynamics.extras and dynamics.table[..., 0].size <= _MOST_TERMS


def interleaved(dynamics: Dynamics, copies: int) -> Dynamics:
    """State `s * copies + c` is state s of copy c. It serves backups and `under(policy).push`, and nothing else."""
    band: Any = dynamics.storage
    ended, permitted = jax.tree.map(lambda mask: jnp.repeat(mask, copies, -1), (dynamics.ended, dynamics.permitted))
    by_state = lax.optimization_barrier(jnp.moveaxis(band.probs, -1, 0))
    return replace(
        dynamics, storage=_Copies(band.probs, band.offsets, by_state, copies), ended=ended, permitted=permitted
    )


@register_dataclass
@dataclass(frozen=True)
class _Copies(Band):
    by_state: Array  # [S, A, K]: a backup reads one stream, where A * K would fight over the cache
    copies: int = field(metadata={"static": True})

    def expect(self, value: Array) -> Array:
        reach, n_states = max(map(abs, self.offsets)), self.probs.shape[-1]
        padded = lax.optimization_barrier(jnp.pad(value, reach * self.copies)).reshape(-1, self.copies)
        shifted = [padded[reach + offset : reach + offset + n_states] for offset in self.offsets]
        by_action = ([self.by_state[:, a, k, None] * x for k, x in enumerate(shifted)] for a in range(len(self.probs)))
        rows = [reduce(jnp.add, terms) for terms in by_action]
        return jnp.stack([row.ravel() for row in rows])  # row by row, so that a maximum over them fuses

    def mix(self, policy: Array) -> Any:
        mixed = sum_rows(self.probs[..., None] * policy.reshape(len(policy), 1, -1, self.copies))
        offsets = [offset * self.copies for offset in self.offsets]
        reach, size = max(map(abs, offsets)), policy.shape[-1]
        padded = lax.optimization_barrier(
            jnp.pad(lax.optimization_barrier(mixed).reshape(-1, size), ((0, 0), (reach, reach)))
        )
        arriving = jnp.stack(
            [row[reach - offset : reach - offset + size] for row, offset in zip(padded, offsets, strict=True)]
        )
        return _Arrivals(arriving[None], tuple(-offset for offset in offsets))


@register_dataclass
@dataclass(frozen=True)
class _Arrivals(Band):
    """A chain kept by the state that each move reaches, so that a push is one pass."""

    def push(self, flow: Array) -> Array:
        return self.expect(flow[0])[0]
