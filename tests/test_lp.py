import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_transitions

import jaxirl as ji
from jaxirl import baseline
from jaxirl.benchmark.jobs import sweep_data
from jaxirl.irl import normal_equations, superlu
from jaxirl.model import packing
from jaxirl.model.storage import Band

DISCOUNTS = [0.0, 0.05, 0.6, 0.9, 0.99]


def counts_of(demos, dynamics):
    counts = np.zeros(dynamics.allowed.shape)
    np.add.at(counts, (demos.state, demos.action), 1)
    return counts


def assert_matches_highs(dynamics, demos, discounts=DISCOUNTS, **options):
    fit = ji.fit(dynamics, demos, ji.LP.paper(), discount=discounts, **options)
    expected = [baseline.lp_paper(dynamics.to_sparse(), counts_of(demos, dynamics), d) for d in discounts]
    np.testing.assert_allclose(fit.objective, [cell[1] for cell in expected], rtol=1e-6, atol=1e-8)
    assert np.abs(fit.reward).max() <= 1 + 1e-6
    return fit, [cell[2] for cell in expected]


@pytest.mark.parametrize("task", ["gridworld-simple", "objectworld-nonlinear"])
def test_objectives_match_highs(task):
    for mdp, demos in sweep_data(task, 2, [0.1, 0.5, 1.0]):
        assert assert_matches_highs(mdp.dynamics, demos)[0].converged.all()


def test_objectives_match_highs_on_a_successor_table():
    mdp = ji.envs.make("garnet", states=120)
    action = ji.solve(mdp.dynamics, mdp.reward[:, 0], discount=0.9).policy.values.argmax(1)
    assert_matches_highs(mdp.dynamics, ji.Demonstrations.from_arrays(np.arange(50), action[:50]))


def test_large_programs_are_factored_on_the_host_once_a_step_and_only_for_unfinished_cells():
    mdp, rng = ji.envs.make("gridworld-simple", size=40), np.random.default_rng(0)
    demos = ji.envs.Walker(mdp, ji.solve(mdp, discount=0.99).policy.values).distinct_states(200, rng)
    order = rng.permutation(1_600)  # no longer a band
    dynamics = mdp.dynamics.reordered(order, np.arange(9))
    demos = ji.Demonstrations.from_arrays(np.argsort(order)[demos.state], demos.action)
    with mock.patch.object(superlu, "_factors", wraps=superlu._factors) as factors:
        fit = assert_matches_highs(dynamics, demos, [0.7, 0.99], batching="vmap")[0]
    assert fit.converged.all()
    assert factors.call_count == fit.iterations.sum() < 2 * fit.iterations.max()
    assert not superlu._kept


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin a process")
def test_the_host_solver_does_not_hang_on_one_core():
    script = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np
from jaxirl.irl import superlu
probs, states = np.ones((500, 1, 2_000), np.float32), np.arange(2_000)[None]
solve = jax.jit(lambda probs, rhs: superlu.solver(states, probs, 12.0, 1.0, 1, True)(rhs))
for _ in range(5):
    assert (solve(probs, probs[0, 0]) == 1 / 512).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(("n_states", "offsets"), [(20, (-1, 0, 1)), (131, (-9, 0, 2, 30)), (401, (0, 1, 70))])
def test_banded_normal_equations_match_a_dense_solve(n_states, offsets):
    rng, reached = np.random.default_rng(0), np.add.outer(offsets, np.arange(n_states))
    probs = rng.normal(size=(2, len(offsets), n_states)) * ((reached >= 0) & (reached < n_states))
    rows, rhs = packing.unpack(Band(probs, offsets), None).toarray(), rng.normal(size=n_states)
    with jax.enable_x64(True):
        solve = jax.jit(lambda rows, rhs: normal_equations.normal_solver(rows, 0.5, 1.0)(rhs))
        solution = np.asarray(solve(Band(probs, offsets), rhs))
    np.testing.assert_allclose(solution, np.linalg.solve(rows.T @ rows + np.eye(n_states) / 2, rhs), atol=1e-10)


@given(st.integers(0, 10**6))
def test_infeasible_margins_are_flagged_exactly_where_highs_finds_them(seed):
    dynamics = ji.Dynamics.from_dense(random_transitions(seed, 5, 3))
    demos = ji.Demonstrations.from_arrays(np.arange(3), np.random.default_rng(seed).integers(3, size=3))
    fit, dropped = assert_matches_highs(dynamics, demos, [0.3, 0.9])
    assert (fit.status != "converged").values.tolist() == dropped
    assert set(fit.status.values) <= {"converged", "margin-dropped", "degenerate"}


def test_a_contradiction_drops_the_margin_and_keeps_the_rest():
    dynamics = ji.Dynamics.from_dense(np.eye(4)[[[0, 1], [1, 0], [2, 3], [3, 3]]])
    fit, dropped = assert_matches_highs(dynamics, ji.Demonstrations.from_arrays([0, 1, 2], [1, 1, 1]), [0.5])
    assert dropped == [True]
    assert fit.status.item() == "margin-dropped"
    assert fit.objective.item() == pytest.approx(1.5)  # by hand: V(3) = 1, and V(2) = -1 + V(3) / 2


def test_the_l1_penalty_collapses_the_reward(switch):
    demos = ji.Demonstrations.from_arrays([0, 1], [1, 0])
    kept, lost = (ji.fit(switch, demos, ji.LP.paper(l1_penalty=p), discount=0.9) for p in (1.9, 2.1))
    np.testing.assert_allclose(kept.reward, [-1, 1], atol=1e-6)
    np.testing.assert_allclose(lost.reward, 0, atol=1e-6)
    assert (kept.status, lost.status) == ("converged", "degenerate")


def test_a_copy_of_the_experts_action_keeps_the_program_solvable():
    dynamics = ji.Dynamics.from_dense(np.eye(2)[[[0, 1, 1], [1, 0, 0]]])
    fit = ji.fit(dynamics, ji.Demonstrations.from_arrays([0, 1], [1, 0]), ji.LP.paper(), discount=0.9)
    assert fit.status == "converged"
    assert fit.policy[0].values.tolist() == [0, 0.5, 0.5]


def assert_demonstrations_optimal(dynamics, demos):
    fit = ji.fit(dynamics, demos, ji.LP(), discount=DISCOUNTS)
    assert fit.converged.all()
    shown = counts_of(demos, dynamics) > 0
    for discount in DISCOUNTS:
        policy = baseline.policy_iteration(dynamics.to_sparse(), fit.reward.sel(discount=discount).values, discount)[1]
        for chosen in (policy, fit.policy.sel(discount=discount).values):
            np.testing.assert_array_equal((chosen > 0)[shown.any(1)], shown[shown.any(1)])


def test_the_default_lp_keeps_every_demonstrated_action_optimal():
    for mdp, demos in sweep_data("objectworld-nonlinear", 2, [0.3, 0.8]):
        assert_demonstrations_optimal(mdp.dynamics, demos)


@given(st.integers(0, 10**6))
def test_the_default_lp_does_so_for_any_log(seed):
    rng = np.random.default_rng(seed)
    demos = ji.Demonstrations.from_arrays(rng.integers(5, size=6), rng.integers(3, size=6))
    assert_demonstrations_optimal(ji.Dynamics.from_dense(random_transitions(seed, 5, 3)), demos)


def test_the_default_lp_matches_highs_and_ignores_the_order_of_states():
    ((mdp, demos),) = sweep_data("gridworld-simple", 1, [0.4])
    fit, counts = ji.fit(mdp, demos, ji.LP(), discount=0.9), counts_of(demos, mdp.dynamics)
    plain = ji.fit(mdp, demos, ji.LP(tie_break=0), discount=0.9)
    assert plain.objective == pytest.approx(baseline.lp(mdp.dynamics.to_sparse(), counts, 0.9)[1], rel=1e-6)
    order = np.random.default_rng(0).permutation(100)
    shuffled = ji.Dynamics.from_dense(mdp.dynamics.to_dense()[order][:, :, order])
    again = ji.fit(
        shuffled, ji.Demonstrations.from_arrays(np.argsort(order)[demos.state], demos.action), ji.LP(), discount=0.9
    )
    np.testing.assert_allclose(again.reward, fit.reward[order], atol=1e-5)


def test_the_default_lp_loses_less_value_than_the_papers():
    grid = ji.sweep(
        method=["lp", "lp-paper"], environments=3, coverage=[0.3, 0.8], discount=[0.35, 0.6, 0.9], progress=False
    )
    loss = grid.value_loss.mean(["environment", "coverage"])
    assert loss.sel(algorithm="lp").max() < loss.sel(algorithm="lp-paper").min()


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ([0, 5], {"discount": 0.9}, "row 1: state 5 is out of range"),
        ([], {"discount": 0.9}, "no demonstrations"),
        ([0, 1], {"horizon": 3}, "not a horizon"),
    ],
)
def test_bad_input_is_named(switch, state, options, message):
    with pytest.raises(ji.InputError, match=message):
        ji.fit(switch, ji.Demonstrations.from_arrays(state, [0] * len(state)), ji.LP.paper(), **options)
