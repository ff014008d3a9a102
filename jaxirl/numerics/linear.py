"""Pinned products, and solvers for `x = b + M x` where M is a contraction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.numerics.loops import iterate, once, over_states, repeat, select
from jaxirl.shapes import Scalar

Operator = Callable[[Array], Array]

KRYLOV_STEPS = 64


def matmul(left: Any, right: Any) -> Array:
    """A product at full precision: GPUs otherwise round float32 inputs to TF32."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def largest(x: Array) -> Array:
    return jnp.abs(x).max()


def size(x: Array) -> Array:
    """The largest magnitude among values `[S]`, or in each column of `[S, cells]`."""
    return over_states("max", jnp.abs(x))


def noise(x: Array) -> Array:
    """The residual that rounding alone leaves in one backup of values, or of each column of them."""
    return 4 * jnp.finfo(x.dtype).eps * size(x)


def _inner(x: Array, y: Array) -> Array:
    return matmul(x, y) if x.ndim == 1 else over_states("sum", x * y)


def own_rounding(x: Array) -> Array:
    """`noise` for each entry, so that a huge one, such as an avoidable trap, does not blur the others."""
    return jnp.minimum(noise(x), 4096 * jnp.finfo(x.dtype).eps * jnp.maximum(jnp.abs(x), 1))


def cholesky(matrix: Array) -> Array:
    """The lower factor of a symmetric matrix; NaN where it is not positive definite."""
    # LAPACK is column-major, so the transpose of a symmetric matrix reaches it with no reordering.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


def cholesky_solve(factor: Array, rhs: Array) -> Array:
    half = lax.linalg.triangular_solve(factor, rhs[:, None], left_side=True, lower=True)
    return lax.linalg.triangular_solve(factor, half, left_side=True, lower=True, transpose_a=True)[:, 0]


class _Krylov(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    rho: Array
    size: Array


class _Step(NamedTuple):
    """How one step of BiCGSTAB came about."""

    alpha: Array
    omega: Array
    beta: Array
    half: Array


def _first(rhs: Array) -> tuple[_Krylov, Array]:
    # The usual shadow vector, rhs, breaks down at once when reward sits on a few states.
    shadow = rhs + 0.1 + (lax.broadcasted_iota(rhs.dtype, rhs.shape, 0) * 0.618034) % 1 / 10
    return _Krylov(jnp.zeros_like(rhs), rhs, rhs, _inner(shadow, rhs), _inner(rhs, rhs)), shadow


def _next(apply: Operator, shadow: Array, state: _Krylov) -> tuple[_Krylov, _Step]:
    along = state.direction - apply(state.direction)
    alpha = once(state.rho / _inner(shadow, along))
    half = state.residual - alpha * along
    turned = half - apply(half)
    omega = once(_inner(turned, half) / (_inner(turned, turned) + jnp.finfo(half.dtype).tiny))
    residual = half - omega * turned
    rho = _inner(shadow, residual)
    beta = once(rho / state.rho * alpha / omega)
    direction = residual + beta * (state.direction - omega * along)
    x = state.x + alpha * state.direction + omega * half
    return _Krylov(x, residual, direction, rho, _inner(residual, residual)), _Step(alpha, omega, beta, half)


def bicgstab(apply: Operator, rhs: Array, goal: Array, steps: int = KRYLOV_STEPS) -> Array:
    """At most `steps` of BiCGSTAB (van der Vorst 1992) on `x - apply(x) = rhs`, from zero.

    It can break down and return anything, NaN included: callers check the result.
    """
    scale = size(rhs)  # keeps the inner products clear of overflow and underflow
    (start, shadow), goal = _first(rhs / scale), goal / scale
    last, _ = iterate(lambda s: _next(apply, shadow, s)[0], start, lambda s: ~(s.size > goal**2), steps, stride=8)
    return scale * last.x


class _Shifted(NamedTuple):
    seed: _Krylov
    x: Array
    direction: Array
    factor: Array  # each system's residual over the seed's
    ratio: Array  # of the BiCG part of that factor, between the last two steps
    momentum: Array  # the seed's last beta over its alpha


def for_discounts(apply: Operator, rhs: Array, discounts: Array) -> Array:
    """`[S, discounts]`: solve `x - discount * apply(x) = rhs` for all of them with the products of the largest.

    The systems differ by multiples of the identity, so their residuals stay parallel (Jegerlehner 1996). As with
    `bicgstab`, callers check the result.
    """
    eps, scale = jnp.finfo(rhs.dtype).eps, size(rhs)
    discounts = jnp.maximum(discounts, eps)
    top, (start, shadow) = discounts.max(), _first(rhs / scale)
    shift = top / discounts - 1

    def step(state: _Shifted) -> _Shifted:
        seed, (alpha, omega, beta, half) = _next(lambda x: top * apply(x), shadow, state.seed)
        ratio = 1 / (1 + alpha * shift + alpha * state.momentum * (1 - state.ratio))
        own_omega, halfway = omega / (1 + omega * shift), state.factor * ratio
        factor, pull = halfway / (1 + omega * shift), beta * ratio * own_omega / alpha
        numbers = [alpha * ratio, own_omega * halfway, beta * ratio**2, factor, pull * halfway, -pull * state.factor]
        weights = once(jnp.stack(numbers))[..., None]
        half, before, after = lax.optimization_barrier((half, state.seed.residual, seed.residual))
        x = state.x + weights[0] * state.direction + weights[1] * half
        # The direction waits for x, so that it can be overwritten in place.
        x, direction = lax.optimization_barrier((x, state.direction))
        direction = weights[2] * direction + weights[3] * after + weights[4] * half + weights[5] * before
        return _Shifted(seed, x, direction, factor, ratio, beta / alpha)

    def done(state: _Shifted) -> Array:
        return ~(state.seed.size > 16 * eps**2 * _inner(state.seed.x, state.seed.x) / len(rhs))

    ones = jnp.ones_like(discounts)
    first = _Shifted(start, jnp.outer(ones, start.x), jnp.outer(ones, start.residual), ones, ones, 0 * top)
    last, _ = iterate(step, first, done, 8 * KRYLOV_STEPS)
    return once(last.x.T) * once(scale * top / discounts)


def fixed_point(
    apply: Operator, rhs: Array, guess: Array, goal: Scalar, cycles: Scalar, norm: Operator = size
) -> Array:
    """Solve `x = rhs + apply(x)` until the residual's `norm` is `goal`, or rounding is all that is left.

    `apply` must not expand `norm`. A Krylov cycle is kept only if it shrinks the residual; one that
    does not halve it is followed by plain sweeps, which always converge.
    """

    def measured(x: Array) -> tuple[Array, Array]:
        return x, rhs + apply(x) - x

    def target(x: Array) -> Array:
        return jnp.maximum(goal, 2 * jnp.finfo(x.dtype).eps * norm(x))

    def near_rounding(x: Array, residual: Array) -> Array:
        return norm(residual) <= 128 * jnp.finfo(x.dtype).eps * norm(x)

    def cycle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, _ = state
        before = norm(residual)
        enough = jnp.maximum(target(x), 16 * jnp.finfo(x.dtype).eps * before) * size(residual) / before
        trial = measured(x + bicgstab(apply, residual, enough))
        after = norm(trial[1])
        x, residual = select(after < before, trial, (x, residual))
        helped = (after < before / 2) | (after <= target(x)) | near_rounding(x, residual)
        sweeps = jnp.where(helped, 0, 4 * KRYLOV_STEPS)
        return *measured(repeat(lambda x: rhs + apply(x), x, sweeps, KRYLOV_STEPS)), before

    def done(state: tuple[Array, Array, Array]) -> Array:
        x, residual, before = state
        stalled = (norm(residual) >= before / 2) & near_rounding(x, residual)
        return ~(norm(residual) > target(x)) | stalled

    return iterate(cycle, (*measured(guess), jnp.array(jnp.inf, rhs.dtype)), done, cycles)[0][0]
