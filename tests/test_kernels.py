import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import finite_difference, random_transitions

import jaxirl as ji
from jaxirl import baseline, kernels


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
