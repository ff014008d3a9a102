"""(ACE) as a conic program for CVXPY with Clarabel: a rival for speed, and the tests' oracle."""

from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from jaxirl import baseline


def ace_problem(
    transitions: Any, start: Any, visits: Any, episodes: float, reward: Any = None, epsilon: float = 0.0
) -> Any:
    """Minimise over the explorer's occupancy, with the inner maximum replaced by its dual."""
    horizon, n_states, n_actions = visits.shape
    counts = np.maximum(visits, 1).ravel()
    widths = baseline.width(visits, clip=False).ravel()
    own = sparse.kron(sparse.eye(horizon * n_states), np.ones((n_actions, 1)))
    ahead = sparse.kron(sparse.eye(horizon, k=1), sparse.csr_array(transitions.reshape(-1, n_states)))
    flow, source = (own - ahead).tocsr(), np.concatenate([start, np.zeros((horizon - 1) * n_states)])
    occupancy, value = cp.Variable(len(counts), nonneg=True), cp.Variable(len(source))
    gain = cp.multiply(widths, cp.power(1 + cp.multiply(episodes / counts, occupancy), -0.5))
    objective = source @ value
    if reward is not None:
        multiplier = cp.Variable(nonneg=True)
        floor = start @ baseline.backward(transitions, reward, horizon)[0][0] - 10 * epsilon
        gain, objective = gain + multiplier * reward.ravel(), objective - multiplier * floor
    return cp.Problem(cp.Minimize(objective), [flow.T @ occupancy == source, flow @ value >= gain])


def ace_optimum(*instance: Any, **constraint: Any) -> float:
    return float(ace_problem(*instance, **constraint).solve(solver=cp.CLARABEL))
