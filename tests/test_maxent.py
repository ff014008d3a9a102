from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import finite_difference, random_transitions

import jaxirl as ji
from jaxirl import baseline
from jaxirl.benchmark.jobs import sweep_data
from jaxirl.irl import copies
from jaxirl.irl.maxent_paper import lookahead
from jaxirl.planning import backups
from jaxirl.runtime.programs import compilations

IS_ONE = np.array([[0.0], [1.0]])
TRUE_WEIGHTS = [-4.0, -2.5, -5.0]


def machine_log(discount=0.8, episodes=100, seed=0):
    mdp = ji.envs.make("machine")
    policy = ji.solve(mdp, discount=discount, temperature=1.0).policy
    return mdp, ji.envs.simulate(mdp, policy, episodes=episodes, length=30, seed=seed)


def counts_of(demos):
    return np.bincount(demos.pair, minlength=len(demos.actions) * len(demos.states)).reshape(len(demos.actions), -1).T


@pytest.mark.parametrize("optimiser", ["auto", "lbfgs", optax.adam(0.1)], ids=["fisher", "lbfgs", "adam"])
def test_every_optimiser_reaches_the_baselines_optimum(optimiser):
    mdp, demos = machine_log()
    fit = ji.fit(mdp, demos, ji.MaxEnt(optimiser=optimiser), discount=0.8, standard_errors=False)
    weights, policy, objective = baseline.maxent(mdp.dynamics.to_dense(), counts_of(demos), 0.8, mdp.features)
    assert fit.converged
    assert fit.objective == pytest.approx(objective, abs=1e-4)
    np.testing.assert_allclose(fit.weights, weights, rtol=1e-3)
    np.testing.assert_allclose(fit.policy, policy, atol=1e-3)
    assert optimiser != "auto" or fit.iterations <= 12


def test_one_hot_rewards_on_a_grid_match_the_baseline():
    ((mdp, demos),) = sweep_data("gridworld-simple", 1, [0.5])
    fit = ji.fit(mdp.dynamics, demos, discount=[0.5, 0.95])
    expected = [baseline.maxent(mdp.dynamics.to_dense(), counts_of(demos), d)[2] for d in (0.5, 0.95)]
    np.testing.assert_allclose(fit.objective, expected, atol=1e-3)


@pytest.mark.parametrize("form", ["to_dense", "to_sparse"])
@pytest.mark.parametrize("env", ["machine", "objectworld-linear", "gridworld-simple", "garnet"])
def test_the_baselines_newton_steps_reach_the_optimum_of_its_lbfgs(env, form):
    mdp = ji.envs.make(env)
    counts = np.random.default_rng(0).poisson(0.5, mdp.dynamics.allowed.shape).astype(float)
    problem = getattr(mdp.dynamics, form)(), counts, 0.8, None if env[0] == "g" else mdp.features, 3.0
    slow, quick = (baseline.maxent(*problem, method=method) for method in ("lbfgs", "newton"))
    assert slow[2] - 1e-6 <= quick[2] <= slow[2] + 1e-3
    np.testing.assert_allclose(quick[1], slow[1], atol=5e-3)


def test_the_discount_is_not_identified_and_the_report_says_so(switch):
    demos = ji.Demonstrations.from_arrays([0, 0, 1, 1], [1, 1, 0, 1])
    fit = ji.fit(switch, demos, ji.MaxEnt(prior=None), features=IS_ONE, discount=[0.1, 0.5, 0.99])
    np.testing.assert_allclose(fit.log_likelihood, -2.249341, atol=1e-6)
    assert fit.converged.all()
    many = ji.Demonstrations.from_arrays([0, 0, 1, 1] * 10, [1, 1, 0, 1] * 10)
    assert ji.cross_validate(switch, many, ji.MaxEnt(prior=None), features=IS_ONE).flat


def test_an_unbounded_likelihood_is_finite_with_the_prior_and_flagged_without(switch):
    demos = ji.Demonstrations.from_arrays([0, 0, 1, 1], [1, 1, 0, 0])
    fit = ji.fit(switch, demos, features=IS_ONE, discount=0.9)
    assert fit.converged
    assert 0 < fit.weights.item() < 10
    assert ji.fit(switch, demos, ji.MaxEnt(prior=None), features=IS_ONE, discount=0.9).status == "unbounded"


def test_an_action_that_is_never_taken():
    mdp, demos = machine_log()
    demos = demos.subset(demos.action != "service")
    assert ji.fit(mdp, demos, discount=0.8).converged
    assert ji.fit(mdp, demos, ji.MaxEnt(prior=None), discount=0.8).status == "unbounded"


def test_uneven_episodes_are_all_used(switch):
    demos = ji.Demonstrations.from_arrays([0, 1, 0, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0, 0, 1, 1, 1, 1])
    fit = ji.fit(switch, demos, ji.MaxEnt(prior=None), features=IS_ONE, discount=0.9)
    assert fit.log_likelihood == pytest.approx(5 * np.log(5 / 6) + np.log(1 / 6))


def test_occupancy_matching_weighs_data_and_model_alike(switch):
    demos = ji.Demonstrations.from_arrays([0, 1, 1, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, 0, 0, 1, 1, 1])
    method = ji.MaxEnt(prior=None, objective="occupancy", deadline=True)
    fit = ji.fit(switch, demos, method, discount=0.5, horizon=3)
    visits = ji.occupancy(switch, fit.policy, [1, 0], discount=0.5, horizon=3).sum("action")
    np.testing.assert_allclose(visits, (np.array([1, 0.75]) + np.array([1.5, 0.25])) / 2, atol=1e-4)


def test_occupancy_matching_is_unbiased_on_cut_off_episodes():
    mdp = ji.envs.make("machine")
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.8, temperature=1.0).policy, episodes=50_000, length=3)
    fit = ji.fit(mdp, demos, ji.MaxEnt(objective="occupancy"), discount=0.8)
    assert fit.converged
    np.testing.assert_allclose(fit.weights, TRUE_WEIGHTS, rtol=0.03)


@pytest.mark.parametrize("deadline", [False, True])
def test_finite_horizon_fits_are_stationary_points(deadline):
    transitions = random_transitions(0, steps=(4,) * deadline)
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions), start=np.full(4, 0.25))
    demos = ji.envs.simulate(mdp, np.tile([0.3, 0.7], (4, 1)), episodes=30, length=4)

    def log_likelihood(reward):
        policy = baseline.planning.softmax(baseline.backward(transitions, reward, 4, 1.0, 1.0)[1])[1]
        return np.log(policy[demos.step * deadline, demos.state, demos.action]).sum()

    fit = ji.fit(mdp, demos, ji.MaxEnt(prior=2.0, deadline=deadline), horizon=4)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.reward.values))
    np.testing.assert_allclose(finite_difference(log_likelihood, fit.reward), fit.reward / 4, atol=1e-3)


def test_the_discount_can_be_learned():
    mdp, demos = machine_log(episodes=3_000)
    fit = ji.fit(mdp, demos, ji.MaxEnt(learn_discount=True), discount=0.5)
    assert fit.converged
    assert fit.learned_discount == pytest.approx(0.8, abs=0.03)
    assert fit.log_likelihood >= ji.fit(mdp, demos, discount=0.8).log_likelihood - 0.01


def test_a_network_can_be_the_reward():
    mdp, demos = machine_log()
    rng = np.random.default_rng(0)
    network = ji.RewardFunction(
        lambda weights, features: jnp.tanh(features @ weights["in"]) @ weights["out"],
        {"in": rng.normal(size=(3, 4)), "out": rng.normal(size=4)},
    )
    fit = ji.fit(mdp, demos, ji.MaxEnt(reward=network), discount=0.8)
    assert fit.converged
    assert fit.log_likelihood > ji.fit(mdp, demos, discount=0.8).log_likelihood - 1
    np.testing.assert_allclose(
        network.apply(network.unflatten(fit.weights.values), mdp.features), fit.reward, atol=1e-4
    )


def test_units_do_not_matter_and_unidentified_directions_are_reported():
    mdp, demos = machine_log()
    fit = ji.fit(mdp, demos, discount=0.8)
    np.testing.assert_allclose(ji.fit(mdp, demos, features=mdp.features * 1e4, discount=0.8).weights * 1e4, fit.weights)
    assert fit.sizes["direction"] == 0
    padded = np.concatenate([mdp.features, 2 * mdp.features[..., :1], np.ones((12, 3, 1))], -1)
    fit = ji.fit(mdp, demos, ji.MaxEnt(prior=None), features=padded, discount=0.8)
    assert fit.converged
    assert np.isinf(fit.weights_se).values.tolist() == [True, False, False, True, True]
    assert fit.sizes["direction"] == 2
    assert np.ptp(padded @ fit.unidentified.values.T, axis=(0, 1)) == pytest.approx(0, abs=1e-8)
    np.testing.assert_allclose(ji.fit(replace(mdp, features=None), demos, discount=0.8).unidentified, np.ones((1, 12)))


def test_demonstrations_help_most_where_there_are_none():
    dynamics = ji.Dynamics.from_dense(np.eye(4)[[[0, 1], [1, 0], [2, 3], [3, 2]]])
    fit = ji.fit(dynamics, ji.Demonstrations.from_arrays([0, 0, 1, 1] * 9, [0, 1, 0, 1] * 9), discount=0.9)
    assert fit.information_gain[2:].min() > 10 * fit.information_gain[:2].max()


@pytest.mark.parametrize(("task", "restarts"), [("gridworld-simple", 3), ("objectworld-linear", 9)])
def test_the_published_algorithm_matches_the_baseline(task, restarts):
    method = ji.MaxEnt.paper(restarts=restarts, steps=20)
    compiled = []
    for horizon in (12, 17):
        ((mdp, demos),) = sweep_data(task, 1, [0.8], horizon)
        fit = ji.fit(mdp, demos, method, horizon=horizon)
        first = method.first_weights(mdp.features.shape[1])
        reward, policy = baseline.maxent_paper(
            mdp.dynamics.to_dense(), demos.state.reshape(-1, horizon), first, mdp.features, 20
        )
        np.testing.assert_allclose(fit.reward, reward, atol=1e-6)
        np.testing.assert_allclose(fit.policy, policy)
        compiled.append(compilations.count)
    assert compiled[0] == compiled[1]


def test_interleaved_copies_of_a_band_keep_its_endings_and_masks():
    grid, rng = ji.envs.make("gridworld-simple", size=6), np.random.default_rng(0)
    allowed, rewards = (rng.random((36, 9)) < 0.7) | (np.arange(9) == 0), rng.random((36, 5), np.float32)
    dynamics = ji.Dynamics.from_dense(grid.dynamics.to_dense(), terminal=grid.reward > 0, allowed=allowed)
    assert copies.can_interleave(dynamics)

    def moved(dynamics, reward):
        policy = backups.soften(dynamics, lookahead(dynamics, reward, 3)).policy
        return dynamics.under(policy).push(reward.reshape(1, -1)).reshape(reward.shape)

    together = jax.jit(lambda d, r: moved(copies.interleaved(d, 5), r))(dynamics, rewards)
    np.testing.assert_allclose(together, jax.jit(jax.vmap(moved, (None, 1), 1))(dynamics, rewards), atol=1e-5)


def test_newton_on_the_values_agrees_with_fisher_scoring_given_endings_and_masks():
    grid, rng = ji.envs.make("gridworld-simple", size=9), np.random.default_rng(0)
    allowed = (rng.random((81, 9)) < 0.7) | (np.arange(9) == 0)
    dynamics = ji.Dynamics.from_dense(grid.dynamics.to_dense(), terminal=grid.reward > 0, allowed=allowed)
    mdp = ji.MDP(dynamics, rng.normal(-3, 1, 81), grid.start, final_value=0)
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.9, temperature=1.0).policy, episodes=40, length=10)
    assert ji.MaxEnt().may_use_values(dynamics, 81, None)
    axes = {"discount": [0, 0.5, 0.9999], "prior": ["3", "sparse(3)"], "standard_errors": False}
    ours, theirs = (ji.fit(mdp, demos, ji.MaxEnt(optimiser=name), **axes) for name in ("auto", "fisher"))
    assert ours.converged.all()
    np.testing.assert_allclose(ours.objective, theirs.objective, atol=1e-5)
    np.testing.assert_allclose(ours.weights, theirs.weights, atol=1e-3)
    replanned = ji.solve(dynamics, ours.reward[2, 0], discount=0.9999, temperature=1.0)
    np.testing.assert_allclose(replanned.policy, ours.policy[2, 0], atol=1e-6)
