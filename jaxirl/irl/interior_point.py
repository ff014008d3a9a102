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
from jaxirl.numerics.loops import iterate, max_rows, select, sum_rows
from jaxirl.shapes import Scalar

MAX_STEPS = 80
_TO_BOUNDARY = 0.999  # how much of the way a step goes


class Program(NamedTuple):
    """Minimise `cost V + helper_cost u + curvature |V|^2 / 2` where `rows V + links u >= bounds`."""

    rows: Storage  # [J, K, S] coefficients, in the storage of the dynamics
    links: Array  # [M, J, S]
    bounds: Array  # [J, S]
    active: Array  # [J, S]; the other constraints do not exist
    prices: Array  # [J, S]; the dual variables to start from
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


def _top(x: Array) -> Array:
    """Rows first, because XLA does not vectorise a reduction over two axes."""
    return max_rows(x).max()


def _total(x: Array) -> Array:
    return sum_rows(x).sum()


def minimise(program: Program, needed: Scalar = True) -> Solution:
    """A solution that is not `needed` takes no steps. Under `vmap` that spares the cells that are finished."""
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
        gap = _total(point.slack * point.dual) / jnp.maximum(jnp.abs(objective), 1e-2)
        dual_error = jnp.maximum(jnp.abs(value), max_rows(jnp.abs(helpers))).max() / (1 + _top(point.dual))
        error = jnp.maximum(gap, jnp.maximum(_top(jnp.abs(primal)) / (1 + largest(point.value)), dual_error / 10))
        # Farkas: a feasible x would give dual . bounds <= dual . (G x) <= |G' dual|_1 radius.
        reach = (jnp.abs(on_value) + sum_rows(jnp.abs(on_helpers))) * program.radius
        infeasible = (sum_rows(point.dual * bounds) - reach).sum() > 0
        return point, _Residuals(primal, value, helpers, objective, gap, error, infeasible)

    def newton(point: _Point, residuals: _Residuals, per_slack: Array, needed: Array) -> Callable[[Array], _Point]:
        weights = lax.optimization_barrier(point.dual * per_slack)
        pivots = jnp.stack([sum_rows(link**2 * weights) for link in links])
        pivots = jnp.where(pivots > 0, pivots, 1)
        shares = lax.optimization_barrier(links * weights * lax.optimization_barrier(1 / pivots)[:, None])
        couplings = jnp.stack([sum_rows(rows.probs * share[:, None]) for share in shares])
        coupled = replace(rows, probs=lax.optimization_barrier(couplings))
        # Centring the rows, rather than subtracting a Schur term, keeps the matrix positive definite.
        centred = rows.probs - sum_rows(links[:, :, None] * coupled.probs[:, None])
        scaled = replace(rows, probs=centred * jnp.sqrt(weights)[:, None])
        # Rounding can cost a nearly singular matrix its definiteness; this much inflation restores it.
        solve = normal_solver(scaled, program.curvature, 1 + 64 * eps, solves=2, needed=needed)

        def direction(target: Array) -> _Point:
            pull = lax.optimization_barrier((target - point.dual * residuals.primal) * per_slack)
            on_value, on_helpers = transposed(pull)
            on_helpers -= residuals.helpers
            value = solve(on_value - residuals.value - coupled.push(on_helpers))
            helpers = on_helpers / pivots - coupled.expect(value)
            change = lax.optimization_barrier(apply(value, helpers))
            return _Point(value, helpers, change + residuals.primal, pull - weights * change)

        return direction

    def step(state: _State) -> _State:
        point, residuals, best = state
        # XLA gives each division a loop of its own, while products fuse.
        per_slack, per_dual = lax.optimization_barrier((1 / point.slack, 1 / jnp.where(active, point.dual, 1)))

        def longest(move: _Point, fraction: float) -> tuple[Array, Array]:
            primal, dual = _top(-move.slack * per_slack), _top(-move.dual * per_dual)
            return fraction / jnp.maximum(primal, fraction), fraction / jnp.maximum(dual, fraction)

        direction, products = newton(point, residuals, per_slack, ~done(state)), point.slack * point.dual
        affine = direction(-products)
        primal, dual = longest(affine, 1.0)
        gap = _total(products)
        hoped = _total((point.slack + primal * affine.slack) * (point.dual + dual * affine.dual))
        centre = (hoped / gap) ** 3 * gap / n_active
        move = direction(centre * active - products - affine.slack * affine.dual)
        primal, dual = longest(move, _TO_BOUNDARY)
        lengths = _Point(primal, primal, primal, dual)
        moved = measured(jax.tree.map(lambda x, length, dx: x + length * dx, point, lengths, move))
        # Near the optimum the normal matrix is so ill-conditioned that a step can do harm.
        return _State(*moved, select(moved[1].error < best.error, _Best.of(*moved), best))

    def done(state: _State) -> Array:
        residuals = state.residuals
        ended = ~(residuals.error > tolerance) | (residuals.gap < tolerance / 1000) | residuals.infeasible
        return ended | jnp.logical_not(needed)

    zeros = jnp.zeros_like
    start = measured(
        _Point(zeros(program.cost), zeros(program.helper_cost), jnp.ones_like(bounds), program.prices * active)
    )
    (_, residuals, best), steps = iterate(step, _State(*start, _Best.of(*start)), done, MAX_STEPS, stride=3)
    solved = (best.error <= 30 * tolerance) & ~residuals.infeasible
    return Solution(best.value, best.helpers, best.objective, steps, solved, residuals.infeasible)
