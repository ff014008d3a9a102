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

from jaxirl.irl.descent import Evaluation, ridge_share
from jaxirl.irl.maxent_loss import Loss
from jaxirl.irl.normal_equations import is_narrow, normal_solver
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import UNROLL_LIMIT, sum_rows
from jaxirl.planning import soft
from jaxirl.planning.backups import Softened, soften

NEWTON_STATES = 1_024  # with more, the dense factorisations cost more than L-BFGS's many steps


def suits(dynamics: Dynamics) -> bool:
    cheap = dynamics.n_states <= NEWTON_STATES or is_narrow(dynamics.storage)
    return dynamics.is_regular and cheap and dynamics.table.shape[-2] <= UNROLL_LIMIT


class ValueLoss:
    """`loss` as a function of the values. At a terminal state, whose value is 0, the parameter is the weight."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self.dynamics, self.discount = loss, loss.dynamics, loss.timescale.discount
        entropy = math.log(self.dynamics.n_actions)
        self.start = loss.start if self.dynamics.can_end else loss.start + entropy / (1 - self.discount)
        if loss.problem.initial is not None:
            plan = soft.soft_plan(self.dynamics, loss.start, self.discount, undiscounted=loss.undiscounted)
            self.start = jnp.where(jnp.isfinite(plan.value).all(), plan.value, 0)

    def weights_and_agent(self, params: Array) -> tuple[Array, Softened]:
        dynamics = self.dynamics
        agent = soften(dynamics, self.discount * dynamics.expect(dynamics.live(params)))
        return params - agent.value, agent

    def with_hessian(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        def total(params: Array) -> tuple[Array, Any]:
            weights, agent = self.weights_and_agent(params)
            return self.loss.penalty(weights) - (self.loss.decisions[0] * agent.log_policy).sum(), (weights, agent)

        (loss, (weights, (_, policy, log_policy))), gradient = jax.value_and_grad(total, has_aux=True)(params)
        table, own = self.dynamics.slots()
        mean = lax.optimization_barrier(self.discount * table.mix(policy).probs[0])
        # The soft maximum curves the likelihood and, through the weight, the prior. Only convex terms are kept.
        pull = jnp.maximum(self.loss.totals[0] - jax.grad(self.loss.penalty)(weights), 0)
        prior_row = (own - mean) * jnp.sqrt(self.loss.prior.curvature(weights))
        spread = (self.discount * table.probs - mean) * lax.optimization_barrier(jnp.sqrt(pull * policy))[:, None]
        rows = jnp.concatenate(lax.optimization_barrier([spread, prior_row[None]]))
        value = self.dynamics.live(params)
        noise = self.loss.noise(value, log_policy[None], loss)
        return Evaluation(loss, noise, gradient, rows, log_policy[None], (value, inner[1]))

    def newton_step(self, rows: Array, gradient: Array) -> Array:
        """The Hessian is `rows' rows`. It gets the ridge of `descent.ridge`."""
        share, tiny = ridge_share(rows.dtype), jnp.finfo(rows.dtype).eps ** 2
        mean_diagonal = sum_rows(sum_rows(rows**2)).mean()
        table = replace(self.dynamics.slots()[0], probs=rows)
        return normal_solver(table, share * mean_diagonal + tiny, 1 + share)(gradient)
