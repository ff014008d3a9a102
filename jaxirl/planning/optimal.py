"""Optimal discounted values: value iteration, policy iteration and what lies between."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import fixed_point, largest, rounding
from jaxirl.numerics.loops import argmax_rows, iterate, pick_rows
from jaxirl.planning import backups
from jaxirl.planning.backups import MAX_ITERATIONS, TOLERANCE, Plan
from jaxirl.planning.evaluation import chain_operator

METHODS = ("auto", "value-iteration", "policy-iteration", "modified-policy-iteration")

# Sweeps of a policy between backups. Krylov steps take over the slow cases of "auto", so it needs few.
SWEEPS = {"auto": 6, "policy-iteration": 0, "modified-policy-iteration": 16}
KRYLOV_DISCOUNT = 0.88
KRYLOV_AFTER = 8
KRYLOV_GAIN = 0.01


class _Iterate(NamedTuple):
    value: Array  # after a backup
    action: Array  # greedy in that backup
    shift: Array  # the constant part of the backup's change
    residual: Array  # the size of the rest
    rounds: Array


def optimal_plan(
    dynamics: Dynamics,
    reward: Array,
    discount: Any,
    *,
    method: str = "auto",
    tolerance: Any = TOLERANCE,
    max_iterations: Any = MAX_ITERATIONS,
) -> Plan:
    """Solve `V = max_a r + discount * P V`. The methods differ in how far they evaluate a policy."""
    dynamics, reward, discount = lax.stop_gradient((dynamics, reward, discount))

    def backup(value: Array, rounds: Array) -> _Iterate:
        q = dynamics.restrict(backups.action_values(dynamics, reward, discount, value))
        q = lax.optimization_barrier(q)
        improved = backups.hard_max(dynamics, q)
        change = improved - value
        # MacQueen's bounds: where nothing ends, a constant change sums to a known offset.
        shift = jnp.zeros_like(change[0]) if dynamics.can_end else (change.max() + change.min()) / 2
        return _Iterate(improved, argmax_rows(q), shift, discount * largest(change - shift), rounds)

    def estimate(state: _Iterate) -> Array:
        return state.value + discount * backups.effective_horizon(discount) * state.shift

    def goal(state: _Iterate) -> Array:
        return backups.residual_goal(estimate(state), discount, tolerance)

    def evaluate(state: _Iterate) -> Array:
        if method == "value-iteration":
            return state.value
        ahead = chain_operator(lax.optimization_barrier(dynamics.taking(state.action)), discount)
        earned = dynamics.live(reward if reward.ndim == 1 else pick_rows(reward, state.action))
        # A greedy policy at discount 1 may never end, so only backups are safe there.
        sweeps = jnp.where(discount < 1, SWEEPS[method], 0)
        if method == "policy-iteration":
            return fixed_point(ahead, earned, state.value, goal(state) / 2, jnp.where(discount < 1, 10_000, 0))
        value = lax.fori_loop(0, sweeps, lambda _, value: earned + ahead(value), state.value)
        if method == "modified-policy-iteration":
            return value
        slow = (discount > KRYLOV_DISCOUNT) & (discount < 1) & (state.rounds >= KRYLOV_AFTER)
        enough = jnp.maximum(goal(state) / 2, KRYLOV_GAIN * state.residual)
        return fixed_point(ahead, earned, value, enough, slow.astype(jnp.int32))

    def done(state: _Iterate) -> Array:
        return ~(state.residual > goal(state))

    first = backup(jnp.zeros(dynamics.n_states, reward.dtype), jnp.int32(1))
    last, _ = iterate(lambda state: backup(evaluate(state), state.rounds + 1), first, done, max_iterations - 1)
    value = estimate(last)
    error, status = backups.verdict(value, last.residual, discount, tolerance)
    q = backups.action_values(dynamics, reward, discount, value)
    ties = jnp.minimum(discount * error, tolerance * jnp.minimum(1, largest(value)) + rounding(value))
    return Plan(value, backups.greedy_policy(dynamics, q, ties), error, last.rounds, status)
