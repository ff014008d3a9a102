"""Cells that share their dynamics share work, and get what each would alone."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from test_environments import ACTIONS, SIZE, mixed

import jaxirl as ji
from jaxirl import baseline
from jaxirl.drivers.planning import sharing
from jaxirl.numerics.linear import for_discounts

DISCOUNTS = [0.0, 1e-9, *np.linspace(0.1, 0.95, 9), 0.99, 0.9999]


@pytest.fixture
def columns(monkeypatch):
    """Cells run as columns whatever the storage, and the test fails if none did."""
    used, together = [], sharing.together
    monkeypatch.setattr(sharing, "_pays", lambda *_: True)
    monkeypatch.setattr(sharing, "together", lambda *given: used.append(together(*given)) or used[-1])
    yield
    assert any(used)


def each(oracle):
    return np.array([oracle(discount) for discount in DISCOUNTS])


def some_policy(mdp):
    weights = np.random.default_rng(0).random((SIZE, ACTIONS)) * mdp.dynamics.allowed
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(("kind", "seed"), [("band", 0), ("own", 1), ("dense", 3), ("spread", 5)])
def test_columns_match_the_baseline(kind, seed, columns):
    mdp = mixed(kind, seed)
    matrix, policy, live = mdp.dynamics.to_sparse(), some_policy(mdp), ~mdp.dynamics.terminal
    reward = np.where(mdp.dynamics.allowed, mdp.reward, -1e3)
    plan = ji.solve(mdp, discount=DISCOUNTS)
    values, visits = ji.evaluate(mdp, policy, discount=DISCOUNTS), ji.occupancy(mdp, policy, discount=DISCOUNTS)
    assert plan.converged.all() and values.converged.all() and visits.converged.all()
    best = each(lambda discount: baseline.policy_iteration(matrix, reward, discount)[0])
    np.testing.assert_allclose(plan.value, best, atol=2e-8, rtol=1e-10)
    np.testing.assert_allclose(values.value, each(lambda d: baseline.evaluate(matrix, policy, reward, d)), rtol=1e-9)
    expected = each(lambda discount: baseline.occupancy(matrix, policy, mdp.start, discount)) * live[:, None]
    np.testing.assert_allclose(visits, expected, rtol=1e-8, atol=1e-10)


def test_columns_keep_final_values_traps_temperatures_and_horizons(columns):
    mdp = mixed("own", 1)
    reward = mdp.reward.copy()
    reward[5, 1], reward[6, 0] = -np.inf, -1e12
    mdp, policy = replace(mdp, reward=reward, final_value=np.arange(SIZE)), np.eye(ACTIONS)[[0] * SIZE]
    rewards = xr.DataArray(np.random.default_rng(0).normal(size=(12, SIZE)), dims=("draw", "state"))
    for driver in (
        lambda **options: ji.solve(mdp, discount=DISCOUNTS[:-1], temperature=[0.5, 2], **options),
        lambda **options: ji.solve(
            mdp, discount=DISCOUNTS, horizon=xr.DataArray(range(1, 14), dims="discount"), **options
        ),
        lambda **options: ji.evaluate(mdp, policy, rewards, discount=0.9, **options),
        lambda **options: ji.evaluate(mdp, [policy] * 3, discount=DISCOUNTS, horizon=3, **options),
        lambda **options: ji.occupancy(mdp, policy, discount=DISCOUNTS, horizon=3, **options).to_dataset(),
    ):
        shared, alone = (
            driver(batching=batching).drop_vars(["iterations", "error_bound"], errors="ignore")
            for batching in ("map", "vmap")
        )
        xr.testing.assert_allclose(shared, alone, rtol=1e-7, atol=1e-7)


def test_columns_do_not_depend_on_chunks_or_workers(columns):
    mdps = [replace(mixed("dense", 3), reward=mixed("dense", seed).reward) for seed in (1, 3, 5)]
    for driver, given in ((ji.solve, ()), (ji.evaluate, (some_policy(mdps[0]),))):
        whole = driver(mdps, *given, discount=DISCOUNTS, workers=1)
        xr.testing.assert_identical(driver(mdps, *given, discount=DISCOUNTS, workers=2, chunk_size=5), whole)


def test_one_krylov_sequence_solves_every_discount(x64):
    rng = np.random.default_rng(0)
    chain, rhs = rng.dirichlet(np.full(30, 0.05), 30), rng.normal(size=30)
    solutions = for_discounts(lambda x: chain @ x, rhs, np.array(DISCOUNTS))
    np.testing.assert_allclose(solutions.T, each(lambda d: np.linalg.solve(np.eye(30) - d * chain, rhs)), rtol=1e-8)


def test_one_backward_pass_serves_every_horizon():
    mdp = ji.envs.make("machine")
    plan = ji.solve(mdp, discount=[0.5, 1.0], horizon=[4, 1, 6], temperature=[1.0, 2.0])
    for horizon in (4, 1, 6):
        cell = plan.sel(discount=0.5, horizon=horizon, temperature=2.0)
        value, q = baseline.backward(mdp.dynamics.to_dense(), mdp.reward, horizon, 0.5, 2.0)
        np.testing.assert_allclose(cell.value[:horizon], value)
        np.testing.assert_allclose(cell.policy[:horizon], baseline.planning.softmax(q, 2.0)[1])
        assert cell.iterations == horizon and not cell.value[horizon:].any() and not cell.policy[horizon:].any()
    huge = ji.solve(mdp, np.full(12, 1e308), horizon=[1, 6])
    assert huge.status.values.tolist() == ["converged", "not-finite"]
