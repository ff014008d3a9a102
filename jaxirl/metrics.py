"""How far a learned policy is from the expert's. Arrays are `[A, S]`."""

import jax.numpy as jnp
from jax import Array

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest
from jaxirl.planning.backups import greedy_policy
from jaxirl.planning.evaluation import policy_values
from jaxirl.shapes import Scalar


def most_likely(dynamics: Dynamics, policy: Array) -> Array:
    """The policy that takes the likeliest action, with ties split evenly."""
    return greedy_policy(dynamics, policy, 1e-10)


def wrong_states(policy: Array, expert: Array) -> Array:
    """The number of states where `policy` takes an action that the expert never would.

    Any of the expert's tied actions is right. A state where the policy is tied counts by the share
    of its choices that are wrong.
    """
    return jnp.where(expert > 0, 0, policy).sum()


def wrong_decisions(policy: Array, counts: Array) -> Array:
    """The number of logged decisions that `policy` would make differently."""
    return (counts * (1 - policy)).sum()


def value_loss(dynamics: Dynamics, policy: Array, reward: Array, optimal_value: Array, discount: Scalar) -> Array:
    """`max_s |V*(s) - V^policy(s)|` under the true reward and discount (horizon paper, Section 4.1)."""
    return largest(optimal_value - policy_values(dynamics, policy, reward, discount))
