"""Minimise a smooth loss with optax, to a convergence test, in one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxirl.numerics.linear import cholesky, cholesky_solve, largest, matmul
from jaxirl.numerics.loops import iterate, max_rows, select
from jaxirl.shapes import Scalar

_SUFFICIENT_DECREASE = 1e-4
_SHORTEST_STEP = 1e-12


class Evaluation(NamedTuple):
    """What a model reports at one point."""

    loss: Array
    noise: Array  # the rounding error of the loss
    gradient: Array
    curvature: Scalar  # the Fisher matrix, another form of curvature, or None
    log_policy: Array
    inner: Any  # the solved inner problem, from which the next evaluation starts


class Descent(NamedTuple):
    params: Array
    at: Evaluation
    optimiser: Any
    direction: Array
    length: Array  # how much of `direction` the next trial takes
    promised: Array  # the decrease that the last accepted direction predicted
    moved: Array  # how far that step moved the log-probabilities that matter


def widest(table: Array) -> Array:
    """`largest` of `[steps, A, S]`. Over the actions first, which vectorises."""
    return max_rows(jnp.abs(table).swapaxes(0, 1)).max()


def ridge_share(dtype: Any) -> float:
    return min(1e4 * float(jnp.finfo(dtype).eps), 1e-5)


def ridge(matrix: Array) -> Array:
    """A diagonal just above rounding, which holds still the directions that the data do not identify."""
    diagonal, limits = jnp.diagonal(matrix), jnp.finfo(matrix.dtype)
    return ridge_share(matrix.dtype) * (diagonal + diagonal.mean()) + limits.eps**2


def _solve_dense(matrix: Array, rhs: Array) -> Array:
    return cholesky_solve(cholesky(matrix + jnp.diag(ridge(matrix))), rhs)


def scale_by_curvature(solve: Callable[[Any, Array], Array] = _solve_dense) -> optax.GradientTransformationExtraArgs:
    """Precondition by what is passed as `curvature`; with the Fisher matrix, this is Fisher scoring."""

    def update(gradient: Any, state: Any, params: Any = None, *, curvature: Array, **_: Any) -> tuple[Any, Any]:
        return solve(curvature, gradient), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)  # type: ignore[arg-type]


def as_transformation(optimiser: Any) -> optax.GradientTransformation:
    """Wrappers such as `optax.MultiSteps` are not transformations themselves."""
    return optimiser.gradient_transformation() if hasattr(optimiser, "gradient_transformation") else optimiser


def minimise(
    evaluate: Callable[[Array, Any], Evaluation],
    params: Array,
    inner: Any,
    optimiser: optax.GradientTransformation,
    *,
    backtrack: bool,
    watched: Array,
    size: Array,
    tolerance: Scalar,
    max_steps: Scalar,
) -> tuple[Descent, Array]:
    """Returns the final state and the number of evaluations.

    With `backtrack`, the optimiser gives a direction and this loop shortens it until the loss falls;
    without, its updates are taken as they come, wherever the loss exists. The loop ends after a step
    that promised less than `tolerance`. `size` is the number of decisions, which scales the gradient.
    """
    transform, evaluate = optax.with_extra_args_support(optimiser), jax.jit(evaluate)  # so that it is traced once

    def accept(state: Descent, params: Array, at: Evaluation) -> Descent:
        direction, memory = transform.update(
            at.gradient,
            state.optimiser,
            params,
            value=at.loss,
            grad=at.gradient,
            value_fn=lambda params: evaluate(params, at.inner).loss,
            **({"curvature": at.curvature} if backtrack else {}),
        )
        direction, length = jnp.asarray(direction), jnp.ones_like(at.loss)
        promised = matmul(state.at.gradient, state.at.gradient) / size
        if backtrack:
            direction = jnp.where(matmul(at.gradient, direction) > 0, -direction, -at.gradient / size)
            promised = jnp.maximum(-matmul(state.at.gradient, state.direction), promised / 1e4)
            length = jnp.minimum(1, 10 * jnp.maximum(largest(params), 1) / largest(direction))
        moved = widest((at.log_policy - state.at.log_policy) * watched)
        first = jnp.isinf(state.at.loss)
        return Descent(params, at, memory, direction, length, jnp.where(first, jnp.inf, promised), moved)

    def step(state: Descent) -> Descent:
        params = state.params + state.length * state.direction
        at = evaluate(params, state.at.inner)
        slope = state.length * matmul(state.at.gradient, state.direction)
        rise = at.loss - state.at.loss
        good = (rise <= _SUFFICIENT_DECREASE * slope + state.at.noise) | (not backtrack)
        # The minimum of the parabola through both losses, kept within reason.
        shrink = jnp.clip(jnp.nan_to_num(slope / (2 * (slope - rise))), 0.1, 0.5)
        shorter = state._replace(length=state.length * shrink * jnp.isfinite(state.at.loss))
        return select(good & jnp.isfinite(at.loss), accept(state, params, at), shorter)

    def done(state: Descent) -> Array:
        return (state.promised <= tolerance) | ~(state.length > _SHORTEST_STEP)

    # The first pass evaluates the starting point, so that `evaluate` is compiled only once.
    zero = jnp.zeros((), params.dtype)
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(evaluate, params, inner))
    blank = blank._replace(loss=zero + jnp.inf, inner=inner)
    start = Descent(params, blank, transform.init(params), 0 * params, zero + 1, zero + jnp.inf, zero)
    return iterate(step, start, done, max_steps)
