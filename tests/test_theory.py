import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_transitions

import jaxirl as ji
from jaxirl import baseline, theory

seeds, discounts = st.integers(0, 10**6), st.floats(0, 0.99)


@given(seeds, discounts, discounts, st.floats(0, 0.5))
def test_the_value_loss_is_within_theorem_4_6(seed, first, second, noise):
    discount, true_discount = sorted((first, second))
    transitions, rng = random_transitions(seed), np.random.default_rng(seed)
    reward = rng.random((4, 2))
    learned = np.clip(reward + noise * rng.normal(size=(4, 2)), 0, 1)
    loss = baseline.value_loss(
        transitions, baseline.policy_iteration(transitions, learned, discount)[1], reward, true_discount
    )
    assert loss <= theory.value_loss_bound(np.abs(reward - learned).max(), discount, true_discount) + 1e-6


@given(seeds, discounts, discounts)
def test_lemma_b_1_holds_and_is_tight(seed, first, second):
    low, high = sorted((first, second))
    transitions, rng = random_transitions(seed), np.random.default_rng(seed)
    policy, reward = rng.dirichlet([1, 1], 4), rng.random(4)

    def gain(reward):
        return baseline.evaluate(transitions, policy, reward, high) - baseline.evaluate(
            transitions, policy, reward, low
        )

    assert -1e-9 <= gain(reward).min() <= gain(reward).max() <= theory.discount_gap(low, high) + 1e-9
    np.testing.assert_allclose(gain(np.ones(4)), theory.discount_gap(low, high), atol=1e-9)


@given(seeds, discounts)
def test_the_feasible_set_and_theorem_4_4(seed, discount):
    transitions, rng = random_transitions(seed), np.random.default_rng(seed)
    dynamics, expert, value = (
        ji.Dynamics.from_dense(transitions),
        np.eye(2)[rng.integers(2, size=4)],
        rng.normal(size=4),
    )
    penalty = 0.1 + 0.9 * rng.random((4, 2))
    reward = theory.feasible_reward(dynamics, expert, value, penalty, discount)
    solved, policy = baseline.policy_iteration(transitions, reward, discount)
    np.testing.assert_allclose(solved, value, atol=1e-9)
    np.testing.assert_array_equal(policy, expert)
    assert theory.is_feasible(dynamics, expert, reward, discount=discount)
    assert not theory.is_feasible(dynamics, 1 - expert, reward, discount=discount)
    estimate = np.eye(2)[rng.integers(2, size=4)]
    nearest = theory.feasible_reward(dynamics, estimate, value, penalty * (expert == 0), discount)
    assert (np.abs(reward - nearest) <= theory.reward_error_bound(expert, estimate, discount) + 1e-12).all()


@given(seeds)
def test_the_finite_horizon_feasible_set_and_error_propagation(seed):
    rng = np.random.default_rng(seed)
    models = [ji.Dynamics.from_dense(random_transitions(seed + k, steps=(3,))) for k in (0, 1)]
    experts, value, penalty = (
        np.eye(2)[rng.integers(2, size=(2, 3, 4))],
        rng.random((3, 4)),
        0.1 + rng.random((3, 4, 2)),
    )
    rewards = [theory.feasible_reward(*pair, value, penalty) for pair in zip(models, experts, strict=True)]
    np.testing.assert_allclose(baseline.backward(models[0].to_dense(), rewards[0], 3)[0], value)
    assert theory.is_feasible(models[0], experts[0], rewards[0], horizon=3)
    assert not theory.is_feasible(models[0], 1 - experts[0], rewards[0], horizon=3)
    assert (
        np.abs(rewards[0] - rewards[1]) <= theory.error_propagation(*models, *experts, value, penalty) + 1e-12
    ).all()


def test_the_bound_prefers_longer_horizons_as_data_grow():
    grid, problem = np.linspace(0, 0.99, 100), {"n_states": 100, "log_policies": 5.0}
    estimation, gap = theory.sample_bound(0.5, 0.9, samples=50, **problem)
    assert (estimation, gap) == pytest.approx((8 * np.sqrt((np.log(1_000) + 5) / 100), 8))
    best = [theory.best_discount(grid, 0.99, samples=samples, **problem) for samples in (10, 10**3, 10**7)]
    assert best[0] < best[1] < best[2] == 0.99


def test_the_policy_class_grows_from_one():
    sizes = theory.policy_class_size(ji.Dynamics.from_dense(random_transitions(0, 6, 3)), [0, 0.5, 0.99], samples=300)
    assert 1 == sizes[0] < sizes[1] < sizes[2]


def test_the_chance_of_seeing_a_state():
    draws = np.random.default_rng(0).integers(10, size=(20_000, 7))
    assert theory.seen_probability(10, 7) == pytest.approx((draws == 0).any(1).mean(), abs=0.01)


def test_the_generative_sample_count_is_just_enough_to_stop():
    count = theory.aceirl_samples(0.5, n_states=3, n_actions=2, horizon=4, generative=True) / 24
    accuracy = [8 * baseline.width(np.full((4, 3, 2), n)).max() for n in (count, 0.99 * count)]
    assert accuracy[0] <= 0.5 < accuracy[1]
    assert theory.aceirl_samples(0.5, n_states=3, n_actions=2, horizon=4) > 24 * count
