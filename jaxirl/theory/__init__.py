"""The papers' lemmas and bounds as functions. They take and return NumPy arrays, with tables as `[S, A]`."""

from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxirl.errors import finite_array, require
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics
from jaxirl.planning import backups, finite, optimal
from jaxirl.shapes import ByPair, ByState, Floats, Numbers
from jaxirl.theory import feasible
from jaxirl.theory.bounds import (
    aceirl_samples,
    best_discount,
    discount_gap,
    reward_error_bound,
    sample_bound,
    seen_probability,
    value_loss_bound,
)

__all__ = [
    "aceirl_samples",
    "best_discount",
    "discount_gap",
    "error_propagation",
    "expert_estimate",
    "feasible_reward",
    "is_feasible",
    "policy_class_size",
    "reward_error_bound",
    "sample_bound",
    "seen_probability",
    "value_loss_bound",
]


def _in_float64(kernel: Any, *arguments: Any) -> Any:
    with jax.enable_x64(True):
        return np.asarray(kernel(*arguments))


def _table(name: str, dynamics: Dynamics, values: Any) -> Floats:
    array = finite_array(name, values)
    pairs = (dynamics.n_states, dynamics.n_actions)
    require(
        array.shape[-2:] == pairs, f"{name} must have shape {list(pairs)}, after any step axis, not {list(array.shape)}"
    )
    return array.swapaxes(-1, -2)


_estimate, _construct = jax.jit(feasible.expert_estimate), jax.jit(feasible.feasible_reward)


def expert_estimate(counts: ByPair) -> Floats:
    """Section 4.4: one-hot at each state's most frequent action; zeros if it has none, or several.

    >>> expert_estimate([[3, 1], [2, 2], [0, 0]]).tolist()
    [[1.0, 0.0], [0.0, 0.0], [0.0, 0.0]]
    """
    return _in_float64(_estimate, finite_array("counts", counts).T).T


def feasible_reward(
    dynamics: Dynamics, expert: ByPair, value: ByState, penalty: ByPair, discount: float = 1.0
) -> Floats:
    """The reward under which `expert` is optimal, with these values, and other actions lose `penalty`.

    Every such reward has this form: Lemma 4.3 for `value[S]`, and AceIRL's Lemma 3 for `value[H, S]`.
    """
    table, penalties = _table("expert", dynamics, expert), finite_array("penalty", penalty)
    require(penalties.min() >= 0, "penalty must be at least 0")
    penalties = penalties if penalties.ndim == 0 else _table("penalty", dynamics, penalties)
    return _in_float64(_construct, dynamics, table, finite_array("value", value), penalties, discount).swapaxes(-1, -2)


@jax.jit(static_argnames="horizon")
def _violation(dynamics: Dynamics, expert: ByPair, reward: ByPair, discount: Numbers, horizon: int | None) -> Any:
    if horizon:
        return feasible.violation(dynamics, expert, finite.best_values(dynamics, reward, horizon, discount)[1])
    value = optimal.optimal_plan(dynamics, reward, discount, tolerance=1e-10).value
    return feasible.violation(dynamics, expert, backups.action_values(dynamics, reward, discount, value))


def is_feasible(
    dynamics: Dynamics,
    expert: ByPair,
    reward: ByPair,
    *,
    discount: float = 1.0,
    horizon: int | None = None,
    tolerance: float = 1e-7,
) -> bool:
    """Whether every action that `expert` takes is optimal for `reward`. A row of zeros demands nothing."""
    require(horizon or 0 <= discount < 1, "give a discount below 1, or a horizon")
    mdp = MDP(dynamics, reward, reward_order="TSA")
    dynamics, array = mdp.dynamics, mdp.reward
    array = array if array.ndim == 1 else array.swapaxes(-1, -2)
    return bool(
        _in_float64(_violation, dynamics, _table("expert", dynamics, expert), array, discount, horizon) <= tolerance
    )


def error_propagation(
    dynamics: Dynamics, estimate: Dynamics, expert: ByPair, expert_estimate: ByPair, value: ByState, penalty: ByPair
) -> Floats:
    """AceIRL's Theorem 4: how far the feasible reward with `value[H, S] >= 0` and `penalty` moves, at each
    step and pair, when the dynamics and a deterministic expert are replaced by estimates.
    """
    values = finite_array("value", value)
    following = np.concatenate([values[1:], np.zeros_like(values[:1])])
    moved = (np.abs(dynamics.to_dense() - estimate.to_dense()) * following[:, None, None]).sum(-1)
    return np.asarray(penalty * np.abs(np.asarray(expert) - expert_estimate) + moved)


@jax.jit
def _best_actions(dynamics: Dynamics, rewards: Any, discounts: Numbers) -> Any:
    def action(reward: ByPair, discount: Numbers) -> Any:
        return optimal.optimal_plan(dynamics, reward, discount).policy.argmax(0).astype(np.int32)

    return lax.map(lambda discount: lax.map(lambda reward: action(reward, discount), rewards), discounts)


def policy_class_size(
    dynamics: Dynamics, discounts: Numbers, *, samples: int = 1_000, seed: int = 0
) -> NDArray[np.int64]:
    """Theorem 4.5, sampled: how many distinct optimal policies random rewards give at each discount.

    Every reward favours the same action in each state, as the theorem assumes, so discount 0 gives 1.
    The count is a lower bound on the size of the class, and cannot exceed `samples`.
    """
    grid = np.atleast_1d(finite_array("discounts", discounts))
    require(grid.min() >= 0 and grid.max() < 1, "the discounts must be at least 0 and below 1")
    rng = np.random.default_rng(seed)
    rewards = rng.random((samples, dynamics.n_actions, dynamics.n_states))
    favoured = (rng.random(dynamics.allowed.shape) + dynamics.allowed).argmax(1)
    rewards[:, favoured, np.arange(dynamics.n_states)] = rewards.max(1) + 0.01 + rng.random(rewards[:, 0].shape)
    return np.array(
        [len(np.unique(actions, axis=0)) for actions in _in_float64(_best_actions, dynamics, rewards, grid)]
    )
