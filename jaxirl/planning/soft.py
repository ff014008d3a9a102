"""Discounted soft values, differentiable by the implicit function theorem."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest, rounding
from jaxirl.numerics.loops import iterate
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.backups import TOLERANCE, Plan
from jaxirl.planning.evaluation import DIRECT_STATES, chain_solvers, implicit_solve

MAX_NEWTON_STEPS = 2_000


def soft_plan(
    dynamics: Dynamics,
    reward: Array,
    discount: Any,
    temperature: Any = 1.0,
    *,
    guess: Array | None = None,
    tolerance: Any = TOLERANCE,
    max_iterations: Any = MAX_NEWTON_STEPS,
) -> Plan:
    """Solve `V = softmax_a (r + discount * P V)` by Newton's method, which is soft policy iteration."""
    guess = jnp.zeros(dynamics.n_states, reward.dtype) if guess is None else guess
    fixed = lax.stop_gradient((dynamics, reward, discount, temperature, guess))
    value, residual, steps = _newton(*fixed, tolerance, max_iterations)
    error, status = backups.verdict(value, residual, fixed[2], tolerance)
    # At discount 1, a cycle that earns reward drives the values up until rounding hides the residual.
    most_per_step = largest(fixed[1]) + fixed[3] * math.log(dynamics.n_actions)
    endless = (fixed[2] == 1) & (largest(value) > most_per_step * backups.effective_horizon(fixed[2]))
    status = first_status((endless, Status.ITERATION_LIMIT), otherwise=status)
    value = differentiable(dynamics, reward, discount, temperature, value)
    q = backups.action_values(dynamics, reward, discount, value)
    return Plan(value, backups.soft_policy(dynamics, q, temperature), error, steps, status)


def differentiable(
    dynamics: Dynamics, reward: Array, discount: Any, temperature: Any, value: Array, direct_states: int = DIRECT_STATES
) -> Array:
    """Attach to solved soft values their derivatives in every other argument."""
    value = lax.stop_gradient(value)

    def excess(value: Array) -> Array:
        q = backups.action_values(dynamics, reward, discount, value)
        return value - backups.soft_max(dynamics, q, temperature)

    policy = backups.soft_policy(dynamics, backups.action_values(dynamics, reward, discount, value), temperature)
    solvers = chain_solvers(dynamics.under(policy), discount, direct_states=direct_states)
    return lax.custom_root(excess, value, lambda _, root: root, lambda f, b: implicit_solve(f, b, *solvers))


def _newton(
    dynamics: Dynamics,
    reward: Array,
    discount: Any,
    temperature: Any,
    guess: Array,
    tolerance: Any,
    max_iterations: Any,
) -> tuple[Array, Array, Array]:
    def measured(value: Array) -> tuple[Array, Array, Array]:
        q = lax.optimization_barrier(backups.action_values(dynamics, reward, discount, value))
        change = backups.soft_max(dynamics, q, temperature) - value
        return value, change, backups.soft_policy(dynamics, q, temperature)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        value, change, policy, _ = state
        size = largest(change)
        # Solving more exactly than Newton's own error, about size squared, is wasted.
        enough = size * jnp.minimum(0.01, size / temperature)
        enough = jnp.maximum(enough, backups.residual_goal(value, discount, tolerance) / 4)
        solve, _ = chain_solvers(dynamics.under(policy), discount, enough)
        return *measured(value + solve(change)), size

    def done(state: tuple[Array, ...]) -> Array:
        value, change, _, before = state
        size = largest(change)
        stalled = (size >= before) & (size <= 64 * rounding(value))
        return ~(size > backups.residual_goal(value, discount, tolerance)) | stalled

    start: tuple[Array, ...] = (*measured(guess), jnp.array(jnp.inf, guess.dtype))
    (value, change, *_), steps = iterate(step, start, done, max_iterations)
    return value, largest(change), steps
