"""Independent answers, by enumeration and by finite differences."""

import itertools

import numpy as np


def random_transitions(seed, n_states=4, n_actions=2, steps=()):
    return np.random.default_rng(seed).dirichlet(np.full(n_states, 0.5), (*steps, n_states, n_actions))


def trajectories(transitions, policy, start):
    """Every sequence of (state, action), with its probability, under `policy[step, state, action]`."""
    horizon, n_states, n_actions = policy.shape
    for path in itertools.product(itertools.product(range(n_states), range(n_actions)), repeat=horizon):
        chance = start[path[0][0]] * np.prod([policy[step][pair] for step, pair in enumerate(path)])
        for step in range(horizon - 1):
            matrix = transitions[step] if transitions.ndim == 4 else transitions
            chance *= matrix[path[step]][path[step + 1][0]]
        yield path, chance


def enumerated(transitions, reward, policy, start, discount):
    """The expected discounted reward plus causal entropy, and the expected discounted visits."""
    value, visits = 0.0, np.zeros(policy.shape[1:])
    for path, chance in trajectories(transitions, policy, start):
        for step, pair in enumerate(path):
            value += chance * discount**step * (reward[pair] - np.log(policy[step][pair]))
            visits[pair] += chance * discount**step
    return value, visits


def finite_difference(function, point, step=1e-6):
    point = np.asarray(point, float)
    nudges = step * np.eye(point.size).reshape(-1, *point.shape)
    return np.reshape([(function(point + d) - function(point - d)) / (2 * step) for d in nudges], point.shape)
