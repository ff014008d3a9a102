"""MaxEnt's loss, with its gradient, its Fisher matrix and standard errors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.scipy.special import logit

from jaxirl.irl.descent import Evaluation, ridge, widest
from jaxirl.irl.method import Problem
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction, reward_model
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import cholesky, largest, matmul
from jaxirl.numerics.loops import iterate
from jaxirl.numerics.status import Status
from jaxirl.planning import backups, finite, soft
from jaxirl.planning.evaluation import DIRECT_STATES
from jaxirl.planning.timescale import DEADLINE
from jaxirl.shapes import Scalar, flip

_SHARED_FACTOR_STATES = 1_024  # up to here one LU factorisation, serving every parameter, is fastest
_TOP_DISCOUNT = 0.9999
_FLAT = Prior.of(None).penalty
_LONG_DISCOUNT = 0.999
_START_ATTEMPTS = 50
_DISCOUNT_PRECISION = 0.04  # a learned discount's logit has standard deviation 5 a priori


def score_bytes(dynamics: Dynamics, n_parameters: int, steps: int | None) -> int:
    return 8 * n_parameters * dynamics.n_actions * dynamics.n_states * (steps or 1)


def lu_bytes(dynamics: Dynamics, steps: int | None, every_score: bool) -> int:
    """The dense matrix that a discounted model factors, and its factors."""
    direct = dynamics.n_states <= (_SHARED_FACTOR_STATES if every_score else DIRECT_STATES)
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
        self.start = self.rewards.start if problem.initial is None else problem.initial * self.rewards.units
        if learn_discount:
            self.start = jnp.append(self.start, logit(jnp.clip(problem.discount / _TOP_DISCOUNT, 0.01, 0.999)))
        self.steps, self.deadline = self.timescale.steps, self.timescale.kind == DEADLINE
        self.decisions = self.by_policy(self.by_step())
        self.totals = self.decisions.sum(1, keepdims=True)

    def by_step(self) -> Array:
        return self.counts

    def by_policy(self, counts: Array) -> Array:
        return counts if self.deadline else counts.sum(0, keepdims=True)

    def misfit(self, reward: Array, q: Array, log_policy: Array, discount: Scalar) -> Array:
        return -(self.decisions * log_policy).sum()

    def fisher_weights(self, discount: Scalar) -> Array:
        return self.totals

    def split(self, params: Array) -> tuple[Array, Any]:
        if self.learn_discount:
            return params[:-1], _TOP_DISCOUNT * jax.nn.sigmoid(params[-1])
        return params, self.timescale.discount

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

    def outputs(self, params: Array, value: Array, direct_states: int) -> tuple[Array, Array]:
        """The log-policy and the data's part of the loss, differentiable at solved values."""
        dynamics, (weights, discount) = self.dynamics, self.split(params)
        reward = self.rewards.reward(weights)
        if self.steps is None:
            value = soft.differentiable(dynamics, reward, discount, 1.0, value, direct_states)
            q = backups.action_values(dynamics, reward, discount, value)[None]
        else:
            _, q = finite.best_values(dynamics, reward, self.steps, discount, self.timescale.horizon, 1.0)
            q = q if self.deadline else q[:1]
        log_policy = jax.vmap(lambda q: backups.soften(dynamics, q).log_policy)(q)
        return log_policy, self.misfit(reward, dynamics.live(q), log_policy, discount)

    def derivatives(self, params: Array, value: Array) -> tuple[Any, Any]:
        primal, linear = jax.linearize(lambda params: self.outputs(params, value, _SHARED_FACTOR_STATES), params)
        return primal, jax.vmap(linear)(jnp.eye(len(params), dtype=params.dtype))

    def penalty(self, params: Array) -> Array:
        total = -self.prior.log_density(self.split(params)[0])
        return total + self.learn_discount * _DISCOUNT_PRECISION * params[-1] ** 2 / 2

    def prior_curvature(self, params: Array) -> Array:
        diagonal = self.prior.curvature(self.split(params)[0])
        return jnp.append(diagonal, _DISCOUNT_PRECISION) if self.learn_discount else diagonal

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
        totals = self.fisher_weights(self.split(params)[1])
        fisher = gram(scores, totals * jnp.exp(log_policy)) + jnp.diag(self.prior_curvature(params))
        return self._evaluation(params, loss, gradient, fisher, log_policy, inner)

    def with_gradient(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        inner = self.solve(params, inner[0])
        loss_first = jax.value_and_grad(lambda p: self.outputs(p, inner[0], DIRECT_STATES)[::-1], has_aux=True)
        (loss, log_policy), gradient = loss_first(params)
        return self._evaluation(params, loss, gradient, None, log_policy, inner)

    def uncertainty(self, params: Array, value: Array) -> dict[str, Any]:
        (log_policy, _), (scores, _) = self.derivatives(params, value)
        policy = jnp.exp(log_policy)
        precision = gram(scores, self.decisions) + jnp.diag(self.prior_curvature(params))
        floor = ridge(precision)
        covariance = cho_solve((cholesky(precision + jnp.diag(floor)), True), jnp.eye(len(params), dtype=params.dtype))
        variance = jnp.diagonal(covariance)
        # Where the ridge alone holds a weight in place, neither the data nor the prior say anything.
        error = jnp.where(floor * variance < 1e-4, jnp.sqrt(variance), jnp.inf)
        rows = scores.reshape(len(params), -1)
        spread = (matmul(covariance, rows) * rows).sum(0).reshape(policy.shape)
        count = len(self.rewards.units)
        return {
            "weights_se": ("feature", error[:count] / self.rewards.units),
            "information_gain": ("state", jnp.log1p(jnp.maximum((policy * spread).sum(1).max(0), 0)) / 2),
            "_fisher": gram(scores, self.totals * policy)[:count, :count],
            "_units": self.rewards.units,
        }


class VisitLoss(Loss):
    """Its gradient is the model's discounted visits minus the log's.

    The second half of the tallies holds the decisions after which an episode was cut off. There the data take the
    model's continuation, so both sides weigh the same steps.
    """

    def by_step(self) -> Array:
        return sum(jnp.split(self.counts, 2), jnp.zeros(()))

    def _step_weights(self, discount: Scalar) -> Array:
        return jnp.cumprod(jnp.full(len(self.counts) // 2, discount).at[0].set(1))[:, None, None]

    def misfit(self, reward: Array, q: Array, log_policy: Array, discount: Scalar) -> Array:
        earned = self.by_step() * reward + jnp.split(self.counts, 2)[1] * (q - reward)
        return (self.by_step()[0] * backups.soft_max(self.dynamics, q[0], 1.0)).sum() - (
            self._step_weights(discount) * earned
        ).sum()

    def fisher_weights(self, discount: Scalar) -> Array:
        return self.by_policy(self._step_weights(discount) * self.by_step()).sum(1, keepdims=True)


class MeasureLoss(Loss):
    """The same for a given occupancy measure, which does not say at which steps its visits fall."""

    has_fisher = False

    def misfit(self, reward: Array, q: Array, log_policy: Array, discount: Scalar) -> Array:
        return matmul(self.problem.start, backups.soft_max(self.dynamics, q[0], 1.0)) - (self.counts * reward).sum()
