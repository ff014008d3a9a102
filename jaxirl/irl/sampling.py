"""Draws from a density: Laplace's approximation, checked by importance weights, and blackjax's NUTS."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxirl.irl.densities import WeightDensity
from jaxirl.irl.descent import ridge
from jaxirl.numerics.linear import cholesky, matmul
from jaxirl.numerics.loops import iterate, select, spares_tests

WINDOW = 10  # iterations between updates of the metric
ACCURATE_SHARE = 0.7  # of Laplace's draws must be effective
_PILOT_DRAWS = 64
_ACCEPTANCE = 0.8
_MOST_DOUBLINGS = 8


class Sampled(NamedTuple):
    draws: Array  # [chains * draws, parameters]
    r_hat: Array  # the worst parameter's
    effective: Array  # the same
    gradients: Array  # evaluations of the density


def _covariance_root(precision: Array) -> tuple[Array, Array]:
    """R with `R R'` the covariance, and its inverse."""
    inverse = cholesky(precision + jnp.diag(ridge(precision))).T
    return solve_triangular(inverse, jnp.eye(len(inverse), dtype=inverse.dtype)), inverse


def laplace(density: WeightDensity, key: Array, count: int, corrected: bool) -> Sampled:
    """If `corrected`, the draws are resampled by their importance weights, and a few poor ones end the attempt."""
    dtype, keys = density.mode.dtype, jax.random.split(key, 3)
    half = jax.random.normal(keys[0], (-(-count // 2), len(density.mode)), dtype)
    normal = jnp.stack([half, -half], 1).reshape(-1, half.shape[1])[:count]
    draws = density.mode + matmul(normal, _covariance_root(density.precision(density.mode))[0].T)

    def effective(ratios: Array) -> Array:
        return jnp.nan_to_num(1 / (jax.nn.softmax(ratios) ** 2).sum())

    def weigh(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ratios, at = state
        return ratios.at[at].set(density.log_density(draws[at]) + (normal[at] ** 2).sum() / 2), at + 1

    def hopeless(state: tuple[Array, Array]) -> Array:
        return (
            corrected
            & (state[1] == _PILOT_DRAWS)
            & (effective(state[0][:_PILOT_DRAWS]) < ACCURATE_SHARE * _PILOT_DRAWS)
        )

    (ratios, _), weighed = iterate(weigh, (jnp.full(count, -jnp.inf, dtype), jnp.int32(0)), hopeless, count)
    if corrected:
        order = jnp.argsort(draws[:, 0])  # systematic resampling then adds next to no noise
        rungs = (jnp.arange(count, dtype=dtype) + jax.random.uniform(keys[1], (), dtype)) / count
        chosen = order[jnp.minimum(jnp.searchsorted(jnp.cumsum(jax.nn.softmax(ratios)[order]), rungs), count - 1)]
        draws = draws[jax.random.permutation(keys[2], chosen)]
    return Sampled(draws, jnp.full((), jnp.nan, dtype), effective(ratios) * (weighed == count), weighed)


def nuts(density: WeightDensity, key: Array, chains: int, warmup: int, draws: int) -> Sampled:
    """`warmup` and `draws` are multiples of `WINDOW`."""
    import blackjax  # slow to import
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    dtype, size = density.mode.dtype, len(density.mode)
    kernel, (first_step, adapt, _) = blackjax.nuts.build_kernel(), dual_averaging_adaptation(_ACCEPTANCE)
    unit = jnp.ones(size, dtype)

    def window(carry: Any, inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        """The metric is the mean precision at the warm-up's points, which needs far fewer than their covariance."""
        (point, total, factors, tuning), (number, key) = carry, inputs
        warming = number * WINDOW < warmup

        def update() -> Any:
            mean = total + (density.precision(point) - total) * 2 / (number + 2).astype(dtype)  # later ones count more
            return mean, _covariance_root(mean)

        total, (root, inverse) = total, factors = lax.cond(warming, update, lambda: (total, factors))

        def located(position: Array) -> Array:
            return density.mode + matmul(root, position)

        def log_density(position: Array) -> Array:
            return density.log_density(located(position))

        def step(carry: Any, key: Array) -> tuple[Any, Any]:
            (state, correction, tuning), keys = carry, jax.random.split(key)
            length = jnp.exp(jnp.where(warming, tuning.log_step_size, tuning.log_step_size_avg)).astype(dtype)
            moved, info = kernel(keys[0], state, log_density, length, unit, _MOST_DOUBLINGS)
            # NUTS is reversible, so one Metropolis test turns its target into the exact posterior.
            proposed = density.correction(located(moved.position))
            accepted = jnp.log(jax.random.uniform(keys[1], (), dtype)) < proposed - correction
            state, correction = select(accepted, (moved, proposed), (state, correction))
            tuning = select(warming, adapt(tuning, jnp.nan_to_num(info.acceptance_rate)), tuning)
            return (state, correction, tuning), (
                density.parameters(located(state.position)),
                info.num_integration_steps,
            )

        state = blackjax.nuts.init(matmul(inverse, point - density.mode), log_density)
        (state, _, tuning), kept = lax.scan(
            step, (state, density.correction(point), tuning), jax.random.split(key, WINDOW)
        )
        return (located(state.position), total, factors, tuning), kept

    def chain(key: Array) -> tuple[Array, Array]:
        windows, blank = (warmup + draws) // WINDOW, jnp.zeros((size, size), dtype)
        first = density.mode, blank, (blank, blank), first_step(jnp.asarray(0.1, dtype))
        params, steps = lax.scan(window, first, (jnp.arange(windows), jax.random.split(key, windows)))[1]
        return params.reshape(-1, size)[warmup:], steps.sum()

    keys = jax.random.split(key, chains)
    params, steps = jax.vmap(chain)(keys) if spares_tests() else lax.map(chain, keys)
    halves = params.reshape(2 * chains, draws // 2, size)
    r_hat = blackjax.diagnostics.potential_scale_reduction(halves).max().astype(dtype)
    effective = blackjax.diagnostics.effective_sample_size(halves).min().astype(dtype)
    return Sampled(params.reshape(-1, size), r_hat, effective, steps.sum().astype(jnp.int32))
