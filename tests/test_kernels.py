import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import finite_difference, random_transitions

import jaxirl as ji
from jaxirl import baseline, kernels
from jaxirl.numerics.logarithm import log_from_one


@pytest.mark.parametrize("size", [3, 11])  # LU, then Krylov steps
def test_implicit_gradients_match_finite_differences(size, x64):
    mdp = ji.envs.make("gridworld-simple", size=size)
    matrix, rng = mdp.dynamics.to_sparse(), np.random.default_rng(0)
    directions, probe = rng.normal(size=(size**2, 2)), rng.normal(size=size**2)

    def ours(point):
        return probe @ kernels.soft_values(mdp.dynamics, directions @ point[:2], point[2], temperature=point[3]).value

    def theirs(point):
        return probe @ baseline.soft_values(matrix, directions @ point[:2], *point[2:], tolerance=1e-12)[0]

    point = np.array([0.5, -1.0, 0.9, 0.7])
    np.testing.assert_allclose(jax.grad(ours)(point), finite_difference(theirs, point), rtol=1e-5)


def test_second_derivatives_and_other_kernels_differentiate(x64):
    transitions, reward = random_transitions(0), np.array([0.0, 1.0, -1.0, 0.5])
    dynamics, start = ji.Dynamics.from_dense(transitions), np.eye(4)[0]
    slope = jax.jit(jax.grad(lambda r: kernels.soft_values(dynamics, r, 0.8).value[0]))
    np.testing.assert_allclose(
        jax.jacfwd(slope)(reward)[1], finite_difference(lambda r: slope(r)[1], reward, 1e-4), atol=1e-5
    )
    policy = baseline.policy_iteration(transitions, reward, 0.8)[1]
    visits = baseline.occupancy(transitions, policy, start, 0.8).sum(1)
    np.testing.assert_allclose(jax.grad(lambda r: kernels.optimal_values(dynamics, r, 0.8).value[0])(reward), visits)
    assert jax.grad(lambda d: kernels.occupancy(dynamics, policy, start, d).sum())(0.8) == pytest.approx(25)
    finite = jax.grad(lambda r: kernels.soft_values(dynamics, r, horizon=4).value[0, 0])(reward)
    np.testing.assert_allclose(
        finite, finite_difference(lambda r: baseline.backward(transitions, r, 4, 1, 1.0)[0][0, 0], reward), atol=1e-7
    )


def test_the_fused_program_traces_once(x64):
    mdps = [ji.envs.make("gridworld-simple", seed, size=5) for seed in range(10)]
    dynamics, start, discounts = mdps[0].dynamics, mdps[0].start, np.linspace(0.05, 0.99, 20)

    @chex.assert_max_traces(n=1)
    def analyse(reward, discount):
        plan, soft = kernels.optimal_values(dynamics, reward, discount), kernels.soft_values(dynamics, reward, discount)
        visits = kernels.occupancy(dynamics, soft.policy, start, horizon=6)
        return plan.value, soft.value, visits, kernels.error_bound(dynamics, kernels.width(1e7 * visits))

    program = jax.jit(jax.vmap(jax.vmap(analyse, (None, 0)), (0, None)))
    rewards = np.stack([mdp.reward for mdp in mdps])
    program(rewards[::-1], discounts / 2)
    value, soft, visits, bound = (output[7, -1] for output in program(rewards, discounts))
    matrix = dynamics.to_sparse()
    expected, policy = baseline.soft_values(matrix, rewards[7], 0.99)
    np.testing.assert_allclose(value, baseline.policy_iteration(matrix, rewards[7], 0.99)[0], atol=1e-7)
    np.testing.assert_allclose(soft, expected, atol=1e-7)
    np.testing.assert_allclose(visits, baseline.occupancy(matrix, policy, start, horizon=6), atol=1e-8)
    np.testing.assert_allclose(bound, baseline.error_bound(matrix, baseline.width(1e7 * np.asarray(visits))))


def test_kernels_follow_the_callers_precision_and_pin_their_products(switch):
    reward = jnp.array([0.0, 1.0])
    assert kernels.optimal_values(switch, reward, 0.9).value.dtype == np.float32
    text = jax.jit(lambda: kernels.fit(ji.MaxEnt(), switch, jnp.ones((2, 2)), 0.9, jnp.eye(2))).lower().as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "callback" not in text


def test_metrics_are_tie_aware(x64):
    expert = np.array([[0, 0.5, 0.5], [1, 0, 0]])
    assert kernels.wrong_states(np.eye(3)[[2, 0]], expert) == 0
    assert kernels.wrong_states(np.array([[1, 0, 0], [0.5, 0.5, 0]]), expert) == 1.5
    transitions, reward, policy = random_transitions(0), np.arange(4.0), np.full((4, 2), 0.5)
    loss = kernels.value_loss(ji.Dynamics.from_dense(transitions), policy, reward, 0.9)
    assert loss == pytest.approx(baseline.value_loss(transitions, policy, reward, 0.9))


def test_environments_with_other_patterns_and_masks_stack(x64):
    members = [ji.envs.make("garnet", seed, states=64, actions=9, successors=1 + seed).dynamics for seed in range(2)]
    grid = ji.envs.make("gridworld-simple", size=8).dynamics
    members += [
        grid,
        ji.Dynamics.from_sparse(grid.to_sparse(), terminal=np.arange(64) == 5, allowed=np.eye(64, 9) == 0),
    ]
    reward = np.random.default_rng(0).normal(size=64)
    for some in (members, members[2:]):
        values = jax.vmap(lambda dynamics: kernels.soft_values(dynamics, reward, 0.9).value)(ji.Dynamics.stack(some))
        np.testing.assert_allclose(values, ji.solve(some, reward, discount=0.9, temperature=1.0, final_value=0).value)
    with pytest.raises(ji.InputError, match=r"stacked dynamics are for jax\.vmap"):
        ji.solve(ji.Dynamics.stack(members), reward, horizon=2)


def test_vmap_and_grad_work_over_probabilities(x64):
    band, reward = ji.envs.make("double-chain", length=8).dynamics, np.arange(8.0)
    transitions, matrix = band.to_dense(), band.to_sparse()
    expected = finite_difference(lambda p: baseline.soft_values(p, reward, 0.8, tolerance=1e-13)[0][0], transitions)
    assert abs(expected[0, 0, 7]) > 1  # outside the band
    for build in (ji.Dynamics.from_dense, band.with_probabilities):
        slope = jax.grad(lambda p, build=build: kernels.soft_values(build(p), reward, 0.8).value[0])(transitions)
        np.testing.assert_allclose(slope, expected, atol=1e-5)
    slope = jax.grad(lambda data: kernels.soft_values(band.with_probabilities(data), reward, 0.8).value[0])(matrix.data)
    np.testing.assert_allclose(slope, expected.reshape(16, 8)[matrix.nonzero()], atol=1e-5)
    several, masks = random_transitions(0, steps=(3,)), {"terminal": np.arange(4) == 3, "allowed": np.eye(4, 2) == 0}
    values = jax.vmap(lambda p: kernels.optimal_values(ji.Dynamics.from_dense(p, **masks), -np.ones(4), 0.9).value)(
        several
    )
    each = [ji.Dynamics.from_dense(p, **masks) for p in several]
    np.testing.assert_allclose(values, ji.solve(each, -np.ones(4), discount=0.9).value, atol=1e-7)


def test_the_log_policy_stays_finite_in_float32_and_the_likelihood_differentiates(switch):
    masked, counts = ji.Dynamics.from_dense(switch.to_dense(), allowed=[[1, 1], [1, 0]]), np.array([[1, 2.5], [3, 0]])
    plan = kernels.soft_values(masked, np.array([0, 1e3]), 0.9)
    assert (plan.policy[0, 0], plan.log_policy.dtype) == (0, np.float32)
    assert plan.log_policy[0, 0] == pytest.approx(-900, rel=1e-4)
    np.testing.assert_array_equal(np.exp(plan.log_policy), plan.policy)
    value, slope = jax.value_and_grad(kernels.log_likelihood, 1)(masked, np.array([0, 1e3]), counts, 0.9)
    assert (value, *slope) == pytest.approx((-900, 0.9, -0.9), rel=1e-3)
    policies = baseline.planning.softmax(baseline.backward(switch.to_dense(), np.array([0.0, 1]), 3, 1.0, 1.0)[1])[1]
    for given, expected in (
        (counts, counts * np.log(policies[0])),
        (np.stack([counts] * 3), counts * np.log(policies)),
    ):
        assert kernels.log_likelihood(switch, np.array([0.0, 1]), given, horizon=3) == pytest.approx(
            expected.sum(), rel=1e-5
        )


def test_the_vectorised_logarithm_matches_numpys(x64):
    rng = np.random.default_rng(0)
    x = np.concatenate([1 + 10.0 ** rng.uniform(-16, 1, 9999), 10.0 ** rng.uniform(0, 308, 9999), [1, 2, 2**0.5]])
    np.testing.assert_array_max_ulp(np.asarray(jax.jit(log_from_one)(x)), np.log(x), 2)
    np.testing.assert_equal(np.asarray(log_from_one(np.array([np.inf, np.nan]))), [np.inf, np.nan])
    assert jax.grad(jax.grad(log_from_one))(4.0) == -1 / 16
