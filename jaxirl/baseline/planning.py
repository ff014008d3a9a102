"""Planning in NumPy."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab, spsolve

from jaxirl.shapes import ByPair, Floats, Transitions

_DENSE_SOLVE_STATES = 256
_SPARSE_SOLVE_STATES = 1_000


def flat(transitions: Transitions) -> Any:
    """`[S * A, S]`."""
    return transitions if sparse.issparse(transitions) else np.reshape(transitions, (-1, np.shape(transitions)[-1]))


def ahead(transitions: Transitions, value: Floats) -> Floats:
    return np.reshape(flat(transitions) @ value, (len(value), -1))


def pairs(reward: ByPair) -> Floats:
    reward = np.asarray(reward, float)
    return reward[:, None] if reward.ndim == 1 else reward


def chain(transitions: Transitions, policy: Floats) -> Any:
    """The policy's `[S, S]` matrix."""
    n_states, n_actions = policy.shape
    if not sparse.issparse(transitions):
        return (policy[:, None] @ np.reshape(transitions, (n_states, n_actions, n_states)))[:, 0]
    bounds = np.arange(n_states + 1) * n_actions
    return sparse.csr_array((policy.ravel(), np.arange(policy.size), bounds)) @ transitions


def discounted_sum(matrix: Any, discount: float, rhs: Floats) -> Floats:
    """Solve `x = rhs + discount * matrix x`."""
    size = len(rhs)
    if not sparse.issparse(matrix) or size <= _DENSE_SOLVE_STATES:
        dense = matrix.toarray() if sparse.issparse(matrix) else matrix
        return np.asarray(np.linalg.solve(np.eye(size) - discount * dense, rhs), float)
    system = sparse.eye_array(size, format="csr") - discount * matrix
    scattered = np.abs(system.indices[system.indptr[:-1]] - np.arange(size)).max() > size / 2  # its factors fill in
    if size > _SPARSE_SOLVE_STATES or scattered:
        solution, failed = bicgstab(
            system, rhs, x0=np.linspace(0, 1, size) * np.abs(rhs).max(), rtol=1e-13, maxiter=2_000
        )
        if not failed:
            return np.asarray(solution)
    return np.asarray(spsolve(system.tocsc(), rhs))


def greedy(q: Floats, tolerance: float = 1e-8) -> Floats:
    best = q >= q.max(-1, keepdims=True) - tolerance
    return best / best.sum(-1, keepdims=True)


def softmax(q: Floats, temperature: float = 1.0) -> tuple[Floats, Floats]:
    """The soft maximum over actions, and the policy."""
    top = q.max(-1, keepdims=True)
    weights = np.exp((q - top) / temperature)
    total = weights.sum(-1, keepdims=True)
    return (top + temperature * np.log(total))[..., 0], weights / total


def evaluate(transitions: Transitions, policy: Floats, reward: ByPair, discount: float) -> Floats:
    return discounted_sum(chain(transitions, policy), discount, (policy * pairs(reward)).sum(1))


def modified_policy_iteration(
    transitions: Transitions, reward: ByPair, discount: float, tolerance: float = 1e-8, sweeps: int = 20
) -> tuple[Floats, Floats]:
    """Values within `tolerance`, by MacQueen's bounds, and the greedy policy."""
    matrix, reward = flat(transitions), pairs(reward)
    states, value = np.arange(len(reward)), np.zeros(len(reward))
    ends = (matrix @ np.ones(len(reward))).min() < 1 - 1e-12
    while True:
        q = reward + discount * ahead(matrix, value)
        action = q.argmax(1)
        change, value = q[states, action] - value, q[states, action]
        shift = 0 if ends else (change.max() + change.min()) / 2
        if discount * np.abs(change - shift).max() <= max(tolerance * (1 - discount), 1e-15 * np.abs(value).max()):
            value = value + discount / (1 - discount) * shift
            return value, greedy(reward + discount * ahead(matrix, value), tolerance)
        if sweeps:
            taken = discount * matrix[states * q.shape[1] + action]
            earned = np.broadcast_to(reward, q.shape)[states, action]
            for _ in range(sweeps):
                value = earned + taken @ value


def value_iteration(
    transitions: Transitions, reward: ByPair, discount: float, tolerance: float = 1e-8
) -> tuple[Floats, Floats]:
    return modified_policy_iteration(transitions, reward, discount, tolerance, sweeps=0)


def policy_iteration(transitions: Transitions, reward: ByPair, discount: float) -> tuple[Floats, Floats]:
    matrix, reward = flat(transitions), pairs(reward)
    states = np.arange(len(reward))
    q = reward + ahead(matrix, np.zeros(len(reward)))
    earned, action = q, q.argmax(1)
    while True:
        value = discounted_sum(matrix[states * q.shape[1] + action], discount, earned[states, action])
        q = reward + discount * ahead(matrix, value)
        better = q.max(1) > q[states, action] + 1e-13 * np.abs(value).max()
        if not better.any():
            return value, greedy(q)
        action = np.where(better, q.argmax(1), action)


def soft_values(
    transitions: Transitions,
    reward: ByPair,
    discount: float,
    temperature: float = 1.0,
    guess: Any = None,
    tolerance: float = 1e-8,
) -> tuple[Floats, Floats]:
    """Soft values and policy, by Newton's method."""
    value = np.zeros(len(reward)) if guess is None else guess
    while True:
        backed_up, policy = softmax(pairs(reward) + discount * ahead(transitions, value), temperature)
        if not np.abs(backed_up - value).max() > max(tolerance * (1 - discount), 1e-14 * np.abs(value).max()):
            return value, policy
        value = value + discounted_sum(chain(transitions, policy), discount, backed_up - value)


def at_step(array: Any, step: int, ndim: int) -> Any:
    return array[step] if array.ndim > ndim else array


def backward(
    transitions: Transitions,
    reward: ByPair,
    horizon: int,
    discount: float = 1.0,
    temperature: float | None = None,
    policy: ByPair = None,
) -> tuple[Floats, Floats]:
    """Values `[H, S]` and Q-values `[H, S, A]`: optimal, soft at a `temperature`, or of a `policy`."""
    reward = pairs(reward)
    value, values, qs = np.zeros(reward.shape[-2]), [], []
    for step in reversed(range(horizon)):
        q = at_step(reward, step, 2) + discount * ahead(at_step(transitions, step, 3), value)
        if policy is not None:
            value = (at_step(policy, step, 2) * q).sum(1)
        else:
            value = q.max(1) if temperature is None else softmax(q, temperature)[0]
        values.append(value)
        qs.append(q)
    return np.array(values[::-1]), np.array(qs[::-1])


def occupancy(
    transitions: Transitions, policy: Floats, start: Floats, discount: float = 1.0, horizon: int | None = None
) -> Floats:
    """Expected discounted visits: `[S, A]`, or `[H, S, A]`."""
    if horizon is None:
        return discounted_sum(chain(transitions, policy).T, discount, start)[:, None] * policy
    visits = np.empty((horizon, *policy.shape[-2:]))
    backwards = transitions.T if sparse.issparse(transitions) else None
    for step in range(horizon):
        visits[step] = start[:, None] * at_step(policy, step, 2)
        matrix = flat(at_step(transitions, step, 3)).T if backwards is None else backwards
        start = discount * (matrix @ visits[step].ravel())
    return visits


def wrong_states(policy: Floats, expert: Floats) -> float:
    return float(policy[expert == 0].sum())


def value_loss(transitions: Transitions, policy: Floats, reward: ByPair, discount: float) -> float:
    best, _ = policy_iteration(transitions, reward, discount)
    return float(np.abs(best - evaluate(transitions, policy, reward, discount)).max())
