"""Transition dynamics as an operator that hides its storage."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from jaxirl.errors import finite_array, require
from jaxirl.limits import require_memory
from jaxirl.model import packing, validation
from jaxirl.model.storage import Dense, Overflow, Spread, Table


@register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Dynamics:
    """Transition probabilities, with endings and unavailable actions.

    Build one with `from_dense` or `from_sparse`, which validate and pick the faster storage. It is a
    pytree, so it passes through `jit`, `vmap` and `grad`.

    >>> Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    Dynamics(2 states, 2 actions, dense)
    """

    storage: Dense
    extras: tuple[Overflow | Spread, ...] = ()
    ended: Any = None  # [S]: terminal states, or None where there are none
    permitted: Any = None  # [A, S], or None where every action is available
    can_end: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_dense(
        cls,
        transitions: ArrayLike,
        *,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
        ending: ArrayLike | None = None,
        order: str = "SAS",
    ) -> Self:
        """Dynamics from `P[s, a, s']`, or `P[step, s, a, s']`.

        `order="ASS"` reads `P[a, s, s']`, and "SSA" `P[s, s', a]`. A DataArray's dimensions state the order, if they
        are called state, action and next_state.

        Nothing is earned in or after a `terminal[s]` state. `allowed[s, a]` marks the available
        actions. `ending[s, a]` is the chance that the episode ends with that action, and completes
        the row's sum to 1.
        """
        first = transitions[0] if isinstance(transitions, list | tuple) and transitions else transitions
        require(not sparse.issparse(first), "use from_sparse for SciPy sparse matrices")
        transitions, order = validation.by_name(transitions, order)
        array = validation.in_standard_order(finite_array("transitions", transitions), order)
        matrices = [sparse.csr_array(p.reshape(-1, p.shape[-1])) for p in array.reshape(-1, *array.shape[-3:])]
        steps = matrices if array.ndim == 4 else matrices[0]
        return cls.from_sparse(steps, terminal=terminal, allowed=allowed, ending=ending, order="SAS")

    @classmethod
    def from_sparse(
        cls,
        transitions: Any,
        *,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
        ending: ArrayLike | None = None,
        order: str | None = None,
    ) -> Self:
        """Dynamics from a SciPy matrix `[S * A, S]` with row `s * A + a`, or a list with one per step.

        `order="ASS"` reads a list with one `[S, S]` matrix for each action, or those stacked.
        """
        matrices = validation.by_state_and_action(transitions, order)
        per_step = isinstance(transitions, list | tuple) and len(matrices) == len(transitions)
        per_step &= len(matrices) > 1 or order is None or order.upper()[0] == "S"
        n_states = matrices[0].shape[1]
        pairs = (n_states, matrices[0].shape[0] // n_states)
        ended = np.zeros(n_states, bool) if terminal is None else validation.mask("terminal", terminal, pairs[:1])
        permitted = np.ones(pairs, bool) if allowed is None else validation.mask("allowed", allowed, pairs)
        permitted |= ended[:, None]
        stuck = np.flatnonzero(~permitted.any(1))
        require(not len(stuck), f"state {stuck[:1].sum()} has no allowed action; mark it terminal")
        ends: Any = 0.0
        if ending is not None:
            validation.refuse_labels("ending", ending)
            ends = finite_array("ending", ending)
            require(ends.shape == pairs and ends.min() >= 0, f"ending must hold {list(pairs)} probabilities")
            ends = ends.ravel()
        used = (permitted & ~ended[:, None]).ravel()
        scales = [
            validation.row_scale(matrix, used, ends, f"step {step}, " if per_step else "")
            for step, matrix in enumerate(matrices)
        ]
        if per_step:
            storage, extras = packing.pack(*packing.union_pattern(matrices), np.stack(scales))
        else:
            storage, extras = packing.pack(matrices[0], matrices[0].data, scales[0])
        return cls(
            storage,
            extras,
            ended if ended.any() else None,
            None if permitted.all() else np.ascontiguousarray(permitted.T),
            bool(ended.any() or np.any(ends)),
        )

    @property
    def n_states(self) -> int:
        return int(self.storage.probs.shape[-1])

    @property
    def n_actions(self) -> int:
        return int(self.storage.probs.shape[-3])

    @property
    def n_steps(self) -> int | None:
        """How many steps per-step dynamics cover; None for stationary dynamics."""
        return len(self.storage.probs) if self.storage.probs.ndim == 4 else None

    @property
    def terminal(self) -> NDArray[np.bool_]:
        return np.zeros(self.n_states, bool) if self.ended is None else np.asarray(self.ended)

    @property
    def allowed(self) -> NDArray[np.bool_]:
        everything = np.ones((self.n_states, self.n_actions), bool)
        return everything if self.permitted is None else np.asarray(self.permitted).T

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        steps = f"{self.n_steps} steps, " if self.n_steps else ""
        kind = type(self.storage).__name__.lower()
        return f"Dynamics({self.n_states} states, {self.n_actions} actions, {steps}{kind})"

    def to_sparse(self) -> sparse.csr_array:
        """The `[S * A, S]` matrix. Rows sum to less than 1 where episodes end."""
        require(self.n_steps is None, "per-step dynamics have one matrix a step; use .at(step).to_sparse()")
        overflow = next((extra for extra in self.extras if isinstance(extra, Overflow)), None)
        matrix = packing.unpack(self.storage, overflow)
        for extra in self.extras:
            if isinstance(extra, Spread):
                rows = np.arange(matrix.shape[0])
                shares = sparse.csr_array((np.ravel(extra.probs.T), (rows, rows % self.n_actions)))
                matrix = matrix + shares @ sparse.csr_array(extra.targets)
        return matrix

    def to_dense(self) -> NDArray[np.float64]:
        """`P[s, a, s']`, or `P[step, s, a, s']`."""
        require_memory("a dense copy", 8 * (self.n_steps or 1) * self.n_actions * self.n_states**2)
        if self.n_steps:
            return np.stack([self.at(step).to_dense() for step in range(self.n_steps)])
        return self.to_sparse().toarray().reshape(self.n_states, self.n_actions, self.n_states)

    def reordered(self, states: NDArray[Any], actions: NDArray[Any]) -> Self:
        """The dynamics whose state i is this one's `states[i]`, and likewise for the actions."""
        if (states == np.arange(len(states))).all() and (actions == np.arange(len(actions))).all():
            return self
        rows = np.add.outer(states.astype(np.int64) * self.n_actions, actions).ravel()
        matrices = [validation.canonical(self.at(h).to_sparse()[rows][:, states]) for h in range(self.n_steps or 1)]
        pattern, data = packing.union_pattern(matrices)
        storage, extras = packing.pack(pattern, data if self.n_steps else data[0], np.ones(len(rows)))
        ended = None if self.ended is None else self.ended[states]
        permitted = None if self.permitted is None else self.permitted[np.ix_(actions, states)]
        return replace(self, storage=storage, extras=extras, ended=ended, permitted=permitted)

    def entries(self, action: NDArray[Any], state: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """The transitions of some pairs: each one's position among the pairs, successor and probability."""
        if self.extras:
            chosen = self.to_sparse()[state * self.n_actions + action].tocoo()
            return chosen.row, chosen.col, chosen.data
        probs = np.asarray(self.storage.probs)
        successors = np.broadcast_to(self.storage.successors(), probs.shape)[action, :, state]
        return (np.repeat(np.arange(len(state)), probs.shape[1]), successors.ravel(), probs[action, :, state].ravel())

    @cached_property
    def regular(self) -> Self:
        """The same dynamics in one table whose slots all of a state's actions share."""
        if not self.extras and len(self.storage.successors()) == 1:
            return self
        pattern, data = packing.union_pattern([self.at(h).to_sparse() for h in range(self.n_steps or 1)])
        data = data if self.n_steps else data[0]
        storage, _ = packing.pack(pattern, data, np.ones(pattern.shape[0]), regular=True)
        return replace(self, storage=storage, extras=())

    # The methods below run inside compiled code, on arrays with the state axis last.

    def at(self, step: Any) -> Self:
        """The dynamics of one step."""
        if self.n_steps is None:
            return self
        storage = replace(self.storage, probs=self.storage.probs[step])
        extras = tuple(replace(extra, probs=extra.probs[step]) for extra in self.extras)
        return replace(self, storage=storage, extras=extras)

    def expect(self, value: Array) -> Array:
        """The expected next value `[A, S]`."""
        extras = (extra.expect(value, self.n_actions) for extra in self.extras)
        return sum(extras, self.storage.expect(value))

    def push(self, flow: Array) -> Array:
        """Where the mass `flow[A, S]` is one step later."""
        return sum((extra.push(flow) for extra in self.extras), self.storage.push(flow))

    def under(self, policy: Array) -> Self:
        """The one-action chain that follows `policy[A, S]`."""
        chain = self._chain(self.storage.mix(policy), policy)
        # Many actions with successors of their own can list more slots than there are states.
        if isinstance(chain.storage, Table) and chain.storage.probs.shape[1] * packing.GATHER_COST > self.n_states:
            return replace(chain, storage=Dense(chain.matrix().T[None]), extras=())
        return chain

    def taking(self, action: Array) -> Self:
        """The one-action chain that takes `action[S]`."""
        policy = jax.nn.one_hot(action, self.n_actions, dtype=self.storage.probs.dtype, axis=0)
        return self._chain(self.storage.pick(action), policy)

    def _chain(self, storage: Dense, policy: Array) -> Self:
        return replace(self, storage=storage, extras=tuple(extra.mix(policy) for extra in self.extras), permitted=None)

    def matrix(self) -> Array:
        """A one-action chain's `[S, S']` matrix."""
        probs, size = self.storage.probs[0], self.n_states
        matrix = probs.T
        if type(self.storage) is not Dense:
            matrix = jnp.zeros((size, size), probs.dtype)
            matrix = matrix.at[np.arange(size)[None], self.storage.successors()[0]].add(probs)
        return sum((extra.block(size) for extra in self.extras), matrix)

    def restrict(self, q: Array, fill: float = -np.inf) -> Array:
        """Put `fill` at unavailable actions."""
        return q if self.permitted is None else jnp.where(self.permitted, q, fill)

    def live(self, value: Array) -> Array:
        """Put zero at terminal states."""
        return value if self.ended is None else jnp.where(self.ended, 0, value)
