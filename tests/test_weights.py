import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from test_maxent import machine_log

import jaxirl as ji

CHOICES = pd.DataFrame({"state": "home", "action": ["car", "bus"], "count": [170, 30]})
IS_CAR = pd.DataFrame({"state": "home", "action": ["car", "bus"], "car": [1, 0]})


def car_weight(log, features=IS_CAR):
    return ji.fit(None, log, ji.MaxEnt(prior=None), features=features, discount=0).weights.item()


def test_counts_count_and_other_weights_wait_for_the_users_word():
    assert car_weight(CHOICES) == pytest.approx(1.735, abs=1e-3)
    for name in ("weight", "Freq", "sample_weight"):
        log = CHOICES.rename(columns={"count": name})
        with pytest.raises(ji.InputError, match=f"weight='{name}'.*ignore='{name}'"):
            car_weight(log)
        assert car_weight(ji.read_log(log, weight=name)) == pytest.approx(np.log(170 / 30))
        assert car_weight(ji.read_log(log, ignore=name)) == pytest.approx(0)
    with pytest.raises(ji.InputError, match="weight='count'"):
        ji.read_log(CHOICES.assign(episode=0))
    with pytest.raises(ji.InputError, match="row 1: count is negative"):
        ji.read_log(CHOICES.assign(count=[1, -1]))


def test_rows_that_list_the_alternatives():
    log = pd.DataFrame({"state": "home", "action": ["car", "bus"] * 4, "chosen": [True, False] * 3 + [False, True]})
    with pytest.raises(ji.InputError, match="chosen='chosen'"):
        ji.read_log(log)
    assert car_weight(ji.read_log(log, chosen="chosen")) == pytest.approx(np.log(3))


def test_a_pair_that_the_features_do_not_list_is_not_available():
    log = pd.DataFrame({"state": ["owner", "owner", "no car"], "action": ["car", "bus", "bus"], "count": [75, 25, 100]})
    features = log[["state", "action"]].assign(car=[1, 0, 0])
    assert car_weight(log, features) == pytest.approx(np.log(3))
    repeated = log.loc[log.index.repeat(log.pop("count"))].assign(ended=True)
    result = ji.cross_validate(None, repeated, ji.MaxEnt(prior=None), features=features, discount=[0.5, 1])
    assert result.weights.item() == pytest.approx(np.log(3))
    assert result.policy.sel(state="no car", action="car") == 0
    with pytest.raises(ji.InputError, match="row 0: the feature table has no row for state 'owner', action 'car'"):
        car_weight(repeated, features[1:])


def test_an_available_action_that_nobody_takes_stays_an_option():
    features = pd.DataFrame({"state": "home", "action": ["car", "bus", "train"], "car": [1, 0, 0]})
    assert car_weight(CHOICES, features) == pytest.approx(np.log(170 / 15))


def test_a_table_of_counts_is_cross_validated_and_bootstrapped_as_its_people(jaxirl):
    CHOICES.assign(count=[170_000_000, 30_000_000]).to_csv("log.csv", index=False)
    IS_CAR.to_csv("features.csv", index=False)
    assert (
        "200,000,000 decisions in 200,000,000 episodes" in jaxirl("fit log.csv --features features.csv --discount 0")[1]
    )
    result, error = ji.load("results/fit"), (2e8 * 0.85 * 0.15) ** -0.5
    assert result.weights_se.item() == pytest.approx(error, rel=1e-3)
    assert (result.weights_high - result.weights_low).item() == pytest.approx(2 * 1.96 * error, rel=0.25)


def counted_and_repeated(seed, most):
    mdp, demos = machine_log(episodes=12, seed=seed)
    rng, log = np.random.default_rng(seed), demos.subset(demos.step < 6).to_table()
    times = rng.integers(most, size=12)
    times[:3] += 1
    repeated = pd.concat(log[log["episode"].isin(np.flatnonzero(times > n))].assign(copy=n) for n in range(times.max()))
    counted = ji.read_log(log.assign(w=times[log["episode"]]), weight="w")
    return mdp, counted, ji.read_log(repeated, episode=["copy", "episode"])


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([3, 300]), st.booleans())
def test_counted_rows_equal_repeated_ones(seed, most, with_model):
    mdp, *logs = counted_and_repeated(seed, most)
    logs = [log.relabelled(mdp.states, mdp.actions) for log in logs]
    options = {"features": mdp.features, "discount": [0.3, 0.9], "bootstrap": 6}
    counted, repeated = (ji.cross_validate(mdp if with_model else None, log, **options) for log in logs)
    xr.testing.assert_allclose(counted, repeated, rtol=1e-6, atol=1e-6)
    xr.testing.assert_allclose(ji.score(counted, logs[0]), ji.score(counted, logs[1]))


@pytest.mark.parametrize(
    ("method", "timescale"),
    [
        (ji.LP.paper(), {"discount": 0.8}),
        (ji.Cloning(), {"discount": 0.8}),
        (ji.MaxEnt(objective="occupancy", deadline=True), {"horizon": 6}),
        (ji.MaxEnt.paper(restarts=1, steps=5), {"horizon": 3}),
    ],
)
def test_every_method_counts_weights(method, timescale):
    mdp, *logs = counted_and_repeated(0, 4)
    mdp = ji.MDP(mdp.dynamics, states=mdp.states, actions=mdp.actions)
    xr.testing.assert_allclose(*(ji.fit(mdp, log, method, **timescale) for log in logs))


def test_fractional_weights_scale_the_likelihood_and_the_counted_model():
    mdp, demos = machine_log()
    weight = np.random.default_rng(0).random(len(demos))
    logs = [
        ji.Demonstrations.from_arrays(demos.state, demos.action, demos.episode, weight=weight * k) for k in (1, 0.01)
    ]
    features = xr.DataArray(mdp.features, {"state": mdp.states, "action": mdp.actions}, ("state", "action", "feature"))
    whole, small = (
        ji.cross_validate(None, log, ji.MaxEnt(prior=None), features=features, discount=0.8) for log in logs
    )
    np.testing.assert_allclose(small.weights, whole.weights, rtol=1e-3)
    assert small.score.item() == pytest.approx(whole.score.item() / 100, rel=1e-4)
    chances = whole.policy.sel(state=xr.DataArray(demos.state), action=xr.DataArray(demos.action))
    assert ji.score(whole, logs[0]).log_likelihood == pytest.approx(weight @ np.log(chances.values))
