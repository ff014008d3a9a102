"""Transition probabilities, and rewards, counted from a log."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import require
from jaxirl.inputs import numerals
from jaxirl.inputs.demonstrations import CUT_OFF, ENDED, Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.limits import require_memory
from jaxirl.model import packing
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Spread
from jaxirl.shapes import HostArray

# Past these numbers of labels, one sign of a measurement or an identifier, or both signs, refuse a column.
_LABELS_WITH_ONE_SIGN, _LABELS_WITH_BOTH = 20_000, 1_000


def require_discrete(demos: Demonstrations) -> None:
    for what, labels in (("state", demos.states), ("action", demos.actions)):
        if len(labels) > _LABELS_WITH_BOTH:
            some = labels[:: len(labels) // 100]
            numbers = numerals.either_way(some) if some.dtype.kind == "U" else some
            signs = [(np.nan_to_num(numbers) % 1 > 0).mean() > 0.5, len(labels) > demos.n_decisions / 2]
            require(
                not (any(signs) if len(labels) > _LABELS_WITH_ONE_SIGN else all(signs)),
                f"the log has {len(labels):,} distinct {what}s in {len(demos):,} rows, as a continuous measurement or"
                f" an identifier would. They must be discrete: group the values into bins, or give a model",
            )


def estimate_dynamics(
    demos: Demonstrations, allowed: NDArray[np.bool_] | None = None, copies: HostArray | None = None
) -> list[Dynamics]:
    """The model counted from every row; or one for each row of `copies`, which says how often each episode counts.

    A seen pair moves with its observed frequencies. An unseen pair moves as its action does over the
    whole log, or as all actions do if that one was never seen to move. A state with no `allowed` action is terminal.
    The models share one layout, and so one compiled program.
    """
    n_states, n_actions = len(demos.states), len(demos.actions)
    outcomes = n_states + 1  # the last is an ending
    require_memory("the estimated model", 100 * (1 if copies is None else len(copies)) * n_states * n_actions)
    pair = demos.state_code.astype(np.int64) * n_actions + demos.action_code
    steps = pair * outcomes + np.where(demos.next_code == ENDED, n_states, demos.next_code)
    step, distinct = pd.factorize(np.where(demos.next_code == CUT_OFF, -1, steps), sort=True)
    counts = (
        demos.total(step, len(distinct))[None] if copies is None else copies @ demos.by_episode(step, len(distinct))
    )
    counts, distinct = counts[:, distinct >= 0].astype(float), distinct[distinct >= 0]
    require(counts.any(), "with no model, the log needs next states: give an episode or a next_state column")
    require(counts.any(1).all(), "one fold holds all of the log's transitions; give a model, or more episodes")
    pair, outcome = np.divmod(distinct, outcomes)
    totals = np.stack([np.bincount(pair, row, n_states * n_actions) for row in counts])
    moves = outcome < n_states
    bounds = np.searchsorted(pair[moves], np.arange(n_states * n_actions + 1))
    pattern = sparse.csr_array((np.ones(moves.sum()), outcome[moves], bounds), shape=(len(bounds) - 1, n_states))
    allowed = np.ones((n_states, n_actions), bool) if allowed is None else allowed
    terminal: Any = ~allowed.any(1)
    stacked = Dynamics(
        *packing.pack(pattern, counts[:, moves], 1 / np.where(totals > 0, totals, 1)),
        terminal if terminal.any() else None,
        None if (allowed | terminal[:, None]).all() else np.ascontiguousarray(allowed.T | terminal),
        bool(terminal.any() or not moves.all()),
    )

    def model(index: int) -> Dynamics:
        by_action = np.bincount(pair % n_actions * outcomes + outcome, counts[index], n_actions * outcomes)
        unseen = ((totals[index] == 0).reshape(n_states, n_actions) & allowed).T.astype(float)
        spread = Spread(unseen, _frequencies(by_action.reshape(n_actions, outcomes))[:, :-1])
        dynamics = stacked.at(index)
        return replace(dynamics, extras=(*dynamics.extras, spread))

    return [model(index) for index in range(len(counts))]


def _frequencies(counts: HostArray) -> NDArray[np.floating]:
    counts = np.where(counts.any(1, keepdims=True), counts, counts.sum(0))
    return counts / counts.sum(1, keepdims=True)


def logged_model(demos: Demonstrations) -> MDP:
    """The MDP that a log shows. It allows only the pairs that were tried, as nothing is known of the others."""
    require_discrete(demos)
    shape = (len(demos.actions), len(demos.states))
    tries = demos.total(demos.pair, shape[0] * shape[1]).reshape(shape).T
    reward = None
    if demos.rewards is not None:
        earned = demos.rewards.numbers(0) * (1 if demos.weight is None else demos.weight)
        reward = np.bincount(demos.pair, earned, tries.size).reshape(shape).T / np.where(tries > 0, tries, 1)
    firsts = np.bincount(demos.state_code[demos.step == 0], demos.weights[demos.step == 0], shape[1])
    (dynamics,) = estimate_dynamics(demos, tries > 0)
    start = firsts / firsts.sum() if firsts.any() else None
    return MDP(dynamics, reward, start, states=demos.states, actions=demos.actions)


def seen_pairs(demos: Demonstrations, dynamics: Dynamics) -> float:
    """The share of the available state-action pairs whose outcome the log shows."""
    counts = np.bincount(demos.pair, (demos.next_code != CUT_OFF) * demos.weights, dynamics.allowed.size)
    return float((counts > 0)[dynamics.allowed.T.ravel()].mean())
