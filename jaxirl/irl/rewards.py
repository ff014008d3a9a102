"""Rewards as functions of a flat vector of parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxirl.errors import require
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul
from jaxirl.shapes import Scalar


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


def summed_weights(weights: Array, places: Array) -> Array:
    """A `RewardFunction` whose features say which weights add up to each reward."""
    return weights[places.astype(jnp.int32)].sum(-1)


class RewardModel(NamedTuple):
    reward: Callable[[Array], Array]  # parameters to `[S]` or `[A, S]`
    start: Array
    units: Array  # parameters = weights * units
    level: Callable[[Array], Scalar] = lambda _: 0.0  # the constant that `reward` leaves out, as it changes no choice
    by_state: bool = False  # whether the last parameters are a weight for each state
    features: Array | None = None  # of a linear reward, in the parameters' units

    def reported(self, params: Array) -> Array:
        return params[: len(self.units)] / self.units

    def with_state_weights(self, n_states: int) -> "RewardModel":
        size = len(self.units)
        return self._replace(
            reward=lambda params: self.reward(params[:size]) + params[size:],
            start=jnp.pad(self.start, (0, n_states)),
            level=lambda params: self.level(params[:size]),
            by_state=True,
        )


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
    if features is None:
        return RewardModel(
            lambda params: params,
            jnp.zeros(dynamics.n_states, dtype),
            jnp.ones(dynamics.n_states, dtype),
            by_state=True,
        )
    origin, units, standard = _standardised(dynamics, features)
    level = partial(matmul, origin / units)
    return RewardModel(partial(linear_reward, standard), jnp.zeros_like(units), units, level, features=standard)


def _standardised(dynamics: Dynamics, features: Array) -> tuple[Array, Array, Array]:
    """Each feature's origin and unit, and the features in those. Only an ending gives a feature's zero a meaning."""
    flat = features.reshape(len(features), -1)
    largest = jnp.abs(flat).max(1)
    origin, extent = jnp.zeros_like(largest), largest
    if not dynamics.can_end:
        offered = features if features.ndim == 2 else dynamics.restrict(features, jnp.nan)
        origin = jnp.nanmin(offered.reshape(flat.shape), 1)
        extent = jnp.nanmax(offered.reshape(flat.shape), 1) - origin
    varies = extent > 16 * jnp.finfo(flat.dtype).eps * largest
    units = jnp.where(varies, extent, 1)
    return origin, units, ((flat - origin[:, None]) * (varies / units)[:, None]).reshape(features.shape)
