"""Hidden types, known subjects and memory."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from test_maxent import machine_log

import jaxirl as ji
from benchmarks.mixtures import MAZE, WEIGHTS, counts_and_start, mixed_log, switching_log
from jaxirl import baseline
from jaxirl.drivers.fit_report import describe
from jaxirl.drivers.fitting.cases import Case
from jaxirl.drivers.mixing import fitting
from jaxirl.runtime.options import Runtime

MACHINE = ji.envs.make("machine")


def test_two_types_with_their_own_discounts_are_recovered(tmp_path):
    log, truth = mixed_log(600, discounts=(0.5, 0.95))
    best = ji.cross_validate(MACHINE, log, ji.Mixture([1, 2, 3], own_discounts=True, restarts=3), folds=3)
    assert (best.best_types, best.fit_status) == (2, "converged")
    assert ((best.discount_low < [0.5, 0.95]) & (best.discount_high > [0.5, 0.95])).all()
    assert (abs(best.weights - WEIGHTS) < 3 * best.weights_se).all()
    assert best.share[0] == pytest.approx(np.mean(truth == 0), abs=0.03)
    assert (best.membership.argmax("type") == truth).mean() > 0.9
    assert "Type 1, 3" in describe(best)
    ji.save(best, tmp_path / "fit.nc")
    again = ji.load(tmp_path / "fit.nc")
    assert ji.score(again, log).log_likelihood == pytest.approx(float(best.log_likelihood))
    np.testing.assert_allclose(ji.transfer(again, MACHINE).policy, best.policy, atol=1e-6)
    assert ji.counterfactual(again.sel(type=1), MACHINE, scale={"wear": 2}, draws=8).welfare_change_high < 0
    assert list(ji.summary(best).table) == ["type 0", "type 1"]
    one = ji.cross_validate(
        MACHINE, machine_log(episodes=600)[1], ji.Mixture([1, 2, 3], own_discounts=True, restarts=3), folds=3
    )
    assert one.best_types == 1


@pytest.mark.parametrize("kind", [ji.Mixture, ji.Switching])
def test_the_likelihood_memberships_and_scores_equal_enumeration(kind):
    log = switching_log(40, 30)
    log = log.subset((log.episode >= 4) | (log.step <= 2 * log.episode))
    fit, tiny = ji.fit(MACHINE, log, kind(2), discount=0.8), log.subset(log.episode < 4)
    assert fit.converged
    moves = fit.transition.values if kind is ji.Switching else np.eye(2)
    chances, totals, last = fit.policy.values[:, tiny.state_code, tiny.action_code], [], []

    def joint(rows):
        paths = np.array(list(itertools.product((0, 1), repeat=len(rows))))
        return paths, fit.first_share.values[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(1) * chances[
            paths, rows
        ].prod(1)

    for episode in range(4):
        rows = np.flatnonzero(tiny.episode == episode)
        totals += np.diff([0, *(np.log(joint(rows[: n + 1])[1].sum()) for n in range(len(rows)))]).tolist()
        paths, weights = joint(rows)
        last += (weights @ paths / weights.sum()).tolist()[: None if kind is ji.Switching else 1]
    scores = ji.score(fit, log, "decision").log_likelihood
    assert fit.log_likelihood == pytest.approx(float(scores.sum()))
    np.testing.assert_allclose(scores.sel(decision=tiny.rows), totals)
    np.testing.assert_allclose(fit.membership[: len(last), 1], last, atol=1e-9)


@pytest.mark.parametrize("kind", [ji.Mixture, ji.Switching])
def test_em_never_lowers_its_objective_and_ends_where_numpy_does(kind):
    log = switching_log(100, 60) if kind is ji.Switching else mixed_log(200)[0]
    (case,) = Case.listed([MACHINE], [log], kind(2), None, 0.8)
    runs, batch = fitting._prepared(case, 0.8, None, "own", Runtime())
    cell = fitting._cell(runs, batch, 0, runs.units.copies)
    cell["start"] = cell["start"] + np.random.default_rng(0).normal(size=len(cell["start"]))
    climb = runs.run([cell | {"max_steps": np.int32(count)} for count in range(1, 60)])["objective"]
    assert np.diff(climb).min() > -1e-9
    assert len(np.unique(climb)) > 8
    fit = ji.fit(MACHINE, log, kind(2), discount=0.8)
    weights, _, likelihood = baseline.hidden_types(*counts_and_start(log), switching=kind is ji.Switching)
    assert fit.log_likelihood == pytest.approx(likelihood, abs=0.01)
    np.testing.assert_allclose(np.sort(fit.weights, 0), np.sort(weights, 0), atol=0.01)
    if kind is ji.Switching:
        np.testing.assert_allclose(np.diagonal(fit.transition), 0.95, atol=0.03)
        ji.plot.membership(fit)


def test_order_labels_and_counting_do_not_matter():
    table = mixed_log(100)[0].to_table()[["episode", "state", "action"]]
    twice = pd.concat([table, table.assign(episode=table.episode + 100)])
    method = ji.Mixture(2, shared="replace")
    plain = ji.fit(MACHINE, twice, method, discount=0.8)
    renamed = table.assign(episode=-table.episode, n=2).sort_values("episode", kind="stable")
    counted = ji.fit(MACHINE, ji.read_log(renamed, weight="n"), method, discount=0.8)
    np.testing.assert_allclose(counted.weights, plain.weights, atol=1e-3)
    np.testing.assert_allclose(counted.weights_se, plain.weights_se, rtol=1e-2)
    np.testing.assert_allclose(counted.membership.sel(episode=-7), plain.membership.sel(episode=7), atol=1e-3)
    assert plain.weights[0, 2] == plain.weights[1, 2]


def test_a_subject_keeps_one_type_and_known_subjects_are_drawn_together():
    log, truth = mixed_log(120, length=10)
    table = log.to_table().assign(
        mouse=np.char.add(np.array(["a", "b"])[truth], (np.arange(120) % 4).astype(str))[log.episode]
    )
    typed = ji.cross_validate(MACHINE, table, ji.Mixture([1, 2], by="mouse"), discount=0.8, folds=4)
    assert typed.membership.argmax("type").values.tolist() == [0] * 4 + [1] * 4
    assert ji.score(typed, table).log_likelihood == pytest.approx(float(typed.log_likelihood))
    alike, apart = (ji.fit(MACHINE, table, ji.Subjects("mouse", spread=x), discount=0.8) for x in (0.0, 1e3))
    pooled = ji.fit(MACHINE, table, discount=0.8, standard_errors="information")
    np.testing.assert_allclose(alike.weights[3], pooled.weights, atol=1e-3)
    np.testing.assert_allclose(alike.population_weights_se, pooled.weights_se, rtol=0.05)
    alone = ji.fit(MACHINE, table[table.mouse == "a1"], discount=0.8, prior=None)
    np.testing.assert_allclose(apart.weights.sel(subject="a1"), alone.weights, atol=0.01)
    within, across = (
        ji.cross_validate(MACHINE, table, ji.Subjects("mouse"), discount=0.8, cluster=x) for x in (None, "mouse")
    )
    assert within.best_spread > across.best_spread == 0
    strangers = table.assign(mouse="new")
    assert ji.score(alike, strangers).log_likelihood == pytest.approx(float(pooled.log_likelihood), abs=1e-3)
    assert "Subject a0" in describe(within)


def test_too_many_types_get_a_status_or_a_message():
    same = ji.Demonstrations.from_arrays(
        ["wear 03"] * 40, ["run", "service"] * 20, np.arange(40) // 4, check_steps=False
    )
    fit = ji.fit(MACHINE, same, ji.Mixture(2), discount=0.8)
    assert fit.status == "redundant-type"
    assert np.isfinite(fit.weights).all()
    for method, cause in (
        (ji.Mixture(11), "11 types need as many episodes"),
        (ji.Mixture(), "one value of types"),
        (ji.Subjects(spread=1), "column of subjects"),
        (ji.Mixture(2, shared="x"), "unknown feature"),
    ):
        with pytest.raises(ji.InputError, match=cause):
            ji.fit(MACHINE, same, method, discount=0.8)


def habit_log():
    mdp = ji.with_memory(MACHINE, actions=1)
    policy = ji.solve(mdp, mdp.features @ [*WEIGHTS[0], 1.5], discount=0.8, temperature=1.0).policy
    drawn = ji.envs.simulate(mdp, policy, episodes=200, length=30)
    return mdp, ji.Demonstrations.from_arrays(
        MACHINE.states[mdp.history.table[drawn.state_code, 0]], drawn.action, drawn.episode
    )


def test_a_habit_is_noticed_and_then_fitted(tmp_path):
    mdp, log = habit_log()
    assert "Counts that remember the last" in describe(ji.cross_validate(MACHINE, log))
    assert not ji.cross_validate(*machine_log()).memory_wins
    best = ji.cross_validate(mdp, log, discount=0.8)
    assert not best.memory_wins
    assert abs(best.weights.sel(feature="repeats the action 1 back") - 1.5) < 3 * best.weights_se[-1]
    ji.save(best, tmp_path / "fit.nc")
    assert ji.score(ji.load(tmp_path / "fit.nc"), log).log_likelihood == pytest.approx(float(best.log_likelihood))
    nested = ji.fit(ji.with_memory(replace(MACHINE, features=None), actions=1), log, discount=0.8)
    assert nested.log_likelihood > best.log_likelihood


def test_only_histories_that_can_occur_are_stored_and_they_change_no_value():
    chain = replace(ji.envs.make("double-chain", length=5), horizon=None)
    mdp, moves = ji.with_memory(chain, actions=1, states=2), chain.dynamics.to_dense()
    steps = np.argwhere(moves)
    pairs = {(a[0], *b) for a in steps for b in steps if a[2] == b[0]}
    assert mdp.dynamics.n_states == 5 + len(steps) + len(pairs)
    values = ji.solve(chain, discount=0.9).value.values
    np.testing.assert_allclose(ji.solve(mdp, discount=0.9).value, values[mdp.history.table[:, 0]], atol=1e-6)


def test_features_may_vary_by_step():
    features = MACHINE.features * np.array([[1, 1, 1], [1, 0.2, 1], [1, 1, 0.3]])[:, None, None]
    policy = ji.solve(MACHINE, features @ WEIGHTS[0], horizon=3, temperature=1.0).policy
    log = ji.envs.simulate(MACHINE, policy, episodes=3_000, length=3)
    labelled = xr.DataArray(features, {"step": [1, 2, 3]}, ("step", "state", "action", "feature"))[::-1]
    fit = ji.fit(MACHINE, log, ji.MaxEnt(deadline=True), features=labelled, horizon=3)
    assert (abs(fit.weights - WEIGHTS[0]) < 3 * fit.weights_se).all()
    assert ji.score(fit, log).log_likelihood == pytest.approx(float(fit.log_likelihood))


def test_types_with_a_weight_for_each_of_many_states():
    grid = ji.envs.make("gridworld-simple", size=9)
    logs = [
        ji.envs.simulate(
            grid, ji.solve(grid, 3 * np.eye(81)[goal], discount=0.8, temperature=1.0).policy, episodes=60, length=10
        ).to_table()
        for goal in (10, 70)
    ]
    fit = ji.fit(
        grid,
        pd.concat([logs[0], logs[1].assign(episode=logs[1].episode + 60)]),
        ji.Mixture(2, restarts=3, prior=1.0),
        discount=0.8,
    )
    assert fit.converged
    assert sorted(fit.reward.argmax("state").values) == [10, 70]


def test_the_command_fits_types_and_memory(jaxirl, tmp_path):
    jaxirl("example")
    mixed_log(100)[0].to_table().to_csv(tmp_path / "log.csv", index=False)
    files = "fit log.csv --model example/transitions.csv --features example/features.csv --discount 0.8 --folds 2"
    status, shown = jaxirl(f"{files} --method mixture --types 1,2 --share replace --memory 1")
    assert (status, "Types: 2" in shown) == (0, True)
    assert pd.read_csv(tmp_path / "results/fit/membership.csv").shape == (100, 3)
    assert (tmp_path / "results/fit/figures/membership.png").exists()
    assert "--types is not for maxent" in jaxirl(f"{files} --types 2")[0]


@pytest.mark.slow
@pytest.mark.skipif(not MAZE.exists(), reason="the labyrinth is not distributed with jaxirl")
def test_the_labyrinth():
    from benchmarks.mixtures import labyrinth

    assert next(iter(labyrinth()))[1] > -0.655
