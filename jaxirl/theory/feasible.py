"""The feasible reward set and the expert estimate. Arrays are `[A, S]`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import max_rows, sum_rows
from jaxirl.shapes import Scalar


def expert_estimate(counts: Array) -> Array:
    """Section 4.4: one-hot at a state's most frequent action; zero if it has none, or several."""
    top = (counts == max_rows(counts)) & (counts > 0)
    return (top & (sum_rows(top.astype(counts.dtype)) == 1)).astype(counts.dtype)


def feasible_reward(dynamics: Dynamics, expert: Array, value: Array, penalty: Array, discount: Scalar) -> Array:
    """`R = -penalty * [expert = 0] + V - discount * P V`: Lemma 4.3, and with a step axis AceIRL's Lemma 3."""
    value = dynamics.live(value)
    if value.ndim == 1:
        return value - discount * dynamics.expect(value) - penalty * (expert == 0)
    return value[:, None] - discount * expected_next(dynamics, value) - penalty * (expert == 0)


def expected_next(dynamics: Dynamics, value: Array) -> Array:
    """`P_h V_{h+1}` for every step of `value[H, S]`."""
    following = jnp.concatenate([value[1:], jnp.zeros_like(value[:1])])
    return jax.vmap(lambda h, value: dynamics.at(h).expect(value))(jnp.arange(len(value)), following)


def violation(dynamics: Dynamics, expert: Array, q: Array) -> Array:
    """By how much the expert's actions fall short of the best. Zero exactly for a feasible reward."""
    q = dynamics.restrict(dynamics.live(q))
    return jnp.where(expert > 0, q.max(-2, keepdims=True) - q, 0).max()
