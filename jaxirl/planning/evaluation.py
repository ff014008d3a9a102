"""A policy's discounted values and visits: two sides of one linear system."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import (
    KRYLOV_STEPS,
    Operator,
    bicgstab,
    fixed_point,
    for_discounts,
    noise,
    own_rounding,
    size,
)
from jaxirl.numerics.loops import iterate, once, over_states, spares_tests, sum_rows
from jaxirl.shapes import Scalar

# One right-hand side is faster by Krylov steps from about this many states on.
DIRECT_STATES = 96
_GPU_DIRECT_STATES = 256  # there Krylov steps also cost round trips to the host, and a factorisation none

_MAX_CYCLES = 10_000


def chain_operator(chain: Dynamics, discount: Scalar) -> Operator:
    return lambda value: discount * chain.expect(value)[0]


def _flow_operator(chain: Dynamics, discount: Scalar) -> Operator:
    return lambda visits: discount * chain.push(visits[None])


def total_mass(x: Array) -> Array:
    return over_states("sum", jnp.abs(x))


def chain_solvers(
    chain: Dynamics, discount: Scalar, goal: Scalar = 0.0, direct_states: int = DIRECT_STATES, steps: int = KRYLOV_STEPS
) -> tuple[Operator, Operator]:
    """Solvers of `(I - discount * P) x = b` and of its transpose, to a residual of `goal`.

    Columns wait for the slowest, so they get only so many Krylov `steps`, and their callers check what comes back.
    """
    chain, discount = lax.stop_gradient((chain, discount))
    ahead, onward = chain_operator(chain, discount), _flow_operator(chain, discount)
    if chain.cell_axes:
        return (
            lambda rhs: bicgstab(ahead, rhs, jnp.maximum(goal, noise(rhs)), steps),
            lambda rhs: bicgstab(onward, rhs, jnp.maximum(goal, noise(rhs)), steps),
        )
    if chain.n_states <= max(direct_states, _GPU_DIRECT_STATES * spares_tests()):
        matrix = chain.matrix()
        factors = lu_factor(jnp.eye(chain.n_states, dtype=matrix.dtype) - discount * matrix)
        return (lambda rhs: lu_solve(factors, rhs)), (lambda rhs: lu_solve(factors, rhs, trans=1))
    return (
        lambda rhs: fixed_point(ahead, rhs, rhs, goal, _MAX_CYCLES),
        lambda rhs: fixed_point(onward, rhs, rhs, goal, _MAX_CYCLES, total_mass),
    )


def implicit_solve(system: Operator, rhs: Array, solve: Operator, transposed: Operator) -> Array:
    """Solve `system(x) = rhs`; derivatives come from the equation, not from the solver's steps."""
    return lax.custom_linear_solve(system, rhs, lambda _, b: solve(b), lambda _, b: transposed(b))


def _refined(ahead: Operator, solve: Operator, earned: Array, guess: Array | None = None) -> Array:
    """Solve, and solve again for any residual that is large for its own state."""

    def measured(value: Array) -> tuple[Array, Array]:
        residual = once(earned + ahead(value) - value, 1)
        return value, jnp.where(jnp.abs(residual) <= 8 * own_rounding(value), 0, residual)

    def correct(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return measured(once(state[0] + solve(state[1]), 1))

    first = (jnp.zeros_like(earned), earned) if guess is None else measured(guess)
    return iterate(correct, first, lambda state: over_states("max", jnp.abs(state[1])) == 0, 4)[0][0]


def _shared_guess(product: Operator, rhs: Array, discount: Scalar) -> tuple[Array | None, Scalar]:
    """For columns that differ only in their discount: nearly all solutions, and the residual to refine them to."""
    if rhs.shape[1:] != (1,):
        return None, 0.0
    guess = for_discounts(product, rhs[:, 0], discount)
    guess = once(jnp.where(once(size(guess) * (1 - discount) <= 2 * total_mass(rhs)), guess, 0))  # unless it broke down
    return guess, over_states("min", own_rounding(guess))


def chain_values(chain: Dynamics, earned: Array, discount: Scalar, guess: Array | None = None) -> Array:
    """A chain's values, with no derivatives."""
    return _refined(chain_operator(chain, discount), chain_solvers(chain, discount)[0], earned, guess)


def policy_values(dynamics: Dynamics, policy: Array, reward: Array, discount: Scalar) -> Array:
    """`V = r_pi + discount * P_pi V`."""
    chain = dynamics.under(policy)
    earned = dynamics.live(sum_rows(policy * reward))
    ahead = chain_operator(chain, discount)
    guess, goal = _shared_guess(lambda x: chain.for_one.expect(x)[0], earned, discount)
    solve, transposed = chain_solvers(chain, discount, goal)
    fixed = chain_operator(*lax.stop_gradient((chain, discount)))
    earned = earned if guess is None else jnp.broadcast_to(earned, guess.shape)
    return implicit_solve(lambda v: v - ahead(v), earned, partial(_refined, fixed, solve, guess=guess), transposed)


def discounted_visits(dynamics: Dynamics, policy: Array, start: Array, discount: Scalar) -> Array:
    """Expected discounted visits `[A, S]`, from `d = start + discount * P_pi' d`."""
    chain = dynamics.under(policy)
    guess, goal = _shared_guess(lambda x: chain.for_one.push(x[None]), start, discount)
    (solve, transposed), onward = chain_solvers(chain, discount, goal), _flow_operator(chain, discount)
    if chain.cell_axes:
        start, transposed = start * jnp.ones_like(discount), partial(_refined, onward, transposed, guess=guess)
    return dynamics.live(implicit_solve(lambda d: d - onward(d), start, transposed, solve)) * policy


def uniform_policy(dynamics: Dynamics) -> Array:
    weights = dynamics.restrict(jnp.ones((dynamics.n_actions, dynamics.n_states), dynamics.table.dtype), 0)
    return weights / sum_rows(weights)


def one_hot_policy(action: Array, like: Array) -> Array:
    """The policy shaped like `like[..., A, S]` that takes `action[..., S]`."""
    return jax.nn.one_hot(action, like.shape[-2], dtype=like.dtype, axis=-2)
