"""The backward and the forward recursion over a finite horizon.

`steps` is static and sizes the arrays. An optional traced `length` up to that lets one compiled
program serve every horizon; steps past it hold zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import own_rounding, rounding
from jaxirl.numerics.loops import sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.backups import Plan
from jaxirl.shapes import Scalar


def at_step(array: Array, step: Any) -> Array:
    """One step of `[steps, A, S]`, or all of a stationary array."""
    return (
        lax.dynamic_index_in_dim(array, step, keepdims=False, allow_negative_indices=False)
        if array.ndim == 3
        else array
    )


def backward(
    dynamics: Dynamics,
    reward: Array,
    reduce: Callable[[Array, Array], Array],
    steps: int,
    discount: Scalar = 1.0,
    length: Scalar = None,
    final: Array | None = None,
) -> tuple[Array, Array]:
    """`Q_h = r_h + discount * P_h V_{h+1}` and `V_h = reduce(h, Q_h)`. Returns every V and Q.

    `final[S]` is the value at the horizon, and in terminal states at any step.
    """

    def step(value: Array, h: Array) -> tuple[Array, tuple[Array, Array]]:
        q = backups.action_values(dynamics.at(h), at_step(reward, h), discount, value)
        q = lax.optimization_barrier(q)
        value = dynamics.live(reduce(h, q))
        value = value if final is None else value + (final - dynamics.live(final))
        if length is None:
            return value, (value, q)
        kept = jnp.where(h < length, value, 0)
        return kept if final is None else jnp.where(h < length, value, final), (kept, q)

    last = jnp.zeros(dynamics.n_states, reward.dtype) if final is None else final
    return lax.scan(step, last, jnp.arange(steps, dtype=jnp.uint32), reverse=True)[1]


def forward(
    dynamics: Dynamics, policy: Array, start: Array, steps: int, discount: Scalar = 1.0, length: Scalar = None
) -> Array:
    """Expected discounted visits `[steps, A, S]`, from `d_{h+1} = discount * P_h' (pi_h d_h)`."""

    def step(states: Array, h: Array) -> tuple[Array, Array]:
        flow = dynamics.live(states) * at_step(policy, h)
        flow = flow if length is None else jnp.where(h < length, flow, 0)
        return discount * dynamics.at(h).push(flow), flow

    return lax.scan(step, start, jnp.arange(steps, dtype=jnp.uint32))[1]


def policy_values(
    dynamics: Dynamics,
    policy: Array,
    reward: Array,
    steps: int,
    discount: Scalar = 1.0,
    length: Scalar = None,
    final: Array | None = None,
) -> tuple[Array, Array]:
    return backward(dynamics, reward, lambda h, q: sum_rows(at_step(policy, h) * q), steps, discount, length, final)


def best_values(
    dynamics: Dynamics,
    reward: Array,
    steps: int,
    discount: Scalar = 1.0,
    length: Scalar = None,
    temperature: Scalar = None,
    final: Array | None = None,
) -> tuple[Array, Array]:
    """Optimal values, or soft values at a `temperature`."""

    def reduce(_: Array, q: Array) -> Array:
        return backups.hard_max(dynamics, q) if temperature is None else backups.soft_max(dynamics, q, temperature)

    return backward(dynamics, reward, reduce, steps, discount, length, final)


def finite_plan(
    dynamics: Dynamics,
    reward: Array,
    steps: int,
    discount: Scalar = 1.0,
    length: Scalar = None,
    temperature: Scalar = None,
    final: Array | None = None,
) -> Plan:
    value, q = best_values(dynamics, reward, steps, discount, length, temperature, final)
    log_policy = None
    if temperature is None:
        policy = jax.vmap(lambda q, value: backups.greedy_policy(dynamics, q, own_rounding(value)))(q, value)
    else:
        policy = jax.vmap(lambda q: backups.soft_policy(dynamics, q, temperature))(q)
        log_policy = jax.vmap(lambda q: backups.log_policy(dynamics, q, temperature))(q)
    if length is not None:
        policy = jnp.where(jnp.arange(steps)[:, None, None] < length, policy, 0)
    error = lax.stop_gradient(steps * rounding(value))
    status = first_status((~jnp.isfinite(error), Status.NOT_FINITE))
    return Plan(value, policy, error, jnp.int32(steps if length is None else length), status, log_policy)
