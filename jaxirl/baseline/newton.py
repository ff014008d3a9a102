"""MaxEnt-IRL's second-order methods in NumPy: Fisher scoring on weights, and Newton's method on the values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from jaxirl.baseline.planning import Floats, ahead, chain, flat, soft_values, softmax
from jaxirl.shapes import Transitions

_TOLERANCE = 1e-7  # of the log-posterior
_MOST_EVALUATIONS = 10_000
_RIDGE = 1e4 * np.finfo(float).eps  # holds still the directions that the data do not identify
_DENSE_STATES = 256


class Point(NamedTuple):
    loss: float
    weights: Floats
    policy: Floats
    newton: Callable[[], tuple[Floats, Floats]]  # the gradient and the step, which a rejected point does not need


def _minimise(evaluate: Callable[[Floats], Point], params: Floats) -> Point:
    point, length = evaluate(params), 0.0
    for _ in range(_MOST_EVALUATIONS):
        if not length:
            gradient, step = point.newton()
            if gradient @ step <= _TOLERANCE:
                return point
            length = min(1, 10 * max(np.abs(params).max(), 1) / np.abs(step).max())
        trial, promised = evaluate(params - length * step), length * (gradient @ step)
        gain = point.loss - trial.loss
        if gain >= 1e-4 * promised - 1e-12 * abs(point.loss):
            params, point, length = params - length * step, trial, 0.0
        else:
            length *= np.clip(np.nan_to_num(promised / (2 * (promised - gain))), 0.1, 0.5)
    raise RuntimeError(f"Newton's method did not converge in {_MOST_EVALUATIONS} evaluations")


def _solve(matrix: Floats, rhs: Floats) -> Floats:
    diagonal = np.einsum("ii->i", matrix)
    diagonal += _RIDGE * (diagonal + diagonal.mean()) + 1e-32
    return np.asarray(linalg.cho_solve(linalg.cho_factor(matrix, check_finite=False), rhs, check_finite=False))


def fisher_scoring(
    transitions: Transitions, counts: Floats, discount: float, features: Floats, precision: float
) -> Point:
    """`features` is `[S, F]` or `[S, A, F]`."""
    n_states, n_features = len(counts), features.shape[-1]
    by_pair, totals = features.reshape(n_states, -1, n_features), counts.sum(1, keepdims=True)
    surplus = discount * (flat(transitions).T @ counts.ravel()) - totals[:, 0]
    guess = np.zeros(n_states)

    def evaluate(weights: Floats) -> Point:
        nonlocal guess
        reward = (features @ weights).reshape(n_states, -1)
        guess, policy = soft_values(transitions, reward, discount, guess=guess)

        def newton() -> tuple[Floats, Floats]:
            moves, earned = (
                chain(transitions, policy),
                features if features.ndim == 2 else (policy[:, None] @ features)[:, 0],
            )
            if sparse.issparse(moves) and n_states > _DENSE_STATES:
                slopes = splu((sparse.eye_array(n_states) - discount * moves).tocsc()).solve(earned)
            else:
                slopes = np.linalg.solve(
                    np.eye(n_states) - discount * (moves.toarray() if sparse.issparse(moves) else moves), earned
                )
            scores = (flat(transitions) @ (discount * slopes)).reshape(n_states, -1, n_features)
            scores += by_pair - slopes[:, None]
            scores = scores.reshape(-1, n_features)
            gradient = precision * weights - counts.ravel() @ scores
            scores *= np.sqrt(totals * policy).reshape(-1, 1)
            return gradient, _solve(scores.T @ scores + precision * np.eye(n_features), gradient)

        loss = precision * weights @ weights / 2 - (counts * reward).sum() - surplus @ guess
        return Point(loss, weights, policy, newton)

    return _minimise(evaluate, np.zeros(n_features))


def local_table(matrix: Any) -> tuple[Any, Floats]:
    """Each state's successors `[S, K]`, itself included, and the chances `[S, A, K]` of reaching them."""
    entries, (n_pairs, n_states) = matrix.tocoo(), matrix.shape
    state, states = entries.row.astype(np.int64) // (n_pairs // n_states), np.arange(n_states)
    links, link = np.unique(np.append(state * n_states + entries.col, states * (n_states + 1)), return_inverse=True)
    slot = np.arange(len(links)) - np.searchsorted(links, links // n_states * n_states)
    successors = np.repeat(states[:, None], slot.max() + 1, 1)
    successors[links // n_states, slot] = links % n_states
    table = np.zeros((n_pairs, successors.shape[1]))
    table[entries.row, slot[link[: entries.nnz]]] = entries.data
    return successors, table.reshape(n_states, -1, successors.shape[1])


def _normal_equations(
    transitions: Transitions, n_states: int
) -> tuple[Floats, Floats, Callable[[Floats, Floats], Floats]]:
    """The table `[S, A, K]`, the mask `[S, K]` of each state's own slot, and a solver of `rows' rows` in that form."""
    if not sparse.issparse(transitions):

        def dense(rows: Floats, rhs: Floats) -> Floats:
            rows = rows.reshape(-1, n_states)
            return _solve(rows.T @ rows, rhs)

        return np.reshape(transitions, (n_states, -1, n_states)), np.eye(n_states), dense
    successors, table = local_table(transitions)
    own = np.eye(table.shape[2])[(successors == np.arange(n_states)[:, None]).argmax(1)]
    below = successors[:, :, None] - successors[:, None]
    kept, depth = np.flatnonzero(below >= 0), below.max() + 1
    places = (successors[:, None] * depth + below).ravel()[kept]

    def banded(rows: Floats, rhs: Floats) -> Floats:
        blocks = rows.swapaxes(1, 2).copy() @ rows
        band = np.bincount(places, blocks.ravel()[kept], n_states * depth).reshape(n_states, depth).T
        band[0] += _RIDGE * (band[0] + band[0].mean()) + 1e-32
        return np.asarray(linalg.solveh_banded(band, rhs, overwrite_ab=True, lower=True, check_finite=False))

    return table, own, banded


def newton_on_values(transitions: Transitions, counts: Floats, discount: float, precision: float) -> Point:
    """One weight per state. Values V give the policy `softmax(discount P V)`, and the weights V less that maximum."""
    (n_states, n_actions), backwards, totals = counts.shape, flat(transitions).T, counts.sum(1)
    table, own, solve = _normal_equations(transitions, n_states)
    table = discount * table

    def evaluate(value: Floats) -> Point:
        q = discount * ahead(transitions, value)
        top, policy = softmax(q)
        weights = value - top

        def newton() -> tuple[Floats, Floats]:
            pull, mean = totals - precision * weights, policy[:, None] @ table
            gradient = precision * weights + discount * (backwards @ (pull[:, None] * policy - counts).ravel())
            spread = (table - mean) * np.sqrt(np.maximum(pull, 0)[:, None] * policy)[:, :, None]
            return gradient, solve(np.concatenate([spread, precision**0.5 * (own[:, None] - mean)], 1), gradient)

        return Point(precision * weights @ weights / 2 + totals @ top - (counts * q).sum(), weights, policy, newton)

    return _minimise(evaluate, np.full(n_states, np.log(n_actions) / (1 - discount) if discount < 1 else 0.0))
