"""MaxEnt-IRL as the effective-horizon paper's code runs it (Algorithm 2)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxirl.errors import require, require_count
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.irl import copies
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.irl.rewards import linear_reward
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Dense
from jaxirl.numerics.linear import matmul, noise
from jaxirl.numerics.loops import repeat, select
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.timescale import LOOKAHEAD, Timescale
from jaxirl.shapes import Scalar, flip

_STRIDE = 10  # half of the paper's longest horizon


def lookahead(dynamics: Dynamics, reward: Array, horizon: Scalar) -> Array:
    """`P (r + V)` after `horizon` hard backups of that form: reward is earned on arrival.

    The reward is `[S]`, or `[S, copies]` for interleaved dynamics. Values keep that shape, which is their loop's.
    """

    def backup(value: Array) -> Array:
        best = backups.hard_max(dynamics, dynamics.expect(value.ravel()))
        return dynamics.live(reward.ravel() + best).reshape(reward.shape)

    start = dynamics.live(reward.ravel()).reshape(reward.shape)
    q = dynamics.expect(repeat(backup, start, horizon, _STRIDE).ravel())
    if reward.ndim == 2:
        q = jnp.stack([lax.optimization_barrier(row.reshape(reward.shape)).ravel() for row in q])
    return q


@dataclass(frozen=True)
class PaperMaxEnt(Method):
    """Gradient ascent on the gap in feature counts, from several random starts. See `MaxEnt.paper`."""

    restarts: int
    steps: int
    rate: float
    seed: int

    name, temperature, timescales, on_walks = "maxent-paper", 0.0, (LOOKAHEAD,), True
    extra_backups = 2  # it earns on arrival, and backs up once more for its policy

    def __post_init__(self) -> None:
        require_count("restarts", self.restarts)
        require_count("steps", self.steps)

    def check(self, dynamics: Dynamics, timescale: Timescale) -> None:
        require(np.all(timescale.discount == 1), "maxent-paper takes a horizon, not a discount")
        require(dynamics.n_steps is None, "maxent-paper needs stationary dynamics")

    def channels(self, demos: Demonstrations, timescale: Timescale) -> tuple[Codes, int]:
        """Episodes are cut into walks of at most `horizon`. Channel L holds the starts of those of length L."""
        horizon, steps = timescale.horizon, timescale.steps or 0
        require(demos.even_weights, "maxent-paper needs one weight for all of an episode's decisions")
        left = demos.lengths[demos.episode] - demos.step
        return np.where(demos.step % horizon == 0, np.minimum(left, horizon), 0), steps + 1

    def cell_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int:
        chain = dynamics.nbytes // dynamics.n_actions
        tables = 8 * (4 * dynamics.n_actions + (steps or 1)) * dynamics.n_states
        return 2 * dynamics.nbytes + self.restarts * (2 * chain + tables + 32 * n_weights)

    def first_weights(self, n_features: int) -> np.ndarray:
        return np.random.default_rng(self.seed).random((self.restarts, n_features))

    def fit(self, problem: Problem) -> Fit:
        dynamics, counts, horizon = problem.dynamics, flip(problem.tallies), problem.horizon
        features = None if problem.given_features is None else problem.given_features.T
        require(features is None or features.ndim == 2, "maxent-paper takes state features, not state-action ones")
        walks = jnp.where(counts[1:].any(), counts[1:].sum(), 1)
        starts, seen = counts.sum(1) / walks, counts.sum((0, 1)) / walks
        # A product into which XLA has folded a transpose takes a slower kernel.
        by_state, by_feature = lax.optimization_barrier((problem.given_features, features))
        optimiser = optax.sgd(self.rate)

        def climb(first: Array, width: int) -> tuple[Array, Array]:
            """The weights `[restarts, F]` and their gaps. Restarts queue for steps, `width` of them side by side."""
            world = dynamics if width == 1 else copies.interleaved(dynamics, width)
            begun, visited = lax.optimization_barrier((jnp.repeat(longer, width, -1), jnp.repeat(seen, width)))
            total = len(first) * self.steps

            def excess(weights: Array) -> Array:
                reward = weights if features is None else matmul(by_state, weights)
                policy = backups.soften(world, lookahead(world, reward, horizon)).policy
                chain = lax.optimization_barrier(world.under(policy))

                # Horner's rule sums the state distributions, each walk for as many steps as it is long.
                def deeper(state: tuple[Array, Array]) -> tuple[Array, Array]:
                    left, visits = state
                    return left - 1, begun[left - 1] + world.live(chain.push(visits[None]))

                _, visits = repeat(deeper, (horizon, begun[horizon]), horizon - 1, _STRIDE)
                gap = (visits - visited).reshape(reward.shape)
                return gap if features is None else lax.optimization_barrier(matmul(by_feature, gap))

            def turn(number: Array, queue: tuple[Array, Array]) -> tuple[Array, Array]:
                front = jax.tree.map(lambda x: x[:width], queue)
                gradient = excess(front[0][0])[None] if width == 1 else excess(lax.optimization_barrier(front[0].T)).T
                stepped = optax.apply_updates(front[0], optimiser.update(gradient, optimiser.init(front[0]))[0])
                due = number * width + jnp.arange(width)[:, None] < total  # the last turn may have places to spare
                front = select(due, (stepped, gradient), front)
                return jax.tree.map(lambda x, served: jnp.concatenate([x[width:], served]), queue, front)

            turns = -(-total // width)
            weights, gradient = (jnp.roll(x, turns * width, 0) for x in lax.fori_loop(0, turns, turn, (first, first)))
            return weights, jnp.abs(gradient).sum(1)

        def alone(first: Array) -> tuple[Array, Array]:
            weights, gaps = climb(first[None], 1)
            return weights[0], gaps[0]

        def on_cpu(first: Array) -> tuple[Array, Array]:
            """Restarts share their reading of the table where that pays."""
            if copies.can_interleave(dynamics) and self.restarts >= copies.FEWEST_COPIES:
                return climb(first, min(self.restarts, copies.MOST_COPIES))
            return jax.vmap(alone)(first) if type(dynamics.storage) is Dense else lax.map(alone, first)

        longer = lax.cumsum(starts, reverse=True)  # [L]: starts of the walks with at least L states
        first: Any = self.first_weights(dynamics.n_states if features is None else len(features))
        first = first if problem.initial is None else jnp.asarray(first).at[0].set(problem.initial)
        weights, gaps = lax.platform_dependent(jnp.asarray(first, counts.dtype), cpu=on_cpu, default=jax.vmap(alone))
        best = jnp.argmin(gaps)
        reward = linear_reward(features, weights[best])
        q = lookahead(dynamics, reward, horizon)
        return Fit(
            reward=dynamics.live(reward).T,
            policy=backups.greedy_policy(dynamics, q, noise(q.ravel())).T,
            weights=weights[best],
            objective=-gaps[best],
            iterations=jnp.int32(self.steps),
            status=first_status((~jnp.isfinite(gaps[best]), Status.NOT_FINITE), otherwise=Status.FIXED_STEPS),
        )
