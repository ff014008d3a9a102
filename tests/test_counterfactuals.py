from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from test_maxent import machine_log

import jaxirl as ji
from benchmarks.coverage import long_run_shares
from jaxirl import baseline


@pytest.fixture(scope="module")
def fitted():
    mdp, demos = machine_log(episodes=200)
    return mdp, demos, ji.fit(mdp, demos, discount=0.8)


def test_every_kind_of_change_matches_numpy(fitted):
    mdp, _, fit = fitted
    weights, moves = fit.weights.values, mdp.dynamics.to_dense()
    slower = 0.5 * moves + 0.5 * np.eye(12)[:, None]
    table = fit.policy.to_series().to_frame().assign(replace=mdp.features[..., 2].ravel(), service=0.0, wear=1.0)
    before = baseline.soft_values(moves, mdp.features @ weights, 0.8)[0] @ mdp.start
    for change, transitions, reward, discount in (
        ({"scale": {"replace": 0.5}}, moves, mdp.features @ (weights * [1, 1, 0.5]), 0.8),
        ({"weights": {"wear": -1}, "discount": 0.95}, moves, mdp.features @ [-1, *weights[1:]], 0.95),
        ({"new_dynamics": ji.Dynamics.from_dense(slower)}, slower, mdp.features @ weights, 0.8),
        (
            {"new_features": table.drop(columns="policy")[::-1]},
            moves,
            weights[0] + mdp.features[..., 2] * weights[2],
            0.8,
        ),
    ):
        result, (value, policy) = (
            ji.counterfactual(fit, mdp, **change),
            baseline.soft_values(transitions, reward, discount),
        )
        assert result.converged
        np.testing.assert_allclose(result.policy, policy, atol=1e-7)
        np.testing.assert_allclose(result.action_share, long_run_shares(transitions, policy).sum(0), atol=1e-4)
        np.testing.assert_allclose(result.state_share, long_run_shares(transitions, policy).sum(1), atol=1e-4)
        assert result.welfare_change == pytest.approx(value @ mdp.start - before)


def test_a_demand_curve_has_the_delta_methods_intervals(fitted, tmp_path):
    mdp, _, fit = fitted
    ji.save(fit, tmp_path / "fit.nc")
    curve = ji.counterfactual(ji.load(tmp_path / "fit.nc"), mdp, scale={"replace": [0.5, 1, 2]}, numeraire="replace")
    demand = curve.sel(action="replace")
    assert (demand.action_share.diff("scenario") < 0).all()
    assert demand.action_share_change_high.sel(scenario=1) == demand.welfare_change_low.sel(scenario=1) == 0

    def share(weights):
        moves = mdp.dynamics.to_dense()
        return long_run_shares(moves, baseline.soft_values(moves, mdp.features @ (weights * [1, 1, 0.5]), 0.8)[1])[
            :, 2
        ].sum()

    slope = (
        np.array([share(fit.weights.values + step) - share(fit.weights.values - step) for step in 1e-3 * np.eye(3)])
        / 2e-3
    )
    width = (demand.action_share_high - demand.action_share_low).sel(scenario=0.5)
    assert width == pytest.approx(3.94 * np.sqrt(slope @ fit.covariance.values @ slope), rel=0.08)
    ji.save(curve, tmp_path / "curve.nc")
    ji.plot.counterfactual(ji.load(tmp_path / "curve.nc")).savefig(tmp_path / "curve.png")


def test_an_unknown_discount_or_model_widens_the_intervals(fitted):
    mdp, demos, fit = fitted

    def width(fit, model, **more):
        result = ji.counterfactual(
            fit, model, scale={"wear": 2}, start=dict.fromkeys(mdp.states, 1 / 12), draws=64, **more
        )
        return float(result.welfare_change_high - result.welfare_change_low), float(
            (result.state_share_high - result.state_share_low).sum()
        )

    coords = {"state": mdp.states, "action": mdp.actions, "feature": mdp.feature_names}
    features, log = xr.DataArray(mdp.features, coords), demos.to_table()
    known = width(fit, mdp)
    assert width(ji.cross_validate(mdp, demos), mdp)[0] > known[0]
    assert width(ji.fit(mdp, demos, ji.MaxEnt(learn_discount=True), discount=0.5), mdp)[0] > known[0]
    assert width(ji.fit(None, log, features=features, discount=0.8), log, features=features)[1] > 1.5 * known[1]


def test_other_agents_have_counterfactuals_too(fitted):
    mdp, demos, _ = fitted
    short = demos.subset(demos.step < 5)
    for fit in (
        ji.cross_validate(mdp, demos, horizon=[3, 4, 5, 6]),
        ji.fit(mdp, short, ji.MaxEnt(deadline=True), horizon=5),
        ji.fit(mdp.dynamics, replace(demos, states=np.arange(12), actions=np.arange(3)), discount=0.8),
        ji.fit(mdp, demos, ji.LP(), discount=0.8),
    ):
        same = ji.counterfactual(fit, mdp, draws=16)
        np.testing.assert_allclose(same.policy, fit.policy, atol=1e-6)
        assert same.action_share.sum() == pytest.approx(1)
        assert ("policy_low" in same) == ("weights" in fit)


def test_slips_are_named(fitted):
    mdp, demos, fit = fitted
    for cause, arguments, changes in (
        ("unknown feature 'price'", (fit, mdp), {"scale": {"price": 2}}),
        ("only one change may be a list", (fit, mdp), {"scale": {"wear": [1, 2]}, "discount": [0.5, 0.6]}),
        ("do not give the fit's reward", (fit, replace(mdp, features=2 * mdp.features)), {}),
        ("lacks them", (fit, mdp.dynamics), {}),
        ("select along discount", (ji.fit(mdp, demos, discount=[0.5, 0.8]), mdp), {}),
    ):
        with pytest.raises(ji.InputError, match=cause):
            ji.counterfactual(*arguments, **changes)


def test_transfer_puts_the_weights_on_the_new_features(fitted):
    mdp, demos, fit = fitted
    dearer = replace(mdp, features=(mdp.features * [1, 1, 2])[..., ::-1], feature_names=mdp.feature_names[::-1])
    expected = baseline.soft_values(mdp.dynamics.to_dense(), mdp.features @ (fit.weights.values * [1, 1, 2]), 0.8)[1]
    np.testing.assert_allclose(ji.transfer(fit, dearer).policy, expected, atol=1e-7)
    np.testing.assert_allclose(
        ji.transfer(fit, mdp.dynamics, features=mdp.features * [1, 1, 2]).policy, expected, atol=1e-7
    )
    other_units = ji.fit(mdp, demos, features=100 * mdp.features, discount=0.8)
    np.testing.assert_allclose(ji.transfer(other_units, mdp).policy, fit.policy, atol=1e-6)


def test_a_new_action_takes_its_reward_from_its_features_or_is_refused(fitted):
    mdp, demos, _ = fitted
    allowed = ~np.outer(np.arange(12) < 3, [0, 0, 1]).astype(bool)
    narrow = ji.Dynamics.from_dense(mdp.dynamics.to_dense(), allowed=allowed)
    narrow = replace(mdp, dynamics=narrow, features=mdp.features * allowed[..., None])
    fit = ji.fit(narrow, demos.subset(allowed[demos.state_code, demos.action_code]), discount=0.8)
    assert 0 < ji.transfer(fit, mdp).policy[0, 2] < 0.02
    with pytest.raises(ji.InputError, match="no reward for action 'replace' in state 'wear 00'"):
        ji.transfer(fit, replace(mdp, features=None))


def test_the_command_draws_a_curve_from_a_fits_folder(jaxirl, tmp_path):
    jaxirl("example")
    files = "--model example/transitions.csv --features example/features.csv"
    assert jaxirl(f"fit example/log.csv {files} --discount 0.8 --held-out example/log.csv --cluster episode")[0] == 0
    assert "wear" in (tmp_path / "results/fit/weights.tex").read_text()
    status, shown = jaxirl(f"counterfactual results/fit {files} --scale replace=0.5,1,2")
    assert status == 0
    assert "Long-run share" in shown
    demand = pd.read_csv(tmp_path / "results/counterfactual/actions.csv").query("action == 'replace'")
    assert demand.action_share.is_monotonic_decreasing
    assert (demand.action_share_low < demand.action_share).all()
    assert jaxirl(f"counterfactual results/fit {files} --new-model example/transitions.csv --out same")[0] == 0
    assert ji.load(tmp_path / "same").welfare_change == pytest.approx(0)
    assert "NAME=NUMBER" in jaxirl(f"counterfactual results/fit {files} --scale 2")[0]
