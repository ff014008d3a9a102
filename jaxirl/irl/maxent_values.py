"""MaxEnt with one weight per state, solved for the soft values in place of the weights.

Given values V, the policy is `softmax(discount * P V)` and the reward is `V` less that soft maximum. So no
inner problem is left to solve, and the Hessian is as sparse as the dynamics.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.irl.descent import Evaluation, ridge, ridge_share
from jaxirl.irl.maxent_loss import Loss, gram
from jaxirl.irl.normal_equations import is_narrow, normal_solver
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import cholesky, cholesky_solve, matmul
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows
from jaxirl.planning import soft

NEWTON_STATES = 1_024  # with more, the dense factorisations cost more than L-BFGS's many steps


def suits(dynamics: Dynamics) -> bool:
    cheap = dynamics.n_states <= NEWTON_STATES or is_narrow(dynamics.storage)
    return dynamics.is_regular and cheap and dynamics.table.shape[-2] <= UNROLL_LIMIT


class ValueLoss:
    """`loss` as a function of the weights of any features, and then the values."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self.dynamics, self.discount = loss, loss.dynamics, loss.timescale.discount
        self.slots, entropy = loss.state_slots, math.log(self.dynamics.n_actions)
        value = 0 if self.dynamics.can_end else entropy / (1 - self.discount)
        if loss.problem.initial is not None:
            reward = loss.rewards.reward(loss.start)
            plan = soft.soft_plan(self.dynamics, reward, self.discount, undiscounted=loss.undiscounted)
            value = jnp.where(jnp.isfinite(plan.value).all(), plan.value, 0)
        self.start = loss.start.at[self.slots].set(value)

    def with_hessian(self, point: Array, inner: tuple[Array, Array]) -> Evaluation:
        def total(point: Array) -> tuple[Array, Any]:
            params, agent = self.loss.from_values(point)
            return self.loss.penalty(params) - (self.loss.decisions[0] * agent.log_policy).sum(), (params, agent)

        (loss, (params, (_, policy, log_policy))), gradient = jax.value_and_grad(total, has_aux=True)(point)
        (table, own), curvature = self.dynamics.slots(), self.loss.prior.curvature(params)
        mean = lax.optimization_barrier(self.discount * table.mix(policy).probs[0])
        # The soft maximum curves the likelihood and, through the weight, the prior. Only convex terms are kept.
        pull = jnp.maximum(self.loss.totals[0] - jax.grad(self.loss.penalty)(params)[self.slots], 0)
        of_choice, of_weight = lax.optimization_barrier(jnp.sqrt(pull * policy)), jnp.sqrt(curvature[self.slots])
        spread, prior_row = (self.discount * table.probs - mean) * of_choice[:, None], (own - mean) * of_weight
        rows, border = jnp.concatenate(lax.optimization_barrier([spread, prior_row[None]])), None
        if (features := self.loss.rewards.features) is not None:
            features = self.dynamics.live(features)
            usual = features[:, None] if features.ndim == 2 else (features * policy).sum(1, keepdims=True)
            by_action = [(features - usual) * of_choice] if features.ndim == 3 else []
            border = jnp.concatenate([*by_action, -usual * of_weight], 1), curvature[: self.slots.start]
        value = self.dynamics.live(point[self.slots])
        noise = self.loss.noise(value, log_policy[None], loss)
        return Evaluation(loss, noise, gradient, (rows, border), log_policy[None], (value, inner[1]))

    def newton_step(self, curvature: tuple[Array, Any], gradient: Array) -> Array:
        """The values' Hessian is `rows' rows`, with `descent.ridge`. Features add columns to the last rows."""
        rows, border = curvature
        share, tiny = ridge_share(rows.dtype), jnp.finfo(rows.dtype).eps ** 2
        mean_diagonal = sum_rows(sum_rows(rows**2)).mean()
        table = replace(self.dynamics.slots()[0], probs=rows)
        solve = normal_solver(table, share * mean_diagonal + tiny, 1 + share)
        if border is None:
            return solve(gradient)
        (columns, diagonal), size = border, self.slots.start
        across = jax.vmap(replace(table, probs=rows[-columns.shape[1] :]).push)(columns)
        solved = jax.vmap(solve)(jnp.concatenate([across, gradient[None, size:]]))
        corner = gram(columns, jnp.ones((), rows.dtype)) + jnp.diag(diagonal)
        schur = corner + jnp.diag(ridge(corner)) - matmul(across, solved[:-1].T)
        step = cholesky_solve(cholesky(schur), gradient[:size] - matmul(across, solved[-1]))
        return jnp.concatenate([step, solved[-1] - matmul(step, solved[:-1])])
