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


def total_reward(transitions, reward, actions):
    """What one deterministic policy earns at discount 1, by the classes of its chain.

    A class that is never left is worth 0 if it earns nothing, and infinity if it gains on average. Any other gives
    the policy no total, which counts as minus infinity.
    """
    states = np.arange(len(actions))
    chain, earned = transitions[states, actions], reward[states, actions]
    reaches = np.linalg.matrix_power(np.eye(len(states)) + (chain > 0), len(states)) > 0
    closed = ~(reaches & (~reaches.T | (chain.sum(1) < 1 - 1e-9))).any(1)
    value, passing = np.zeros(len(states)), ~closed
    value[passing] = np.linalg.solve(np.eye(passing.sum()) - chain[passing][:, passing], earned[passing])
    for state in states[closed]:
        group = reaches[state]
        balance = np.vstack([chain[group][:, group].T - np.eye(group.sum()), np.ones(group.sum())])
        gain = np.linalg.lstsq(balance, np.eye(group.sum() + 1)[-1])[0] @ earned[group]
        if earned[group].any():
            value[reaches[:, state] & (value != np.inf)] = np.inf if gain > 1e-9 else -np.inf
    return value
