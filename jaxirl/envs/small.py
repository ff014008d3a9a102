"""The six finite-horizon environments of the AceIRL paper (Appendix D.1)."""

from typing import Any

import numpy as np

from jaxirl.errors import require
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByPair, ByState, HostArray


def _mdp(transitions: HostArray, reward: ByPair, start: ByState, horizon: int, **extra: Any) -> MDP:
    return MDP(Dynamics.from_dense(transitions), reward, start / np.sum(start), horizon=horizon, **extra)


def double_chain(rng: np.random.Generator, *, length: int = 31, horizon: int = 20) -> MDP:
    """Start in the middle, with reward at the right end. One move in ten goes the other way."""
    require(length >= 2, f"a chain's length must be at least 2, not {length}")
    at, states = np.eye(length), np.arange(length)
    left, right = at[np.maximum(states - 1, 0)], at[np.minimum(states + 1, length - 1)]
    transitions = np.stack([0.9 * left + 0.1 * right, 0.1 * left + 0.9 * right], axis=1)
    return _mdp(transitions, at[-1], at[(length - 1) // 2], horizon)


def four_paths(rng: np.random.Generator, *, described: bool, horizon: int = 20) -> MDP:
    """Four paths of ten cells from a centre: as the paper's table was measured, or as its text has it."""
    failure, goal = rng.uniform(0, 0.3, 4), rng.integers(4)
    at = np.eye(41)
    transitions = np.repeat(at[:, None], 4, axis=1)
    paths = 1 + np.arange(40).reshape(4, 10)
    for path, cells in enumerate(paths):
        p, opposite = failure[path], (path + 2) % 4
        if described:
            outward, inward = at[[*cells[1:], cells[-1]]], at[[0, *cells[:-1]]]
            transitions[0, path] = (1 - p) * at[cells[0]] + p * at[paths[opposite, 0]]
            transitions[cells, opposite] = (1 - failure[opposite]) * inward + failure[opposite] * outward
        else:
            outward, inward = at[[*cells[1:9], *cells[8:]]], at[[cells[0], *cells[:-1]]]
            transitions[0, path] = p * at[cells[0]] + (1 - p) * at[0]
        transitions[cells, path] = (1 - p) * outward + p * inward
    return _mdp(transitions, at[paths[goal, 9 if described else 8]], at[0], horizon)


def chain(rng: np.random.Generator, *, horizon: int = 10) -> MDP:
    """Five states and a trap, which only the last of ten actions tends to avoid."""
    at = np.eye(6)
    onward = np.array([0.3] * 9 + [0.7])[:, None]
    escape = np.array([0.01] * 9 + [0.05])[:, None]
    rows = [onward * at[min(state + 1, 4)] + (1 - onward) * at[5] for state in range(5)]
    return _mdp(np.stack([*rows, escape * at[0] + (1 - escape) * at[5]]), 1 - at[5], np.ones(6), horizon)


def obstacle_grid(rng: np.random.Generator, *, horizon: int = 10) -> MDP:
    """A 3 x 3 grid whose centre tends to hold back a move to the absorbing goal on its right."""
    at, centre, goal, right = np.eye(9), 4, 5, 2
    row, column = np.divmod(np.arange(9), 3)
    moves = [(0, -1), (-1, 0), (0, 1), (1, 0)]
    moved = np.stack([at[np.clip(row + i, 0, 2) * 3 + np.clip(column + j, 0, 2)] for i, j in moves], axis=1)
    succeeded = moved.copy()
    succeeded[centre, right] = 0.8 * at[centre] + 0.2 * at[goal]
    transitions = 0.7 * succeeded + 0.3 * moved.mean(1, keepdims=True)
    transitions[goal] = at[goal]
    return _mdp(transitions, at[goal], 1 - at[goal], horizon, grid=(3, 3))


def random_mdp(rng: np.random.Generator, *, states: int = 9, actions: int = 4, horizon: int = 10) -> MDP:
    """Uniform draws, normalised, anew for each step."""
    transitions = rng.random((horizon, states, actions, states))
    reward = rng.random((horizon, states, actions))
    return _mdp(
        transitions / transitions.sum(-1, keepdims=True), reward, rng.random(states), horizon, reward_order="TSA"
    )
