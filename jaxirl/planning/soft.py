"""Discounted soft values, differentiable by the implicit function theorem."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import noise, own_rounding, size
from jaxirl.numerics.loops import iterate, once
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups, reaching
from jaxirl.planning.backups import TOLERANCE, Plan
from jaxirl.planning.evaluation import DIRECT_STATES, chain_solvers, implicit_solve
from jaxirl.planning.undiscounted import ending_values
from jaxirl.shapes import Scalar

MAX_NEWTON_STEPS = 2_000
_POLISHING_STEPS = 20
_COLUMN_STEPS = 8
_RARELY = 1e-9


def soft_plan(
    dynamics: Dynamics,
    reward: Array,
    discount: Scalar,
    temperature: Scalar = 1.0,
    *,
    guess: Array | None = None,
    tolerance: Scalar = TOLERANCE,
    max_iterations: Scalar = MAX_NEWTON_STEPS,
    undiscounted: bool = False,
) -> Plan:
    """Solve `V = softmax_a (r + discount * P V)` by Newton's method, which is soft policy iteration.

    `undiscounted` is static, and must be true if the discount may be 1.
    """
    guess = dynamics.zeros(reward) if guess is None else guess
    model, earned, factor, heat, guess = lax.stop_gradient((dynamics, reward, discount, temperature, guess))
    if undiscounted:
        # From the values of a policy that ends, every step rises, and keeps to such policies if values exist.
        guess = lax.cond(
            factor == 1, lambda: ending_values(*reaching.without_forbidden(model, earned), factor == 1), lambda: guess
        )
    last, steps = _newton(model, earned, factor, heat, guess, tolerance, max_iterations, undiscounted)
    error, status = backups.verdict(last.value, size(last.change), factor, tolerance)
    value = differentiable(dynamics, reward, discount, temperature, last.value)
    q = backups.action_values(dynamics, reward, discount, value)
    if undiscounted:
        endless = last.trapped.any()
        infinite = reaching.can_reach(model, model.restrict(earned != -jnp.inf, False), last.trapped, endless)
        value = dynamics.live(jnp.where(infinite, jnp.inf, jnp.where(endless, jnp.nan, value)))
        error, status = jnp.where(endless, jnp.inf, error), first_status((endless, Status.INFINITE), otherwise=status)
    policy, log_policy = backups.soft_policies(dynamics, q, temperature)
    return Plan(value, policy, error, steps, status, log_policy)


def differentiable(
    dynamics: Dynamics,
    reward: Array,
    discount: Scalar,
    temperature: Scalar,
    value: Array,
    direct_states: int = DIRECT_STATES,
) -> Array:
    """Attach to solved soft values their derivatives in every other argument."""
    value = lax.stop_gradient(value)

    def excess(value: Array) -> Array:
        q = backups.action_values(dynamics, reward, discount, value)
        return value - backups.soft_max(dynamics, q, temperature)

    policy = backups.soften(dynamics, backups.action_values(dynamics, reward, discount, value), temperature).policy
    solvers = chain_solvers(dynamics.under(policy), discount, direct_states=direct_states)
    return lax.custom_root(excess, value, lambda _, root: root, lambda f, b: implicit_solve(f, b, *solvers))


class _Point(NamedTuple):
    value: Array
    change: Array  # under one backup
    policy: Array
    trapped: Array  # at discount 1, the states whose policy has all but given up ending
    before: Array  # the size of the change a step earlier
    polished: Array  # how many steps were taken for the sake of single states


def _newton(
    dynamics: Dynamics,
    reward: Array,
    discount: Scalar,
    temperature: Scalar,
    guess: Array,
    tolerance: Scalar,
    max_iterations: Scalar,
    undiscounted: bool,
) -> tuple[_Point, Array]:
    def measured(value: Array, before: Array, polished: Array) -> _Point:
        q = backups.action_values(dynamics, reward, discount, value)
        backed_up, policy, _ = backups.soften(dynamics, q, temperature)
        change, trapped = once(backed_up - value, 1), jnp.zeros_like(before, bool)
        if undiscounted:
            # The values never fall, so a loop that is left this rarely costs nothing, entropy included.
            likely = policy > jnp.clip(64 * own_rounding(value) / temperature, _RARELY, 0.01 / dynamics.n_actions)
            trapped = ~reaching.can_end(dynamics, likely, discount == 1) & (discount == 1)
        return _Point(value, change, policy, trapped, before, polished)

    def converged(point: _Point) -> Array:
        step = size(point.change)
        stalled = (step >= point.before) & (step <= 64 * noise(point.value))
        return ~(step > backups.residual_goal(point.value, discount, tolerance)) | stalled | (point.polished > 0)

    def advance(point: _Point) -> _Point:
        polishing = converged(point)
        change = jnp.where(polishing & (jnp.abs(point.change) <= 8 * own_rounding(point.value)), 0, point.change)
        step = size(change)
        # Solving more exactly than Newton's own error, about size squared, is wasted.
        enough = step * jnp.minimum(0.01, step / temperature) * (discount < 1)
        enough = jnp.maximum(enough, backups.residual_goal(point.value, discount, tolerance) / 4 * ~polishing)
        solve, _ = chain_solvers(dynamics.under(point.policy), discount, enough, steps=_COLUMN_STEPS)
        return measured(once(point.value + solve(change), 1), step, point.polished + polishing)

    def done(point: _Point) -> Array:
        rough = backups.unsettled(point.change, point.value, discount, tolerance) & (point.polished < _POLISHING_STEPS)
        return (converged(point) & ~rough) | (undiscounted and point.trapped.any())

    cells = guess.shape[1:]
    first = measured(guess, jnp.full(cells, jnp.inf, guess.dtype), jnp.zeros(cells, jnp.int32))
    return iterate(advance, first, done, max_iterations)
