"""MaxEnt's loss, with its gradient and its Fisher matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logit

from jaxirl.errors import require
from jaxirl.irl.descent import Evaluation, widest
from jaxirl.irl.method import Problem
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction, reward_model
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest, matmul
from jaxirl.numerics.loops import iterate
from jaxirl.numerics.status import Status
from jaxirl.planning import backups, finite, soft
from jaxirl.planning.evaluation import DIRECT_STATES
from jaxirl.planning.timescale import DEADLINE
from jaxirl.shapes import Scalar, flip

SHARED_FACTOR_STATES = 1_024  # up to here one LU factorisation, serving every parameter, is fastest
TOP_DISCOUNT = 0.9999
_FLAT = Prior.of(None).penalty
_LONG_DISCOUNT = 0.999
_START_ATTEMPTS = 50
DISCOUNT_PRECISION = 0.04  # a learned discount's logit has standard deviation 5 a priori, unless there is no prior


def score_bytes(dynamics: Dynamics, n_parameters: int, steps: int | None) -> int:
    return 8 * n_parameters * dynamics.n_actions * dynamics.n_states * (steps or 1)


def lu_bytes(dynamics: Dynamics, steps: int | None, every_score: bool) -> int:
    """The dense matrix that a discounted model factors, and its factors."""
    direct = dynamics.n_states <= (SHARED_FACTOR_STATES if every_score else DIRECT_STATES)
    return 24 * dynamics.n_states**2 if direct and steps is None else 0


def gram(scores: Array, weights: Array) -> Array:
    """`sum weights * score score'` over everything but the scores' leading axis."""
    rows = lax.optimization_barrier(scores * lax.optimization_barrier(jnp.sqrt(weights))).reshape(len(scores), -1)
    return matmul(rows, rows.T)


class Loss:
    """Minus the log-posterior. Policies and counts have a leading step axis, of length 1 if stationary."""

    has_fisher = True

    def __init__(self, problem: Problem, function: RewardFunction | None, learn_discount: bool) -> None:
        self.problem, self.dynamics, self.timescale = problem, problem.dynamics, problem.timescale
        self.counts, self.prior, self.learn_discount = flip(problem.tallies), problem.prior or _FLAT, learn_discount
        features = None if problem.given_features is None else problem.given_features.T
        self.rewards = reward_model(self.dynamics, features, function, self.counts.dtype)
        if problem.initial is not None:
            self.rewards = self.rewards._replace(start=problem.initial * self.rewards.units)
        if problem.state_weights:
            require(features is not None and function is None, "a prior with +states needs a reward linear in features")
            self.rewards = self.rewards.with_state_weights(self.dynamics.n_states)
        self.start = self.joined(self.rewards.start, jnp.clip(problem.discount, 0.01, 0.999))
        self.steps, self.deadline = self.timescale.steps, self.timescale.kind == DEADLINE
        self.decisions = self.by_policy(self.counts)
        self.totals = self.decisions.sum(1, keepdims=True)

    def by_policy(self, counts: Array) -> Array:
        return counts if self.deadline else counts.sum(0, keepdims=True)

    def misfit(self, reward: Array, q: Array, log_policy: Array) -> Array:
        return -(self.decisions * log_policy).sum()

    def fisher_weights(self) -> Array:
        return self.totals

    def split(self, params: Array) -> tuple[Array, Any]:
        if self.learn_discount:
            return params[:-1], TOP_DISCOUNT * jax.nn.sigmoid(params[-1])
        return params, self.timescale.discount

    def joined(self, weights: Array, discount: Scalar) -> Array:
        return jnp.append(weights, logit(discount / TOP_DISCOUNT)) if self.learn_discount else weights

    def full_reward(self, weights: Array) -> Array:
        """`[S]` or `[S, A]`, as users get it."""
        return self.dynamics.live(self.rewards.reward(weights) + self.rewards.level(weights)).T

    @property
    def state_slots(self) -> slice:
        """Where the parameters hold a weight for each state, if they do."""
        size = len(self.rewards.start)
        return slice(size - self.dynamics.n_states, size)

    def from_values(self, point: Array) -> tuple[Array, backups.Softened]:
        """The parameters and the agent, from a point that holds each state's value in place of its weight.

        At a terminal state, whose value is 0, the point holds the weight.
        """
        others, discount = self.split(point.at[self.state_slots].set(0))
        q = discount * self.dynamics.expect(self.dynamics.live(point[self.state_slots]))
        agent = backups.soften(self.dynamics, q if self.rewards.features is None else q + self.rewards.reward(others))
        return point.at[self.state_slots].add(-agent.value), agent

    def solve(self, params: Array, guess: Array) -> tuple[Array, Array]:
        if self.steps is not None:
            return guess, jnp.int32(Status.CONVERGED)
        weights, discount = self.split(lax.stop_gradient(params))
        reward = self.rewards.reward(weights)
        plan = soft.soft_plan(
            self.dynamics, reward, discount, guess=guess, tolerance=1e-12, undiscounted=self.undiscounted
        )
        return plan.value, plan.status

    @property
    def undiscounted(self) -> bool:
        return self.timescale.undiscounted and not self.learn_discount

    def feasible_start(self) -> tuple[Array, Array]:
        """Parameters at which values exist, and the inner status there.

        At discount 1 a zero reward lets loops earn entropy for ever. What the best loop earns per step is convex in
        the reward, and a long discounted plan measures it. Polyak's steps push it down until that loop costs.
        """
        zeros = jnp.zeros(self.dynamics.n_states, self.start.dtype)

        def gain(params: Array) -> Array:
            plan = soft.soft_plan(self.dynamics, self.rewards.reward(params), _LONG_DISCOUNT)
            return (1 - _LONG_DISCOUNT) * plan.value.max()

        def lower(params: Array) -> Array:
            earned, slope = jax.value_and_grad(gain)(params)
            size = matmul(slope, slope)
            return params - jnp.where(size > 0, (earned + jnp.minimum(10 * earned, 1)) / size, 0) * slope

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            params = lax.cond(state[1] == Status.INFINITE, lower, lambda params: params, state[0])
            return params, self.solve(params, zeros)[1]

        def done(state: tuple[Array, Array]) -> Array:
            return (state[1] != Status.INFINITE) & (state[1] != Status.NOT_RUN)

        return iterate(attempt, (self.start, jnp.int32(Status.NOT_RUN)), done, _START_ATTEMPTS)[0]

    def agent(self, reward: Array, discount: Scalar, value: Array, direct_states: int) -> tuple[Array, Array, Array]:
        """The log-policy, its action values, and the values after each step; differentiable at a solved `value`."""
        dynamics = self.dynamics
        if self.steps is None:
            after = soft.differentiable(dynamics, reward, discount, 1.0, value, direct_states)[None]
            q = backups.action_values(dynamics, reward, discount, after[0])[None]
        else:
            values, q = finite.best_values(dynamics, reward, self.steps, discount, self.timescale.horizon, 1.0)
            q, after = q if self.deadline else q[:1], jnp.pad(values[1:], ((0, 1), (0, 0)))
        return jax.vmap(lambda q: backups.soften(dynamics, q).log_policy)(q), dynamics.live(q), after

    def outputs(self, params: Array, value: Array, direct_states: int) -> tuple[Array, Array]:
        """The log-policy and the data's part of the loss."""
        weights, discount = self.split(params)
        reward = self.rewards.reward(weights)
        log_policy, q, _ = self.agent(reward, discount, value, direct_states)
        return log_policy, self.misfit(reward, q, log_policy)

    def derivatives(self, params: Array, value: Array) -> tuple[Any, Any]:
        primal, linear = jax.linearize(lambda params: self.outputs(params, value, SHARED_FACTOR_STATES), params)
        return primal, jax.vmap(linear)(jnp.eye(len(params), dtype=params.dtype))

    @property
    def discount_precision(self) -> Array:
        return jnp.where(self.prior.is_flat, 0, DISCOUNT_PRECISION).astype(self.counts.dtype)

    def penalty(self, params: Array) -> Array:
        total = -self.prior.log_density(self.split(params)[0])
        return total + self.discount_precision * params[-1] ** 2 / 2 if self.learn_discount else total

    def prior_curvature(self, params: Array) -> Array:
        diagonal = self.prior.curvature(self.split(params)[0])
        return jnp.append(diagonal, self.discount_precision) if self.learn_discount else diagonal

    def noise(self, value: Array, log_policy: Array, penalty: Array) -> Array:
        """The rounding error of the loss."""
        scale = largest(value) + widest(log_policy) * (self.steps or 1)
        return 16 * jnp.finfo(value.dtype).eps * (self.totals.sum() * scale + penalty)

    def _evaluation(
        self, params: Array, loss: Array, gradient: Array, curvature: Scalar, log_policy: Array, inner: Any
    ) -> Evaluation:
        penalty, slope = jax.value_and_grad(self.penalty)(params)
        noise = self.noise(inner[0], log_policy, penalty)
        return Evaluation(loss + penalty, noise, gradient + slope, curvature, log_policy, inner)

    def with_fisher(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        inner = self.solve(params, inner[0])
        (log_policy, loss), (scores, gradient) = self.derivatives(params, inner[0])
        fisher = gram(scores, self.fisher_weights() * jnp.exp(log_policy)) + jnp.diag(self.prior_curvature(params))
        return self._evaluation(params, loss, gradient, fisher, log_policy, inner)

    def with_gradient(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        inner = self.solve(params, inner[0])
        loss_first = jax.value_and_grad(lambda p: self.outputs(p, inner[0], DIRECT_STATES)[::-1], has_aux=True)
        (loss, log_policy), gradient = loss_first(params)
        return self._evaluation(params, loss, gradient, None, log_policy, inner)
