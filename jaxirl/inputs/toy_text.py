"""Gymnasium's toy-text environments: their transition tables, and a check that `step` follows them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from jaxirl.errors import InputError, require
from jaxirl.model.dynamics import Dynamics

_EPISODES = 400
_STEPS = 20  # in each
_BY_CHANCE = 1e-12  # a count this unlikely contradicts the table

Outcomes = dict[tuple[Any, Any], list[Any]]


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def mdp_fields(env: Any, check_steps: bool) -> dict[str, Any]:
    table = getattr(env.unwrapped, "P", None)
    require(table is not None, f"{env.unwrapped} has no transition table P, as toy-text environments do")
    outcomes = {(state, action): moves for state, row in _items(table) for action, moves in _items(row)}
    entries = [(*pair, *move) for pair, moves in outcomes.items() for move in moves]
    state, action, prob, successor, reward, done = (np.array(column) for column in zip(*entries, strict=True))
    states, actions = np.unique([*state, *successor, *dict(_items(table))]), np.unique(action)
    pairs, done = (len(states), len(actions)), done.astype(bool)
    row = np.searchsorted(states, state) * pairs[1] + np.searchsorted(actions, action)
    successor, shape = np.searchsorted(states, successor), (pairs[0] * pairs[1], pairs[0])
    allowed = np.bincount(row, minlength=shape[0]).reshape(pairs) > 0
    start = getattr(env.unwrapped, "initial_state_distrib", None)
    if start is not None and len(start) > len(states):  # indexed by state, which may count from 1
        start = np.asarray(start)[states]
    goes_on = np.zeros(pairs[0], bool) if start is None else np.asarray(start) > 0
    goes_on[successor[~done & (prob > 0)]] = True
    # A state is terminal if `done` is the only way in. Other `done` transitions end on the spot.
    terminal = (np.isin(np.arange(pairs[0]), successor[done]) & ~goes_on) | ~allowed.any(1)
    kept = ~done | terminal[successor]
    matrix = sparse.coo_array((prob[kept], (row[kept], successor[kept])), shape=shape)
    ending = np.bincount(row, prob * ~kept, shape[0]).reshape(pairs)
    if check_steps and hasattr(env, "step"):
        _check_steps(env, outcomes, states[~terminal].tolist())
    return {
        "dynamics": Dynamics.from_sparse(matrix, terminal=terminal, allowed=allowed, ending=ending),
        "reward": np.bincount(row, prob * reward, shape[0]).reshape(pairs) * ~terminal[:, None],
        "start": start,
        "horizon": _time_limit(env),
        "states": states,
        "actions": actions,
    }


def _time_limit(env: Any) -> int | None:
    limits = []
    while env is not None:  # `spec` knows only the outermost, and only in a registered environment
        limits.append(vars(env).get("_max_episode_steps"))
        env = vars(env).get("env")
    return min(filter(None, limits), default=None)


def _samples(env: Any, outcomes: Outcomes, live: list[Any]) -> Counter[tuple[Any, ...]]:
    """Random steps of a copy. Where the state can be set, half of the episodes start anywhere."""
    env, rng, seen = copy.deepcopy(env), np.random.default_rng(0), Counter[tuple[Any, ...]]()
    env.unwrapped.render_mode, choices = None, defaultdict(list)
    for state, action in outcomes:
        choices[state].append(action)

    def state_of(observation: Any) -> Any:
        return int(observation) if isinstance(observation, Integral) else getattr(env.unwrapped, "s", None)

    for episode in range(_EPISODES):
        state = state_of((env.reset(seed=episode) or [None])[0])
        if episode % 2 and state is not None and state == getattr(env.unwrapped, "s", None):
            state = env.unwrapped.s = live[rng.integers(len(live))]
        for _ in range(_STEPS if state in choices else 0):
            action = choices[state][rng.integers(len(choices[state]))]
            observation, reward, terminated, truncated, _ = env.step(action)
            seen[state, action, state := state_of(observation), float(reward), bool(terminated)] += 1
            if terminated or truncated or state not in choices:
                break
    return seen


def _check_steps(env: Any, outcomes: Outcomes, live: list[Any]) -> None:
    advice = "Build the model yourself, or pass check_steps=False to take the table as it is"
    try:
        seen = _samples(env, outcomes, live)
    except NotImplementedError:  # a table and nothing else
        return
    except Exception as error:  # the user's own code, which may fail in any way
        raise InputError(
            f"a copy of the environment could not be stepped to check its table ({error}). {advice}"
        ) from error
    tries = Counter[tuple[Any, ...]]()
    for step, count in seen.items():
        tries[step[:2]] += count
    for (state, action, following, reward, done), count in seen.items():
        moves = outcomes[state, action]
        chance = sum(p for p, to, r, ends in moves if to == following and bool(ends) == done and np.isclose(r, reward))
        require(
            bdtrc(count - 1, tries[state, action], min(chance, 1)) > _BY_CHANCE,
            f"step() contradicts the table P, as a wrapper or a hidden rule would: in {count} of {tries[state, action]}"
            f" tries, action {action} led from state {state} to {following} with reward {reward:g}, which has"
            f" probability {chance:.3g} there. {advice}",
        )
