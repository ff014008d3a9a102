"""How far one reward is from another, and a policy from the best. NumPy in and out, with tables as `[S, A]`.

A reward here is `[S]`, `[S, A]` or `[S, A, S']`.
"""

from typing import Any

import jax
import numpy as np

from jaxirl import kernels
from jaxirl.errors import finite_array, require
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByPair, ByState, Floats

__all__ = ["epic", "expected_value_difference", "starc"]


def _full(dynamics: Dynamics, reward: ByPair) -> Floats:
    """A view with three axes, of which the last two may have one entry."""
    array, shape = finite_array("reward", reward), (*dynamics.allowed.shape, dynamics.n_states)
    require(
        array.ndim and array.shape == shape[: array.ndim],
        f"a reward must be [S], [S, A] or [S, A, S'] of {list(shape)}",
    )
    return array.reshape(array.shape + (1,) * (3 - array.ndim))


def _moves(dynamics: Dynamics, reward: Floats) -> tuple[Any, Floats]:
    """The transitions, and what each earns."""
    moves = dynamics.to_sparse().tocoo()
    full = np.broadcast_to(reward, (*dynamics.allowed.shape, dynamics.n_states))
    return moves, full[*np.divmod(moves.row, dynamics.n_actions), moves.col]


def _expected(dynamics: Dynamics, reward: ByPair) -> Floats:
    full, pairs = _full(dynamics, reward), dynamics.allowed.shape
    if full.shape[2] == 1:
        return np.broadcast_to(full[..., 0], pairs)
    moves, earned = _moves(dynamics, full)
    return np.bincount(moves.row, moves.data * earned, moves.shape[0]).reshape(pairs).astype(float)


def _unit(canonical: Floats, reward: Floats) -> Floats:
    """A reward that is all shaping has no direction, and stays 0."""
    size = np.linalg.norm(canonical)
    return canonical / size if size > 1e-11 * np.abs(reward).max() * np.sqrt(canonical.size) else 0 * canonical


def epic(dynamics: Dynamics, reward: ByPair, other: ByPair, discount: float) -> float:
    """The EPIC distance (Gleave et al. 2021), from 0 to 1, with uniform states and actions and their true successors.

    It is 0 under positive scaling and under shaping by `discount * potential[s'] - potential[s]`. It does not know
    that only the mean over next states matters; `starc` does.
    """

    def standardised(reward: Floats) -> Floats:
        (moves, earned), mean = _moves(dynamics, reward), reward.mean((1, 2))
        shaped = earned + discount * mean[moves.col] - mean[moves.row // dynamics.n_actions]
        return _unit((shaped - np.average(shaped, weights=moves.data)) * np.sqrt(moves.data), reward)

    return float(np.linalg.norm(standardised(_full(dynamics, reward)) - standardised(_full(dynamics, other))) / 2)


def starc(dynamics: Dynamics, reward: ByPair, other: ByPair, discount: float) -> float:
    """A STARC distance (Skalse et al. 2024), from 0 to 2: between the uniform policy's advantages, at unit L2 norm.

    It is 0 exactly where the two rewards put all policies in the same order, from every start.
    """
    require(0 <= discount < 1, "starc needs a discount below 1")
    allowed = dynamics.allowed

    def standardised(reward: Floats) -> Floats:
        with jax.enable_x64(True):
            value = kernels.evaluate(dynamics, allowed / allowed.sum(1, keepdims=True), reward, discount)
            advantage = np.asarray(kernels.action_values(dynamics, reward, discount, value) - value[:, None])
        return _unit(advantage[allowed & ~dynamics.terminal[:, None]], reward / (1 - discount))

    return float(np.linalg.norm(standardised(_expected(dynamics, reward)) - standardised(_expected(dynamics, other))))


def expected_value_difference(
    dynamics: Dynamics, policy: ByPair, reward: ByPair, discount: float, start: ByState = None
) -> float:
    """What `policy` loses against the best under the true `reward`, from `start`: by default every state alike."""
    reward = _expected(dynamics, reward)
    with jax.enable_x64(True):
        best = kernels.optimal_values(dynamics, reward, discount).value
        loss = np.asarray(best - kernels.evaluate(dynamics, finite_array("policy", policy), reward, discount))
    return float(np.average(loss, weights=1.0 * ~dynamics.terminal if start is None else start))
