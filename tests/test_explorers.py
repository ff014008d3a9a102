"""The default explorer's reward, and the confident stop."""

from dataclasses import replace

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest

import jaxirl as ji
from benchmarks.exploration import WALLS, explore, shuffled, slippery_grid
from jaxirl import baseline
from jaxirl.envs.changes import swapped
from jaxirl.exploration import confidence


def regret(mdp, policy):
    moves = mdp.dynamics.to_dense()
    best, worst = (sign * mdp.start @ baseline.backward(moves, sign * mdp.reward, 20)[0][0] for sign in (1, -1))
    return (best - mdp.start @ baseline.backward(moves, mdp.reward, 20, policy=policy)[0][0]) / (best - worst)


def test_the_reward_transfers_and_the_reported_regret_is_that_of_transfer(tmp_path):
    grid = slippery_grid()
    changes = {"walls": slippery_grid(WALLS), "swapped": swapped(grid)}
    runs = explore(grid, episodes_per_round=10, max_samples=2_000, seeds=3, transfer_to=changes)
    ji.save(runs, tmp_path / "runs.nc")
    for name, world in changes.items():
        found = [regret(world, policy) for policy in ji.transfer(ji.load(tmp_path / "runs.nc"), world).policy.values]
        np.testing.assert_allclose(runs.transfer_regret.sel(change=name)[:, -1], found, atol=1e-9)
        assert max(found) < 0.1
    assert (runs.reward == runs.state_reward).all()
    np.testing.assert_allclose(runs.value_gap, runs.regret * (runs.value_gap / runs.regret).max(), atol=1e-9)


def test_the_default_needs_a_quarter_of_the_papers_samples_whatever_the_actions_names():
    runs = explore(shuffled("double-chain"), episodes_per_round=50, max_samples=20_000, stop="regret", seeds=20)
    assert runs.converged.all()
    assert runs.samples_to_threshold.mean() < 11_580 / 4


def test_features_carry_the_reward_to_where_they_move():
    features = pd.DataFrame({"goal": np.arange(25) == 14, "corner": np.arange(25) == 0}) * 1.0
    runs = explore(slippery_grid(), features=features, episodes_per_round=10, max_samples=1_000, seeds=2)
    moved = replace(slippery_grid(), reward=np.eye(25)[22], features=features.assign(goal=np.eye(25)[22]).iloc[:, ::-1])
    assert max(regret(moved, policy) for policy in ji.transfer(runs, moved).policy.values) < 0.02


def test_numbering_does_not_matter_and_consistent_answers_are_followed():
    rng = np.random.default_rng(0)
    samples = rng.integers([8, 16, 4, 16, 4], size=(60, 5))
    states, actions = rng.permutation(16), np.argsort(rng.random((16, 4)))
    plain, renamed = ji.Explorer((16, 4), horizon=8), ji.Explorer((16, 4), horizon=8)
    for step, state, action, following, answer in samples.tolist():
        plain.observe(step, state, action, following or None, answer)
        moved = states[following] if following else None
        renamed.observe(step, states[state], actions[state, action], moved, actions[state, answer])
    one, other = plain.update(), renamed.update()
    for name in ("reward", "policy"):
        np.testing.assert_allclose(one[name], other[name].values[:, states[:, None], actions], atol=1e-6)
    np.testing.assert_allclose(plain.propose(), renamed.propose()[:, states[:, None], actions], atol=1e-3)
    answers = one.expert_actions
    assert (one.policy.where((answers == answers.sum("action")) & (answers > 0), 1) == 1).all()
    assert one.transitions.sum() == one.successor_counts.sum() == (samples[:, 3] > 0).sum()


def optimal_expert(env):
    mdp = ji.MDP.from_gymnasium(env)
    actions = ji.solve(mdp, discount=0.9, horizon=np.inf).policy.values.argmax(1)
    return mdp, lambda state, step: actions[state]


@pytest.mark.parametrize("strategy", ["aceirl", pytest.param("greedy", marks=pytest.mark.slow)])
def test_the_cliff_walk_ends(strategy):
    env = gymnasium.make("CliffWalking-v1")
    mdp, expert = optimal_expert(env)
    result = ji.Explorer(env, strategy, horizon=20).run(env, expert, rounds=25, episodes_per_round=20)
    assert result.samples_used <= 10_000
    if strategy == "aceirl":
        for policy in (result.policy, ji.transfer(result, mdp).policy):
            assert ji.evaluate(mdp, policy, horizon=20).value.values[0] @ mdp.start == pytest.approx(-13)
    else:  # the published step keeps its reward's sign where episodes end
        assert result.reward.min() < 0


def test_the_lake_is_crossed_by_its_shortest_path_with_confidence(tmp_path):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    mdp, expert = optimal_expert(env)
    explorer = ji.Explorer(env, horizon=8)
    assert explorer.run(env, expert, rounds=3, episodes_per_round=50, stop="confident").value_bound > 0.4
    explorer.save(tmp_path / "explorer.nc")
    result = ji.Explorer.load(tmp_path / "explorer.nc").run(env, expert, rounds=40, episodes_per_round=50, epsilon=0.4)
    assert result.value_bound <= 0.4
    assert result.samples_used < 10_000
    assert ji.evaluate(mdp, result.policy[:6], horizon=6).value[0, 0] == pytest.approx(1)


def test_an_episode_that_is_cut_short_or_strays_counts_against_the_bound():
    explorer = ji.Explorer((16, 4), horizon=8)
    for step in range(8):
        explorer.observe(step, step, 1, step + 1, 1)
    explorer.update()
    for length, strays_at in ((8, None), (3, None), (8, 6)):
        for step in range(length):
            explorer.observe(step, step, 1 + (step == strays_at), step + 1, 1)
    assert explorer.update().losses[1] == pytest.approx(5 / 8 + 2 / 8)


@pytest.mark.parametrize("expert_error", [0.0, 0.2])
def test_the_confident_stop_is_right(expert_error):
    runs = explore("obstacle-grid", stop="confident", epsilon=0.5, seeds=6, expert_error=expert_error)
    assert runs.converged.all()
    assert (runs.value_bound.min("samples") <= 0.5).all()
    assert not (runs.value_gap > runs.value_bound).any()
    assert runs.samples_used.max() < 200_000


@pytest.mark.parametrize("slips", [0.0, 0.02, 0.3])
def test_the_bound_holds_at_every_reading(slips, x64):
    """One step, many rare states, and the reward under which an unsettled or wrong action loses everything."""
    chances, delta = 1 / np.arange(1, 41) / (1 / np.arange(1, 41)).sum(), 0.3

    def fails(key):
        def play(carry, key):
            (record, answers), keys = carry, jax.random.split(key)
            state = jax.random.choice(keys[0], 40, (1, 20), p=chances)
            answers = answers.at[0, jax.random.bernoulli(keys[1], slips, (20,)) * 1, state[0]].add(1)
            lost = confidence.loss(record, state, record.settled[0, state].clip(0), True)
            record = confidence.advanced(record, 20, lost, answers, delta)
            bound = confidence.value_bound(record, confidence.following(record, 0 * answers, True), delta)
            return (record, answers), (chances @ (record.settled[0] != 0), bound)

        return jax.lax.scan(play, (confidence.Record.blank(1, 40), np.zeros((1, 2, 40))), jax.random.split(key, 400))[1]

    gap, bound = jax.vmap(fails)(jax.random.split(jax.random.key(0), 100))
    assert (gap > bound + 1e-9).any(1).mean() <= delta
    assert bound[:, -1].mean() < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": "confident"}, "needs epsilon"),
        ({"stop": "confident", "epsilon": 1, "strategy": "uniform"}, "needs episodes"),
        ({"stop": "confident", "epsilon": 1, "expert_error": 0.5}, "below 0.5"),
        ({"transfer_to": "walls"}, "unknown change"),
        ({"transfer_to": "swapped", "strategy": "ace-rf"}, "nothing to transfer"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ji.InputError, match=message):
        explore("chain", **options)


def test_the_command_stops_with_confidence_and_reports_transfer(jaxirl, tmp_path):
    assert jaxirl("explore --env obstacle-grid --stop confident --epsilon 1 --seeds 2 --transfer-to swapped")[0] == 0
    summary = pd.read_csv(tmp_path / "results/explore/summary.csv").iloc[0]
    assert summary["value_gap"] <= summary["value_bound"] <= 1
    assert summary["stopped"] == 2
    plan = ji.transfer(ji.load(tmp_path / "results/explore"), swapped(ji.envs.make("obstacle-grid")))
    assert plan.converged.shape == (1, 1, 2)


@pytest.mark.slow
def test_taxi_with_a_long_horizon_fits_in_a_gigabyte():
    from benchmarks.processes import probe

    script = """
import gymnasium
env = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")))
ji.Explorer(env, horizon=200).run(env, lambda state, step: state % 6, rounds=3, episodes_per_round=5)
"""
    assert probe(script)["peak"] < 1
