"""Transition probabilities counted from a log."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import require
from jaxirl.model import packing
from jaxirl.model.demonstrations import CUT_OFF, ENDED, Codes, Demonstrations
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Spread
from jaxirl.model.validation import require_memory


def estimate_dynamics(demos: Demonstrations, fold: Codes | None = None) -> list[Dynamics]:
    """The model counted from every row; then, for each row's `fold`, the model counted without that fold.

    A seen pair moves with its observed frequencies. An unseen pair moves as its action does over the
    whole log, or as all actions do if that one was never seen to move. The models share one layout, and
    so one compiled program.
    """
    n_states, n_actions = len(demos.states), len(demos.actions)
    outcomes = n_states + 1  # the last is an ending
    known = demos.next_code != CUT_OFF
    require(known.any(), "with no model, the log needs next states: give an episode or a next_state column")
    n_folds = 0 if fold is None else int(fold.max()) + 1
    require_memory("the estimated model", 100 * (n_folds + 1) * n_states * n_actions)
    pair = demos.state_code[known].astype(np.int64) * n_actions + demos.action_code[known]
    outcome = np.where(demos.next_code == ENDED, n_states, demos.next_code)[known]
    step, distinct = pd.factorize(pair * outcomes + outcome, sort=True)
    counts = np.bincount(step)[None].astype(float)
    if fold is not None:
        by_fold = np.bincount(fold[known].astype(np.int64) * len(distinct) + step, minlength=n_folds * len(distinct))
        counts = np.concatenate([counts, counts - by_fold.reshape(n_folds, -1)])
        require(counts.any(1).all(), "one fold holds all of the log's transitions; give a model, or more episodes")
    pair, outcome = np.divmod(distinct, outcomes)
    totals = np.stack([np.bincount(pair, row, n_states * n_actions) for row in counts])
    moves = outcome < n_states
    bounds = np.searchsorted(pair[moves], np.arange(n_states * n_actions + 1))
    pattern = sparse.csr_array((counts[0, moves], outcome[moves], bounds), shape=(len(bounds) - 1, n_states))
    stacked = Dynamics(*packing.pack(pattern, counts[:, moves], 1 / np.maximum(totals, 1)), can_end=not moves.all())

    def model(index: int) -> Dynamics:
        by_action = np.bincount(pair % n_actions * outcomes + outcome, counts[index], n_actions * outcomes)
        unseen = (totals[index] == 0).reshape(n_states, n_actions).T.astype(float)
        spread = Spread(unseen, _frequencies(by_action.reshape(n_actions, outcomes))[:, :-1])
        dynamics = stacked.at(index)
        return replace(dynamics, extras=(*dynamics.extras, spread))

    return [model(index) for index in range(len(counts))]


def _frequencies(counts: NDArray[Any]) -> NDArray[np.floating]:
    counts = np.where(counts.any(1, keepdims=True), counts, counts.sum(0))
    return counts / counts.sum(1, keepdims=True)


def seen_pairs(demos: Demonstrations) -> float:
    """The share of state-action pairs whose outcome the log shows."""
    counts = np.bincount(demos.pair, demos.next_code != CUT_OFF, len(demos.states) * len(demos.actions))
    return float((counts > 0).mean())
