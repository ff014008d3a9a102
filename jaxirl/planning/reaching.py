"""Which states can reach an ending, and by which actions: what discount 1 has in place of a contraction.

Each search takes `needed`. Under `vmap` it runs in every cell, so a cell with a lower discount says that it is not.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import argmax_rows, iterate, max_rows
from jaxirl.shapes import Scalar

_STRIDE = 8


def _chance(dynamics: Dynamics, states: Array) -> Array:
    return dynamics.expect(states.astype(jnp.result_type(float)))


def ending_chance(dynamics: Dynamics) -> Array:
    """`[A, S]`: what each row lacks of 1, where that is more than rounding. It is 1 in terminal states."""
    lacking = 1 - _chance(dynamics, jnp.ones(dynamics.n_states))
    return jnp.where(lacking > max(1e-12, 32 * float(jnp.finfo(lacking.dtype).eps)), lacking, 0)


def leads_to(dynamics: Dynamics, states: Array) -> Array:
    """`[A, S]`: the actions that may lead to one of these states."""
    return _chance(dynamics, states) > 0


def without_forbidden(dynamics: Dynamics, reward: Array) -> tuple[Dynamics, Array]:
    """The same problem with a finite reward `[A, S]`, and a mask where that was -inf."""
    reward = dynamics.live(jnp.broadcast_to(reward, (dynamics.n_actions, dynamics.n_states)))
    allowed = dynamics.restrict(reward != -jnp.inf, False)
    return replace(dynamics, permitted=allowed), jnp.where(allowed, reward, 0)


def can_reach(dynamics: Dynamics, usable: Any, targets: Array, needed: Scalar = True) -> Array:
    """The targets, and the states from which `usable[A, S]` actions may lead to one."""

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wider = state[0] | max_rows(usable & leads_to(dynamics, state[0]))
        return wider, (wider != state[0]).any()

    return iterate(widen, (targets, jnp.asarray(needed)), lambda state: ~state[1], dynamics.n_states, _STRIDE)[0][0]


def can_end(dynamics: Dynamics, usable: Any, needed: Scalar = True) -> Array:
    return can_reach(dynamics, usable, max_rows(usable & (ending_chance(dynamics) > 0)), needed)


def free_actions(dynamics: Dynamics, reward: Array, needed: Array) -> Array:
    """`[A, S]`: the actions with which an agent can earn exactly nothing from here on, ending or not."""
    costless = dynamics.restrict(reward == 0, False)

    def narrow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        fewer = costless & ~leads_to(dynamics, ~max_rows(state[0]))
        return fewer, (fewer != state[0]).any()

    return iterate(narrow, (costless, needed), lambda state: ~state[1], dynamics.n_states + 1, _STRIDE)[0][0]


def way_out(dynamics: Dynamics, stops: Array, needed: Array) -> tuple[Array, Array]:
    """An action for each state that surely leads to an ending or to `stops`, and the states that have one."""
    ending = ending_chance(dynamics)

    def widen(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        action, reached, _ = state
        progress = dynamics.restrict(ending + _chance(dynamics, reached), 0)
        best = jnp.where(reached, 0, max_rows(progress))
        # Sure steps first: a chain of unlikely ones makes episodes too long to evaluate.
        new = (best > 0) & (best >= best.max() / 2)
        return jnp.where(new, argmax_rows(progress), action), reached | new, new.any()

    first = (argmax_rows(dynamics.restrict(jnp.zeros_like(ending))), stops, needed)
    return iterate(widen, first, lambda state: ~state[2], dynamics.n_states, _STRIDE)[0][:2]


def progressing(dynamics: Dynamics, tied: Array, waiting: Array, needed: Array) -> Array:
    """Those of the `tied` actions among which any one choice ends the episode, or else keeps to `waiting` ones.

    States settle from the endings backwards. One keeps all of its ties if each may lead to a settled state.
    Only when no state can do that do states give ties up, and only when none can progress do they wait.
    """
    ends = ending_chance(dynamics) > 0

    def settle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept, settled, _ = state
        onward = tied & (ends | leads_to(dynamics, settled))
        some = ~settled & max_rows(onward)
        whole = some & ~max_rows(tied & ~onward)
        new = jnp.where(whole.any(), whole, jnp.where(some.any(), some, ~settled & max_rows(waiting)))
        return jnp.where(new, jnp.where(some, onward, waiting), kept), settled | new, new.any()

    first = (tied, jnp.zeros(dynamics.n_states, bool), needed)
    return iterate(settle, first, lambda state: ~state[2], dynamics.n_states, _STRIDE)[0][0]
