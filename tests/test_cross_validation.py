from dataclasses import replace

import numpy as np
import pytest
from test_maxent import TRUE_WEIGHTS, counts_of, machine_log

import jaxirl as ji
from jaxirl import baseline
from jaxirl.benchmark.jobs import sweep_data
from jaxirl.drivers import fit_report
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.inputs.estimation import estimate_dynamics


def fold_of_rows(demos, split):
    unit, episode = split.members.nonzero()
    assert sorted(episode) == list(range(demos.n_episodes))
    return split.fold[unit[episode.argsort()]][demos.episode]


def test_scores_match_the_baseline_and_the_winner_is_refitted():
    mdp, demos = machine_log()
    discounts = [0.2, 0.8, 0.99]
    result = ji.cross_validate(mdp, demos, discount=discounts)
    fold = fold_of_rows(demos, Split.of(demos, 5, 0))
    folds = [counts_of(demos.subset(fold == k)) for k in range(5)]
    expected = baseline.cross_validate(mdp.dynamics.to_dense(), folds, discounts, mdp.features)
    np.testing.assert_allclose(result.score, expected, atol=0.02)
    assert result.best_discount == 0.8
    np.testing.assert_allclose(result.reward, ji.fit(mdp, demos, discount=0.8).reward)
    assert result.uniform_score == pytest.approx(len(demos) * np.log(1 / 3))
    assert result.uniform_score < result.cloning_score < 0


@pytest.mark.parametrize("discount", [0.5, 0.8, 0.95])
def test_the_plausible_set_and_the_intervals_cover_the_truth(discount):
    runs = [ji.cross_validate(*machine_log(discount, 200, seed), bootstrap=200, seed=seed) for seed in range(20)]
    assert np.mean([run.plausible.sel(discount=discount) for run in runs]) >= 0.9
    assert np.mean([(run.weights_low <= TRUE_WEIGHTS) & (run.weights_high >= TRUE_WEIGHTS) for run in runs]) >= 0.9
    larger = ji.cross_validate(*machine_log(discount, 10_000))
    assert larger.plausible.sum() <= np.mean([run.plausible.sum() for run in runs]) / 2


def test_the_horizon_of_a_myopic_agent_is_found():
    mdp = ji.envs.make("machine")
    policy = ji.solve(mdp, horizon=3, temperature=1.0).policy.isel(step=0)
    result = ji.cross_validate(mdp, ji.envs.simulate(mdp, policy, episodes=2_000, length=30), horizon=[1, 2, 3, 5, 9])
    assert result.best_horizon == 3
    assert "Best horizon: 3" in fit_report.describe(result)
    np.testing.assert_allclose(ji.transfer(result, mdp).policy, result.policy, atol=1e-9)


@pytest.mark.slow
def test_the_defaults_halve_the_papers_errors():
    ours, theirs = [], []
    for mdp, demos in sweep_data("objectworld-linear", 2, [0.3]):
        expert = ji.solve(mdp, discount=0.99).policy.values
        chosen = ji.cross_validate(mdp.dynamics, demos, features=mdp.features).policy.values
        ours.append(baseline.wrong_states(baseline.greedy(chosen, 1e-10), expert))
        policies = ji.fit(mdp, demos, ji.LP.paper(), discount=np.arange(1, 20) / 20).policy.values
        theirs.append(min(baseline.wrong_states(policy, expert) for policy in policies))
    assert sum(ours) <= sum(theirs) / 2


def test_a_greedy_method_is_scored_by_the_decisions_that_it_matches():
    ((mdp, demos),) = sweep_data("gridworld-simple", 1, [0.8])
    result = ji.cross_validate(mdp, demos, ji.LP(), discount=[0.0, 0.9], bootstrap=10)
    assert result.score[0] == pytest.approx(len(demos) / 9)
    assert result.best_discount == 0.9
    assert result.reward_low.shape == (100, 9)


def test_failures_are_never_selected_and_too_little_data_is_named(switch):
    demos = ji.Demonstrations.from_arrays([0, 1] * 5, [1, 0] * 5)
    result = ji.cross_validate(switch, demos, discount=0.9, prior=[None, 1.0])
    assert result.score[0] > result.score[1]
    assert result.status.values.tolist() == ["unbounded", "converged"]
    assert result.best_prior == "gaussian(1)"
    with pytest.raises(ji.InputError, match=r"no candidate could be fitted.*unbounded"):
        ji.cross_validate(switch, demos, ji.MaxEnt(prior=None))
    with pytest.raises(ji.InputError, match="only one"):
        ji.cross_validate(switch, ji.Demonstrations.from_arrays([0, 1], [1, 0], [0, 0]))
    with pytest.raises(ji.InputError, match="20 folds need 20 episodes"):
        ji.cross_validate(switch, demos, folds=20)


def test_held_out_rows_cannot_affect_a_folds_model():
    _, demos = machine_log(episodes=10)
    split = Split.of(demos, 5, 0)
    held, rng = fold_of_rows(demos, split) == 0, np.random.default_rng(0)
    scrambled = {
        name: np.where(held, rng.permutation(getattr(demos, name)), getattr(demos, name))
        for name in ("action_code", "next_code")
    }
    before, after = (estimate_dynamics(log, None, split.training()) for log in (demos, replace(demos, **scrambled)))
    np.testing.assert_array_equal(before[0].to_dense(), after[0].to_dense())
    assert np.abs(before[1].to_dense() - after[1].to_dense()).max() > 0.1


def test_unseen_pairs_move_as_their_action_does_and_endings_differ_from_cuts():
    log = {"state": [0, 1, 0, 2], "action": [0, 0, 1, 0], "episode": [0, 0, 1, 1]}
    (cut,) = estimate_dynamics(ji.Demonstrations.from_arrays(**log))
    np.testing.assert_allclose(cut.to_dense(), np.eye(3)[[[1, 2]] * 3])
    (ended,) = estimate_dynamics(ji.Demonstrations.from_arrays(**log, ended=[0, 1, 0, 0]))
    np.testing.assert_allclose(ended.to_dense()[:, 0], [[0, 1, 0], [0, 0, 0], [0, 0.5, 0]])
    expected = baseline.soft_values(ended.to_dense(), [0.0, 1, 2], 0.9)[0]
    np.testing.assert_allclose(ji.solve(ended, [0, 1, 2], discount=0.9, temperature=1.0).value, expected)


def test_a_fit_with_no_model_is_saved_scored_and_transferred(tmp_path):
    mdp, demos = machine_log(episodes=1_000)
    result = ji.cross_validate(None, demos.to_table(), features=mdp.features[:, [2, 0, 1]], discount=[0.3, 0.8])
    np.testing.assert_allclose(result.weights, TRUE_WEIGHTS, rtol=0.1)
    ji.save(result, tmp_path / "fit.nc")
    with pytest.raises(ji.InputError, match="exists already"):
        ji.save(result, tmp_path / "fit.nc")
    loaded = ji.load(tmp_path / "fit.nc")
    assert loaded.identical(result)
    assert ji.score(loaded, demos).log_likelihood == pytest.approx(float(result.log_likelihood))
    moved = ji.transfer(loaded, mdp)
    assert moved.action.values.tolist() == ["run", "service", "replace"]
    np.testing.assert_allclose(moved.policy, ji.solve(mdp, discount=0.8, temperature=1.0).policy, atol=0.03)


def test_the_bus_estimates_match_the_published_ones(bus):
    fit = ji.fit(*bus, ji.MaxEnt(prior=None), discount=[0.9999, 0.99, 0.9, 0])
    np.testing.assert_allclose(
        fit.weights, [[10.0750, 2.2930], [9.5303, 2.8706], [8.0871, 8.7889], [7.6358, 71.5133]], rtol=1e-3
    )
    np.testing.assert_allclose(
        fit.weights_se, [[1.582, 0.639], [1.391, 0.750], [0.874, 1.851], [0.720, 13.778]], rtol=1e-2
    )
    np.testing.assert_allclose(fit.log_likelihood, [-163.584, -163.748, -164.758, -165.458], atol=0.002, rtol=0)
    assert ji.cross_validate(*bus).plausible.sum() >= 15
