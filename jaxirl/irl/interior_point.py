"""Mehrotra's predictor-corrector for linear programs that are as sparse as the dynamics.

The variables are a value per state, V, and a few helpers per state, u. A state's constraints touch
only its successors' values, and each touches at most one of its helpers. So the helpers are
eliminated, and the normal matrix is S x S, summed from one small block per state.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.irl.normal_equations import normal_solver
from jaxirl.model.storage import Storage
from jaxirl.numerics.linear import largest
from jaxirl.numerics.loops import iterate, select, sum_rows
from jaxirl.shapes import Scalar

MAX_STEPS = 80


class Program(NamedTuple):
    """Minimise `cost V + helper_cost u + curvature |V|^2 / 2` where `rows V + links u >= bounds`."""

    rows: Storage  # [J, K, S] coefficients, in the storage of the dynamics
    links: Array  # [M, J, S]
    bounds: Array  # [J, S]
    active: Array  # [J, S]; the other constraints do not exist
    cost: Array  # [S]
    helper_cost: Array  # [M, S]
    curvature: Scalar
    radius: Scalar  # no feasible variable is larger; lets infeasibility be proved


class Solution(NamedTuple):
    value: Array
    helpers: Array
    objective: Array
    steps: Array
    solved: Array
    infeasible: Array


class _Point(NamedTuple):
    value: Array
    helpers: Array
    slack: Array
    dual: Array


class _Residuals(NamedTuple):
    primal: Array
    value: Array
    helpers: Array
    objective: Array
    gap: Array
    error: Array
    infeasible: Array


class _Best(NamedTuple):
    value: Array
    helpers: Array
    objective: Array
    error: Array

    @classmethod
    def of(cls, point: _Point, residuals: _Residuals) -> "_Best":
        return cls(point.value, point.helpers, residuals.objective, residuals.error)


class _State(NamedTuple):
    point: _Point
    residuals: _Residuals
    best: _Best


def minimise(program: Program) -> Solution:
    active, dtype = program.active, program.cost.dtype
    rows = replace(program.rows, probs=lax.optimization_barrier(program.rows.probs * active[:, None]))
    links, bounds = program.links * active, program.bounds * active
    n_active = jnp.maximum(active.sum(), 1).astype(dtype)
    eps = float(jnp.finfo(dtype).eps)
    tolerance = max(1e-8, 100 * eps)

    def apply(value: Array, helpers: Array) -> Array:
        return rows.expect(value) + sum_rows(links * helpers[:, None])

    def transposed(weights: Array) -> tuple[Array, Array]:
        return rows.push(weights), jnp.stack([sum_rows(link * weights) for link in links])

    def measured(point: _Point) -> tuple[_Point, _Residuals]:
        on_value, on_helpers = transposed(point.dual)
        primal = (apply(point.value, point.helpers) - bounds - point.slack) * active
        value = program.cost + program.curvature * point.value - on_value
        helpers = program.helper_cost - on_helpers
        objective = (program.cost * point.value + sum_rows(program.helper_cost * point.helpers)).sum()
        gap = (point.slack * point.dual).sum() / jnp.maximum(jnp.abs(objective), 1e-2)
        dual_error = jnp.maximum(largest(value), largest(helpers)) / (1 + largest(point.dual))
        error = jnp.maximum(gap, jnp.maximum(largest(primal) / (1 + largest(point.value)), dual_error / 10))
        # Farkas: a feasible x would give dual . bounds <= dual . (G x) <= |G' dual|_1 radius.
        reach = (jnp.abs(on_value) + sum_rows(jnp.abs(on_helpers))).sum() * program.radius
        return point, _Residuals(primal, value, helpers, objective, gap, error, (point.dual * bounds).sum() > reach)

    def newton(point: _Point, residuals: _Residuals) -> Callable[[Array], _Point]:
        weights = lax.optimization_barrier(point.dual / point.slack)
        pivots = jnp.stack([sum_rows(link**2 * weights) for link in links])
        pivots = jnp.where(pivots > 0, pivots, 1)
        couplings = jnp.stack([sum_rows(rows.probs * (link * weights)[:, None]) for link in links]) / pivots[:, None]
        coupled = replace(rows, probs=lax.optimization_barrier(couplings))
        # Centring the rows, rather than subtracting a Schur term, keeps the matrix positive definite.
        centred = rows.probs - sum_rows(links[:, :, None] * coupled.probs[:, None])
        solve = normal_solver(replace(rows, probs=centred * jnp.sqrt(weights)[:, None]), program.curvature)

        def direction(target: Array) -> _Point:
            pull = lax.optimization_barrier((target - point.dual * residuals.primal) / point.slack)
            on_value, on_helpers = transposed(pull)
            on_helpers -= residuals.helpers
            value = solve(on_value - residuals.value - coupled.push(on_helpers))
            helpers = on_helpers / pivots - coupled.expect(value)
            change = lax.optimization_barrier(apply(value, helpers))
            return _Point(value, helpers, change + residuals.primal, pull - weights * change)

        return direction

    def longest(point: _Point, move: _Point, fraction: Scalar) -> tuple[Array, Array]:
        primal = (-move.slack / point.slack).max()
        dual = (-move.dual / jnp.where(active, point.dual, 1)).max()
        return fraction / jnp.maximum(primal, fraction), fraction / jnp.maximum(dual, fraction)

    def step(state: _State) -> _State:
        point, residuals, best = state
        direction, products = newton(point, residuals), point.slack * point.dual
        affine = direction(-products)
        primal, dual = longest(point, affine, 1.0)
        gap = products.sum()
        hoped = ((point.slack + primal * affine.slack) * (point.dual + dual * affine.dual)).sum()
        centre = (hoped / gap) ** 3 * gap / n_active
        move = direction(centre * active - products - affine.slack * affine.dual)
        primal, dual = longest(point, move, 0.99)
        lengths = _Point(primal, primal, primal, dual)
        moved = measured(jax.tree.map(lambda x, length, dx: x + length * dx, point, lengths, move))
        # Near the optimum the normal matrix is so ill-conditioned that a step can do harm.
        return _State(*moved, select(moved[1].error < best.error, _Best.of(*moved), best))

    def done(state: _State) -> Array:
        residuals = state.residuals
        return ~(residuals.error > tolerance) | (residuals.gap < tolerance / 1000) | residuals.infeasible

    zeros = jnp.zeros_like
    start = measured(
        _Point(zeros(program.cost), zeros(program.helper_cost), jnp.ones_like(bounds), active.astype(dtype))
    )
    (_, residuals, best), steps = iterate(step, _State(*start, _Best.of(*start)), done, MAX_STEPS)
    solved = (best.error <= 30 * tolerance) & ~residuals.infeasible
    return Solution(best.value, best.helpers, best.objective, steps, solved, residuals.infeasible)
