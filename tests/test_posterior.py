from dataclasses import replace

import numpy as np
import pytest
from oracles import random_transitions
from scipy import stats
from test_maxent import counts_of, machine_log

import jaxirl as ji
from jaxirl import baseline
from jaxirl.drivers.fit_report import describe

TINY = random_transitions(0)[:2, :, :2] + np.eye(2)[[[0, 1], [1, 0]]]
TINY /= TINY.sum(-1, keepdims=True)
TINY_LOG = ji.Demonstrations.from_arrays([0, 0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0, 1])


def tiny_likelihood(reward, discount):
    """By plain value iteration, for `reward[..., 2]`."""
    value = 0 * reward
    for _ in range(400):
        q = reward[..., None] + np.asarray(discount)[..., None, None] * np.einsum("sat,...t->...sa", TINY, value)
        value = np.logaddexp(q[..., 0], q[..., 1])
        value -= value[..., :1]
    return np.exp((counts_of(TINY_LOG) * (q - np.logaddexp(q[..., :1], q[..., 1:]))).sum((-2, -1)))


def assert_follows(draws, grid, density):
    cdf = (density.cumsum() - density / 2) / density.sum()
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).statistic < 0.035


@pytest.mark.parametrize("sampler", ["nuts", "auto"])
def test_the_posterior_of_two_state_weights_matches_quadrature(sampler):
    method, grid = ji.Posterior(sampler=sampler, draws=1_500), np.linspace(-12, 12, 81)
    fit = ji.fit(ji.Dynamics.from_dense(TINY), TINY_LOG, method, discount=0.9, prior=[0.7, 3.0])
    reward = np.stack(np.meshgrid(grid, grid, indexing="ij"), -1)
    for scale in fit.prior.values:
        density = tiny_likelihood(reward * scale / 3, 0.9) * np.exp(-(reward**2).sum(-1) / 18)
        for state in (0, 1):
            assert_follows(fit.weights_draws.sel(prior=scale)[:, state], grid * scale / 3, density.sum(1 - state))
    assert fit.converged.all()
    assert fit.by_nuts[0] == (sampler == "nuts")
    planned = ji.transfer(fit, ji.Dynamics.from_dense(TINY))
    np.testing.assert_allclose(fit.policy, planned.policy, atol=1e-7)


def test_the_posterior_of_a_weight_and_the_discount_matches_quadrature():
    method = ji.Posterior(prior=3.0, sampler="nuts", learn_discount=True, draws=1_500)
    fit = ji.fit(ji.Dynamics.from_dense(TINY), TINY_LOG, method, features=[[0.0], [1.0]], discount=0.5)
    weight, logit = np.meshgrid(np.linspace(-12, 14, 81), np.linspace(-20, 20, 81), indexing="ij")
    discount = 0.9999 / (1 + np.exp(-logit))
    density = tiny_likelihood(weight[..., None] * [0, 1], discount) * np.exp(-(weight**2) / 18 - logit**2 / 50)
    assert_follows(fit.weights_draws[:, 0], weight[:, 0], density.sum(1))
    assert_follows(np.log(fit.discount_draws / (0.9999 - fit.discount_draws)), logit[0], density.sum(0))


@pytest.mark.slow
def test_simulation_based_calibration():
    """On more states than get the exact determinant at every step, some of them terminal."""
    rng, grid, logs = np.random.default_rng(0), ji.envs.make("gridworld-simple", size=6), []
    dynamics = ji.Dynamics.from_dense(grid.dynamics.to_dense(), terminal=np.arange(36) == 7)
    truths = rng.normal(0, 2, (60, 36))
    for seed, truth in enumerate(truths):
        mdp = ji.MDP(dynamics, truth, grid.start, final_value=0)
        policy = ji.solve(mdp, discount=0.9, temperature=1.0).policy
        logs.append(ji.envs.simulate(mdp, policy, episodes=5, length=4, seed=seed))
    fit = ji.fit(dynamics, logs, ji.Posterior(prior=2.0, sampler="nuts", chains=1, warmup=100, draws=200), discount=0.9)
    draws = fit.weights_draws.values
    assert stats.kstest((draws < truths[:, None]).mean(1).ravel(), "uniform").statistic < 0.04
    # Without the determinant, rewards spread further than the prior allows.
    for statistic in (np.std, np.max):
        ranks = (statistic(draws, axis=2) < statistic(truths, axis=1)[:, None]).mean(1)
        assert stats.kstest(ranks, "uniform").pvalue > 0.005


@pytest.mark.slow
def test_the_numpy_sampler_draws_from_the_same_posterior():
    grid = ji.envs.make("gridworld-simple", size=6)
    demos = ji.envs.simulate(grid, ji.solve(grid, discount=0.9, temperature=0.3).policy, episodes=5, length=6)
    ours = ji.fit(grid.dynamics, demos, ji.Posterior(prior=2.0), discount=0.9)
    theirs = baseline.posterior(grid.dynamics.to_sparse(), counts_of(demos), 0.9, 2.0, chains=2).reshape(-1, 36)
    assert ours.converged
    assert np.abs((ours.weights - theirs.mean(0)) / ours.weights_se).max() < 0.3
    np.testing.assert_allclose(ours.weights_se, theirs.std(0), rtol=0.2)


def test_too_few_draws_are_a_status():
    dynamics = ji.Dynamics.from_dense(TINY)
    fit = ji.fit(dynamics, TINY_LOG, ji.Posterior(sampler="nuts", chains=2, warmup=20, draws=20), discount=0.9)
    assert fit.status == "poor-draws"
    with pytest.raises(ji.InputError, match="multiple of 10"):
        ji.Posterior(draws=25)


def test_a_group_that_never_varies_is_unbounded_and_rests_on_the_prior():
    features = np.zeros((2, 2, 2))
    features[[0, 1], 1, [0, 1]] = 1
    mdp = ji.MDP(ji.Dynamics.from_dense(np.eye(2)[:, None].repeat(2, 1)), features=features, feature_names=["a", "b"])
    demos = ji.Demonstrations.from_arrays([0] * 20 + [1] * 20, [1] * 20 + [0, 1] * 10)
    quick, full = (ji.cross_validate(mdp, demos, discount=0.5, bootstrap=n) for n in (0, 200))
    assert np.isnan(quick.weights_low.values).tolist() == [True, False]
    grid = np.linspace(-5, 50, 2_000)
    cdf = (stats.norm.pdf(grid, 0, 10) / (1 + np.exp(-grid)) ** 20).cumsum()
    bounds = np.interp([0.025, 0.975], cdf / cdf[-1], grid)
    np.testing.assert_allclose([full.weights_low[0], full.weights_high[0]], bounds, rtol=0.15)
    for report in map(describe, (quick, full)):
        assert "Unbounded above: a. The figure rests on the prior." in report
        assert "identify every weight" not in report


def test_unvisited_states_get_the_widest_intervals_or_none():
    grid = ji.envs.make("gridworld-simple", size=6)
    policy = ji.solve(grid, discount=0.9, temperature=1.0).policy
    demos = ji.envs.simulate(grid, policy, episodes=300, length=4)
    demos = demos.subset(np.isin(demos.episode, demos.episode[demos.state >= 18], invert=True))
    best = ji.cross_validate(replace(grid, features=None), demos, discount=0.9, prior=2.0, bootstrap=50)
    widths = (best.weights_high - best.weights_low).values
    assert widths[24:].min() > 1.5 * widths[:12].max()
    errors = ji.fit(grid.dynamics, demos, discount=0.9, prior="sparse(3)").weights_se
    assert errors[24:].min() > errors[:12].max()
    assert ji.cross_validate(grid, demos, ji.LP(), discount=0.9, bootstrap=20).reward_low[18:].isnull().all()


def test_laplace_serves_where_the_data_are_plenty():
    mdp, demos = machine_log(episodes=300)
    fit, mode = (
        ji.fit(mdp, demos, method, discount=0.8, standard_errors=kind)
        for method, kind in (("posterior", None), ("maxent", "information"))
    )
    assert fit.converged
    assert not fit.by_nuts
    np.testing.assert_allclose(fit.weights_se, mode.weights_se, rtol=0.07)
    assert "posterior" in str(ji.summary(fit))
    assert "action_share_low" in ji.counterfactual(fit, mdp, discount=0.5)
