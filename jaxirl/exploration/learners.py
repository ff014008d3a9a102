"""The IRL step of an exploration strategy: from knowledge and an estimated model to a reward `[H, S, A]`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxirl.exploration.ace import normalised
from jaxirl.exploration.knowledge import Knowledge
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Problem
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import max_rows, sum_rows
from jaxirl.planning import backups, finite
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.shapes import ByFeature, flip

Learner = Callable[[Knowledge, Dynamics], Array]

_LEAD = 0.01  # of the expert's action over the others, where the reward is corrected
_STATE_PRIOR = 0.15  # small, because a state's weight counts at every later step
_ACTION_SCALE = 7.0  # times wider than that
_MOST_SURPRISE = 5.0  # in log-probability, so that a few answers outweigh any fitted reward
_OTHER_STEPS = 2.0  # in log-odds


def unit_range(reward: Array) -> Array:
    return (reward - reward.min()) / jnp.maximum(jnp.ptp(reward), jnp.finfo(reward.dtype).eps)


@dataclass(frozen=True)
class OccupancyMatching:
    """As published: a reward for each step and pair, moved by the gap between two occupancies."""

    steps: int = 100
    decay: float = 0.01

    def __call__(self, knowledge: Knowledge, model: Dynamics) -> Array:
        horizon, start = len(knowledge.expert_t), knowledge.start
        wanted = finite.forward(model, normalised(knowledge.expert_t, uniform_policy(model)), start, horizon)
        optimiser = optax.chain(optax.add_decayed_weights(self.decay), optax.sgd(1.0))

        def own_return(_: Array, q: Array) -> Array:
            return sum_rows(backups.soften(model, q).policy * q)

        def step(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            reward, memory = state
            _, q = finite.backward(model, reward, own_return, horizon)
            policy = jax.vmap(lambda q: backups.soften(model, q).policy)(q)
            updates, memory = optimiser.update(finite.forward(model, policy, start, horizon) - wanted, memory, reward)
            return optax.apply_updates(reward, updates), memory

        zeros = jnp.zeros_like(wanted)
        return flip(unit_range(lax.fori_loop(0, self.steps, step, (zeros, optimiser.init(zeros)))[0]))


def clone(knowledge: Knowledge, model: Dynamics) -> Array:
    """Reward 1 for the expert's commonest action at this step and state, or else in this state."""
    known = knowledge.expert_t.sum(1, keepdims=True) > 0
    counts = jnp.where(known, knowledge.expert_t, knowledge.expert_t.sum(0))
    return flip((counts == counts.max(1, keepdims=True)).astype(counts.dtype))


def evidence(knowledge: Knowledge) -> Array:
    """Log-odds for each action being the expert's, at a slip rate estimated from repeated answers."""
    counts = knowledge.expert_t
    asked = counts.sum(1)
    slips = ((asked - counts.max(1)).sum() + 0.1) / (jnp.maximum(asked - 1, 0).sum() + 10)
    odds = (1 - slips) / slips * max(counts.shape[1] - 1, 1)
    return counts * jnp.log(jnp.maximum(odds, 1.5))


def _state_plus_action(parameters: Any, features: ByFeature) -> Array:
    return parameters[0][:, None] + parameters[1] * _ACTION_SCALE


@dataclass(frozen=True)
class CorrectedMaxEnt:
    """A stationary MaxEnt reward, which generalises, corrected wherever the expert's answers outweigh it.

    The correction is Lemma 3's penalty on the other actions. As answers add up it makes the commonest
    one optimal, so the result is right even where no stationary reward fits. By default `method` gives
    a weight to each state and to each action.
    """

    method: MaxEnt | None = None

    def __call__(self, knowledge: Knowledge, model: Dynamics) -> Array:
        horizon, n_actions, n_states = knowledge.expert_t.shape
        additive = RewardFunction(_state_plus_action, (np.zeros(n_states), np.zeros(n_actions)))
        method = self.method or MaxEnt(prior=_STATE_PRIOR, reward=additive, deadline=True, tolerance=1e-2, max_steps=40)
        # Asking twice in one place says no more about the reward, only about the expert's slips.
        answers = normalised(knowledge.expert_t, jnp.zeros(()))
        prior = jax.tree.map(lambda x: jnp.asarray(x, answers.dtype), Prior.of(method.prior).penalty)
        fit: Any = method.fit(Problem(model, flip(answers), Timescale(1.0, horizon, DEADLINE, horizon), prior=prior))
        reward = jnp.broadcast_to(fit.reward.T, answers.shape)
        # What the expert did in a state at other steps counts for less than one answer at this step.
        elsewhere = normalised(answers.sum(0, keepdims=True), jnp.zeros(()))
        belief = jnp.maximum(flip(fit.log_policy), -_MOST_SURPRISE) + _OTHER_STEPS * elsewhere + evidence(knowledge)
        belief = model.restrict(belief)
        chosen = (belief == belief.max(1, keepdims=True)) | ~elsewhere.any(1, keepdims=True)

        def best_chosen(h: Array, q: Array) -> Array:
            return max_rows(jnp.where(chosen[h], model.restrict(q), -jnp.inf))

        value, q = finite.backward(model, reward, best_chosen, horizon)
        return flip(unit_range(reward - jnp.where(chosen, 0, jnp.maximum(q - value[:, None] + _LEAD, 0))))
