"""AceIRL as published, in NumPy. Tables are `[H, S, A]`."""

from typing import Any

import numpy as np

from jaxirl.baseline.planning import Floats, ahead, at_step, backward, greedy, occupancy, softmax
from jaxirl.shapes import Transitions


def _remaining(horizon: int) -> Floats:
    return np.arange(horizon, 0, -1.0)[:, None, None]


def width(visits: Floats, delta: float = 0.1, clip: bool = True) -> Floats:
    counts = np.maximum(visits, 1)
    relative = 2 * np.sqrt(2 * np.log(24 * visits.size * counts**2 / delta) / counts)
    return _remaining(len(visits)) * (np.minimum(relative, 1) if clip else relative)


def error_bound(transitions: Transitions, widths: Floats) -> Floats:
    errors, worst = np.empty_like(widths), np.zeros(widths.shape[1])
    for step in reversed(range(len(widths))):
        errors[step] = np.minimum(len(widths) - step, widths[step] + ahead(at_step(transitions, step, 3), worst))
        worst = errors[step].max(1)
    return errors


def _shares(weights: Floats, fallback: Any) -> Floats:
    totals = weights.sum(-1, keepdims=True)
    return np.where(totals > 0, weights / np.where(totals > 0, totals, 1), fallback)


def solve_ace(
    transitions: Transitions,
    start: Floats,
    visits: Floats,
    episodes: float = 1.0,
    bonus: Any = 0.0,
    tolerance: float = 1e-3,
    iterations: tuple[int, int] = (0, 20_000),
) -> tuple[Floats, float, float]:
    """The policy, and bounds on the optimum, by regret matching with no plausibility constraint."""
    horizon, counts = len(visits), np.maximum(visits, 1)
    scale = width(visits, clip=False) * np.sqrt(counts)
    regrets, policies = np.zeros((2, *visits.shape)), np.full((2, *visits.shape), 1 / visits.shape[2])
    latest = np.array([occupancy(transitions, policies[0], start, horizon=horizon)] * 2)
    average, lower = latest.copy(), 0.0

    def gains(nu: Floats, mu: Floats) -> tuple[Floats, Floats]:
        widths = scale / np.sqrt(counts + episodes * mu)
        return widths + bonus, nu * widths * episodes / (2 * (counts + episodes * mu))

    for t in range(1, iterations[1] + 1):
        for player in (0, 1):
            value, q = backward(transitions, gains(*latest)[player], horizon, policy=policies[player])
            regrets[player] = np.maximum(regrets[player] * t**1.5 / (t**1.5 + 1) + q - value[..., None], 0)
            policies[player] = _shares(regrets[player], policies[player])
            latest[player] = occupancy(transitions, policies[player], start, horizon=horizon)
        average += 3 / (t + 2) * (latest - average)
        if t % 8 == 0:
            gain, relief = gains(*average)
            upper, steepest = (start @ backward(transitions, reward, horizon)[0][0] for reward in (gain, relief))
            lower = max(lower, (average[0] * gain + average[1] * relief).sum() - steepest)
            if upper - lower <= tolerance * lower and t >= iterations[0]:
                break
    return _shares(average[1], 1 / visits.shape[2]), lower, upper


def matched_reward(transitions: Floats, start: Floats, answers: Floats) -> Floats:
    """The published IRL step."""
    horizon = len(answers)
    wanted = occupancy(transitions, _shares(answers, 1 / answers.shape[2]), start, horizon=horizon)
    reward, policy = np.zeros_like(wanted), np.empty_like(wanted)
    for _ in range(100):
        value = np.zeros(len(start))
        for step in reversed(range(horizon)):
            q = reward[step] + ahead(transitions[step], value)
            policy[step] = softmax(q)[1]
            value = (policy[step] * q).sum(1)
        reward += wanted - occupancy(transitions, policy, start, horizon=horizon) - 0.01 * reward
    return (reward - reward.min()) / max(np.ptp(reward), 1e-16)


def explore(
    transitions: Floats,
    reward: Floats,
    start: Floats,
    horizon: int,
    strategy: str,
    episodes: int,
    rounds: int,
    seed: int,
) -> tuple[Floats, Floats]:
    """The regret and the accuracy after each round of "aceirl-paper", "greedy" or "random"."""
    rng, (n_states, n_actions) = np.random.default_rng(seed), transitions.shape[-3:-1]
    counts, answers = (np.zeros((horizon, n_states, n_actions, n_states)), np.zeros((horizon, n_states, n_actions)))

    def any_best(q: Floats) -> Any:
        return ((greedy(q, 1e-12) > 0) * (1 + rng.random(q.shape))).argmax(-1)

    def draw(chances: Floats) -> Any:
        ladder = chances.cumsum(1)
        return (ladder <= rng.random((episodes, 1)) * ladder[:, -1:]).sum(1)

    values, q = backward(transitions, reward, horizon)
    expert, top = any_best(q), start @ values[0]
    bottom = -start @ backward(transitions, -reward, horizon)[0][0]
    model, learned, curves = np.full_like(counts, 1 / n_states), 0 * answers, []
    for _ in range(rounds):
        policy = np.full_like(answers, 1 / n_actions)
        if strategy == "greedy":
            policy = np.eye(n_actions)[any_best(backward(model, width(counts.sum(-1), clip=False), horizon)[1])]
        elif strategy == "aceirl-paper":
            policy = solve_ace(model, start, counts.sum(-1), bonus=learned, iterations=(32, 96))[0]
        state = draw(start[None])
        for step in range(horizon):
            action = draw(policy[step, state])
            following = draw(at_step(transitions, step, 3)[state, action])
            np.add.at(counts[step], (state, action, following), 1)
            np.add.at(answers[step], (state, expert[step, state]), 1)
            state = following
        model = (counts + 1) / (counts.sum(-1, keepdims=True) + n_states)
        learned = matched_reward(model, start, answers)
        policy = greedy(backward(model, learned, horizon)[1], 1e-13)
        earned = start @ backward(transitions, reward, horizon, policy=policy)[0][0]
        errors = error_bound(_shares(counts, 1 / n_states), width(counts.sum(-1)))
        curves.append(((top - earned) / (top - bottom), 4 * start @ errors[0].max(1)))
    return tuple(np.array(curves).T)
