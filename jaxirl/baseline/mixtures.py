"""Hidden types in NumPy, by the same accelerated EM, with features and a known discount."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import log_softmax, logsumexp

from jaxirl.baseline.planning import Floats, chain, flat, soft_values
from jaxirl.shapes import HostArray, Transitions


def _mixed(counts: sparse.csr_array, log_policy: Floats, mixing: Floats) -> tuple[float, Floats, Floats]:
    joint = counts @ log_policy.T + np.log(mixing[0])
    totals = logsumexp(joint, 1, keepdims=True)
    membership = np.exp(joint - totals)
    return totals.sum(), (counts.T @ membership).T, membership.sum(0)[None]


def _chained(pairs: HostArray, log_policy: Floats, mixing: Floats) -> tuple[float, Floats, Floats]:
    """Forward and backward, over all episodes at once. `pairs[steps, episodes]` is -1 past an episode's end."""
    emitted = np.pad(np.exp(log_policy.T), ((0, 1), (0, 0)), constant_values=1)[pairs]
    forward, totals, backward = np.empty_like(emitted), np.empty(pairs.shape), np.ones_like(emitted)
    for step in range(len(pairs)):
        joint = emitted[step] * (forward[step - 1] @ mixing[1:] if step else mixing[0])
        totals[step] = joint.sum(1)
        forward[step] = joint / totals[step, :, None]
    emitted /= totals[..., None]
    for step in range(len(pairs) - 1, 0, -1):
        backward[step - 1] = (emitted[step] * backward[step]) @ mixing[1:].T
    membership, live, types = forward * backward, pairs >= 0, len(log_policy)
    moves = (
        forward[:-1].reshape(-1, types).T @ (emitted * backward * live[..., None])[1:].reshape(-1, types) * mixing[1:]
    )
    counts = [np.bincount(pairs[live], share, log_policy.shape[1]) for share in membership[live].T]
    return np.log(totals).sum(), np.array(counts), np.vstack([membership[0].sum(0), moves])


def hidden_types(
    transitions: Transitions,
    features: Floats,
    episodes: list[HostArray],
    discount: float,
    start: Floats,
    switching: bool = False,
) -> tuple[Floats, Floats, float]:
    """The weights, the mixing and the log-likelihood, from `start[types, F]`, under jaxirl's default priors.

    An episode lists its `state * A + action`. `features` is `[S, A, F]`, and nothing ends.
    """
    (n_states, n_actions, size), types, lengths = features.shape, len(start), np.array(list(map(len, episodes)))
    units = np.ptp(features, axis=(0, 1))
    scaled, guesses = features / units, np.zeros((types, n_states))
    evidence: Any = sparse.csr_array(
        (np.ones(lengths.sum()), (np.arange(len(lengths)).repeat(lengths), np.concatenate(episodes))),
        (len(lengths), n_states * n_actions),
    )
    if switching:
        evidence = np.full((lengths.max(), len(lengths)), -1)
        evidence.T[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(episodes)

    def evaluate(params: Floats) -> tuple[float, float, Floats, Any]:
        weights, log_mixing = (
            params[: start.size].reshape(start.shape),
            log_softmax(params[start.size :].reshape(-1, types), 1),
        )
        policies, scores = [], []
        for at, own in enumerate(weights):
            guesses[at], policy = soft_values(transitions, scaled @ own, discount, guess=guesses[at])
            moves = chain(transitions, policy)
            system = np.eye(n_states) - discount * (moves.toarray() if sparse.issparse(moves) else moves)
            slopes = np.linalg.solve(system, (policy[:, None] @ scaled)[:, 0])
            policies.append(policy.ravel())
            scores.append((scaled - slopes[:, None]).reshape(-1, size) + discount * (flat(transitions) @ slopes))
        likelihood, counts, mixed = (_chained if switching else _mixed)(evidence, np.log(policies), np.exp(log_mixing))
        mixed, curvature = mixed + 1, np.zeros((len(params),) * 2)
        expected = mixed.sum(1, keepdims=True) * np.exp(log_mixing)
        for at, (policy, score) in enumerate(zip(policies, scores, strict=True)):
            visits = counts[at].reshape(n_states, -1).sum(1).repeat(n_actions)
            curvature[at * size : (at + 1) * size, at * size : (at + 1) * size] = score.T * (visits * policy) @ score
        curvature += np.diag(np.append(np.full(start.size, 0.01), np.maximum(expected, mixed)))
        gradient = np.append((counts[:, None] @ scores)[:, 0] - 0.01 * weights, mixed - expected)
        return (
            likelihood - 0.005 * (weights**2).sum() + log_mixing.sum(),
            likelihood,
            gradient,
            np.linalg.inv(curvature),
        )

    params = np.append(start * units, np.vstack([np.zeros(types), 2 * np.eye(types)])[: 1 + types * switching])
    (objective, likelihood, gradient, plain), extra = evaluate(params), np.zeros((len(params),) * 2)
    while gradient @ (step := (plain + extra) @ gradient) > 1e-5:
        step *= min(1, 10 * max(np.abs(params).max(), 1) / np.abs(step).max())
        while not (trial := evaluate(params + step))[0] >= objective + 1e-4 * gradient @ step - 1e-12 * abs(objective):
            step /= 3
        turned, params = gradient - trial[2], params + step
        objective, likelihood, gradient, plain = trial
        guessed, bend = (plain + extra) @ turned, step @ turned
        extra += (
            (1 + turned @ guessed / bend) * np.outer(step, step) - np.outer(step, guessed) - np.outer(guessed, step)
        ) / bend
        if not (bend > 0 and gradient @ extra @ gradient >= -gradient @ plain @ gradient / 2):
            extra[:] = 0
    return (
        params[: start.size].reshape(start.shape) / units,
        np.exp(log_softmax(params[start.size :].reshape(-1, types), 1)),
        likelihood,
    )
