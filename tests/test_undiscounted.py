import itertools

import jax
import numpy as np
import optax
import pytest
from oracles import total_reward
from scipy import sparse

import jaxirl as ji
from jaxirl import kernels
from jaxirl.model.storage import Dense

# State 0 waits or moves on, state 1 moves on, and state 2 is the end.
WAIT = ji.Dynamics.from_dense(np.eye(3)[[[0, 1], [2, 2], [2, 2]]], terminal=[0, 0, 1])


def random_problem(seed, n_states=5, n_actions=3):
    """Whole rewards of both signs, so that ties and loops of no gain are common. Action 0 can always end."""
    rng = np.random.default_rng(seed)
    moves = np.eye(n_states + 1)[rng.integers(n_states + 1, size=(2, n_states, n_actions))]
    transitions = np.where(rng.random((n_states, n_actions, 1)) < 0.6, moves[0], 0.3 * moves[0] + 0.7 * moves[1])
    transitions[:, 0] = 0.5 * transitions[:, 0] + 0.5 * np.eye(n_states + 1)[1:]
    reward = rng.choice([-3, -2, -1, 0, 0, 0, 1, 2], (n_states, n_actions)).astype(float)
    waits = rng.random(n_states) < 0.5
    transitions[waits, 1], reward[waits, 1] = np.eye(n_states + 1)[:-1][waits], 0
    order = rng.permutation(n_actions)
    return transitions[:, order, :-1], reward[:, order]


def dense(transitions):
    """Always in one storage, so that one compiled program serves every problem."""
    return ji.Dynamics(Dense(np.moveaxis(transitions, 0, -1).copy()), can_end=True)


def test_values_equal_brute_force_and_every_choice_among_the_ties_earns_them():
    finite = ties = waits = 0
    for seed in range(150):
        transitions, reward = random_problem(seed)
        policies = itertools.product(range(3), repeat=5)
        best = np.max([total_reward(transitions, reward, list(policy)) for policy in policies], axis=0)
        plan = ji.solve(dense(transitions), reward, discount=1)
        np.testing.assert_allclose(plan.value, best, atol=1e-9, err_msg=f"seed {seed}")
        assert plan.status == ("converged" if np.isfinite(best).all() else "infinite")
        if plan.converged:
            choices = list(itertools.product(*map(np.flatnonzero, plan.policy.values)))
            for choice in choices:
                np.testing.assert_allclose(total_reward(transitions, reward, list(choice)), best, atol=1e-9)
            np.testing.assert_allclose(
                ji.evaluate(dense(transitions), plan.policy, reward, discount=1).value, best, atol=1e-9
            )
            stays = (transitions[np.arange(5), :, np.arange(5)] == 1) & (plan.policy.values > 0)
            finite, ties, waits = finite + 1, ties + (len(choices) > 1), waits + stays.any()
    assert finite > 50
    assert min(ties, waits, 150 - finite) > 5


@pytest.mark.parametrize("method", ["auto", "value-iteration"])
def test_waiting_is_not_worth_a_reward_that_must_be_paid_back(method):
    plan = ji.solve(WAIT, [[0, 10], [-8, -8], [0, 0]], discount=[0.5, 1], method=method)
    np.testing.assert_allclose(plan.value[:, 0], [6, 2])
    assert plan.policy.sel(discount=1).values[:2].tolist() == [[0, 1], [0.5, 0.5]]
    plan = ji.solve(WAIT, [[0, 5], [-8, -8], [0, 0]], discount=1, method=method)
    assert (plan.value[0], plan.policy.values[0].tolist()) == (0, [1, 0])


def test_the_kernels_agree_under_vmap_and_grad(x64):
    reward = np.array([[0.0, 10], [-8, -9], [0, 0]])
    plans = jax.vmap(lambda discount: kernels.optimal_values(WAIT, reward, discount))(np.array([0.5, 1]))
    np.testing.assert_allclose(plans.value[:, 0], [6, 2])
    slope = jax.grad(lambda reward: kernels.optimal_values(WAIT, reward, 1.0).value[0])(reward)
    np.testing.assert_allclose(slope, [[0, 1], [1, 0], [0, 0]])
    assert kernels.soft_values(WAIT, reward, 1.0).status == kernels.Status.INFINITE


def test_routes_of_one_cost_and_different_lengths_stay_tied():
    roads = ji.Dynamics.from_dense(np.eye(3)[[[2, 1], [2, 2], [2, 2]]], terminal=[0, 0, 1])
    assert ji.solve(roads, [[-2, -1], [-1, -1], [0, 0]], discount=1).policy.values[0].tolist() == [0.5, 0.5]


def test_soft_values_that_do_not_exist_are_flagged_and_those_that_do_are_found():
    for waiting in (0, 1e-3, 5):
        plan = ji.solve(WAIT, [[waiting, 10], [-8, -8], [0, 0]], discount=1, temperature=1.0)
        assert (plan.status, plan.value[0]) == ("infinite", np.inf)
    for waiting, leaving in ((-1e-4, 10), (-1, 10), (-1, -2_000)):
        plan = ji.solve(WAIT, [[waiting, leaving], [-8, -8], [0, 0]], discount=1, temperature=1.0)
        assert plan.converged
        assert plan.value[0] == pytest.approx(leaving - 8 + np.log(2) - np.log1p(-np.exp(waiting)), abs=1e-8)


def corridor(length):
    states = np.arange(length)
    reached = np.stack([np.maximum(states - 1, 0), np.minimum(states + 1, length - 1)], axis=1).ravel()
    matrix = sparse.csr_array((np.ones(2 * length), (np.arange(2 * length), reached)))
    return ji.Dynamics.from_sparse(matrix, terminal=states == length - 1)


@pytest.mark.parametrize("length", [8, 300])  # LU, then Krylov steps
def test_soft_values_exist_exactly_where_the_paths_sum(length):
    dynamics = corridor(length)
    moves = dynamics.to_dense().sum(1)
    critical = -np.log(np.abs(np.linalg.eigvals(moves[:-1, :-1])).max())
    assert ji.solve(dynamics, np.full(length, critical + 0.01), discount=1, temperature=1.0).status == "infinite"
    paths = np.linalg.solve(np.eye(length) - np.exp(critical - 0.01) * moves, np.eye(length)[-1])
    plan = ji.solve(dynamics, np.full(length, critical - 0.01), discount=1, temperature=1.0)
    assert plan.converged
    np.testing.assert_allclose(plan.value, np.log(paths), atol=1e-7)
    np.testing.assert_allclose(ji.solve(dynamics, -np.ones(length), discount=1).value, np.arange(length) - length + 1)


@pytest.mark.parametrize("optimiser", ["auto", optax.adam(0.05)], ids=["fisher", "adam"])
def test_maxent_starts_where_values_exist(optimiser):
    mdp = ji.MDP(corridor(8), np.full(8, -2.0), np.eye(8)[0], features=np.ones((8, 1)))
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=1, temperature=1.0).policy, episodes=2_000, length=100)
    fit = ji.fit(mdp, demos, ji.MaxEnt(optimiser=optimiser), discount=1)
    assert fit.converged
    assert abs(fit.weights.item() + 2) < 3 * fit.weights_se.item() < 0.15
    assert fit.log_likelihood == pytest.approx(ji.score(fit, demos).log_likelihood)
    if optimiser == "auto":
        assert ji.fit(mdp, demos, features=-1e3 * mdp.features, discount=1).weights == pytest.approx(-fit.weights / 1e3)
        assert ji.cross_validate(mdp, demos, discount=[0.3, 1]).best_discount == 1
        assert ji.fit(mdp, demos, features=0 * mdp.features, discount=1).status == "infinite"


def test_a_policy_that_earns_for_ever_is_refused():
    with pytest.raises(ji.InputError, match="none can from state 0"):
        ji.evaluate(WAIT, [[1, 0]] * 3, [[-1, 0], [0, 0], [0, 0]], discount=1)
