import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_transitions

import jaxirl as ji
from jaxirl import baseline
from jaxirl.distances import epic, starc

seeds, discounts = st.integers(0, 10**6), st.floats(0, 0.99)


@given(seeds, discounts, st.sampled_from([1e-3, 1, 1e4]))
def test_shaping_and_positive_scaling_are_no_distance(seed, discount, scale):
    transitions, rng = random_transitions(seed), np.random.default_rng(seed)
    dynamics, reward, potential = ji.Dynamics.from_dense(transitions), rng.normal(size=(4, 2)), rng.normal(size=4)
    shaped = scale * (reward[..., None] + discount * potential - potential[:, None, None] + 3)
    assert epic(dynamics, reward, shaped, discount) == pytest.approx(0, abs=1e-7)
    for other in (shaped, (transitions * shaped).sum(-1)):
        assert starc(dynamics, reward, other, discount) == pytest.approx(0, abs=1e-7)
    assert (epic(dynamics, reward, -shaped, discount), starc(dynamics, reward, -shaped, discount)) == pytest.approx(
        (1, 2)
    )


@given(seeds, discounts)
def test_both_match_their_definitions(seed, discount):
    transitions, rewards = random_transitions(seed), np.random.default_rng(seed).normal(size=(2, 4, 2, 4))
    dynamics, canonical, advantages = ji.Dynamics.from_dense(transitions), [], []
    for reward in rewards:
        mean, expected = reward.mean((1, 2)), (transitions * reward).sum(-1)
        canonical.append((reward + discount * mean - mean[:, None, None] - discount * mean.mean()).ravel())
        value = baseline.evaluate(transitions, np.full((4, 2), 0.5), expected, discount)
        advantage = expected + discount * transitions @ value - value[:, None]
        advantages.append(advantage / np.linalg.norm(advantage))
    (first, both), (_, second) = np.cov(canonical, aweights=transitions.ravel())
    assert epic(dynamics, *rewards, discount) == pytest.approx(np.sqrt((1 - both / np.sqrt(first * second)) / 2))
    assert starc(dynamics, *rewards, discount) == pytest.approx(np.linalg.norm(advantages[0] - advantages[1]))
