"""The soft maximum at temperature 1, for the inner loops of MaxEnt."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import max_rows, sum_rows


class Softened(NamedTuple):
    value: Array  # [S]
    policy: Array  # [A, S]
    log_policy: Array  # [A, S]; 0 where an action is not allowed


def soften(dynamics: Dynamics, q: Array) -> Softened:
    """Each result is found once. Without the barriers XLA repeats a state's sums, and `P V`, for every action."""
    once = lax.optimization_barrier
    q = once(dynamics.live(q))
    top = once(lax.stop_gradient(max_rows(dynamics.restrict(q))))
    weights = once(jnp.exp(dynamics.restrict(q - top)))
    total = once(sum_rows(weights))
    excess = once(jnp.log(total))
    return Softened(top + excess, once(weights * once(1 / total)), once(dynamics.restrict(q - top - excess, 0)))
