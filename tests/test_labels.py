"""Inputs are matched by label, so their order, spelling and container do not matter."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_transitions

import jaxirl as ji
from jaxirl import baseline

seeds = st.integers(0, 10**6)
SPELLINGS = {
    "words": (["low", "mid", "high", "très haut"], ["stay", "go"]),
    "numbers": ([7, 10, 2, -1], [1, 0]),
    "digits": (["0", "1", "10", "2"], ["1", "2"]),
    "padded": (["007", "7", "1.10", "1.1"], ["NA", "=x"]),
    "fractions": ([0.5, 1.0, 10.0, 2.5], [-1, 1]),
    "pairs": ([(0, "a"), (0, "b"), (1, "a"), (1, "b, c")], ["x", "y"]),
}
spellings = st.sampled_from(sorted(SPELLINGS))


def index(labels, name=None):
    return pd.Index(labels, name=name, tupleize_cols=False)


def containers(values, states, actions, rng):
    """One `[S, A]` table in many forms, each in an order of its own."""
    wide = pd.DataFrame(values, index(states), index(actions)).iloc[rng.permutation(4), rng.permutation(2)]
    long = wide.rename_axis(index="state", columns="action").stack().iloc[rng.permutation(8)]
    array = xr.DataArray(
        wide.T.values, {"action": wide.columns.values, "state": wide.index.values}, ("action", "state")
    )
    return [values, wide, long, long.rename("x").reset_index(), array, wide.to_dict("index")]


@given(seeds, spellings)
def test_planning_ignores_containers_and_orders(seed, spelling):
    (states, actions), rng, transitions = SPELLINGS[spelling], np.random.default_rng(seed), random_transitions(seed)
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions), states=states, actions=actions)
    reward, policy, start = rng.normal(size=(4, 2)), rng.dirichlet([1, 1], 4), rng.dirichlet(np.ones(4))
    shuffled = pd.Series(start, index(states)).iloc[rng.permutation(4)]
    value, visits = (
        baseline.evaluate(transitions, policy, reward, 0.9),
        baseline.occupancy(transitions, policy, start, 0.9),
    )
    for rewards, policies in zip(*(containers(x, states, actions, rng) for x in (reward, policy)), strict=True):
        np.testing.assert_allclose(ji.evaluate(mdp, policies, rewards, discount=0.9).value, value)
        np.testing.assert_allclose(ji.occupancy(mdp, policies, shuffled, discount=0.9), visits)
        np.testing.assert_allclose(replace(mdp, reward=rewards).reward, reward)
    for by_state in (shuffled, shuffled.to_dict(), shuffled.to_frame("reward")):
        np.testing.assert_allclose(replace(mdp, reward=by_state).reward, start)


def tables_of(transitions, features, demos, states, actions, rng):
    """A model, a log and features as tables, with the rows of the first and last and the episodes shuffled."""
    states, actions = index(states), index(actions)
    state, action, successor = np.nonzero(transitions)
    model = {"state": states[state], "action": actions[action], "next_state": states[successor]}
    model = pd.DataFrame(model | {"probability": transitions.ravel()}).sample(frac=1, random_state=rng)
    log = {"state": states[demos.state], "action": actions[demos.action], "step": demos.step}
    log = pd.DataFrame(log | {"episode": rng.permutation(demos.n_episodes)[demos.episode]})
    keys = {"state": states.repeat(2), "action": actions[[0, 1] * 4]}
    table = pd.DataFrame(keys | {"g": features[..., 1].ravel(), "f": features[..., 0].ravel()})
    return model, log.sample(frac=1, random_state=rng), table.sample(frac=1, random_state=rng)


@given(seeds, spellings, st.sampled_from(["frame", "csv", "parquet", "xlsx"]), st.booleans())
def test_fits_ignore_spelling_row_order_and_container(tmp_path_factory, seed, spelling, container, with_model):
    rng, transitions = np.random.default_rng(seed), random_transitions(seed) / 2 + 1 / 8
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions), start=np.full(4, 0.25), features=rng.normal(size=(4, 2, 2)))
    demos = ji.envs.simulate(mdp, rng.dirichlet([3, 3], 4), episodes=40, length=12, seed=seed)
    demos = ji.Demonstrations.from_arrays(demos.state, demos.action, demos.episode)
    options = {"discount": [0.3, 0.9], "bootstrap": 8}
    expected = ji.cross_validate(mdp if with_model else None, demos, features=mdp.features, **options)
    sources = list(tables_of(transitions, mdp.features, demos, *SPELLINGS[spelling], rng))
    for at, table in enumerate(sources if container != "frame" else ()):
        sources[at] = tmp_path_factory.mktemp("tables") / f"table.{container}"
        table = table.astype({name: str for name in table if "state" in name}) if spelling == "pairs" else table
        getattr(table, "to_excel" if container == "xlsx" else f"to_{container}")(sources[at], index=False)
    result = ji.cross_validate(sources[0] if with_model else None, sources[1], features=sources[2], **options)
    for name in ("weights", "weights_se", "weights_low", "weights_high"):
        np.testing.assert_allclose(result[name].sel(feature=["f", "g"]), expected[name], atol=1e-4)
    np.testing.assert_allclose(result.score, expected.score, atol=1e-3)
    assert ji.score(result, sources[1]).log_likelihood == pytest.approx(expected.log_likelihood.item())


def reordered(mdp, rng):
    states, actions, features = (rng.permutation(size) for size in mdp.features.shape)
    dynamics = ji.Dynamics.from_dense(mdp.dynamics.to_dense()[np.ix_(states, actions, states)])
    arrays = mdp.reward[np.ix_(states, actions)], mdp.start[states], mdp.features[np.ix_(states, actions, features)]
    return ji.MDP(dynamics, *arrays, None, mdp.states[states], mdp.actions[actions], mdp.feature_names[features])


@given(seeds)
def test_the_members_of_a_list_are_matched_by_label(seed):
    mdp = ji.envs.make("machine")
    other, plan = reordered(mdp, np.random.default_rng(seed)), ji.solve(mdp, discount=0.8, temperature=1.0)
    demos = ji.envs.simulate(other, plan.policy, episodes=20, length=20, seed=seed)
    fit = ji.fit(mdp, demos, discount=0.8)
    for pair in ([mdp, other], [other, mdp]):
        solved, fitted = ji.solve(pair, discount=0.8, temperature=1.0), ji.fit(pair, demos, discount=0.8)
        assert abs(solved.policy - plan.policy).max() < 1e-8
        assert abs(fitted.weights - fit.weights).max() < 1e-5
        assert abs(ji.evaluate(pair, plan.policy, discount=0.8).value.diff("environment")).max() < 1e-8
    assert abs(ji.transfer(fit, other).policy - fit.policy).max() < 1e-7


def test_a_series_is_matched_or_refused(switch):
    mdp = ji.MDP(switch, states=["high", "low"])
    reward = pd.Series({"low": 0, "high": 1})
    np.testing.assert_allclose(ji.solve(mdp, reward, discount=0.9).value, [10, 9])
    np.testing.assert_allclose(ji.solve(mdp, pd.Series([1, 0]), discount=0.9).value, [10, 9])
    built = ji.MDP(switch, reward, start=pd.Series({"high": 1.0}))
    assert (built.states.tolist(), built.start.tolist()) == (["low", "high"], [0, 1])
    for wrong, message in (
        (pd.Series({"low": 0, "hihg": 1}), "state 'hihg', which is not in the model"),
        (pd.Series({"low": 0}), "missing or NaN for state 'high'"),
        (pd.Series([0, 1, 2], ["low", "high", "low"]), "'low' twice"),
        (pd.Series([0, 1], [1, 0]), "not in the model"),
    ):
        with pytest.raises(ji.InputError, match=message):
            ji.solve(mdp, wrong, discount=0.9)
    with pytest.raises(ji.InputError, match="another order"):
        ji.Dynamics.from_dense(switch.to_dense(), terminal=pd.Series({1: True, 0: False}))


def test_features_whose_states_sort_as_text():
    machine = ji.envs.make("machine")
    mdp = ji.MDP(machine.dynamics, machine.reward, machine.start, machine.features)
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.8, temperature=1.0).policy, episodes=100, length=40)
    features = xr.DataArray(mdp.features, {"state": np.arange(12).astype(str)}, ("state", "action", "feature"))
    fit = ji.fit(mdp.dynamics, demos, features=features.sortby("state"), discount=0.8)
    np.testing.assert_allclose(fit.weights, ji.fit(mdp, demos, discount=0.8).weights)
    assert fit.weights[0] == pytest.approx(-4.2, abs=0.1)
    with pytest.raises(ji.InputError, match="not in the model"):
        replace(machine, features=features.sortby("state"))


def test_logs_with_other_states_share_one_set_of_labels():
    first, second = (
        ji.Demonstrations.from_arrays(list(states) * 3, ["x", "y"] * 3, [0] * 6) for states in ("AB", "BC")
    )
    fit = ji.fit(None, [first, second], ji.Cloning(), discount=0.9)
    assert fit.state.values.tolist() == ["A", "B", "C"]
    assert fit.policy.sel(action="x").values.tolist() == [[0.875, 0.125, 0.5], [0.5, 0.875, 0.125]]


def test_each_mdp_of_a_list_keeps_its_horizon_and_its_form_of_reward(switch):
    plan = ji.solve([ji.MDP(switch, [1, 1], horizon=3), ji.MDP(switch, np.ones((2, 2)), horizon=10)])
    assert (plan.value[:, 0, 0].values.tolist(), plan.horizon.values.tolist()) == ([3, 10], [3, 10])
    by_step = [ji.MDP(switch, np.ones((3, 2, 2)), horizon=3), ji.MDP(switch, [0, 2], horizon=5)]
    assert ji.solve(by_step).value[:, 0, 0].values.tolist() == [3, 8]
    with pytest.raises(ji.InputError, match="covers 3 steps, not 5"):
        ji.solve(by_step, horizon=5)
    plan = ji.solve([switch, switch], [np.array([0, 1]), np.array([[0, 0], [2, 2]])], discount=0.5)
    np.testing.assert_allclose(plan.value, [[1, 2], [2, 4]])
    mixed = [ji.MDP(switch, [0, 1]), ji.MDP(switch, [[0, 0], [1, 1]])]
    assert (ji.sweep(mixed, "cloning", coverage=1.0, discount=0.5, progress=False).error_count == 0).all()
    with pytest.raises(ji.InputError, match="environment 1 lacks 'b' among its states"):
        ji.solve([ji.MDP(switch, [0, 1], states=list(names)) for names in ("ab", "ac")], discount=0.5)


def test_transfer_does_not_shift_states():
    machine = ji.envs.make("machine")
    mdp = replace(machine, states=np.arange(1, 13))
    demos = ji.envs.simulate(mdp, np.full((12, 3), 1 / 3), episodes=20, length=20)
    with pytest.raises(ji.InputError, match="for state 0"):
        ji.transfer(ji.fit(mdp, demos, discount=0.8), machine.dynamics)
    with pytest.raises(ji.InputError, match="need labels"):
        ji.transfer(ji.fit(None, replace(demos, states=machine.states), discount=0.8), machine.dynamics)


def test_labelled_transitions_are_matched(switch):
    coords = {"next_state": ["b", "a"], "action": ["stay", "go"], "state": ["a", "b"]}
    transitions = xr.DataArray(switch.to_dense().T[::-1], coords, list(coords))
    assert ji.solve(transitions, {"b": 1, "a": 0}, discount=0.9).value.values == pytest.approx([9, 10])
    with pytest.raises(ji.InputError, match="read_model matches"):
        ji.Dynamics.from_dense(transitions)
