from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from oracles import random_transitions

import jaxirl as ji
from benchmarks.ace_cvxpy import ace_optimum
from jaxirl import baseline, kernels
from jaxirl.benchmark.jobs import ace_instance
from jaxirl.exploration.strategies import STRATEGIES
from jaxirl.runtime.programs import compilations


def explore(*arguments, **options):
    return ji.explore(*arguments, progress=False, **options)


@pytest.mark.parametrize(
    ("env", "epsilon"), [("obstacle-grid", None), ("double-chain", None), ("obstacle-grid", 0.02), ("chain", 0.01)]
)
def test_ace_matches_clarabel_and_its_certificate_brackets_the_optimum(env, epsilon, x64):
    transitions, start, visits = ace_instance(env)
    constraint = (
        {} if epsilon is None else {"reward": np.random.default_rng(0).random(visits.shape), "epsilon": epsilon}
    )
    optimum = ace_optimum(transitions, start, visits, 50.0, **constraint)
    ace = kernels.solve_ace(ji.Dynamics.from_dense(transitions), start, visits, 50.0, **constraint)
    assert ace.status == 0
    assert ace.lower * (1 - 1e-6) <= optimum <= ace.upper * (1 + 1e-6)
    assert ace.upper == pytest.approx(optimum, rel=1e-3)
    np.testing.assert_allclose(
        baseline.occupancy(transitions, np.asarray(ace.policy), start, horizon=len(visits)), ace.visits, atol=1e-10
    )
    if constraint:
        assert optimum < 0.99 * ace_optimum(transitions, start, visits, 50.0)  # it binds


def test_the_accuracy_update_matches_a_linear_program(x64):
    transitions, start, visits = ace_instance("obstacle-grid")
    reward, dynamics = np.random.default_rng(0).random(visits.shape), ji.Dynamics.from_dense(transitions)
    ours = kernels.plausible_accuracy(dynamics, start, kernels.width(visits, clip=False), reward, 0.02)
    assert ours == pytest.approx(ace_optimum(transitions, start, visits, 0.0, reward=reward, epsilon=0.02), rel=1e-5)


def test_the_true_error_lies_under_the_bound(x64):
    horizon, samples, held = 3, 100_000, []
    for seed in range(100):
        rng, transitions = np.random.default_rng(seed), random_transitions(seed, steps=(horizon,))
        estimate, reward = rng.multinomial(samples, transitions) / samples, rng.random((horizon, 4, 2))
        value, q = baseline.backward(transitions, reward, horizon)
        model, widths = ji.Dynamics.from_dense(estimate), kernels.width(np.full(q.shape, samples))
        learned = ji.theory.feasible_reward(model, baseline.greedy(q), value, value[..., None] - q)
        policy, bound = rng.dirichlet([1, 1], (horizon, 4)), kernels.error_bound(model, widths)
        error = baseline.backward(estimate, learned - reward, horizon, policy=policy)[1]
        held.append((np.abs(learned - reward) <= widths).all() and (np.abs(error) <= bound).all())
    assert bound[0].max() < 0.2 * horizon  # far from its trivial cap
    assert np.mean(held) >= 0.9
    restricted = kernels.error_bound(
        model, widths * np.array([1, 2]), plausible=np.broadcast_to([True, False], q.shape)
    )
    np.testing.assert_allclose(restricted[..., 0], bound[..., 0])


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "travel-paper"])
def test_every_strategy_learns_and_spends_its_budget(strategy):
    runs = explore("obstacle-grid", strategy, episodes_per_round=20, max_samples=6_000, seeds=6)
    np.testing.assert_array_equal(runs.visits.sum(["step", "state", "action"]), 6_000)
    assert runs.regret[:, -1].mean() < 0.15
    assert runs.converged.all()


def test_the_reported_regret_is_that_of_the_returned_policy_and_one_program_serves_all():
    mdp = ji.envs.make("obstacle-grid")
    runs = explore(mdp, seeds=3, max_samples=20)
    before = compilations.count
    again = explore(mdp, seeds=[2], max_samples=400, workers=1)
    explore(mdp, seeds=5, episodes_per_round=7, max_samples=70, delta=0.2, expert_error=0.1)
    assert compilations.count == before
    np.testing.assert_array_equal(again.regret[0, :2], runs.regret[2])
    transitions = mdp.dynamics.to_dense()
    best, worst = (sign * mdp.start @ baseline.backward(transitions, sign * mdp.reward, 10)[0][0] for sign in (1, -1))
    earned = mdp.start @ baseline.backward(transitions, mdp.reward, 10, policy=runs.policy[0].values)[0][0]
    assert runs.regret[0, -1] == pytest.approx((best - earned) / (best - worst))


def test_the_published_strategy_matches_the_numpy_baseline():
    mdp = ji.envs.make("obstacle-grid")
    ours = explore(mdp, "aceirl-paper", episodes_per_round=2, max_samples=60, seeds=200).regret.mean("samples")
    theirs = [
        baseline.explore(mdp.dynamics.to_dense(), mdp.reward, mdp.start, 10, "aceirl-paper", 2, 3, seed)[0].mean()
        for seed in range(30)
    ]
    assert abs(ours.mean() - np.mean(theirs)) < 3 * ours.std() * np.sqrt(1 / 200 + 1 / 30)


@pytest.mark.parametrize("env", ["obstacle-grid", "random-mdp"])
def test_the_default_is_sound_with_a_mistaken_expert_and_per_step_dynamics(env):
    runs = explore(env, episodes_per_round=100, max_samples=30_000, seeds=6, expert_error=0.1)
    assert runs.regret[:, -1].max() < 0.01


def test_misses_are_misses_and_the_papers_rule_stops():
    runs = explore("obstacle-grid", "random", max_samples=10, threshold=1e-9, seeds=4)
    assert runs.samples_to_threshold.isnull().all()
    assert (runs.status == "missed").all()
    tiny = ji.MDP(ji.Dynamics.from_dense(random_transitions(0, 2, 2)), [0, 1], [0.5, 0.5], horizon=2)
    runs = explore(tiny, episodes_per_round=2_000, max_samples=10**6, epsilon=2.0, seeds=2)
    assert runs.converged.all()
    assert (runs.accuracy.min("samples") <= 2).all()
    assert (runs.samples_used < 10**6).all()


def test_episodes_that_end_are_explored():
    mdp = replace(ji.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1", is_slippery=False)), horizon=8)
    runs = explore(mdp, "follow-expert", episodes_per_round=20, max_samples=3_200, seeds=3)
    assert runs.visits.sel(state=mdp.dynamics.terminal).sum() == 0
    assert runs.regret[:, -1].max() < 1e-9


def test_by_hand_with_a_resume_and_a_bad_expert(tmp_path):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    mdp = ji.MDP.from_gymnasium(env)
    actions = ji.solve(mdp, discount=0.9).policy.values.argmax(1)

    def expert(state, step):
        return actions[state]

    whole = ji.Explorer(env, horizon=8).run(env, expert, rounds=12, episodes_per_round=4)
    assert ji.evaluate(mdp, whole.policy, horizon=8).value[0, 0] == pytest.approx(1)
    first = ji.Explorer(env, horizon=8)
    first.run(env, expert, rounds=5, episodes_per_round=4)
    first.save(tmp_path / "explorer.nc")
    resumed = ji.Explorer.load(tmp_path / "explorer.nc").run(env, expert, rounds=7, episodes_per_round=4)
    assert resumed.identical(whole)

    kept = first.samples
    with pytest.raises(ji.InputError, match=r"expert action 9 .* out of range"):
        first.run(env, lambda state, step: 9 if step else 1, rounds=1)
    assert first.samples == kept + 1
    generative = ji.Explorer(env, "uniform", horizon=8)
    with pytest.raises(ji.InputError, match="needs a generative model"):
        generative.run(env, expert, rounds=1)
    assert generative.run(env, expert, rounds=1, episodes_per_round=3, generative=lambda s, a, h: s).samples_used == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [({"delta": 1.0}, "delta"), ({"max_samples": 5}, "one round"), ({"strategy": "x"}, "unknown strategy")],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ji.InputError, match=message):
        explore("chain", **options)


@pytest.mark.slow
def test_table_a1():
    from jaxirl.experiments import aceirl

    runs = [run for run in aceirl.paper_runs() if run.strategy in ("uniform", "random", "greedy", "aceirl-paper")]
    distance = aceirl.table_a1(aceirl.compare(runs, None, stop="regret", progress=False))["z"].abs()
    assert len(distance) == 28
    assert distance[:-1].max() <= 3
    if distance.iloc[-1] > 3:
        pytest.xfail(f"full AceIRL on the obstacle grid is {distance.iloc[-1]:.2f} standard errors off: docs/aceirl.md")


@pytest.mark.slow
def test_table_a1_in_quick_form():
    from jaxirl.experiments import aceirl

    runs = [run for run in aceirl.paper_runs() if (run.env, run.episodes_per_round) == ("double-chain", 50)][:4]
    table = aceirl.table_a1(aceirl.compare(runs, None, stop="regret", seeds=20, progress=False))
    assert table["strategy"].tolist() == ["uniform", "random", "greedy", "aceirl-paper"]
    assert table["z"].abs().max() <= 3
