"""MaxEnt-IRL in NumPy, with gradients derived by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from jaxirl.baseline.newton import fisher_scoring, newton_on_values
from jaxirl.baseline.planning import Floats, chain, discounted_sum, flat, greedy, pairs, soft_values
from jaxirl.shapes import ByFeature, Transitions

_BLAS = ThreadpoolController().select(user_api="blas")


def maxent(
    transitions: Transitions,
    counts: Floats,
    discount: float,
    features: ByFeature = None,
    prior: float | None = 10.0,
    method: str = "lbfgs",
) -> tuple[Floats, Floats, float]:
    """The weights, the policy and the log-posterior under a Gaussian prior. `counts` is `[S, A]`.

    `method` is "lbfgs" or "newton": Fisher scoring given features, and else Newton's method on the values.
    """
    if method not in ("lbfgs", "newton"):
        raise ValueError(f"unknown method {method!r}; choose from lbfgs, newton")
    units = np.ones(len(counts))
    if features is not None:
        columns, ends = features.reshape(-1, features.shape[-1]), flat(transitions).sum(1).min() < 1 - 1e-12
        units = np.abs(columns).max(0) if ends else np.ptp(columns, axis=0)
    units = np.where(units > 0, units, 1)
    scaled = None if features is None else features / units
    precision = 0.0 if prior is None else prior**-2.0
    # NumPy and SciPy each bring a BLAS, whose idle threads fight: small fits would take 15 times as long.
    with _BLAS.limit(limits=1 if len(counts) < 500 or sparse.issparse(transitions) else None):
        if method == "lbfgs":
            loss, weights, policy = _lbfgs(transitions, counts, discount, scaled, precision)
        elif scaled is None:
            loss, weights, policy, _ = newton_on_values(transitions, counts, discount, precision)
        else:
            loss, weights, policy, _ = fisher_scoring(transitions, counts, discount, scaled, precision)
    return weights / units, policy, -loss


def _lbfgs(
    transitions: Transitions, counts: Floats, discount: float, scaled: ByFeature, precision: float
) -> tuple[float, Floats, Floats]:
    # The log-likelihood is <counts, r> + <surplus, V>.
    surplus = discount * (flat(transitions).T @ counts.ravel()) - counts.sum(1)
    value, policy = np.zeros(len(counts)), counts

    def loss(weights: Floats) -> tuple[float, Floats]:
        nonlocal value, policy
        reward = weights if scaled is None else scaled @ weights
        value, policy = soft_values(transitions, reward, discount, guess=value)
        slope = counts + discounted_sum(chain(transitions, policy).T, discount, surplus)[:, None] * policy
        slope = slope if reward.ndim == 2 else slope.sum(1)
        slope = slope if scaled is None else np.tensordot(slope, scaled, slope.ndim)
        likelihood = (counts * pairs(reward)).sum() + surplus @ value
        return precision * weights @ weights / 2 - likelihood, precision * weights - slope

    start = np.zeros(len(counts) if scaled is None else scaled.shape[-1])
    weights = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 10_000}).x
    least = loss(weights)[0]  # also leaves the policy of these weights
    return least, weights, policy


def cross_validate(
    transitions: Transitions,
    folds: Sequence[Floats],
    discounts: Sequence[float],
    features: ByFeature = None,
    prior: float | None = 10.0,
    method: str = "lbfgs",
) -> Floats:
    """Each discount's held-out log-likelihood, given each fold's counts."""
    total = np.sum(folds, axis=0)

    def held_out(counts: Floats, discount: float) -> float:
        policy = maxent(transitions, total - counts, discount, features, prior, method)[1]
        return float(counts[counts > 0] @ np.log(policy[counts > 0]))

    return np.array([sum(held_out(counts, discount) for counts in folds) for discount in discounts])


def maxent_paper(
    transitions: Transitions,
    walks: Any,
    first_weights: Floats,
    features: ByFeature = None,
    steps: int = 200,
    rate: float = 0.01,
) -> tuple[Floats, Floats]:
    """Algorithm 2 on `walks[N, T]` of states, from each row of `first_weights`. Returns the reward and the policy."""
    (n_walks, horizon), (n_pairs, n_states) = walks.shape, flat(transitions).shape
    # Restarts are columns, so that each backup is one product. Actions come first, so that their maximum is quick.
    matrix = flat(transitions)[np.arange(n_pairs).reshape(n_states, -1).T.ravel()]
    backwards = matrix.T
    seen = np.bincount(walks.ravel(), minlength=n_states)[:, None] / n_walks
    start = np.bincount(walks[:, 0], minlength=n_states)[:, None] / n_walks

    def lookahead(rewards: Floats) -> Floats:
        q = (matrix @ rewards).reshape(-1, *rewards.shape)
        for _ in range(horizon):
            q = (matrix @ (rewards + q.max(0))).reshape(q.shape)
        return np.asarray(q)

    def gradient(rewards: Floats) -> Floats:
        q = lookahead(rewards)
        policy = np.exp(q - q.max(0))
        policy /= policy.sum(0)
        states, gap = start, np.broadcast_to(seen - start, rewards.shape)
        for _ in range(horizon - 1):
            states = backwards @ (states * policy).reshape(n_pairs, -1)
            gap = gap - states
        return gap if features is None else features.T @ gap

    weights = np.array(first_weights.T, order="C")
    for _ in range(steps):
        slope = gradient(weights if features is None else features @ weights)
        weights += rate * slope
    best = weights[:, np.abs(slope).sum(0).argmin()]
    reward = best if features is None else features @ best
    return reward, greedy(lookahead(reward[:, None])[..., 0].T, 1e-12)
