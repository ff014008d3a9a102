"""Rewards as functions of a flat vector of parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxirl.errors import require
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul


@dataclass(frozen=True, eq=False)
class RewardFunction:
    """Any JAX function `apply(parameters, features)` that returns a reward `[S]` or `[S, A]`.

    `parameters` is a pytree of starting values. `features` is what the driver was given, or None.
    """

    apply: Callable[[Any, Any], Any]
    parameters: Any

    def unflatten(self, weights: Any) -> Any:
        """A fit's `weights`, back in the structure of `parameters`."""
        flat, unravel = ravel_pytree(self.parameters)
        return unravel(jnp.asarray(weights, flat.dtype))


class RewardModel(NamedTuple):
    reward: Callable[[Array], Array]  # parameters to `[S]` or `[A, S]`
    start: Array
    units: Array  # parameters = weights * units


def linear_reward(features: Array | None, weights: Array) -> Array:
    if features is None:
        return weights
    return matmul(weights, features.reshape(len(features), -1)).reshape(features.shape[1:])


def reward_model(
    dynamics: Dynamics, features: Array | None, function: RewardFunction | None, dtype: Any
) -> RewardModel:
    if function is not None:
        start, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, dtype), function.parameters))

        def reward(params: Array) -> Array:
            values = function.apply(unravel(params), None if features is None else features.T)
            pairs = (dynamics.n_states, dynamics.n_actions)
            require(
                values.shape in (pairs[:1], pairs),
                f"the reward function must return shape [{pairs[0]}] or {list(pairs)}, not {list(values.shape)}",
            )
            return jnp.asarray(values.T, dtype)

        return RewardModel(reward, start, jnp.ones_like(start))
    units = jnp.ones(dynamics.n_states, dtype)
    if features is not None:
        units = jnp.abs(features).reshape(len(features), -1).max(1)
        units = jnp.where(units > 0, units, 1)
    return RewardModel(lambda params: linear_reward(features, params / units), jnp.zeros_like(units), units)
