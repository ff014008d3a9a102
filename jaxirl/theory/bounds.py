"""The papers' closed-form bounds, on NumPy arrays that broadcast.

The size of a policy class enters as its logarithm, because `A ** S` overflows.
"""

from typing import Any

import numpy as np

from jaxirl.errors import require
from jaxirl.shapes import ByPair, Floats, Numbers


def require_delta(delta: float) -> None:
    require(0 < delta < 1, f"delta must lie strictly between 0 and 1, not {delta}")


def discount_gap(discount: Numbers, true_discount: Numbers, r_max: float = 1.0) -> Floats:
    """Lemma B.1: the most that a policy's value changes between two discounts, for rewards in `[0, r_max]`.

    >>> float(discount_gap(0.5, 0.9).round(6))
    8.0
    """
    discount, true_discount = np.asarray(discount, float), np.asarray(true_discount, float)
    require((np.maximum(discount, true_discount) < 1).all(), "the bounds need discounts below 1")
    return np.abs(true_discount - discount) / ((1 - true_discount) * (1 - discount)) * r_max


def value_loss_bound(reward_error: Any, discount: Numbers, true_discount: Numbers, r_max: float = 1.0) -> Floats:
    """Theorem 4.6: the value loss from planning at `discount` with a reward that is off by `reward_error`."""
    return discount_gap(discount, true_discount, r_max) + 2 * np.asarray(reward_error) / (1 - np.asarray(discount))


def reward_error_bound(expert: ByPair, estimate: Any, true_discount: float, r_max: float = 1.0) -> Floats:
    """Theorem 4.4: how far, at each pair, the nearest reward that is feasible for `estimate` can be."""
    return r_max / (1 - true_discount) * ((np.asarray(expert) == 0) & (np.asarray(estimate) > 0))


def seen_probability(n_states: int, samples: Numbers) -> Floats:
    """Section 4.4: the chance that `samples` uniform draws include a given state."""
    return np.asarray(1 - (1 - 1 / n_states) ** np.asarray(samples, float))


def sample_bound(
    discount: Numbers,
    true_discount: float,
    *,
    samples: Numbers,
    n_states: int,
    log_policies: Any,
    delta: float = 0.1,
    r_max: float = 1.0,
) -> tuple[Floats, Floats]:
    """Theorem 4.1's two terms: the loss from estimating the reward, and that from the wrong discount."""
    require_delta(delta)
    require(np.all(np.asarray(samples) > 0), "samples must be positive")
    gap = discount_gap(discount, true_discount, r_max)
    threshold = (
        r_max
        / (1 - np.asarray(discount))
        * np.sqrt((np.log(n_states / delta) + log_policies) / (2 * np.asarray(samples)))
    )
    return 2 * threshold / (1 - np.asarray(discount)), gap


def best_discount(discounts: Numbers, true_discount: float, **problem: Any) -> float:
    """The discount, among those given, that minimises `sample_bound`, whose keywords it takes."""
    return float(np.asarray(discounts)[np.argmin(sum(sample_bound(discounts, true_discount, **problem)))])


def _least_count(factor: float, log_scale: float) -> float:
    """The n at which `n = factor * log(log_scale * n^2)`, from above which the inequality holds."""
    count = max(factor, 1.0)
    for _ in range(100):
        count = max(factor * np.log(log_scale * count**2), 1.0)
    return float(np.ceil(count))


def aceirl_samples(
    epsilon: float,
    *,
    n_states: int,
    n_actions: int,
    horizon: int,
    delta: float = 0.1,
    r_max: float = 1.0,
    generative: bool = False,
    advantage_gap: float | None = None,
    last_epsilon: float | None = None,
) -> float:
    """How many samples guarantee accuracy `epsilon`: AceIRL's Theorem 5, or C.15 with a generative model.

    With the smallest `advantage_gap` and the accuracy of the round before the last, the problem-dependent
    term of Theorem 5 applies too. The paper states that term only up to constants, so it is given here
    as its ratio to the first term.
    """
    require_delta(delta)
    require(epsilon > 0, f"epsilon must be positive, not {epsilon}")
    cells, scale = n_states * n_actions * horizon, horizon**4 * r_max**2 / epsilon**2
    if generative:
        return cells * _least_count(32 * scale, 24 * cells / delta)
    samples = horizon * _least_count(128 * scale * n_states * n_actions, 12 * cells / delta)
    if advantage_gap is None or last_epsilon is None:
        return samples
    return samples * min(1, last_epsilon**2 / (horizon * advantage_gap**2))
