"""Pinned products, and solvers for `x = b + M x` where M is a contraction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.numerics.loops import iterate, repeat, select
from jaxirl.shapes import Scalar

Operator = Callable[[Array], Array]

KRYLOV_STEPS = 64


def matmul(left: Any, right: Any) -> Array:
    """A product at full precision: GPUs otherwise round float32 inputs to TF32."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def largest(x: Array) -> Array:
    return jnp.abs(x).max()


def rounding(x: Array) -> Array:
    """The residual that rounding alone leaves in one backup of `x`."""
    return 4 * jnp.finfo(x.dtype).eps * largest(x)


def own_rounding(x: Array) -> Array:
    """`rounding` for each entry, so that a huge one, such as an avoidable trap, does not blur the others."""
    return jnp.minimum(rounding(x), 4096 * jnp.finfo(x.dtype).eps * jnp.maximum(jnp.abs(x), 1))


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


def bicgstab(apply: Operator, rhs: Array, goal: Array) -> Array:
    """At most KRYLOV_STEPS steps of BiCGSTAB (van der Vorst 1992) on `x - apply(x) = rhs`, from zero.

    It can break down and return anything, NaN included: callers check the result.
    """
    scale = largest(rhs)  # keeps the inner products clear of overflow and underflow
    rhs, goal = rhs / scale, goal / scale
    # The usual shadow vector, rhs, breaks down at once when reward sits on a few states.
    shadow = rhs + 0.1 + (jnp.arange(len(rhs), dtype=rhs.dtype) * 0.618034) % 1 / 10

    def step(state: _Krylov) -> _Krylov:
        along = state.direction - apply(state.direction)
        alpha = state.rho / matmul(shadow, along)
        half = state.residual - alpha * along
        turned = half - apply(half)
        omega = matmul(turned, half) / (matmul(turned, turned) + jnp.finfo(rhs.dtype).tiny)
        residual = half - omega * turned
        rho = matmul(shadow, residual)
        direction = residual + rho / state.rho * alpha / omega * (state.direction - omega * along)
        x = state.x + alpha * state.direction + omega * half
        return _Krylov(x, residual, direction, rho, matmul(residual, residual))

    start = _Krylov(jnp.zeros_like(rhs), rhs, rhs, matmul(shadow, rhs), matmul(rhs, rhs))
    return scale * iterate(step, start, lambda state: ~(state.size > goal**2), KRYLOV_STEPS, stride=8)[0].x


def fixed_point(
    apply: Operator, rhs: Array, guess: Array, goal: Scalar, cycles: Scalar, norm: Operator = largest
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
        enough = jnp.maximum(target(x), 16 * jnp.finfo(x.dtype).eps * before) * largest(residual) / before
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
