"""Optimal discounted values: value iteration, policy iteration and what lies between."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import fixed_point, own_rounding, size
from jaxirl.numerics.loops import argmax_rows, iterate, once, over_states, pick_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.backups import MAX_ITERATIONS, TOLERANCE, Plan
from jaxirl.planning.evaluation import chain_operator
from jaxirl.shapes import Scalar

METHODS = ("auto", "value-iteration", "policy-iteration", "modified-policy-iteration")

# Sweeps of a policy between backups. Krylov steps take over the slow cases of "auto", so it needs few.
SWEEPS = {"auto": 6, "policy-iteration": 0, "modified-policy-iteration": 16}

BACKUPS = 3  # in a round of columns, beside the one that tests for the end
KRYLOV_DISCOUNT = 0.88
KRYLOV_AFTER = 8
KRYLOV_GAIN = 0.01


class _Iterate(NamedTuple):
    value: Array  # after a backup
    action: Any  # greedy in that backup; columns need none
    shift: Array  # the constant part of the backup's change
    residual: Array  # the size of the rest
    rounds: Array


def optimal_plan(
    dynamics: Dynamics,
    reward: Array,
    discount: Scalar,
    *,
    method: str = "auto",
    tolerance: Scalar = TOLERANCE,
    max_iterations: Scalar = MAX_ITERATIONS,
) -> Plan:
    """Solve `V = max_a r + discount * P V` below discount 1. Methods differ in how far they evaluate a policy."""
    dynamics, reward, discount = lax.stop_gradient((dynamics, reward, discount))

    def ahead(value: Array) -> Array:
        return backups.action_values(dynamics, reward, discount, value)

    def backup(value: Array, q: Array, rounds: Array) -> _Iterate:
        improved = backups.hard_max(dynamics, q)
        change = improved - value
        # MacQueen's bounds: where nothing ends, a constant change sums to a known offset.
        shift = (
            jnp.zeros_like(change[0])
            if dynamics.can_end
            else (over_states("max", change) + over_states("min", change)) / 2
        )
        return _Iterate(
            improved,
            None if dynamics.cell_axes else argmax_rows(dynamics.restrict(q)),
            shift,
            discount * size(change - shift),
            rounds,
        )

    def estimate(state: _Iterate) -> Array:
        return state.value + discount * backups.effective_horizon(discount) * state.shift

    def goal(state: _Iterate) -> Array:
        return backups.residual_goal(estimate(state), discount, tolerance)

    def evaluate(state: _Iterate) -> Array:
        if method == "value-iteration":
            return state.value
        if dynamics.cell_axes:  # columns share a backup's reads, and not a sweep's, so they back up instead
            return lax.fori_loop(0, BACKUPS, lambda _, value: backups.hard_max(dynamics, ahead(value)), state.value)
        follow = chain_operator(lax.optimization_barrier(dynamics.taking(state.action)), discount)
        earned = dynamics.live(reward if reward.ndim == 1 else pick_rows(reward, state.action))
        if method == "policy-iteration":
            return fixed_point(follow, earned, state.value, goal(state) / 2, 10_000)
        value = lax.fori_loop(0, SWEEPS[method], lambda _, value: earned + follow(value), state.value)
        if method == "modified-policy-iteration":
            return value
        slow = (discount > KRYLOV_DISCOUNT) & (state.rounds >= KRYLOV_AFTER)

        def hastened() -> Array:  # under `vmap` it runs in every cell, so the others get no cycle
            enough = jnp.maximum(goal(state) / 2, KRYLOV_GAIN * state.residual)
            return fixed_point(follow, earned, value, enough, slow.astype(jnp.int32))

        return lax.cond(slow, hastened, lambda: value)

    def one_round(state: _Iterate) -> _Iterate:
        value = evaluate(state)
        return backup(value, ahead(value), state.rounds + 1)

    def done(state: _Iterate) -> Array:
        return ~(state.residual > goal(state))

    zeros = dynamics.zeros(reward)
    earned_alone = jnp.broadcast_to(reward, (dynamics.n_actions, *zeros.shape))
    first = backup(zeros, earned_alone, jnp.ones_like(discount, jnp.int32))
    last, _ = iterate(one_round, first, done, max_iterations - 1)
    error, status = backups.verdict(estimate(last), last.residual, discount, tolerance)

    def measured(value: Array) -> tuple[Array, Array]:
        value = once(value, 1)
        return value, ahead(value)

    def settled(state: tuple[Array, Array]) -> Array:
        return ~backups.unsettled(backups.hard_max(dynamics, state[1]) - state[0], state[0], discount, tolerance)

    # Shifts and Krylov steps spread the largest value's rounding to every state. Plain backups do not.
    spare = jnp.where(done(last), max_iterations - last.rounds, 0)
    polished, more = iterate(
        lambda state: measured(backups.hard_max(dynamics, state[1])), measured(estimate(last)), settled, spare
    )
    value, q = polished
    status = first_status((~settled(polished), Status.ITERATION_LIMIT), otherwise=status)
    ties = jnp.minimum(discount * error, tolerance * jnp.minimum(1, size(value)) + own_rounding(value))
    return Plan(value, backups.greedy_policy(dynamics, q, ties), error, last.rounds + more, status)
