"""AceIRL's confidence widths, error recursions and stopping rules."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul
from jaxirl.numerics.logarithm import log_from_one
from jaxirl.numerics.loops import argmax_rows, iterate, select
from jaxirl.planning import backups, finite
from jaxirl.planning.evaluation import one_hot_policy
from jaxirl.shapes import Scalar

_MAX_CUTS = 50


class Plausible(NamedTuple):
    """The policies that earn at least `floor` of `reward`."""

    reward: Array
    floor: Array


def remaining(like: Array, r_max: Scalar = 1.0) -> Array:
    """`(H - h) r_max`, the most that can still be earned."""
    return jnp.arange(len(like), 0, -1, dtype=like.dtype)[:, None, None] * r_max


def unit_width(visits: Array, delta: Scalar, r_max: Scalar = 1.0) -> Array:
    """`2 (H - h) r_max sqrt(2 log(24 S A H n^2 / delta))`: the width before it is divided by `sqrt(n)`."""
    log_term = jnp.log(24 * visits.size / delta) + 2 * log_from_one(jnp.maximum(visits, 1))
    return 2 * remaining(visits, r_max) * jnp.sqrt(2 * log_term)


def width(visits: Array, delta: Scalar, r_max: Scalar = 1.0, clip: bool = True) -> Array:
    """Definition C.12: how far an estimated reward can be from a feasible one."""
    raw = unit_width(visits, delta, r_max) / jnp.sqrt(jnp.maximum(visits, 1))
    return jnp.minimum(raw, remaining(visits, r_max)) if clip else raw


def error_bound(dynamics: Dynamics, widths: Array, r_max: Scalar = 1.0, plausible: Array | None = None) -> Array:
    """(EB1), the error of any policy's Q-values; or (EB2), where only the `plausible` actions may follow."""
    cap = remaining(widths, r_max)

    def worst(h: Array, q: Array) -> Array:
        q = jnp.minimum(q, cap[h])
        return backups.hard_max(dynamics, q if plausible is None else jnp.where(plausible[h], q, 0))

    return jnp.minimum(finite.backward(dynamics, widths, worst, len(widths))[1], cap)


def accuracy(dynamics: Dynamics, start: Array, errors: Array) -> Array:
    """`4 max_a E^0(s_0, a)`. Exploration may stop once this is at most epsilon."""
    return 4 * matmul(start, backups.hard_max(dynamics, errors[0]))


def generative_accuracy(widths: Array) -> Array:
    """`2 H max C`: the same guarantee where a generative model samples every pair (Algorithm 2)."""
    return 2 * len(widths) * widths.max()


def best_return(dynamics: Dynamics, start: Array, reward: Array) -> Array:
    return matmul(start, finite.best_values(dynamics, reward, len(reward))[0][0])


def best_visits(dynamics: Dynamics, start: Array, reward: Array) -> Array:
    """The occupancy of one deterministic optimal policy."""
    _, q = finite.best_values(dynamics, reward, len(reward))
    return finite.forward(dynamics, one_hot_policy(jax.vmap(argmax_rows)(dynamics.restrict(q)), q), start, len(q))


def plausible_set(dynamics: Dynamics, start: Array, reward: Array, epsilon: Scalar) -> Plausible:
    """The policies within `10 epsilon` of optimal for the estimated reward (Section 4.2)."""
    return Plausible(reward, best_return(dynamics, start, reward) - 10 * epsilon)


def plausible_return(dynamics: Dynamics, start: Array, gain: Array, plausible: Plausible, mask: Any = 0.0) -> Array:
    """The most `gain` that a plausible policy collects. On the widths, this is the accuracy update.

    By duality it is the least, over a multiplier, of a convex piecewise-linear function. Each step cuts
    at the crossing of the best lines from either side. `mask` is -inf at actions that are ruled out.
    """

    def line(reward: Array) -> Array:
        visits = best_visits(dynamics, start, reward + mask)
        return jnp.stack([(visits * gain).sum(), (visits * plausible.reward).sum() - plausible.floor])

    def cut(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        falling, rising, upper, _ = state
        multiplier = jnp.maximum((falling[0] - rising[0]) / jnp.maximum(rising[1] - falling[1], eps), 0)
        found = line(gain + multiplier * plausible.reward)
        lines = select(found[1] < 0, (found, rising), (falling, found))
        return (*lines, jnp.minimum(upper, found[0] + multiplier * found[1]), falling[0] + multiplier * falling[1])

    eps = 1e3 * jnp.finfo(gain.dtype).eps
    free = line(gain)
    first = (free, line(plausible.reward), free[0], jnp.where(free[1] >= 0, free[0], -jnp.inf))
    return iterate(cut, first, lambda state: state[2] - state[3] <= eps * jnp.abs(state[2]), _MAX_CUTS)[0][2]
