"""One-step backups, and the policies that action values define."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import noise, own_rounding, size
from jaxirl.numerics.loops import max_rows, over_states, sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.shapes import Scalar

TOLERANCE = 1e-8
MAX_ITERATIONS = 1_000_000
NEVER = -1e30  # the log-probability of an action that is not allowed: finite, so that a count of 0 cancels it

# At discount 1 no contraction bounds the error, so solvers go on as if episodes lasted this long.
_UNDISCOUNTED_STEPS = 1e6


class Plan(NamedTuple):
    """Values and a policy. `error` bounds the error of the values. Only a soft plan has a `log_policy`."""

    value: Array
    policy: Array
    error: Array
    iterations: Array
    status: Array
    log_policy: Array | None = None


def action_values(dynamics: Dynamics, reward: Array, discount: Scalar, value: Array) -> Array:
    """`Q = r + discount * P V`, for a reward `[S]` or `[A, S]`."""
    # Fused into a maximum over actions, and then into each action's comparison with it, the product would repeat.
    return lax.optimization_barrier(reward + discount * dynamics.expect(value))


def hard_max(dynamics: Dynamics, q: Array) -> Array:
    return dynamics.live(max_rows(dynamics.restrict(q)))


class Softened(NamedTuple):
    value: Array  # [S]
    policy: Array  # [A, S]
    log_policy: Array  # finite where the policy underflows, and 0 where an action is not allowed


def soften(dynamics: Dynamics, q: Array, temperature: Scalar = 1.0) -> Softened:
    """`temperature * log sum exp(Q / temperature)`, shifted so that it cannot overflow, and its policy.

    Without the barriers XLA repeats a state's sums for every action, and each exponential in every consumer.
    """
    once = lax.optimization_barrier
    q = once(dynamics.live(q))
    top = once(lax.stop_gradient(max_rows(dynamics.restrict(q))))
    weights = once(jnp.exp(dynamics.restrict((q - top) / temperature)))
    total = once(sum_rows(weights))
    excess = once(jnp.log(total))
    log_policy = once(dynamics.restrict((q - top) / temperature - excess, 0))
    return Softened(dynamics.live(top + temperature * excess), once(weights * once(1 / total)), log_policy)


def soft_max(dynamics: Dynamics, q: Array, temperature: Scalar) -> Array:
    return soften(dynamics, q, temperature).value


def soft_policies(dynamics: Dynamics, q: Array, temperature: Scalar) -> tuple[Array, Array]:
    """The policy, and its log as users get it."""
    _, policy, log_policy = soften(dynamics, q, temperature)
    return policy, dynamics.restrict(jnp.maximum(log_policy, NEVER), NEVER)


def greedy_policy(dynamics: Dynamics, q: Array, error: Scalar = 0.0) -> Array:
    """Split evenly among the actions that values with this `error` cannot tell from the best."""
    q = dynamics.restrict(dynamics.live(q))
    top = max_rows(q)
    # The barriers keep XLA from working a state's bar and share out again for each action.
    best = q >= lax.optimization_barrier(top - 2 * error - 16 * jnp.finfo(q.dtype).eps * jnp.abs(top))
    return best.astype(q.dtype) * lax.optimization_barrier(1 / sum_rows(best.astype(q.dtype)))


def effective_horizon(discount: Scalar) -> Array:
    """The factor by which a Bellman residual can understate the error of the values."""
    return jnp.where(discount < 1, jnp.divide(1, 1 - discount), _UNDISCOUNTED_STEPS)


def residual_goal(value: Array, discount: Scalar, tolerance: Scalar) -> Array:
    """The residual at which to stop. Values below 1 get a tolerance relative to their size."""
    allowed = tolerance * jnp.minimum(1, size(value)) / effective_horizon(discount)
    return jnp.maximum(allowed, noise(value))


def unsettled(change: Array, value: Array, discount: Scalar, tolerance: Scalar) -> Array:
    """Whether some state's residual is large for its own scale, though lost in the rounding of the largest value."""
    own = own_rounding(value)
    large = jnp.abs(change) > jnp.maximum(8 * own, 2 * tolerance / effective_horizon(discount))
    return over_states("max", large & (own < noise(value)))


def verdict(value: Array, residual: Array, discount: Scalar, tolerance: Scalar) -> tuple[Array, Array]:
    """The error bound and the status of values that have this residual."""
    steps = effective_horizon(discount)
    blur = noise(value) * steps
    half_the_digits = jnp.sqrt(jnp.finfo(value.dtype).eps) * size(value)
    status = first_status(
        (~jnp.isfinite(residual + blur), Status.NOT_FINITE),
        (residual > 64 * noise(value) + residual_goal(value, discount, tolerance), Status.ITERATION_LIMIT),
        (blur > jnp.maximum(tolerance, half_the_digits), Status.PRECISION_LIMIT),
    )
    return jnp.maximum(residual * steps, blur), status
