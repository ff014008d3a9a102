"""A user's method or strategy, with only public names."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from scipy.optimize import minimize
from test_maxent import counts_of, machine_log

import jaxirl as ji
from jaxirl import baseline, kernels

SMALL = {"size": 4, "environments": 2, "coverage": [0.3, 0.6], "discount": [0.2, 0.9], "progress": False}


class Counting(ji.Method):
    def __init__(self, extra):
        self.extra = extra

    def fit(self, problem):
        counts = problem.counts + self.extra
        draws = jnp.outer(jnp.arange(3), counts.sum(-1))
        extras = {"draws": (("draw", "state"), draws), "total": counts.sum(), "raw": draws}
        return ji.Fit(policy=counts / counts.sum(-1, keepdims=True), extras=extras)


class Returning(ji.Method):
    def __init__(self, make):
        self.make = make

    def fit(self, problem):
        return self.make(problem)


class WithScipy(ji.Method):
    """MaxEnt on the host, which says nothing about its agent."""

    def fit(self, problem):
        transitions, features = problem.dynamics.to_dense(), problem.features

        def policy(weights):
            return baseline.soft_values(transitions, features @ weights, problem.discount)[1]

        found = minimize(
            lambda w: w @ w / 200 - (problem.counts * np.log(policy(w))).sum(), np.zeros(features.shape[-1])
        )
        return ji.Fit(policy=policy(found.x), reward=features @ found.x, weights=found.x)


def test_the_least_method_runs_in_every_driver_with_its_own_settings():
    mdp, demos = machine_log()
    method = Counting(1.0)
    for extra in (1.0, 50.0, np.array([1.0, 2, 3])):
        method.extra, counts = extra, counts_of(demos) + extra
        for each in (method, Counting(extra)):
            fit = ji.fit(mdp, demos, each, discount=[0.5, 0.9])
            np.testing.assert_allclose(fit.policy[1], counts / counts.sum(1, keepdims=True))
    assert (fit.draws.dims, fit.raw.dims) == (("discount", "draw", "state"), ("discount", "raw_0", "raw_1"))
    ours, cloning = (
        ji.cross_validate(mdp, demos, each, discount=0.5, bootstrap=5) for each in (Counting(1 / 3), "cloning")
    )
    assert ours.score == pytest.approx(cloning.score.item())
    grid = ji.sweep(method={"a": Counting(1.0), "b": Counting(np.eye(9)[0] * 5), "cloning": "cloning"}, **SMALL)
    np.testing.assert_allclose(grid.error_count.sel(algorithm="a"), grid.error_count.sel(algorithm="cloning"))
    assert (grid.error_count.sel(algorithm="b") != grid.error_count.sel(algorithm="a")).any()
    with pytest.raises(ji.InputError, match="two methods have one name"):
        ji.sweep(method=[Counting(1.0), Counting(2.0)], **SMALL)


def test_a_method_in_scipy_runs_on_the_host_and_its_agent_is_found():
    mdp, demos = machine_log()
    result, ours = (
        ji.cross_validate(mdp, demos, method, discount=[0.3, 0.8], folds=2) for method in (WithScipy(), None)
    )
    np.testing.assert_allclose(result.weights, ours.weights, atol=0.01)
    np.testing.assert_allclose(result.score, ours.score, atol=0.05)
    np.testing.assert_allclose(ji.transfer(result, mdp).policy, result.policy, atol=1e-7)


def test_a_host_method_may_call_a_driver_and_a_greedy_one_is_scored_by_matches():
    def greedy(problem):
        reward = np.asarray(problem.counts).sum(1)
        return ji.Fit(
            reward=reward, policy=ji.solve(problem.dynamics, reward, discount=[problem.discount, 0.5]).policy[0].values
        )

    mdp, demos = ji.sweep_cell(size=4, coverage=0.6, environment=1)
    result = ji.cross_validate(mdp, demos, Returning(greedy), discount=[0.2, 0.9])
    assert "decisions matched" in result.attrs["settings"]
    np.testing.assert_allclose(ji.transfer(result, mdp).policy, result.policy)
    grid = ji.sweep(method=Returning(greedy), keep="policy", **SMALL)
    np.testing.assert_allclose(
        grid.policy.sel(environment=1, coverage=0.6, discount=result.best_discount), result.policy
    )


def test_transfer_uses_the_agent_that_was_fitted(tmp_path):
    @dataclass(frozen=True)
    class Mine(ji.MaxEnt):
        pass

    def warm(problem):
        reward = problem.reward(jnp.array([-4.0, -2, -5]))
        return ji.Fit(
            reward=reward, policy=kernels.soft_values(problem.dynamics, reward, problem.discount, temperature=3).policy
        )

    class Declared(Returning):
        temperature = 3.0

    mdp, demos = machine_log()
    for method in (Mine(), Declared(warm)):
        ji.save(ji.fit(mdp, demos, method, discount=0.8), tmp_path / "fit.nc", overwrite=True)
        fit = ji.load(tmp_path / "fit.nc")
        assert f'"method": "{type(method).__name__}"' in fit.attrs["settings"]
        np.testing.assert_allclose(ji.transfer(fit, mdp).policy, fit.policy, atol=1e-7)
    with pytest.raises(ji.InputError, match="set temperature in its class"):
        ji.transfer(ji.fit(mdp, demos, Returning(warm), discount=0.8), mdp)


EVEN = np.full((12, 3), 1 / 3)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ({"policy": EVEN}, "must return a jaxirl.Fit"),
        (ji.Fit(reward=EVEN), "no policy"),
        (ji.Fit(policy=EVEN.T), r"policy with shape \[3, 12\]; it must be \[state 12, action 3\]"),
        (ji.Fit(policy=EVEN, reward=np.ones(5)), r"reward with shape \[5\]"),
        (ji.Fit(policy=EVEN, weights=np.ones(2)), r"weights with shape \[2\]; it must be \[feature 3\]"),
        (ji.Fit(policy=EVEN, objective=np.ones(2)), "objective with shape"),
        (ji.Fit(policy=EVEN, extras={"spread": ("state", np.ones(3))}), r"spread with shape \[3\]"),
        (ji.Fit(policy=EVEN, extras={"discount": 1}), "extra called 'discount'"),
    ],
)
def test_a_wrong_output_is_named(fit, message):
    with pytest.raises(ji.InputError, match=message):
        ji.fit(*machine_log(), Returning(lambda problem: fit), discount=0.5)


def test_a_failed_cell_says_so_and_holds_nan():
    def unsound(problem):
        return ji.Fit(policy=jnp.ones_like(problem.counts) / jnp.where(problem.discount < 0.5, 9, 1))

    grid = ji.sweep(method=Returning(unsound), metrics="evd", keep="policy", **SMALL)
    assert (grid.status.sel(discount=0.9) == "not-a-policy").all()
    for name in ("error_count", "value_loss", "validation_error", "train_error_count", "evd", "policy"):
        assert grid[name].sel(discount=0.9).isnull().all()
        assert grid[name].sel(discount=0.2).notnull().all()
    assert (grid.cv_discount == 0.2).all()


def test_actions_that_are_not_allowed_lose_their_share(switch):
    masked = ji.Dynamics.from_dense(switch.to_dense(), allowed=[[1, 0], [1, 1]])
    fit = ji.fit(masked, ji.Demonstrations.from_arrays([0, 1], [0, 0]), Counting(1.0), discount=0.5)
    np.testing.assert_allclose(fit.policy, [[1, 0], [2 / 3, 1 / 3]])


def test_a_horizon_sweep_varies_only_the_horizon(tmp_path):
    def decisions(cell):
        return len(cell.demos)

    axes = SMALL | {"discount": None, "horizon": [2, 10], "keep": ["reward", "policy"], "out": tmp_path}
    grid = ji.sweep(method=["maxent", "cloning"], metrics=[decisions, "evd", "epic", "starc"], **axes)
    assert (grid.error_count.sel(algorithm="cloning").diff("horizon") == 0).all()
    assert grid.starc.sel(algorithm="cloning").isnull().all()
    mdp, demos = ji.sweep_cell(size=4, coverage=0.6, environment=1)
    cell, fit = grid.sel(algorithm="maxent", environment=1, coverage=0.6), ji.fit(mdp, demos, horizon=[2, 10])
    xr.testing.assert_allclose(cell.policy.reset_coords(drop=True), fit.policy.reset_coords(drop=True), atol=1e-6)
    matrix, policy = mdp.dynamics.to_dense(), fit.policy[1].values
    best = baseline.policy_iteration(matrix, mdp.reward, 0.99)[0]
    assert cell.evd[1] == pytest.approx(
        mdp.start @ (best - baseline.evaluate(matrix, policy, mdp.reward, 0.99)), rel=1e-5
    )
    assert cell.epic[1] == pytest.approx(ji.distances.epic(mdp.dynamics, fit.reward[1], mdp.reward, 0.99), abs=1e-6)
    assert (cell.decisions == len(demos)).all()
    assert "starc" in (tmp_path / "summary.csv").read_text()


def test_scores_by_episode_and_decision():
    mdp, demos = machine_log(episodes=5)
    log = demos.to_table().assign(episode=lambda t: "e" + t["episode"].astype(str), step=demos.step)[::-1]
    fit = ji.fit(mdp, log, discount=[0.5, 0.8])
    each = np.log(fit.policy.values[:, demos.state_code, demos.action_code])
    np.testing.assert_allclose(ji.score(fit, log, by="decision").log_likelihood, each)
    by_episode = ji.score(fit, log, by="episode")
    np.testing.assert_allclose(by_episode.log_likelihood.sel(episode="e3"), each[:, demos.episode == 3].sum(1))
    np.testing.assert_allclose(ji.score(fit, log).log_likelihood, fit.log_likelihood)


def test_a_fit_starts_where_it_is_told_and_any_optax_wrapper_works():
    mdp, demos = machine_log()
    best = ji.fit(mdp, demos, discount=0.8)
    again = ji.fit(mdp, demos, discount=0.8, initial=best.weights.to_series()[::-1])
    assert again.iterations <= 3 < best.iterations
    method = ji.MaxEnt(optimiser=optax.MultiSteps(optax.adam(0.1), 2))
    np.testing.assert_allclose(
        ji.fit(mdp, demos, method, discount=0.8, standard_errors=False).weights, best.weights, rtol=1e-3
    )


def test_a_given_occupancy_measure_is_matched():
    mdp = ji.envs.make("machine")
    policy = ji.solve(mdp, horizon=6, temperature=1.0).policy
    visits, method = ji.occupancy(mdp, policy, horizon=6), ji.MaxEnt(deadline=True)
    fit = ji.fit(mdp, ji.Occupancy(visits), method, horizon=6)
    assert fit.converged
    np.testing.assert_allclose(fit.weights, [-4, -2.5, -5], atol=1e-3)
    with pytest.raises(ji.InputError, match=r"sum to 6.*H \+ 1"):
        ji.fit(mdp, ji.Occupancy(visits), method, horizon=5)
    plain = replace(mdp, reward=-np.arange(12) / 6, features=None)
    visits = ji.occupancy(plain, ji.solve(plain, horizon=6, temperature=1.0).policy, horizon=6).sum("action")
    fit = ji.fit(plain, ji.Occupancy(visits), method, horizon=6)
    np.testing.assert_allclose(ji.occupancy(plain, fit.policy, horizon=6).sum("action"), visits, atol=1e-4)


class Leaning(ji.Strategy):
    def __init__(self, action, numpy=False):
        self.action, self.numpy = action, numpy

    def propose(self, knowledge, episodes, delta, key):
        ones = np.ones_like(np.asarray(knowledge.visits)) if self.numpy else jnp.ones_like(knowledge.visits)
        return ones * (np.arange(4) == self.action)


def test_a_strategy_runs_with_its_own_settings_in_jax_or_numpy():
    for strategy in (Leaning(1), Leaning(2), Leaning(3, numpy=True)):
        runs = ji.explore("obstacle-grid", strategy, max_samples=20, seeds=2, progress=False)
        assert (runs.visits.sel(action=strategy.action).sum(["step", "state"]) == 20).all()
        assert (ji.Explorer((9, 4), strategy, horizon=3).propose()[..., strategy.action] == 1).all()
    with pytest.raises(ji.InputError, match=r"reward from irl has shape \[3, 4, 9\]; it must be \[H, S, A\]"):
        ji.Explorer((9, 4), ji.AceIRL(irl=lambda knowledge, model: jnp.zeros((3, 4, 9))), horizon=3).update()


def test_kernels_fit_takes_any_storage_and_says_that_it_has_no_derivatives(x64):
    mdps = [ji.envs.make("garnet", seed, states=40) for seed in range(2)]
    counts = ji.solve(mdps[0], discount=0.9).policy.values * (np.arange(40) < 15)[:, None]
    expected = [
        ji.fit(mdp, ji.Demonstrations.from_arrays(*np.nonzero(counts)), ji.LP(), discount=0.9).reward for mdp in mdps
    ]
    np.testing.assert_allclose(kernels.fit(ji.LP(), mdps[0].dynamics, counts, 0.9)["reward"], expected[0], atol=1e-5)
    stacked = ji.Dynamics.stack([mdp.dynamics for mdp in mdps])
    rewards = jax.lax.map(lambda dynamics: kernels.fit(ji.LP(), dynamics, counts, 0.9)["reward"], stacked)
    np.testing.assert_allclose(rewards, expected, atol=1e-5)
    with pytest.raises(ji.InputError, match="no derivatives"):
        jax.grad(lambda discount: kernels.fit(ji.Cloning(), mdps[0].dynamics, counts, discount)["objective"])(0.9)
