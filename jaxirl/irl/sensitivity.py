"""How a MaxEnt fit's policy responds to its parameters and to its dynamics: all that standard errors need."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxirl.irl.maxent_loss import SHARED_FACTOR_STATES, Loss

_BY_PARAMETER = ("parameter", "channel", "action", "state")


def sensitivity(loss: Loss, params: Array, value: Array) -> dict[str, Any]:
    """The parameters are the weights, in the prior's units, and then the discount, whether or not it was learned.

    `_scores` are the log-policy's derivatives. An error in a pair's transitions acts as one in its reward, of the
    size of the error in `_ahead`; `_responses` says how far that moves the likelihood's gradient.
    """
    weights, discount = loss.split(params)
    point, estimated = jnp.append(weights, discount), loss.problem.estimated
    steps = (loss.steps,) if loss.steps else ()
    unmoved = jnp.zeros((*steps, loss.dynamics.n_actions, loss.dynamics.n_states), point.dtype) if estimated else None

    def agent(point: Array, nudge: Array | None) -> tuple[Array, Array]:
        reward = loss.rewards.reward(point[:-1])
        return loss.agent(reward if nudge is None else reward + nudge, point[-1], value, SHARED_FACTOR_STATES)[::2]

    log_policy, linear, after = jax.linearize(agent, point, unmoved, has_aux=True)
    scores = jax.vmap(linear, (0, None))(jnp.eye(len(point), dtype=point.dtype), unmoved)
    policy = loss.dynamics.restrict(jnp.exp(log_policy), 0)
    outputs = {
        "_scores": (_BY_PARAMETER, scores),
        "_policy": (_BY_PARAMETER[1:], policy),
        "_units": loss.rewards.units,
        "_prior_precision": jnp.append(loss.prior.inverse_variance * jnp.ones_like(weights), 0),
    }
    if loss.learn_discount:
        outputs["_learned_discount"] = discount
    if estimated:
        backwards = jax.linear_transpose(lambda nudge: linear(0 * point, nudge), unmoved)
        (responses,) = jax.vmap(backwards)(loss.totals * policy * scores)
        outputs["_responses"] = (_BY_PARAMETER, responses.reshape(len(point), -1, *policy.shape[1:]))
        outputs["_ahead"] = (("channel", "state"), discount * after)
    return outputs
