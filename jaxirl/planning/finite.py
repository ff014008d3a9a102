"""The backward and the forward recursion over a finite horizon.

`steps` is static and sizes the arrays. An optional traced `length` up to that lets one compiled
program serve every horizon; steps past it hold zeros.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import noise, own_rounding
from jaxirl.numerics.loops import once, sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.backups import Plan
from jaxirl.shapes import Scalar


def at_step(array: Array, step: Any, cell_axes: int = 0) -> Array:
    """One step of `[steps, A, S]`, or all of a stationary array."""
    return (
        lax.dynamic_index_in_dim(array, step, keepdims=False, allow_negative_indices=False)
        if array.ndim == 3 + cell_axes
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
    keep: Callable[[Array, Array, Array], Any] = lambda h, q, value: q,
) -> tuple[Array, Any]:
    """`Q_h = r_h + discount * P_h V_{h+1}` and `V_h = reduce(h, Q_h)`. Returns every V, and `keep` of every Q.

    `final[S]` is the value at the horizon, and in terminal states at any step.
    """

    def step(value: Array, h: Array) -> tuple[Array, tuple[Array, Array]]:
        q = backups.action_values(dynamics.at(h), at_step(reward, h, dynamics.cell_axes), discount, value)
        value = dynamics.live(reduce(h, q))
        value = value if final is None else value + (final - dynamics.live(final))
        if length is None:
            return value, (value, keep(h, q, value))
        kept = jnp.where(h < length, value, 0)
        return kept if final is None else jnp.where(h < length, value, final), (kept, keep(h, q, value))

    last = dynamics.zeros(reward) if final is None else final
    return lax.scan(step, last, jnp.arange(steps, dtype=jnp.uint32), reverse=True)[1]


def forward(
    dynamics: Dynamics, policy: Array, start: Array, steps: int, discount: Scalar = 1.0, length: Scalar = None
) -> Array:
    """Expected discounted visits `[steps, A, S]`, from `d_{h+1} = discount * P_h' (pi_h d_h)`."""

    def step(states: Array, h: Array) -> tuple[Array, Array]:
        flow = dynamics.live(states) * at_step(policy, h, dynamics.cell_axes)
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
    return backward(
        dynamics,
        reward,
        lambda h, q: sum_rows(at_step(policy, h, dynamics.cell_axes) * q),
        steps,
        discount,
        length,
        final,
    )


def _best(dynamics: Dynamics, temperature: Scalar) -> Callable[[Array, Array], Array]:
    return lambda _, q: (
        backups.hard_max(dynamics, q) if temperature is None else backups.soft_max(dynamics, q, temperature)
    )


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
    return backward(dynamics, reward, _best(dynamics, temperature), steps, discount, length, final)


def finite_plan(
    dynamics: Dynamics,
    reward: Array,
    steps: int,
    discount: Scalar = 1.0,
    length: Scalar = None,
    temperature: Scalar = None,
    final: Array | None = None,
) -> Plan:
    def policies(h: Array, q: Array, value: Array) -> tuple[Array, Array | None]:
        """While the step's Q is still in cache."""
        if temperature is None:
            policy, log_policy = backups.greedy_policy(dynamics, q, own_rounding(value)), None
        else:
            policy, log_policy = backups.soft_policies(dynamics, q, temperature)
        return policy if length is None else policy * once((h < length).astype(q.dtype)), log_policy

    value, (policy, log_policy) = backward(
        dynamics, reward, _best(dynamics, temperature), steps, discount, length, final, policies
    )
    error = lax.stop_gradient(steps * noise(value.reshape(-1, *value.shape[2:])))
    status = first_status((~jnp.isfinite(error), Status.NOT_FINITE))
    return Plan(value, policy, error, jnp.int32(steps if length is None else length), status, log_policy)
