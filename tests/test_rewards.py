"""Rewards, final values and models in the forms that other tools use."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import random_transitions
from quantecon.markov import DiscreteDP, backward_induction
from scipy import sparse

import jaxirl as ji
from jaxirl import baseline, kernels

CORRIDOR = ji.Dynamics.from_dense(np.eye(4)[[[0, 0], [0, 2], [1, 3], [3, 3]]], terminal=[1, 0, 0, 1])
ENDS = np.array([-1, -0.04, -0.04, 1])


@pytest.mark.parametrize("n_states", [12, 150])  # LU, then Krylov steps
def test_an_avoidable_trap_blurs_no_other_state(n_states):
    safe, rng = ji.envs.make("garnet", states=n_states - 1, actions=3), np.random.default_rng(0)
    transitions, reward = np.zeros((n_states, 4, n_states)), np.zeros((n_states, 4))
    transitions[1:, :3, 1:], reward[1:, :3] = safe.dynamics.to_dense(), safe.reward
    transitions[0, :, 0] = transitions[:, 3, 0] = 1
    reward[0] = -1e12
    trapped = ji.Dynamics.from_dense(transitions)
    for options in ({"discount": 0.99}, {"discount": 0.99, "temperature": 0.1}, {"horizon": 30}):
        plan, expected = ji.solve(trapped, reward, **options), ji.solve(safe, **options)
        assert plan.converged
        np.testing.assert_allclose(plan.value[..., 1:], expected.value, atol=1e-7, rtol=0)
        before_the_end = {"step": slice(-1)} if "horizon" in options else {}
        np.testing.assert_allclose(plan.policy[before_the_end][..., 1:, :3], expected.policy[before_the_end], atol=1e-6)
    policy = np.pad(rng.dirichlet(np.ones(3), n_states), ((0, 0), (0, 1)))
    expected = baseline.evaluate(safe.dynamics.to_dense(), policy[1:, :3], safe.reward, 0.99)
    np.testing.assert_allclose(
        ji.evaluate(trapped, policy, reward, discount=0.99).value[1:], expected, atol=1e-7, rtol=0
    )


def test_minus_infinity_forbids_an_action_as_in_quantecon(x64):
    transitions, reward = random_transitions(0, 4, 3), np.random.default_rng(0).normal(size=(4, 3)) - 5
    reward[[0, 1, 1], [2, 0, 1]] = -np.inf
    dynamics, expected = ji.Dynamics.from_dense(transitions), DiscreteDP(reward, transitions, 0.9).solve().v
    masked = ji.Dynamics.from_dense(transitions, allowed=np.isfinite(reward))
    for plan in (ji.solve(dynamics, reward, discount=0.9), ji.solve(masked, reward, discount=0.9)):
        assert plan.converged
        np.testing.assert_allclose(plan.value, expected)
    np.testing.assert_allclose(kernels.optimal_values(dynamics, reward, 0.9).value, expected)
    np.testing.assert_allclose(ji.evaluate(dynamics, plan.policy, reward, discount=0.9).value, expected)
    np.testing.assert_array_equal(ji.MDP(dynamics, reward).dynamics.allowed, masked.allowed)
    for options in ({"discount": 0.9, "temperature": 1.0}, {"horizon": 3}):
        xr.testing.assert_allclose(
            ji.solve(dynamics, reward, **options).policy, ji.solve(ji.MDP(dynamics, reward), **options).policy
        )
    with pytest.raises(ji.InputError, match="not allowed"):
        ji.evaluate(dynamics, np.full((4, 3), 1 / 3), reward, discount=0.9)
    with pytest.raises(ji.InputError, match="-inf for every action in state 1"):
        ji.solve(dynamics, [0, -np.inf, 0, 0], discount=0.9)


def test_rounded_policies_lose_no_mass():
    dynamics, policy = ji.Dynamics.from_dense(np.ones((1, 3, 1))), [[0.333333] * 3]
    assert ji.evaluate(dynamics, policy, [1], discount=0.9999).value.item() == pytest.approx(10_000, abs=1e-6)
    assert ji.occupancy(dynamics, policy, [1], discount=0.9999).sum() == pytest.approx(10_000, abs=1e-6)


def test_rewards_in_terminal_states_are_never_dropped():
    mdp = ji.MDP(CORRIDOR, ENDS, [0, 1, 0, 0], horizon=4)
    for driver in (ji.solve, ji.sweep, ji.explore, lambda mdp: ji.evaluate(mdp, np.full((4, 2), 0.5))):
        with pytest.raises(ji.InputError, match=r"state 0 is terminal.*final_value"):
            driver(mdp)
    np.testing.assert_allclose(ji.solve(CORRIDOR, np.full(4, -1), discount=1).value, [0, -1, -1, 0])
    np.testing.assert_allclose(ji.solve(CORRIDOR, ENDS, discount=1, final_value=0).value, [0, -0.04, -0.04, 0])


@pytest.mark.parametrize(("discount", "value"), [(1, [-1, 0.92, 0.96, 1]), (0.5, [-1, 0.19, 0.46, 1])])
def test_final_values_of_endings(discount, value, x64):
    for plan in (
        ji.solve(CORRIDOR, ENDS, discount=discount, final_value=ENDS),
        ji.solve(ji.MDP(CORRIDOR, [0, -0.04, -0.04, 0], final_value={3: 1, 0: -1}), discount=discount),
    ):
        np.testing.assert_allclose(plan.value, value)
        assert plan.policy.values[1:3].tolist() == [[0, 1], [0, 1]]
    result = ji.evaluate(CORRIDOR, plan.policy, ENDS, discount=discount, final_value=ENDS)
    assert result.converged
    np.testing.assert_allclose(result.value, value)
    np.testing.assert_allclose(kernels.optimal_values(CORRIDOR, ENDS, discount, final_value=ENDS).value, value)
    np.testing.assert_allclose(ji.solve(CORRIDOR, ENDS, discount=discount, horizon=9, final_value=ENDS).value[0], value)


def test_sweeps_and_exploration_earn_final_values():
    mdp = ji.MDP(CORRIDOR, ENDS, [0, 1, 0, 0], horizon=4, final_value=ENDS * CORRIDOR.terminal)
    runs = ji.explore(mdp, "follow-expert", max_samples=40, seeds=2, progress=False)
    assert (runs.policy.sel(step=0, state=1, action=1) == 1).all()
    grid = ji.sweep(mdp, "cloning", environments=6, coverage=0.5, discount=0.9, validate=False, progress=False)
    best, policies = (
        ji.solve(mdp, discount=0.99, horizon=np.inf),
        np.array([[0, 1], [0.5, 0.5]])[[[0, 1, 0, 0], [0, 0, 1, 0]]],
    )
    losses = [(best.value - ji.evaluate(mdp, p, discount=0.99, horizon=np.inf).value).max() for p in policies]
    assert np.isclose(grid.value_loss.values.reshape(-1, 1), losses).any(1).all()


def test_a_final_value_at_the_horizon_matches_quantecon():
    transitions, rng = random_transitions(0), np.random.default_rng(0)
    reward, final = rng.normal(size=(4, 2)), 10 * rng.normal(size=4)
    plan = ji.solve(ji.Dynamics.from_dense(transitions), reward, discount=0.9, horizon=[2, 5], final_value=final)
    for horizon in (2, 5):
        expected = backward_induction(DiscreteDP(reward, transitions, 0.9), horizon, final)[0][:-1]
        np.testing.assert_allclose(plan.value.sel(horizon=horizon)[:horizon], expected)


def test_a_feature_found_only_in_terminal_states_is_refused():
    demos = ji.Demonstrations.from_arrays([1, 2], [1, 1])
    with pytest.raises(ji.InputError, match="'goal' is found only in terminal states"):
        ji.fit(CORRIDOR, demos, features=pd.DataFrame({"step": [1] * 4, "goal": [0, 0, 0, 1]}), discount=0.9)


def test_one_sparse_matrix_for_each_action():
    transitions = random_transitions(0, 4, 3)
    matrices = [sparse.csr_matrix(transitions[:, action]) for action in range(3)]
    for source in (matrices, sparse.vstack(matrices)):
        np.testing.assert_allclose(ji.Dynamics.from_sparse(source, order="ASS").to_dense(), transitions)
    assert ji.Dynamics.from_sparse(matrices, order="SAS").n_steps == 3
    for refused in (ji.Dynamics.from_sparse, ji.read_model, lambda source: ji.solve(source, np.ones(4), horizon=3)):
        with pytest.raises(ji.InputError, match="order='ASS'"):
            refused(matrices)


@pytest.mark.parametrize("n_actions", [2, 4])
def test_rewards_that_depend_on_the_next_state(n_actions):
    models = [random_transitions(seed, 4, n_actions) for seed in (0, 1)]
    reward = np.random.default_rng(0).normal(size=(4, n_actions, 4))
    expected = [baseline.policy_iteration(model, (model * reward).sum(-1), 0.9)[0] for model in models]
    dynamics = list(map(ji.Dynamics.from_dense, models))
    for given, order in (
        (reward, "SAS"),
        (reward.swapaxes(0, 1), "ASS"),
        (reward.swapaxes(1, 2), "SSA"),
        (xr.DataArray(reward.T, dims=("next_state", "action", "state")), None),
    ):
        np.testing.assert_allclose(ji.solve(dynamics, given, reward_order=order, discount=0.9).value, expected)
        np.testing.assert_allclose(ji.MDP(dynamics[0], given, reward_order=order).reward, (models[0] * reward).sum(-1))
    with pytest.raises(ji.InputError, match="reward_order"):
        ji.solve(dynamics[0], reward.swapaxes(0, 1), horizon=2)
    on_arrival = ji.MDP(dynamics[0], xr.DataArray(np.arange(4.0), dims="next_state"))
    np.testing.assert_allclose(on_arrival.reward, models[0] @ np.arange(4))


def test_a_table_that_step_contradicts_is_refused():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    lake = gymnasium.make("FrozenLake-v1")
    for env in (
        gymnasium.wrappers.TransformReward(lake, lambda reward: 10 * reward - 0.01),
        gymnasium.wrappers.TransformReward(lake, lambda reward: 10 * reward),
        gymnasium.wrappers.StickyAction(lake, 0.5),
        gymnasium.make(taxi, fickle_passenger=True),
    ):
        with pytest.raises(ji.InputError, match=r"step\(\) contradicts the table"):
            ji.MDP.from_gymnasium(env)
        assert ji.MDP.from_gymnasium(env, check_steps=False).horizon
    lake.reset(seed=3)
    before = lake.unwrapped.np_random.bit_generator.state
    assert ji.MDP.from_gymnasium(gymnasium.wrappers.FlattenObservation(lake)).dynamics.n_states == 16
    assert lake.unwrapped.np_random.bit_generator.state == before


def test_a_time_limit_is_kept():
    lake = ji.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    assert ji.solve(lake).value[0, 0] == pytest.approx(0.7442, abs=1e-4)
    with pytest.warns(UserWarning, match="stop after 100 steps"):
        assert ji.solve(lake, discount=1).value[0] == pytest.approx(14 / 17)


def test_a_table_with_integer_flags_and_states_from_one():
    table = {1: {0: [(1.0, 1, 0.0, 0)], 1: [(0.5, 2, 1.0, 0), (0.5, 3, 4.0, 1)]}, 2: {1: [(1.0, 3, 2.0, 1)]}}
    mdp = ji.MDP.from_gymnasium(SimpleNamespace(unwrapped=SimpleNamespace(P=table)))
    assert ji.solve(mdp, discount=0.5).value.to_series().to_dict() == pytest.approx({1: 3, 2: 2, 3: 0})
