"""Environments with their own dynamics in one program, and small ones padded to a few sizes."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from test_programs import widths  # noqa: F401

import jaxirl as ji
from jaxirl import baseline
from jaxirl.model.dynamics import one_layout
from jaxirl.runtime.programs import compilations

SIZE, ACTIONS = 40, 2


def mixed(kind, seed, size=SIZE):
    """Dynamics that each take another storage, and may have endings and missing actions."""
    rng = np.random.default_rng(seed)
    own, p = np.arange(size)[:, None], np.zeros((size, ACTIONS, size))
    reached = {
        "band": (own + rng.integers(-3, 4, 3)).clip(0, size - 1)[:, None],
        "shared": rng.integers(size, size=(size, 1, 3)),
        "dense": np.broadcast_to(np.arange(size), p.shape),
    }.get(kind, rng.integers(size, size=(size, ACTIONS, 2)))
    p[own[..., None], np.arange(ACTIONS)[:, None], reached] = rng.random((size, ACTIONS, reached.shape[-1])) + 0.1
    if kind in ("overflow", "spread"):
        p[-1, 0] = rng.random(size)
    masks = {"terminal": own[:, 0] == 1, "allowed": (own != 0) | (np.arange(ACTIONS) == 0)} if seed % 2 else {}
    mdp = ji.MDP(ji.Dynamics.from_dense(p / p.sum(-1, keepdims=True), **masks), start=np.full(size, 1 / size))
    if kind == "spread":
        log = ji.envs.simulate(mdp, mdp.dynamics.allowed / mdp.dynamics.allowed.sum(1)[:, None], episodes=60, length=2)
        mdp = replace(mdp, dynamics=ji.inputs.estimation.estimate_dynamics(log, mdp.dynamics.allowed)[0])
    return replace(mdp, reward=rng.normal(size=(size, ACTIONS)) * ~mdp.dynamics.terminal[:, None])


KINDS = ("band", "shared", "own", "dense", "overflow", "spread")
members = st.tuples(st.sampled_from(KINDS), st.integers(0, 99))


@given(st.lists(members, min_size=2, max_size=3))
def test_one_layout_holds_the_same_transitions(choices):
    before = [mixed(*choice).dynamics for choice in choices]
    after = one_layout(before)
    assert len({each.layout for each in after}) == 1
    for old, new in zip(before, after, strict=True):
        np.testing.assert_allclose(new.to_dense(), old.to_dense(), atol=1e-15)
        assert (new.allowed == old.allowed).all() and (new.terminal == old.terminal).all()


@given(members, st.integers(3, 70))
def test_padding_adds_only_unreachable_copies_of_the_last_state(choice, size):
    dynamics = mixed(*choice, size).dynamics
    rounded = dynamics.rounded
    copied = dynamics.to_dense().take(np.arange(rounded.n_states), 0, mode="clip")
    np.testing.assert_allclose(rounded.to_dense(), np.pad(copied, [(0, 0), (0, 0), (0, rounded.n_states - size)]))


@pytest.mark.parametrize("batching", ["map", "vmap"])
def test_unlike_environments_are_planned_in_one_call(batching, widths):  # noqa: F811
    mdps = [mixed(kind, seed) for seed, kind in enumerate(("band", "shared", "own", "own"))]
    policy, options = np.eye(ACTIONS)[[0] * SIZE], {"discount": 0.9, "batching": batching, "workers": 1}
    plan, values, visits = (
        ji.solve(mdps, **options),
        ji.evaluate(mdps, policy, **options),
        ji.occupancy(mdps, policy, **options),
    )
    assert len(widths) == 3
    for at, mdp in enumerate(mdps):
        matrix, live = mdp.dynamics.to_sparse(), ~mdp.dynamics.terminal[:, None]
        best = baseline.policy_iteration(matrix, np.where(mdp.dynamics.allowed, mdp.reward, -1e3), 0.9)[0]
        np.testing.assert_allclose(plan.value[at], best, atol=1e-7)
        np.testing.assert_allclose(values.value[at], baseline.evaluate(matrix, policy, mdp.reward, 0.9), atol=1e-8)
        np.testing.assert_allclose(visits[at], baseline.occupancy(matrix, policy, mdp.start, 0.9) * live, atol=1e-8)


def test_fits_sweeps_and_exploration_over_environments_equal_each_alone(widths):  # noqa: F811
    mdps = [ji.envs.make("garnet", seed, states=9, actions=2) for seed in range(3)]
    logs = [ji.envs.simulate(mdp, np.full((9, 2), 0.5), episodes=9, length=5) for mdp in mdps]
    options = {"batching": "vmap", "progress": False}
    fit = ji.fit(mdps, logs, ji.LP.paper(), discount=0.8, **options)
    run = ji.explore(mdps, "follow-expert", horizon=4, seeds=2, max_samples=20, **options)
    assert len(widths) == 2
    grid = ji.sweep(mdps, "lp-paper", coverage=0.5, discount=0.8, validate=False, **options)
    assert len(widths) == 4  # the experts, and the fits
    for at, (mdp, log) in enumerate(zip(mdps, logs, strict=True)):
        matrix, shown = mdp.dynamics.to_sparse(), ji.sweep_cell(mdps, coverage=0.5, environment=at)[1]
        for result, demos in ((fit, log), (grid, shown)):
            counts = sparse.coo_array((np.ones(len(demos)), (demos.state, demos.action)), (9, 2)).toarray()
            assert result.objective.sel(environment=at).item() == pytest.approx(
                baseline.lp_paper(matrix, counts, 0.8)[1], abs=1e-6
            )
    alone = ji.explore(mdps[2], "follow-expert", horizon=4, seeds=2, max_samples=20, progress=False)
    xr.testing.assert_allclose(run.isel(environment=2), alone)


def test_a_new_size_seldom_compiles():
    before = compilations.count
    for size in range(33, 65, 3):
        mdp = ji.envs.make("garnet", states=size)
        expected = baseline.policy_iteration(mdp.dynamics.to_sparse(), mdp.reward, 0.95)[0]
        np.testing.assert_allclose(ji.solve(mdp, discount=0.95).value, expected, atol=1e-7)
    assert compilations.count <= before + 1


def test_a_users_function_is_fused_over_environments_and_settings():
    mdps, scale = [mixed(kind, 0) for kind in ("band", "own")], [1.0]

    def analyse(mdp, discount, length):
        plan = ji.kernels.optimal_values(mdp.dynamics, scale[0] * mdp.reward, discount, horizon=4, length=length)
        return {"value": ("state", plan.value[0]), "last": plan.value[length - 1] @ mdp.start, "status": plan.status}

    def expected(steps):
        return [baseline.backward(mdp.dynamics.to_dense(), mdp.reward, steps, 0.5)[0][0] for mdp in mdps]

    result = ji.fuse(analyse, mdps, discount=0.5, length=[2, 3], chunk_size=3)
    assert result.value.dims == ("environment", "length", "state") and result.converged.all()
    np.testing.assert_allclose(result.value.sel(length=3), expected(3))
    np.testing.assert_allclose(result["last"].sel(length=2), np.mean(expected(1), 1))
    scale[0] = 2.0  # the function has changed, though it is the same object
    xr.testing.assert_allclose(ji.fuse(analyse, mdps, discount=0.5, length=[2, 3]).value, 2 * result.value)
    for wrong, message in (
        (lambda mdp: mdp.reward, "must return a dict"),
        (lambda mdp: {"state": 0}, "a plain name of its own"),
        (lambda mdp: {"reward": (("action", "state"), mdp.reward)}, r"shape \[40, 2\], for dimensions"),
    ):
        with pytest.raises(ji.InputError, match=message):
            ji.fuse(wrong, mdps)


def test_padding_leaves_a_fit_with_features_as_it_is():
    class Unpadded(ji.MaxEnt):
        pass

    def fitted(size, method):
        mdp = ji.envs.make("garnet", states=size, actions=2)
        log = ji.envs.simulate(mdp, np.full((size, 2), 0.5), episodes=20, length=5)
        return ji.fit(mdp, log, method, features=np.stack([mdp.reward, mdp.reward**2], -1), discount=0.9)

    xr.testing.assert_allclose(fitted(11, ji.MaxEnt()), fitted(11, Unpadded()), rtol=1e-6)
    before = compilations.count
    assert fitted(13, ji.MaxEnt()).converged and compilations.count == before
