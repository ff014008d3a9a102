import tracemalloc

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_transitions
from scipy import sparse

import jaxirl as ji
from jaxirl import baseline, kernels


def hub(n_states=400):
    """Two successors a pair, but state 0 can go anywhere."""
    matrix = ji.envs.make("garnet", states=n_states, actions=2, successors=2).dynamics.to_sparse().tolil()
    matrix[:2] = 1 / n_states
    return matrix.tocsr()


def shared_successors(n_states=300):
    rng = np.random.default_rng(0)
    transitions = np.zeros((n_states, 6, n_states))
    for row in transitions:
        row[:, rng.choice(n_states, 40, replace=False)] = rng.dirichlet(np.ones(40), 6)
    return sparse.csr_array(transitions.reshape(-1, n_states))


LAYOUTS = {
    "dense": lambda: sparse.csr_array(random_transitions(0, 12, 3).reshape(-1, 12)),
    "band": lambda: ji.envs.make("gridworld-simple", size=11).dynamics.to_sparse(),
    "table": lambda: ji.envs.make("garnet", states=150).dynamics.to_sparse(),
    "table, shared": shared_successors,
    "table, overflowing": hub,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_storage_is_the_same_operator(layout, x64):
    matrix = LAYOUTS[layout]()
    dynamics, rng = ji.Dynamics.from_sparse(matrix), np.random.default_rng(1)
    assert layout.split(",")[0] in repr(dynamics)
    assert bool(dynamics.extras) == ("overflowing" in layout)
    assert abs(dynamics.to_sparse() - matrix).max() < 1e-14
    assert abs(dynamics.regular.to_sparse() - matrix).max() < 1e-14
    value, flow = rng.random(dynamics.n_states), rng.random(dynamics.allowed.shape)
    np.testing.assert_allclose(kernels.action_values(dynamics, 0 * value, 1.0, value).ravel(), matrix @ value)
    np.testing.assert_allclose(kernels.push(dynamics, flow), matrix.T @ flow.ravel())
    expected = baseline.policy_iteration(matrix, flow, 0.95)[0]
    np.testing.assert_allclose(ji.solve(dynamics, flow, discount=0.95).value, expected, atol=1e-7, rtol=0)


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 4), st.integers(1, 3), st.floats(0, 0.3))
def test_packing_keeps_every_probability(seed, n_states, n_actions, steps, density):
    rng = np.random.default_rng(seed)
    shape = (steps, n_states, n_actions, n_states)
    transitions = rng.random(shape) * (rng.random(shape) < density) + np.eye(n_states)[:, None]
    transitions[:, 0] += 1
    transitions /= transitions.sum(-1, keepdims=True)
    np.testing.assert_allclose(ji.Dynamics.from_dense(transitions).to_dense(), transitions, atol=1e-15)


def test_a_few_long_rows_do_not_widen_the_rest():
    matrix = hub(5_000)
    assert ji.Dynamics.from_sparse(matrix).nbytes < 4 * 12 * matrix.nnz


def test_sparse_stays_sparse():
    tracemalloc.start()
    mdp = ji.envs.make("garnet", states=50_000, actions=4, successors=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mdp.dynamics.nbytes < 10e6
    assert peak < 100e6
    assert ji.solve(mdp, discount=0.9).converged


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.8, 0.1, 0.2], "state 1, action 0 sum to 1.1"),
        ([1.2, -0.2, 0], "state 1, action 0 to state 1 is negative"),
        ([np.nan, 0, 1], "NaN"),
    ],
)
def test_bad_rows_are_named(row, message):
    transitions = np.full((3, 2, 3), 1 / 3)
    transitions[1, 0] = row
    with pytest.raises(ji.InputError, match=message):
        ji.Dynamics.from_dense(transitions)
    with pytest.raises(ji.InputError, match=message):
        ji.Dynamics.from_sparse(sparse.csr_array(transitions.reshape(6, 3)))


def test_float32_rows_are_accepted_and_lose_no_mass():
    dynamics = ji.Dynamics.from_dense(np.tile(np.float32([0.1, 0.2, 0.7]), (3, 1, 1)))
    np.testing.assert_allclose(ji.solve(dynamics, np.ones(3), discount=0.9999).value, 10_000, atol=1e-6, rtol=0)


def test_axis_order_is_refused_unless_stated():
    transitions = random_transitions(0, 4, 2)
    with pytest.raises(ji.InputError, match=r"expected order is \[S, A, S'\].*order='ASS'"):
        ji.Dynamics.from_dense(transitions.swapaxes(0, 1))
    np.testing.assert_allclose(ji.Dynamics.from_dense(transitions.swapaxes(0, 1), order="ASS").to_dense(), transitions)


def test_the_callers_matrix_is_left_alone():
    matrix = sparse.csr_array(([0.5, 0.5, 1.0], [1, 1, 0], [0, 2, 3]), shape=(2, 2))
    assert ji.Dynamics.from_sparse(matrix).to_dense()[0, 0].tolist() == [0, 1]
    assert matrix.data.tolist() == [0.5, 0.5, 1.0]


@pytest.mark.parametrize(("name", "value"), [("FrozenLake-v1", 0.542026), ("CliffWalking-v1", -12.247898)])
def test_gymnasium_start_values(name, value):
    mdp = ji.MDP.from_gymnasium(gymnasium.make(name))
    assert ji.solve(mdp, discount=0.99, horizon=np.inf).value.values @ mdp.start == pytest.approx(value, abs=1e-6)


def test_taxi_at_discount_one_earns_what_its_episodes_do():
    env = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")))
    plan = ji.solve(ji.MDP.from_gymnasium(env), discount=1, horizon=np.inf)
    first = state = env.reset(seed=0)[0]
    total, done = 0, False
    while not done:
        state, reward, done, *_ = env.step(int(plan.policy[state].values.argmax()))
        total += reward
    assert plan.converged
    assert plan.value[first] == pytest.approx(total)


def test_grid_moves_follow_the_paper():
    transitions = ji.envs.make("gridworld-simple").dynamics.to_dense()
    np.testing.assert_allclose(transitions.sum(-1), 1)
    assert sorted(transitions[55, 0][transitions[55, 0] > 0]) == pytest.approx([0.0125] * 8 + [0.9])
    assert transitions[0, 0, [0, 1, 10, 11]] == pytest.approx(0.25)  # off the grid
    assert transitions[0, 8, [0, 1, 10, 11]] == pytest.approx([0.1 / 3] * 3 + [0.9])


def test_objectworld_features_and_rewards():
    linear, nonlinear = (ji.envs.make(f"objectworld-{kind}", 3) for kind in ("linear", "nonlinear"))
    assert linear.features.shape == (100, 40)
    np.testing.assert_array_equal(linear.reward, 3 * linear.features[:, 20] + linear.features[:, 30])
    place = np.stack(np.divmod(np.arange(100), 10), 1)
    near = [np.abs(place[:, None] - place[linear.reward == r]).sum(-1).min(1) <= d for r, d in ((3, 3), (1, 2))]
    np.testing.assert_array_equal(nonlinear.reward, np.where(near[0], np.where(near[1], 1, -1), 0))


def test_simulated_visits_match_the_occupancy():
    transitions = 0.8 * random_transitions(2, 4, 2)
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions, ending=np.full((4, 2), 0.2)), start=[1, 0, 0, 0])
    policy = np.tile([0.3, 0.7], (4, 1))
    demos = ji.envs.simulate(mdp, policy, episodes=40_000, length=5)
    seen = np.bincount(demos.state * 2 + demos.action).reshape(4, 2) / 40_000
    np.testing.assert_allclose(seen, baseline.occupancy(transitions, policy, mdp.start, horizon=5).sum(0), atol=0.015)


def test_dynamics_are_a_pytree(switch):
    doubled = jax.tree.map(lambda *leaves: np.stack(leaves), switch, switch)
    values = jax.vmap(lambda dynamics: kernels.optimal_values(dynamics, np.array([0.0, 1.0]), 0.5).value)(doubled)
    np.testing.assert_allclose(values, [[1, 2], [1, 2]], rtol=1e-5)
