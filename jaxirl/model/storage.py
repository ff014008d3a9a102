"""The ways to store transition probabilities, each with the same few products.

Inside jaxirl the state axis comes last, as in `q[action, state]`, so that every loop vectorises
along it. `probs` has one more leading axis where the dynamics vary by step.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxirl.numerics.linear import matmul
from jaxirl.numerics.loops import pick_rows, sum_rows, sum_terms
from jaxirl.shapes import Slots

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _gather(value: Array, index: Slots) -> Array:
    # Fused into its consumer, a gather keeps that loop from vectorising.
    return lax.optimization_barrier(value.at[index].get(**_IN_BOUNDS))


def _scatter(mass: Array, index: Slots, n_states: int) -> Array:
    return jnp.zeros(n_states, mass.dtype).at[jnp.ravel(index)].add(mass.ravel(), **_IN_BOUNDS)


def _pad_states(array: Array, axis: int, reach: int) -> Array:
    """As a step of its own: a loop that pads as it computes, or reads, does not vectorise."""
    widths = [(reach * (at == axis),) * 2 for at in range(array.ndim)]
    return lax.optimization_barrier(jnp.pad(lax.optimization_barrier(array), widths))


@dataclass(frozen=True)
class Storage(ABC):
    """`probs[a, k, s]` is the chance that action a leads from state s to the successor in slot k."""

    probs: Slots

    @abstractmethod
    def successors(self) -> Any:
        """`[A, K, S]`, or `[1, K, S]` where a state's actions share their slots."""

    @abstractmethod
    def expect(self, value: Array) -> Array: ...

    @abstractmethod
    def push(self, flow: Array) -> Array: ...

    @abstractmethod
    def expect_columns(self, value: Array) -> Array:
        """`expect` of each column of `value[S, cells]`."""

    @abstractmethod
    def push_columns(self, flow: Array) -> Array: ...

    def mix(self, policy: Array) -> Self:
        return replace(self, probs=sum_rows(self.probs * policy[:, None])[None])

    def _for_columns(self) -> Self:
        return replace(self, probs=self.probs[..., None])

    def pick(self, action: Array) -> Self:
        return replace(self, probs=pick_rows(self.probs, action)[None])

    def matrix(self) -> Array:
        """The first action's `[S, S']` matrix."""
        size = self.probs.shape[-1]
        return (
            jnp.zeros((size, size), self.probs.dtype).at[np.arange(size)[None], self.successors()[0]].add(self.probs[0])
        )

    def with_own_slot(self) -> tuple[Self, Array]:
        """The same with each state among its own shared slots, and the `[K, S]` mask of those."""
        return self, jnp.asarray(self.successors()[0] == np.arange(self.probs.shape[-1]))


@register_dataclass
@dataclass(frozen=True)
class Dense(Storage):
    """Slot k of every pair is state k."""

    def successors(self) -> Any:
        n_states = self.probs.shape[-1]
        return np.broadcast_to(np.arange(n_states, dtype=np.int32)[:, None], (1, n_states, n_states))

    def expect(self, value: Array) -> Array:
        # With one copy of the value for each action, XLA need not transpose the table: ten times as fast.
        return matmul(jnp.broadcast_to(value, (len(self.probs), 1, len(value))), self.probs)[:, 0]

    def push(self, flow: Array) -> Array:
        return sum_rows(matmul(self.probs, flow[:, :, None])[:, :, 0])

    def expect_columns(self, value: Array) -> Array:
        # XLA would fold both transposes into the product, which then runs at half the speed.
        rows = lax.optimization_barrier(jnp.broadcast_to(value.T, (len(self.probs), *value.T.shape)))
        return lax.optimization_barrier(matmul(rows, self.probs)).swapaxes(1, 2)

    def push_columns(self, flow: Array) -> Array:
        return sum_rows(matmul(self.probs, flow))

    def matrix(self) -> Array:
        return self.probs[0].T


@register_dataclass
@dataclass(frozen=True)
class Band(Storage):
    """`probs[a, k, s]` leads to `s + offsets[k]`. Grids and chains need no index lookups."""

    offsets: tuple[int, ...] = field(metadata={"static": True})

    def successors(self) -> Any:
        n_states = self.probs.shape[-1]
        return np.clip(np.add.outer(self.offsets, np.arange(n_states)), 0, n_states - 1)[None]

    def expect(self, value: Array) -> Array:
        reach, n_states = max(map(abs, self.offsets)), len(value)
        padded = _pad_states(value, 0, reach)
        shifted = [padded[reach + offset : reach + offset + n_states] for offset in self.offsets]
        return sum_terms(lambda k: self.probs[:, k] * shifted[k], len(self.offsets))

    def push(self, flow: Array) -> Array:
        reach, n_states = max(map(abs, self.offsets)), flow.shape[1]
        mass = _pad_states(self.mix(flow).probs[0], 1, reach)
        first = [reach - offset for offset in self.offsets]
        return sum_terms(lambda k: mass[k, first[k] : first[k] + n_states], len(first))

    def expect_columns(self, value: Array) -> Array:
        return self._for_columns().expect(value)

    def push_columns(self, flow: Array) -> Array:
        # Shifting the flows, not their products, keeps the copy to one row for each action.
        reach, n_states = max(map(abs, self.offsets)), flow.shape[1]
        probs, flow = _pad_states(self.probs, 2, reach), _pad_states(flow, 1, reach)
        rows = [slice(reach - offset, reach - offset + n_states) for offset in self.offsets]
        return sum_rows(sum_terms(lambda k: probs[:, k, rows[k], None] * flow[:, rows[k]], len(rows)))

    def with_own_slot(self) -> tuple[Self, Array]:
        return self, jnp.broadcast_to(np.array(self.offsets)[:, None] == 0, self.probs.shape[-2:])


@register_dataclass
@dataclass(frozen=True)
class Table(Storage):
    """`probs[a, k, s]` leads to `index[a, k, s]`, or to `index[0, k, s]` where actions share slots."""

    index: Slots

    def successors(self) -> Any:
        return self.index

    def expect(self, value: Array) -> Array:
        if len(self.index) == len(self.probs):  # a lookup that serves one product is not worth storing
            return self.expect_columns(value[:, None])[..., 0]
        reached = _gather(value, self.index)
        return sum_terms(lambda k: self.probs[:, k] * reached[:, k], self.probs.shape[1])

    def push(self, flow: Array) -> Array:
        return _scatter(self.mix(flow).probs, self.index, flow.shape[-1])

    def expect_columns(self, value: Array) -> Array:
        def term(k: Any) -> Array:  # here the loop vectorises along the rows that are fetched
            return self.probs[:, k, :, None] * value.at[self.index[:, k]].get(**_IN_BOUNDS)

        return sum_terms(term, self.probs.shape[1])

    def push_columns(self, flow: Array) -> Array:
        mass = self.probs[..., None] * flow[:, None]
        mass = sum_rows(mass) if len(self.index) == 1 else mass
        return jnp.zeros_like(flow[0]).at[jnp.ravel(self.index)].add(mass.reshape(-1, flow.shape[-1]), **_IN_BOUNDS)

    def mix(self, policy: Array) -> Self:
        if len(self.index) == 1:
            return super().mix(policy)
        shape = (1, -1, policy.shape[-1])
        probs = (self.probs * policy[:, None]).reshape(shape)
        return replace(self, probs=probs, index=self.index.reshape(shape))

    def pick(self, action: Array) -> Self:
        return replace(super().pick(action), index=pick_rows(self.index, action)[None])

    def with_own_slot(self) -> tuple[Self, Array]:
        index = jnp.concatenate([np.arange(self.probs.shape[-1], dtype=np.int32)[None, None], self.index], axis=1)
        table = replace(self, probs=jnp.pad(self.probs, ((0, 0), (1, 0), (0, 0))), index=index)
        return table, jnp.zeros(index.shape[1:], bool).at[0].set(True)


@register_dataclass
@dataclass(frozen=True)
class Overflow:
    """A list of the transitions that do not fit a table, so that a few long rows do not widen it."""

    probs: Any
    action: Any
    state: Any
    successor: Any

    def expect(self, value: Array, n_actions: int) -> Array:
        terms = self.probs * _gather(value, self.successor)
        return _scatter(terms, self.action * len(value) + self.state, n_actions * len(value)).reshape(n_actions, -1)

    def push(self, flow: Array) -> Array:
        return _scatter(self.mix(flow).probs, self.successor, flow.shape[-1])

    def mix(self, policy: Array) -> Self:
        probs = self.probs * policy[self.action, self.state]
        return replace(self, probs=probs, action=jnp.zeros_like(self.action))

    def block(self, n_states: int) -> Array:
        return jnp.zeros((n_states, n_states), self.probs.dtype).at[self.state, self.successor].add(self.probs)


@register_dataclass
@dataclass(frozen=True)
class Spread:
    """Each pair sends `probs[a, s]` into its action's distribution of states, `targets[a]`.

    Pseudo-counts and the rule for unseen pairs have this form, and so stay sparse. A chain keeps one
    row for each of the actions that it mixes.
    """

    probs: Any
    targets: Any

    def expect(self, value: Array, n_actions: int) -> Array:
        terms = self.probs * matmul(self.targets, value)[:, None]
        return terms if len(terms) == n_actions else sum_rows(terms)[None]

    def push(self, flow: Array) -> Array:
        return matmul((self.probs * flow).sum(-1), self.targets)

    def mix(self, policy: Array) -> Self:
        return replace(self, probs=self.probs * policy)

    def block(self, n_states: int) -> Array:
        return matmul(self.probs.T, self.targets)
