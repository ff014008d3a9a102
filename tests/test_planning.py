import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from oracles import enumerated, random_transitions
from quantecon.markov import DiscreteDP

import jaxirl as ji
from jaxirl import baseline
from jaxirl.planning.optimal import METHODS
from jaxirl.runtime.programs import compilations

DISCOUNTS = [0, 0.3, 0.9, 0.99, 0.9999]
seeds = st.integers(0, 10**6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", ["gridworld-simple", "garnet"])
def test_values_match_quantecon_with_x64_off(task, method):
    mdp = ji.envs.make(task, 1)
    transitions = mdp.dynamics.to_dense()
    reward = np.broadcast_to(baseline.planning.pairs(mdp.reward), transitions.shape[:2]).copy()
    expected = [DiscreteDP(reward, transitions, d).solve("pi", max_iter=2_000).v for d in DISCOUNTS]
    plan = ji.solve(mdp, discount=DISCOUNTS, method=method)
    assert plan.converged.all()
    assert plan.value.dtype == np.float64
    np.testing.assert_allclose(plan.value, expected, atol=1e-6, rtol=0)
    assert jax.numpy.ones(1).dtype == np.float32


@pytest.mark.parametrize("method", METHODS)
def test_values_carry_no_offset_and_zero_reward_converges(switch, method):
    np.testing.assert_allclose(ji.solve(switch, [0, 1], discount=0.9, method=method).value, [9, 10], atol=1e-8)
    plan = ji.solve(switch, [0, 0], discount=0.9, method=method)
    assert plan.converged
    assert plan.value.values.tolist() == [0, 0]


@given(seeds, st.sampled_from([0.2, 0.9, 0.999]), st.sampled_from([1e-1, 1e-4]), st.sampled_from([1e-9, 1, 1e6]))
def test_the_tolerance_and_the_error_bound_hold(seed, discount, tolerance, scale):
    transitions, reward = random_transitions(seed), scale * np.random.default_rng(seed).normal(size=(4, 2))
    plan = ji.solve(ji.Dynamics.from_dense(transitions), reward, discount=discount, tolerance=tolerance)
    error = np.abs(plan.value - baseline.policy_iteration(transitions, reward, discount)[0]).max()
    assert plan.converged
    assert error <= 2 * plan.error_bound
    assert error <= tolerance + 1e-11 * np.abs(plan.value).max()


def test_a_deterministic_cycle_defeats_no_solver():
    size = 300
    transitions = np.stack([np.roll(np.eye(size), 1, 1), np.roll(np.eye(size), 7, 1)], 1)
    dynamics, reward = ji.Dynamics.from_dense(transitions), np.eye(size)[0]
    plan, soft = (
        ji.solve(dynamics, reward, discount=0.999),
        ji.solve(dynamics, reward, discount=0.999, temperature=0.01),
    )
    np.testing.assert_allclose(plan.value, baseline.policy_iteration(transitions, reward, 0.999)[0], atol=1e-7)
    np.testing.assert_allclose(soft.value, baseline.soft_values(transitions, reward, 0.999, 0.01)[0], atol=1e-7)


@pytest.mark.parametrize(
    ("reward", "value"),
    [([0, 1], [12.411539, 13.411539]), ([0, 1000], [9000, 10000]), ([-5, -4], [-37.588461, -36.588461])],
)
def test_soft_values(switch, reward, value):
    plan = ji.solve(switch, reward, discount=0.9, temperature=1.0)
    np.testing.assert_allclose(plan.value, value, atol=1e-6, rtol=0)
    if reward[1] < 1000:
        np.testing.assert_allclose(plan.policy[0], [0.28905, 0.71095], atol=1e-5)


def test_a_long_chain_does_not_overflow():
    mdp = ji.envs.make("double-chain", length=200)
    plan = ji.solve(mdp.dynamics, np.ones(200), horizon=1_000, temperature=1.0)
    np.testing.assert_allclose(plan.value[0], 1_000 * (1 + np.log(2)))


def test_a_horizon_keeps_its_discount(switch):
    plan = ji.solve(switch, [0, 1], horizon=3, discount=0.5, temperature=1.0)
    np.testing.assert_allclose(plan.policy[0, 0], [0.377541, 0.622459], atol=1e-6)
    assert ji.occupancy(switch, plan.policy, [1, 0], horizon=3, discount=0.5).sum() == pytest.approx(1.75)


def test_ending_is_not_absorbing():
    by_state = ji.Dynamics.from_dense([[[0, 1], [1, 0]], [[0, 1], [0, 1]]], terminal=[False, True])
    by_action = ji.Dynamics.from_dense([[[0], [1]]], ending=[[1, 0]])
    for dynamics in (by_state, by_action):
        plan = ji.solve(dynamics, np.zeros(dynamics.n_states), discount=0.9, temperature=1.0)
        assert plan.policy[0, 0] == pytest.approx(0.164921, abs=1e-6)


def test_discount_one(switch):
    chain = ji.Dynamics.from_dense(np.eye(3)[[1, 2, 2]][:, None], terminal=[0, 0, 1])
    for options in ({}, {"temperature": 1.0}, {"method": "policy-iteration"}):
        np.testing.assert_allclose(ji.solve(chain, -np.ones(3), discount=1, **options).value, [-2, -1, 0])
    assert ji.occupancy(chain, np.ones((3, 1)), [1, 0, 0], discount=1).values.ravel().tolist() == [1, 1, 0]
    with pytest.raises(ji.InputError, match="discount 1 needs episodes that end"):
        ji.solve(switch, [0, 1], discount=1)
    trap = ji.Dynamics.from_dense(np.eye(3)[[0, 2, 2]][:, None], terminal=[0, 0, 1])
    with pytest.raises(ji.InputError, match="none can from state 0"):
        ji.solve(trap, -np.ones(3), discount=1)


def test_no_solver_stops_silently():
    loop = ji.Dynamics.from_dense([[[0], [1]]], ending=[[1, 0]])
    assert ji.solve(loop, [1], discount=1).status == "infinite"
    assert ji.solve(loop, [1], discount=1, temperature=1.0).status == "infinite"
    mdp = ji.envs.make("gridworld-simple")
    assert ji.solve(mdp, discount=0.99, max_iterations=2).status == "iteration-limit"
    single = ji.solve(mdp, discount=[0.9, 0.9999], precision="float32")
    assert single.status.values.tolist() == ["converged", "precision-limit"]
    assert np.abs(single.value - ji.solve(mdp, discount=[0.9, 0.9999]).value).max("state")[0] <= single.error_bound[0]


def test_ties_split_evenly_and_unavailable_actions_are_never_taken():
    transitions = np.eye(2)[[[0, 1, 1], [1, 0, 0]]]
    assert ji.solve(ji.Dynamics.from_dense(transitions), [0, 1], discount=0.9).policy[0].values.tolist() == [
        0,
        0.5,
        0.5,
    ]
    masked = ji.Dynamics.from_dense(transitions, allowed=[[1, 0, 0], [1, 1, 0]])
    for options in ({}, {"temperature": 1.0}):
        plan = ji.solve(masked, [0, 1], discount=0.9, **options)
        assert plan.value[0] == pytest.approx(0, abs=1e-8)
        assert plan.policy.values[~masked.allowed].tolist() == [0, 0, 0]


@given(seeds, st.floats(0, 1), st.booleans())
def test_soft_values_and_visits_match_enumeration(seed, discount, per_step):
    transitions, rng = random_transitions(seed, 2, 2, (3,) * per_step), np.random.default_rng(seed)
    dynamics, reward, start = ji.Dynamics.from_dense(transitions), rng.normal(size=(2, 2)), rng.dirichlet([1, 1])
    plan = ji.solve(dynamics, reward, discount=discount, horizon=3, temperature=1.0)
    value, visits = enumerated(transitions, reward, plan.policy.values, start, discount)
    assert plan.value[0].values @ start == pytest.approx(value)
    assert value >= enumerated(transitions, reward, rng.dirichlet([1, 1], (3, 2)), start, discount)[0]
    np.testing.assert_allclose(
        ji.occupancy(dynamics, plan.policy, start, discount=discount, horizon=3), visits, atol=1e-12
    )


def test_per_step_rewards_and_several_horizons():
    transitions, reward = random_transitions(0, steps=(5,)), np.random.default_rng(0).random((5, 4, 2))
    dynamics = ji.Dynamics.from_dense(transitions)
    plan = ji.solve(dynamics, reward, horizon=[2, 5])
    for horizon in (2, 5):
        expected = baseline.backward(transitions, reward, horizon)[0]
        np.testing.assert_allclose(plan.value.sel(horizon=horizon)[:horizon], expected)
    np.testing.assert_allclose(ji.evaluate(dynamics, plan.policy, reward, horizon=[2, 5]).value, plan.value)


@pytest.mark.parametrize("size", [5, 14])
def test_evaluation_and_visits_match_the_baseline(size):
    mdp = ji.envs.make("gridworld-simple", size=size)
    matrix, policy = mdp.dynamics.to_sparse(), np.random.default_rng(0).dirichlet(np.full(9, 0.1), size**2)
    values, visits = ji.evaluate(mdp, policy, discount=DISCOUNTS), ji.occupancy(mdp, policy, discount=DISCOUNTS)
    assert values.converged.all()
    assert visits.converged.all()
    np.testing.assert_allclose(
        values.value, [baseline.evaluate(matrix, policy, mdp.reward, d) for d in DISCOUNTS], atol=1e-7
    )
    np.testing.assert_allclose(visits, [baseline.occupancy(matrix, policy, mdp.start, d) for d in DISCOUNTS], atol=1e-7)


def test_many_actions_match_the_baseline():
    mdp = ji.envs.make("garnet", states=100, actions=43, successors=2)
    matrix = mdp.dynamics.to_sparse()
    np.testing.assert_allclose(ji.solve(mdp, discount=0.9).value, baseline.policy_iteration(matrix, mdp.reward, 0.9)[0])
    policy = ji.solve(mdp, discount=0.9, temperature=1.0).policy
    np.testing.assert_allclose(policy, baseline.soft_values(matrix, mdp.reward, 0.9)[1], atol=1e-8)
    expected = baseline.occupancy(matrix, policy.values, mdp.start, 0.9)
    np.testing.assert_allclose(ji.occupancy(mdp, policy, discount=0.9), expected, atol=1e-8)


def test_named_dimensions_batch_and_new_values_do_not_compile():
    mdps = [ji.envs.make("garnet", seed) for seed in range(3)]
    rewards = xr.DataArray(np.stack([mdp.reward.T for mdp in mdps]), dims=("environment", "action", "state"))
    plan = ji.solve([mdp.dynamics for mdp in mdps], rewards, discount=[0.5, 0.9])
    assert plan.policy.dims == ("environment", "discount", "state", "action")
    before = compilations.count
    np.testing.assert_allclose(plan.value[1:, 1], ji.solve(mdps[1:], discount=0.9, tolerance=1e-9).value, atol=1e-7)
    assert compilations.count == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": [0, 1, 2], "discount": 0.9}, r"reward must have shape \[2\]"),
        ({"reward": [0, np.nan], "discount": 0.9}, r"reward\[1\] is NaN"),
        ({"reward": [0, 1], "discount": 1.5}, "between 0 and 1, not 1.5"),
        ({"reward": [0, 1], "horizon": 2.5}, "whole number"),
        ({"reward": [0, 1]}, "give a discount"),
        ({"reward": [0, 1], "discount": []}, "empty"),
        ({"reward": [0, 1], "discount": 0.9, "gamma": 1}, "unknown keyword 'gamma'"),
        ({"reward": [0, 1], "discount": 0.9, "device": "abacus"}, "no device"),
        ({"reward": [0, 1], "discount": np.full(10**5, 0.5), "horizon": 10**6}, "GB of memory"),
    ],
)
def test_bad_input_is_named(switch, arguments, message):
    with pytest.raises(ji.InputError, match=message):
        ji.solve(switch, **arguments)
