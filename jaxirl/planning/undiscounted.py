"""Optimal values at discount 1: the most that a policy earns if it ends, or settles where nothing is earned.

With free loops the Bellman equation has many solutions, and value iteration can settle on one that no policy
earns. Policy iteration from a policy that ends, changing an action only for a strictly better one, cannot. It
leaves the policies that end only for a loop that earns reward, and then the value is infinite.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest, own_rounding
from jaxirl.numerics.loops import argmax_rows, iterate, max_rows, pick_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups, reaching
from jaxirl.planning.backups import Plan
from jaxirl.planning.evaluation import chain_values
from jaxirl.shapes import Scalar

_STOP = -1  # in place of an action: stay among the free ones, for a value of 0
_BACKUPS = 1_000  # at most, between two evaluations


class _Round(NamedTuple):
    action: Array
    value: Array
    endless: Array  # the states found to earn without end
    changed: Array


def _chain(dynamics: Dynamics, action: Array) -> Dynamics:
    going = (action != _STOP).astype(jnp.result_type(float))
    return dynamics.taking(jnp.maximum(action, 0)).under(going[None])


def _taken(table: Array, action: Array) -> Array:
    return jnp.where(action == _STOP, 0, pick_rows(table, jnp.maximum(action, 0)))


def ending_values(dynamics: Dynamics, reward: Array, needed: Array) -> Array:
    """The values of some policy that ends."""
    action, ends = reaching.way_out(dynamics, jnp.zeros(dynamics.n_states, bool), needed)
    action = jnp.where(ends, action, _STOP)
    return chain_values(_chain(dynamics, action), _taken(reward, action), 1.0)


def undiscounted_plan(
    dynamics: Dynamics, reward: Array, tolerance: Scalar, max_iterations: Scalar, needed: Array
) -> Plan:
    dynamics, reward = reaching.without_forbidden(dynamics, reward)
    free = reaching.free_actions(dynamics, reward, needed)
    action, ends = reaching.way_out(dynamics, max_rows(free), needed)
    action = jnp.where(ends & ~max_rows(free), action, _STOP)

    def action_values(value: Array) -> Array:
        return dynamics.restrict(backups.action_values(dynamics, reward, 1.0, value))

    def improve(state: _Round) -> _Round:
        q = action_values(state.value)
        best, current = max_rows(q), _taken(q, state.action)
        better = (best > current + 32 * own_rounding(state.value)) & ends & ~state.endless
        action = jnp.where(better, argmax_rows(q), state.action)
        return _Round(action, jnp.where(better, best, current), state.endless, better.any())

    def one_round(state: _Round) -> _Round:
        value = chain_values(_chain(dynamics, state.action), _taken(reward, state.action), 1.0, state.value)
        action = iterate(improve, state._replace(value=value), lambda state: ~state.changed, _BACKUPS, 8)[0].action
        chain = _chain(dynamics, action)
        trapped = ~reaching.can_end(chain, True, (action != state.action).any()) & (action != state.action).any()
        # A loop with no positive reward can look better only by rounding.
        earning = trapped & reaching.can_reach(chain, True, trapped & (_taken(reward, action) > 0))
        action = jnp.where(trapped, state.action, action)
        changed = (action != state.action).any() | (earning & ~state.endless).any()
        return _Round(action, value, state.endless | earning, changed)

    first = _Round(action, jnp.zeros_like(reward[0]), jnp.zeros_like(ends), needed)
    last, rounds = iterate(one_round, first, lambda state: ~state.changed, max_iterations)
    value, q = last.value, action_values(last.value)
    endless = reaching.can_reach(dynamics, dynamics.permitted, last.endless)
    error, status = backups.verdict(value, largest(max_rows(q) - value), 1.0, tolerance)
    tied = backups.greedy_policy(dynamics, q, 64 * own_rounding(value)) > 0
    kept = reaching.progressing(dynamics, tied, tied & free & (last.action == _STOP), needed).astype(value.dtype)
    value = jnp.where(endless, jnp.inf, jnp.where(ends, value, jnp.nan))
    status = first_status((endless.any() | ~ends.all(), Status.INFINITE), otherwise=status)
    return Plan(value, kept / kept.sum(0), jnp.where(status == Status.INFINITE, jnp.inf, error), rounds, status)
