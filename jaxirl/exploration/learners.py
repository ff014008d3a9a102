"""The IRL step of an exploration strategy: from knowledge and an estimated model to a reward `[H, S, A]`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxirl.exploration.ace import normalised
from jaxirl.exploration.knowledge import Knowledge
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Fit, Problem
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction, linear_reward
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import max_rows, sum_rows
from jaxirl.planning import backups, finite
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.shapes import ByFeature, flip

_LEAD = 0.01  # of the expert's action over the others, where the reward is corrected
_STATE_PRIOR = 0.5  # small, because a state's weight counts at every later step
_FEATURE_PRIOR = 1.0
_ONCE = 6.0  # times wider, for what an ending earns, and for the cost of a step that makes endings worth seeking
_FITTED = 0.1  # in log-odds: the fit only decides between actions that the answers leave about level
_OTHER_STEPS = 2.0  # in log-odds
_SAME_BELIEF = 1e-4


class Learned(NamedTuple):
    """What a learner may return in place of a bare reward `[H, S, A]`."""

    reward: Array
    correction: Any = 0.0
    weights: Array | None = None  # for `reward_of`


Learner = Callable[[Knowledge, Dynamics], Array | Learned]


def ending_chance(dynamics: Dynamics) -> Array:
    """`[A, S]`, for stationary dynamics."""
    return 1 - dynamics.expect(dynamics.live(jnp.ones(dynamics.n_states, dynamics.table.dtype)))


def reward_of(weights: Array, features: Array | None, ending: Array) -> Array:
    """`[A, S]` or `[S]`. With no features, the weights are what each state earns, and what ending from it does."""
    return weights[0] + weights[1] * ending if features is None else linear_reward(features.T, weights)


def _seen_endings(knowledge: Knowledge) -> Array:
    """`[A, S]`: the share of each pair's samples that ended their episode."""
    counts, visits = knowledge.counts, knowledge.visits_t.sum(0)
    return (visits - 1 + ending_chance(counts.with_table(counts.table.sum(0)))) / jnp.maximum(visits, 1)


def unit_range(reward: Array, knowledge: Knowledge) -> Array:
    """Into [0, 1]; but where episodes end, a shift would pay for staying alive, so there only into [-1, 1]."""
    ends = knowledge.counts.can_end and (_seen_endings(knowledge).any() | (knowledge.counts.ended is not None))
    shifted = reward - jnp.where(ends, 0, reward.min())
    return shifted / jnp.maximum(jnp.abs(shifted).max(), jnp.finfo(reward.dtype).eps)


@dataclass(frozen=True)
class OccupancyMatching:
    """As published: a reward for each step and pair, moved by the gap between two occupancies."""

    steps: int = 100
    decay: float = 0.01

    def __call__(self, knowledge: Knowledge, model: Dynamics) -> Array:
        horizon, start = len(knowledge.expert_t), knowledge.start
        wanted = finite.forward(model, normalised(knowledge.expert_t, uniform_policy(model)), start, horizon)
        optimiser = optax.chain(optax.add_decayed_weights(self.decay), optax.sgd(1.0))

        def own_return(h: Array, q: Array) -> Array:
            return sum_rows(softened(h, q) * q)

        def softened(_: Array, q: Array, *__: Array) -> Array:
            return backups.soften(model, q).policy

        def step(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            reward, memory = state
            _, policy = finite.backward(model, reward, own_return, horizon, keep=softened)
            updates, memory = optimiser.update(finite.forward(model, policy, start, horizon) - wanted, memory, reward)
            return optax.apply_updates(reward, updates), memory

        zeros = jnp.zeros_like(wanted)
        return flip(unit_range(lax.fori_loop(0, self.steps, step, (zeros, optimiser.init(zeros)))[0], knowledge))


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


def _by_state(parameters: Any, ending: ByFeature) -> Array:
    return reward_of(_state_weights(parameters), None, ending.T).T


def _state_weights(parameters: Any) -> Array:
    states, endings, step = parameters
    return jnp.stack([states + _ONCE * step, _ONCE * endings])


@dataclass(frozen=True)
class CorrectedMaxEnt:
    """A stationary MaxEnt reward, which transfers; and apart from it, a correction where the answers outweigh it.

    The correction is Lemma 3's penalty on the other actions. As answers add up it makes the commonest one optimal, so
    the policy is right even where no stationary reward fits.
    """

    method: MaxEnt | None = None

    def _fitted(self, knowledge: Knowledge, model: Dynamics, answers: Array) -> Fit:
        horizon, _, n_states = answers.shape
        features, scale = knowledge.features, _STATE_PRIOR if knowledge.features is None else _FEATURE_PRIOR
        method = self.method or MaxEnt(prior=scale, deadline=True, tolerance=1e-2, max_steps=40)
        if endings := features is None and method.linear and model.can_end:
            function = RewardFunction(_by_state, (np.zeros(n_states), np.zeros(n_states), np.zeros(())))
            method, features = replace(method, reward=function), _seen_endings(knowledge).T
        prior = jax.tree.map(lambda x: jnp.asarray(x, answers.dtype), Prior.of(method.prior).penalty)
        fit: Any = method.fit(
            Problem(model, flip(answers), Timescale(1.0, horizon, DEADLINE, horizon), features, prior)
        )
        if endings:
            return replace(fit, weights=_state_weights(jnp.split(fit.weights, [n_states, 2 * n_states])))
        weights = jnp.stack([fit.weights, 0 * fit.weights]) if features is None else fit.weights
        return replace(fit, weights=weights if method.linear else None)

    def __call__(self, knowledge: Knowledge, model: Dynamics) -> Learned:
        # Asking twice in one place says no more about the reward, only about the expert's slips.
        answers = normalised(knowledge.expert_t, jnp.zeros(()))
        fit: Any = self._fitted(knowledge, model, answers)
        reward = jnp.broadcast_to(fit.reward.T, answers.shape)
        # What the expert did in a state at other steps counts for less than one answer at this step.
        elsewhere = normalised(knowledge.expert_t.sum(0, keepdims=True), jnp.zeros(()))
        belief = _FITTED * jnp.exp(flip(fit.log_policy)) + _OTHER_STEPS * elsewhere + evidence(knowledge)
        unanimous = answers.max(1, keepdims=True) == 1
        belief = model.restrict(jnp.where(unanimous, answers, belief))
        chosen = (belief >= belief.max(1, keepdims=True) - _SAME_BELIEF) | ~elsewhere.any(1, keepdims=True)

        def best_chosen(h: Array, q: Array) -> Array:
            return max_rows(jnp.where(chosen[h], model.restrict(q), -jnp.inf))

        value, q = finite.backward(model, reward, best_chosen, len(answers))
        correction = -jnp.where(chosen, 0, jnp.maximum(q - value[:, None] + _LEAD, 0))
        return Learned(flip(reward), flip(correction), fit.weights)
