"""Standard errors, intervals, tests and summaries."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from test_maxent import TRUE_WEIGHTS, counts_of, machine_log

import jaxirl as ji
from benchmarks.coverage import unlike_log
from jaxirl import baseline
from jaxirl.drivers.fit_report import describe
from jaxirl.inputs.estimation import estimate_dynamics

PLAIN = ji.MaxEnt(prior=None)


@pytest.fixture(scope="module")
def logit():
    """People who differ choose to buy or not. At discount 0 that is a logistic regression."""
    rng = np.random.default_rng(0)
    state, person = rng.integers(12, size=1_200), np.arange(1_200) // 30
    design = np.stack([np.ones(12), np.linspace(-1, 1, 12), np.arange(12) % 2], 1)
    bought = rng.random(1_200) < 1 / (1 + np.exp(-design[state] @ [0.3, 1, 0] - rng.normal(size=40)[person]))
    log = pd.DataFrame({"state": state, "action": bought * 1, "person": person})
    features = np.stack([0 * design, design], 1)
    mdp = ji.MDP(ji.Dynamics.from_dense(np.full((12, 2, 12), 1 / 12)), features=features, feature_names=list("abc"))
    return mdp, log, sm.Logit(bought, design[state])


def test_every_kind_of_error_matches_statsmodels(logit):
    mdp, log, model = logit
    plain = model.fit(disp=0)
    scores, groups = model.score_obs(plain.params), {"groups": log.person, "use_correction": False}
    expected = {
        "information": plain.cov_params(),
        "scores": np.linalg.inv(scores.T @ scores),
        "clustered": model.fit(disp=0, cov_type="cluster", cov_kwds=groups).cov_params() * 40 / 39,
    }
    for kind, covariance in expected.items():
        fit = ji.fit(mdp, log, PLAIN, discount=0, standard_errors=kind, cluster="person")
        np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-5)
    default = ji.fit(mdp, log, PLAIN, discount=0, cluster="person")
    for kind in ("scores", "clustered"):
        assert np.linalg.eigvalsh(default.covariance - expected[kind]).min() > -1e-8
    assert default.weights_se[0] == pytest.approx(expected["clustered"][0, 0] ** 0.5, rel=0.02)
    by_episode = ji.fit(
        mdp, log.rename(columns={"person": "episode"}).sample(frac=1, random_state=0), PLAIN, discount=0
    )
    np.testing.assert_allclose(by_episode.covariance, default.covariance, rtol=1e-6)


def test_the_likelihood_ratio_and_the_summary_match_statsmodels(logit):
    mdp, log, model = logit
    full, theirs = ji.fit(mdp, log, PLAIN, discount=0, standard_errors="information"), model.fit(disp=0)
    fewer = replace(mdp, features=mdp.features[..., :1], feature_names=["a"])
    restricted = ji.fit(fewer, log, PLAIN, discount=0)
    test = ji.likelihood_ratio(restricted, full)
    assert (test.statistic, test.degrees, test.p) == pytest.approx((theirs.llr, 2, theirs.llr_pvalue))
    expected = np.column_stack([theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, theirs.conf_int()])
    np.testing.assert_allclose(ji.summary(full).estimates, expected, rtol=1e-4, atol=1e-9)
    with pytest.raises(ji.InputError, match="not among"):
        ji.likelihood_ratio(full, restricted)
    with pytest.raises(ji.InputError, match="same log"):
        ji.likelihood_ratio(ji.fit(fewer, log[1:], PLAIN, discount=0), full)


def test_a_summary_names_the_prior_and_keeps_labels_as_text():
    mdp, demos = machine_log()
    mdp = replace(mdp, feature_names=["<b>wear", "50%_off", r"\input"])
    table = ji.summary({"chosen": ji.cross_validate(mdp, demos), "myopic": ji.fit(mdp, demos, discount=0, prior=None)})
    assert table.table.loc["prior"].tolist() == ["gaussian(10)", "none"]
    assert "<b>wear" in str(table)
    assert "&lt;b&gt;wear" in table._repr_html_()
    assert r"50\%\_off" in table.to_latex()
    assert r"\input" not in table.to_latex()
    assert list(ji.summary(ji.fit(mdp, demos, discount=[0.5, 0.8])).table) == ["discount 0.5", "discount 0.8"]


@pytest.mark.parametrize("timescale", [{"discount": 0.8}, {"horizon": 4}])
def test_errors_with_an_estimated_model_match_the_jackknife(timescale):
    mdp = ji.envs.make("machine")
    policy = ji.solve(mdp, discount=0.8, temperature=1.0).policy
    demos = ji.envs.simulate(mdp, policy, episodes=3_000, length=10)  # so that no pair hangs on one step
    demos = replace(demos, cluster=demos.episode % 100)
    order = np.argsort(mdp.actions)
    logs = [demos, *(demos.subset(demos.cluster != left) for left in range(100))]
    fits = ji.fit(
        None,
        [log.to_table() for log in logs],
        PLAIN,
        features=mdp.features[:, order],
        cluster="cluster",
        standard_errors="clustered",
        **timescale,
    )
    np.testing.assert_allclose(fits.weights_se[0], fits.weights[1:].std("environment") * 99**0.5, rtol=0.05)
    counted = replace(mdp, dynamics=estimate_dynamics(demos)[0])
    assert ji.fit(counted, demos, PLAIN, standard_errors="clustered", **timescale).weights_se[0] < fits.weights_se[0, 0]


def test_errors_cover_where_episodes_differ():
    mdp = ji.envs.make("machine")
    pooled = ji.fit(mdp, unlike_log(mdp, 0.8, 40_000, 1_000), discount=0.8).weights
    fits = {
        kind: ji.fit(mdp, [unlike_log(mdp, 0.8, 60, seed) for seed in range(60)], discount=0.8, standard_errors=kind)
        for kind in ("auto", "scores")
    }
    covered = {kind: float((abs(fit.weights - pooled) < 2 * fit.weights_se).mean()) for kind, fit in fits.items()}
    assert covered["scores"] < 0.88 < 0.9 < covered["auto"]


@settings(max_examples=5)
@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=3), st.lists(st.floats(-3, 3), min_size=3, max_size=3))
def test_units_and_origins_change_no_policy_and_no_verdict(origins, powers):
    (mdp, demos), units = machine_log(), 10.0 ** np.array(powers) * [1, -1, 1]
    plain, moved = (ji.cross_validate(mdp, demos, features=x) for x in (mdp.features, (mdp.features + origins) * units))
    np.testing.assert_allclose(moved.policy, plain.policy, atol=1e-6)
    np.testing.assert_allclose(moved.weights * units, plain.weights, rtol=1e-5)
    np.testing.assert_allclose(moved.reward, (mdp.features + origins) @ plain.weights.values, rtol=1e-4, atol=1e-3)
    for name in ("verdict", "best_discount", "plausible"):
        assert moved[name].equals(plain[name])


def test_the_interval_for_the_discount_is_the_profile_likelihoods():
    mdp, demos = machine_log(episodes=300)
    best = ji.cross_validate(mdp, demos)
    grid = np.linspace(0.6, 0.95, 36)
    profile = np.array(
        [baseline.maxent(mdp.dynamics.to_dense(), counts_of(demos), d, mdp.features, method="newton")[2] for d in grid]
    )
    ends = np.interp([best.discount_low, best.discount_high], grid, 2 * (profile.max() - profile))
    np.testing.assert_allclose(ends / float(best.discount_design_effect), 3.87, rtol=0.07)
    joint = ji.fit(mdp, demos, ji.MaxEnt(prior=None, learn_discount=True), discount=0.5)
    assert joint.learned_discount == pytest.approx(grid[profile.argmax()], abs=0.01)
    assert joint.objective == pytest.approx(float(joint.log_likelihood), abs=1e-9)
    for name in ("discount_low", "discount_high"):
        assert joint[name] == pytest.approx(float(best[name]), abs=0.02)
    np.testing.assert_allclose(best.weights_high - best.weights_low, 3.92 * joint.weights_se, rtol=0.1)


@pytest.mark.parametrize("discount", [0.0, 0.97, 0.999])
def test_the_search_goes_past_the_edges_and_between_the_candidates(discount):
    mdp = ji.envs.make("machine")
    mdp = replace(mdp, dynamics=ji.Dynamics.from_dense(0.1 * mdp.dynamics.to_dense() + 0.9 * np.eye(12)[:, None]))
    policy = ji.solve(mdp, discount=discount, temperature=1.0).policy
    visits = np.random.default_rng(0).multinomial(300_000, policy.values)
    state, action = np.nonzero(visits)
    best = ji.cross_validate(
        mdp, ji.Demonstrations.from_arrays(mdp.states[state], mdp.actions[action], weight=visits[state, action])
    )
    assert abs(best.best_discount - discount) < (0.002 if discount else 0.05)
    assert best.discount_low - 1e-3 <= discount <= best.discount_high + 1e-3
    np.testing.assert_allclose(best.weights[1:], TRUE_WEIGHTS[1:], rtol=0.01)


def test_no_prior_is_no_prior():
    mdp, demos = machine_log(episodes=10)
    assert ji.fit(mdp, demos, discount=0.8, prior=None).weights.equals(ji.fit(mdp, demos, PLAIN, discount=0.8).weights)
    assert ji.cross_validate(mdp, demos, discount=0.8, prior=None).weights.equals(
        ji.cross_validate(mdp, demos, PLAIN, discount=0.8).weights
    )


def test_the_verdict_comes_first():
    mdp, demos = machine_log()
    random = ji.envs.simulate(mdp, np.full((12, 3), 1 / 3), episodes=100, length=30)
    habits = np.random.default_rng(0).dirichlet(np.full(3, 0.5), 12)
    quirky = ji.envs.simulate(mdp, habits, episodes=100, length=30)
    for log, words in ((random, "No reward was found"), (quirky, "Cloning the log's"), (demos, "A reward explains")):
        assert describe(ji.cross_validate(mdp, log)).startswith(words)
    assert "3 states were never visited" in describe(ji.cross_validate(mdp, demos.subset(demos.state_code < 9)))


def test_missing_features_are_noticed_and_unlike_episodes_are_not_blamed():
    mdp = ji.envs.make("machine")
    bonus = mdp.reward + np.outer(np.arange(12) == 3, [0, 1.0, 0])
    policy = ji.solve(mdp, bonus, discount=0.8, temperature=1.0).policy
    report = describe(ji.cross_validate(mdp, ji.envs.simulate(mdp, policy, episodes=200, length=30)))
    assert "miss something: episodes depart from the fit in the same way, most of all in wear 03" in report
    logs = [unlike_log(mdp, 0.8, 40, seed) for seed in range(20)]
    assert sum(ji.cross_validate(mdp, log, discount=0.8, intervals=False).misfit_p < 0.05 for log in logs) <= 3


def test_a_named_held_out_log_is_scored_and_never_fitted():
    (mdp, demos), (_, other) = machine_log(), machine_log(episodes=30, seed=1)
    result = ji.cross_validate(mdp, demos, discount=[0.2, 0.8], held_out=other.to_table())
    fits = ji.fit(mdp, demos, discount=[0.2, 0.8])
    np.testing.assert_allclose(result.score, ji.score(fits, other).log_likelihood)
    np.testing.assert_allclose(result.weights, fits.weights[1])
    assert result.cloning_score == pytest.approx(
        float(ji.score(ji.fit(mdp, demos, "cloning", discount=0), other).log_likelihood)
    )
    with pytest.raises(ji.InputError, match="not both"):
        ji.cross_validate(mdp, demos, held_out=other, folds=3)


def test_folds_keep_clusters_whole_whatever_their_names():
    mdp, demos = machine_log(episodes=30)
    table = demos.to_table().assign(person=lambda t: t.episode // 10)
    renamed = table.assign(person=table.person.map({0: "z", 1: "a", 2: "m"})).sort_values("person", kind="stable")
    results = [ji.cross_validate(mdp, each, discount=0.8, cluster="person") for each in (table, renamed)]
    expected = sum(
        ji.score(ji.fit(mdp, table[table.person != k], discount=0.8), table[table.person == k]).log_likelihood
        for k in range(3)
    )
    np.testing.assert_allclose([result.score for result in results], float(expected))


def test_occupancy_matching_does_not_chase_the_luck_of_transitions():
    grid = ji.envs.make("gridworld-simple", size=5)
    mdp = replace(grid, reward=np.random.default_rng(0).uniform(-3, 3, 25), features=None)
    policy = ji.solve(mdp, discount=0.9, temperature=1.0).policy
    demos = ji.envs.simulate(mdp, policy, episodes=1_000, length=60)
    visits = np.bincount(demos.pair, 0.9**demos.step).reshape(9, 25).T / 1_000
    measure = ji.Occupancy(visits * 10 / visits.sum())
    for fit in (ji.fit(mdp, demos, ji.MaxEnt(objective="occupancy"), discount=0.9), ji.fit(mdp, measure, discount=0.9)):
        assert np.std(fit.reward.values - mdp.reward) < 0.5


def test_the_lp_does_not_collapse_on_few_demonstrations():
    grid = ji.sweep(
        "objectworld-nonlinear",
        "lp",
        environments=4,
        coverage=0.1,
        discount=[0.85, 0.9, 0.95, 0.99],
        validate=False,
        progress=False,
    )
    errors = grid.error_count.mean("environment")
    assert errors.max() < errors.min() + 10


@pytest.mark.parametrize("by_action", [False, True])
def test_weights_for_the_states_are_more_features(by_action):
    rng, grid = np.random.default_rng(0), ji.envs.make("gridworld-simple", size=8)
    dynamics = ji.Dynamics.from_dense(grid.dynamics.to_dense(), terminal=np.arange(64) == 7)
    features = rng.choice([-1.0, 0.0, 1.0], (64, 9, 3) if by_action else (64, 3))
    own = np.broadcast_to(np.eye(64)[:, None], (64, 9, 64)) if by_action else np.eye(64)
    mdp = ji.MDP(dynamics, grid.reward - 1, grid.start, features, final_value=0)
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.9, temperature=0.5).policy, episodes=30, length=10)
    fit = ji.fit(mdp, demos, discount=0.9, prior="gaussian(2) + States")
    spelled = ji.fit(
        mdp, demos, ji.MaxEnt(2.0, optimiser="fisher"), features=np.concatenate([features, own], -1), discount=0.9
    )
    np.testing.assert_allclose(np.append(fit.weights, fit.state_weights), spelled.weights, atol=1e-3)
    np.testing.assert_allclose(fit.weights_se, spelled.weights_se[:3], rtol=1e-3)
    np.testing.assert_allclose(ji.transfer(fit, mdp).policy, fit.policy, atol=1e-6)
    with pytest.raises(ji.InputError, match="all have"):
        ji.fit(mdp, demos, discount=0.9, prior=["1+states", "1"])


def test_few_demonstrations_get_the_usual_candidate_unless_they_reject_it():
    mdp, demos = ji.sweep_cell("objectworld-nonlinear", environment=0, coverage=0.3)[:2]
    best = ji.cross_validate(mdp, demos)
    assert (best.best_prior, best.best_discount) == ("sparse(3)+states", 0.95)
    np.testing.assert_allclose(best.reward, mdp.features @ best.weights.values + best.state_weights, atol=1e-8)
    np.testing.assert_allclose(ji.transfer(best, mdp).policy, best.policy, atol=1e-6)
    assert "under the prior sparse(3)+states" in describe(best)
