"""(ACE): explore so that the most uncertain plausible policy is as certain as it can be.

    minimise over occupancies mu   the maximum over plausible occupancies nu   of <nu, C(mu) + bonus>

This is a convex-concave game between two policies. Both play discounted regret matching (CFR+), which
needs only backward and forward passes, and no step size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.exploration import bounds
from jaxirl.exploration.bounds import Plausible
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import iterate, sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import finite
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.shapes import Scalar

_PASSES = 8  # between certificates


class Game(NamedTuple):
    """`C(mu) = scale / sqrt(counts + growth * mu)`."""

    scale: Array
    counts: Array
    growth: Scalar
    bonus: Any = 0.0
    allowed: Array | None = None  # the actions that a plausible policy may take
    plausible: Plausible | None = None


class Ace(NamedTuple):
    """The optimum lies between `lower` and `upper`, and `visits` attains `upper`."""

    policy: Array
    visits: Array
    lower: Array
    upper: Array
    iterations: Array
    status: Array


class _Player(NamedTuple):
    regret: Array
    policy: Array
    visits: Array
    average: Array


class _State(NamedTuple):
    rival: _Player
    explorer: _Player
    multiplier: Array
    squares: Array  # of the constraint's excess, for AdaGrad
    passes: Array


def game(visits: Array, delta: Scalar, growth: Scalar) -> Game:
    """Appendix C.6: the width once each count has grown by `growth` times the explorer's occupancy."""
    return Game(bounds.unit_width(visits, delta), jnp.maximum(visits, 1), growth)


def normalised(weights: Array, fallback: Array) -> Array:
    """Each step's and state's action weights as probabilities; `fallback` where all are zero."""
    totals = jax.vmap(sum_rows)(weights)[:, None]
    return jnp.where(totals > 0, weights / totals, fallback)


def solve_ace(
    dynamics: Dynamics,
    start: Array,
    game: Game,
    *,
    free: bool = False,
    tolerance: Scalar = 1e-3,
    min_iterations: Scalar = 0,
    max_iterations: Scalar = 20_000,
) -> Ace:
    """Solve to a relative duality gap. With `free`, mu is any allocation of H samples: a generative model."""
    steps, plausible = len(game.scale), game.plausible
    uniform = jnp.broadcast_to(uniform_policy(dynamics), game.scale.shape)
    open_to_rival = uniform > 0 if game.allowed is None else (uniform > 0) & game.allowed
    mask = 0.0 if game.allowed is None else jnp.where(open_to_rival, 0, -jnp.inf).astype(uniform.dtype)

    def widths(mu: Array) -> Array:
        return game.scale * lax.rsqrt(game.counts + game.growth * mu)

    def relief(nu: Array, mu: Array) -> Array:
        """`-d <nu, C(mu)> / d mu`."""
        return nu * widths(mu) * game.growth / (2 * (game.counts + game.growth * mu))

    def respond(player: _Player, reward: Array, available: Array, t: Array, allocates: bool) -> _Player:
        if allocates:
            advantage = reward - (player.visits * reward).sum() / steps
        else:
            value, q = finite.policy_values(dynamics, player.policy, lax.optimization_barrier(reward), steps)
            advantage = q - value[:, None]
        regret = jnp.maximum(player.regret * t**1.5 / (t**1.5 + 1) + advantage, 0) * available
        if allocates:
            policy, visits = (player.policy, jnp.where(regret.sum() > 0, steps * regret / regret.sum(), player.visits))
        else:
            policy = lax.optimization_barrier(normalised(regret, player.policy))
            visits = finite.forward(dynamics, policy, start, steps)
        return _Player(regret, policy, visits, player.average + 3 / (t + 2) * (visits - player.average))

    def play(_: Array, state: _State) -> _State:
        t, multiplier, squares = state.passes + 1, state.multiplier, state.squares
        gain = widths(state.explorer.visits) + game.bonus
        rival = respond(
            state.rival, gain + multiplier * plausible.reward if plausible else gain, open_to_rival, t, False
        )
        if plausible:
            excess = (rival.visits * plausible.reward).sum() - plausible.floor
            squares += excess**2
            multiplier = jnp.maximum(multiplier - reach * excess * lax.rsqrt(squares + tiny), 0)
        explorer = respond(state.explorer, relief(rival.visits, state.explorer.visits), uniform > 0, t, free)
        return _State(rival, explorer, multiplier, squares, t)

    def certificate(state: _State) -> tuple[Array, Array]:
        nu, mu = state.rival.average, state.explorer.average
        gain = widths(mu) + game.bonus
        if plausible:
            upper = bounds.plausible_return(dynamics, start, gain, plausible, mask)
            # Mix in the best policy for the reward until nu is plausible.
            earned = (nu * plausible.reward).sum()
            share = jnp.maximum(plausible.floor - earned, 0) / jnp.maximum(best_earned - earned, tiny)
            nu += jnp.minimum(share, 1) * (safest - nu)
        else:
            upper = bounds.best_return(dynamics, start, gain + mask)
        slope = relief(nu, mu)
        steepest = steps * slope.max() if free else bounds.best_return(dynamics, start, slope)
        return (nu * gain).sum() + (slope * mu).sum() - steepest, upper

    def batch(state: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        played = lax.fori_loop(0, jnp.maximum(_PASSES, state[0].passes // 16).astype(jnp.int32), play, state[0])
        lower, upper = certificate(played)
        return played, jnp.maximum(lower, state[1]), upper

    def certified(state: tuple[_State, Array, Array]) -> Array:
        return state[2] - state[1] <= tolerance * jnp.abs(state[1])

    def done(state: tuple[_State, Array, Array]) -> Array:
        return (certified(state) & (state[0].passes >= min_iterations)) | (state[0].passes >= max_iterations)

    def player(policy: Array, allocates: bool) -> _Player:
        visits = policy / dynamics.n_states if allocates else finite.forward(dynamics, policy, start, steps)
        return _Player(jnp.zeros_like(policy), policy, visits, visits)

    zero, tiny = jnp.zeros((), uniform.dtype), jnp.finfo(uniform.dtype).tiny
    first = _State(player(normalised(open_to_rival * uniform, uniform), False), player(uniform, free), zero, zero, zero)
    if plausible:
        safest = bounds.best_visits(dynamics, start, plausible.reward + mask)
        best_earned = (safest * plausible.reward).sum()
        # The multiplier trades width for reward, so its steps scale with the ratio of the two.
        reach = (first.rival.visits * widths(first.explorer.visits)).sum() / (steps * jnp.ptp(plausible.reward) + 1e-12)
    last, _ = iterate(batch, (first, zero, zero + jnp.inf), done, max_iterations)
    state, lower, upper = last
    status = first_status((~jnp.isfinite(upper), Status.NOT_FINITE), (~certified(last), Status.ITERATION_LIMIT))
    visits = state.explorer.average
    return Ace(normalised(visits, uniform), visits, lower, upper, state.passes.astype(jnp.int32), status)
