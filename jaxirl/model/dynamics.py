"""Transition dynamics as an operator that hides its storage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.tree_util import register_dataclass
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from jaxirl.errors import finite_array, require
from jaxirl.limits import require_memory
from jaxirl.model import layouts, packing, validation
from jaxirl.model.storage import Dense, Overflow, Spread, Storage, Table
from jaxirl.shapes import Floats, HostArray, Mask, Slots, Transitions

_D = TypeVar("_D", bound="Dynamics")
_LARGE_ENTRIES = 1 << 22


@register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Dynamics:
    """Transition probabilities, with endings and unavailable actions.

    Build one with `from_dense` or `from_sparse`, which validate and pick the faster storage. It is a
    pytree, so it passes through `jit` and `vmap`. For `grad`, differentiate in an array of probabilities, and pass that
    to `from_dense` or `with_probabilities`: the storage itself holds integers, and only the entries that are not 0.

    >>> Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    Dynamics(2 states, 2 actions, dense)
    """

    storage: Storage
    extras: tuple[Overflow | Spread, ...] = ()
    ended: Mask = None  # [S]: terminal states, or None where there are none
    permitted: Mask = None  # [A, S], or None where every action is available
    can_end: bool = field(default=False, metadata={"static": True})
    member: Any = None  # in a stack, each one's number; so it has an axis only outside `vmap`

    cell_axes: ClassVar[int] = 0  # that follow the state axis in values and tables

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
        the row's sum to 1. Traced arrays are stored densely, and their values are not checked.
        """
        if any(isinstance(x, Tracer) for x in (transitions, terminal, allowed, ending)):
            return cls._traced(validation.in_standard_order(jnp.asarray(transitions), order), terminal, allowed, ending)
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
        transitions: Transitions,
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

    @classmethod
    def _traced(cls, transitions: Transitions, terminal: Mask, allowed: Mask, ending: Mask) -> Self:
        ended = None if terminal is None else jnp.asarray(terminal, bool)
        permitted = None if allowed is None else jnp.asarray(allowed, bool).T | (False if ended is None else ended)
        masks = cls(
            Dense(jnp.moveaxis(transitions, -3, -1)), (), ended, permitted, terminal is not None or ending is not None
        )
        return masks.with_table(jnp.moveaxis(masks.live(masks.restrict(jnp.moveaxis(masks.table, -2, -3), 0)), -3, -2))

    def with_probabilities(self, probabilities: Transitions) -> Self:
        """These dynamics with other probabilities, which may be traced and are not checked. The masks stay.

        Give `P[s, a, s']`; or, to stay sparse, one number for each entry of `to_sparse()`, in the order of its `data`.
        """
        probabilities, pairs = jnp.asarray(probabilities), self.allowed.shape
        if probabilities.ndim > 1:
            require(probabilities.shape[-3:] == (*pairs, pairs[0]), f"probabilities must end in {[*pairs, pairs[0]]}")
            allowed = None if self.permitted is None else self.allowed
            return replace(self._traced(probabilities, self.ended, allowed, None), can_end=self.can_end)
        require(not self.is_traced, "to set sparse probabilities, close over the dynamics: their pattern must be known")
        pattern = self.to_sparse()
        require(
            len(probabilities) == pattern.nnz, f"give {pattern.nnz} probabilities, one for each entry of to_sparse()"
        )
        numbers, width = np.arange(1.0, pattern.nnz + 1), int(np.diff(pattern.indptr).max())
        storage, _ = packing.pack(pattern, numbers, np.ones(pattern.shape[0]), width=max(width, 1))
        return replace(self, storage=storage, extras=()).with_table(
            jnp.pad(probabilities, (1, 0))[storage.probs.astype(int)]
        )

    @classmethod
    def stack(cls, members: Sequence[Self]) -> Self:
        """One pytree with a leading axis, for `jax.vmap` over environments. Their patterns and masks may differ."""
        sizes = {(each.n_states, each.n_actions, each.n_steps) for each in members}
        require(len(sizes) == 1, "stack needs dynamics with the same numbers of states, actions and steps")

        return replace(
            jax.tree.map(lambda *leaves: np.stack(leaves), *one_layout(members)), member=np.arange(len(members))
        )

    @cached_property
    def layout(self) -> layouts.Layout:
        return layouts.Layout.of(self.storage, self.extras)

    @cached_property
    def rounded(self) -> Self:
        """These small dynamics in one of a few layouts, with copies of the last state to fill it."""
        plain = self
        if self.extras:
            pattern, data = self._pattern()
            plain = self._repacked(pattern, data, width=int(np.diff(pattern.indptr).max(initial=1)))
        return _conformed([plain], plain.layout.rounded())[0]

    def _pattern(self, rows: Any = slice(None), states: Any = slice(None)) -> tuple[sparse.csr_array, Any]:
        steps = range(self.n_steps or 1)
        return packing.union_pattern([validation.canonical(self.at(h).to_sparse()[rows][:, states]) for h in steps])

    def _repacked(self, pattern: sparse.csr_array, data: Any, **layout: Any) -> Self:
        storage, extras = packing.pack(pattern, data if self.n_steps else data[0], np.ones(pattern.shape[0]), **layout)
        return replace(self, storage=storage, extras=extras)

    @property
    def table(self) -> Any:
        """The stored numbers `[..., A, K, S]`, less any extras."""
        return self.storage.probs

    def with_table(self, table: Slots) -> Self:
        return replace(self, storage=replace(self.storage, probs=table))

    def successors(self) -> Array:
        """`[K, S]`: the state in each slot of `regular` dynamics."""
        return jnp.asarray(self.storage.successors()[0], jnp.int32)

    @property
    def is_regular(self) -> bool:
        return not self.extras and len(self.storage.successors()) == 1

    @property
    def is_traced(self) -> bool:
        return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(self))

    @property
    def n_states(self) -> int:
        return int(self.storage.probs.shape[-1])

    @property
    def n_actions(self) -> int:
        return int(self.storage.probs.shape[-3])

    @property
    def n_steps(self) -> int | None:
        """How many steps per-step dynamics cover; None for stationary dynamics."""
        require(not np.ndim(self.member), "stacked dynamics are for jax.vmap; give a driver the list of them")
        return len(self.storage.probs) if self.storage.probs.ndim == 4 else None

    @property
    def terminal(self) -> NDArray[np.bool_]:
        return np.zeros(self.n_states, bool) if self.ended is None else self.ended

    @property
    def allowed(self) -> NDArray[np.bool_]:
        everything = np.ones((self.n_states, self.n_actions), bool)
        return everything if self.permitted is None else self.permitted.T

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        steps = "stacked, " if np.ndim(self.member) else f"{self.n_steps} steps, " if self.n_steps else ""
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

    def to_dense(self) -> Floats:
        """`P[s, a, s']`, or `P[step, s, a, s']`."""
        require_memory("a dense copy", 8 * (self.n_steps or 1) * self.n_actions * self.n_states**2)
        if self.n_steps:
            return np.stack([self.at(step).to_dense() for step in range(self.n_steps)])
        return self.to_sparse().toarray().reshape(self.n_states, self.n_actions, self.n_states)

    def reordered(self, states: HostArray, actions: HostArray) -> Self:
        """The dynamics whose state i is this one's `states[i]`, and likewise for the actions."""
        if (states == np.arange(len(states))).all() and (actions == np.arange(len(actions))).all():
            return self
        rows = np.add.outer(states.astype(np.int64) * self.n_actions, actions).ravel()
        ended = None if self.ended is None else self.ended[states]
        permitted = None if self.permitted is None else self.permitted[np.ix_(actions, states)]
        return replace(self._repacked(*self._pattern(rows, states)), ended=ended, permitted=permitted)

    def entries(self, action: HostArray, state: HostArray) -> tuple[HostArray, ...]:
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
        if self.is_regular:
            return self
        if self.is_traced:  # the pattern is not known, so every state gets a slot
            return replace(self, storage=Dense(jax.vmap(self.expect, out_axes=1)(jnp.eye(self.n_states))), extras=())
        return self._repacked(*self._pattern(), regular=True)

    def slots(self) -> tuple[Storage, Array]:
        """Regular dynamics' storage, without endings, and the `[K, S]` row that picks each state's own value."""
        table, own = self.storage.with_own_slot()
        if self.ended is not None:
            table = replace(table, probs=table.probs * ~self.ended[jnp.asarray(table.successors()[0])])
        return table, own.astype(table.probs.dtype)

    # The methods below run inside compiled code, on arrays with the state axis last.

    def at(self, step: Any) -> Self:
        """The dynamics of one step."""
        if self.n_steps is None:
            return self
        storage = replace(self.storage, probs=self.storage.probs[step])
        extras = tuple(replace(extra, probs=extra.probs[step]) for extra in self.extras)
        return replace(self, storage=storage, extras=extras)

    def ending_at(self, ended: Array) -> Self:
        """With these terminal states in place of its own, which must be among them."""
        extras = tuple(
            replace(extra, probs=extra.probs * ~(ended[extra.state] if isinstance(extra, Overflow) else ended))
            for extra in self.extras
        )
        return replace(self.with_table(self.table * ~ended), extras=extras, ended=ended, can_end=True)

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

    def _chain(self, storage: Storage, policy: Array) -> Self:
        return replace(self, storage=storage, extras=tuple(extra.mix(policy) for extra in self.extras), permitted=None)

    def matrix(self) -> Array:
        """A one-action chain's `[S, S']` matrix."""
        return sum((extra.block(self.n_states) for extra in self.extras), self.storage.matrix())

    @property
    def for_one(self) -> "Dynamics":
        """The products for one cell's values, with no axis for cells."""
        return self

    def zeros(self, like: Array) -> Array:
        """Values of 0, for a table such as the reward."""
        return jnp.zeros((self.n_states, *like.shape[like.ndim - self.cell_axes :]), like.dtype)

    def restrict(self, q: Array, fill: float = -np.inf) -> Array:
        """Put `fill` at unavailable actions."""
        return q if self.permitted is None else jnp.where(self.permitted, q, fill)

    def live(self, value: Array) -> Array:
        """Put zero at terminal states."""
        return value if self.ended is None else jnp.where(self.ended, 0, value)


def _conformed(members: Sequence[_D], layout: layouts.Layout) -> list[_D]:
    """In one layout, and each with every kind of mask that any has."""

    def masks(each: Dynamics) -> tuple[bool, ...]:
        return each.ended is not None, each.permitted is not None, each.can_end

    wanted = ended, permitted, can_end = tuple(map(any, zip(*map(masks, members), strict=True)))

    def moved(each: _D) -> _D:
        return type(each)(
            *layouts.conformed(each.storage, each.extras, layout),
            layouts.with_copies(each.terminal, layout.shape[-1]) if ended else None,
            layouts.with_copies(each.allowed.T, layout.shape[-1]) if permitted else None,
            can_end,
        )

    return [each if each.layout == layout and masks(each) == wanted else moved(each) for each in members]


def _common(kinds: Sequence[layouts.Layout]) -> layouts.Layout:
    return kinds[0] if len(kinds) == 1 else layouts.common(kinds)


def one_layout(members: Sequence[_D]) -> list[_D]:
    """The same dynamics, which have the same numbers of states, actions and steps, in arrays of the same shapes."""
    distinct = list(dict.fromkeys(members))
    layout = _common(list(dict.fromkeys(each.layout for each in distinct)))
    moved = dict(zip(distinct, _conformed(distinct, layout), strict=True))
    return [moved[each] for each in members]


def alike(members: Sequence[Dynamics]) -> Sequence[Dynamics]:
    """`one_layout`, unless their sizes differ or the copies would cost more than compiling for each."""
    own = [each.layout for each in dict.fromkeys(members)]
    kinds = list(dict.fromkeys(own))
    if len(own) == 1 or len({(*kind.shape[:-2], kind.shape[-1]) for kind in kinds}) > 1:
        return members
    entries = _common(kinds).entries
    growth = sum(entries - 2 * layout.entries for layout in own) if len(kinds) > 1 else 0
    return members if len(kinds) > 1 and max(entries, growth) > _LARGE_ENTRIES else one_layout(members)
