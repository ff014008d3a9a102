"""A model from a table with a row for each transition, or from a log."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import SUM_TOLERANCE, InputError, require
from jaxirl.inputs import labels as label
from jaxirl.inputs import logs, sheets
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.estimation import logged_model
from jaxirl.inputs.labels import Labels
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.tables import Codes, Table
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import Floats

USUAL = logs.USUAL | {"probability": ["probability"], "ended": ["ended", "terminated", "done"]}
_MOST_ROUNDING = 0.03  # of a pair's sum, however many rows it has


def from_log(table: Table, roles: dict[str, list[int]], check_labels: bool) -> MDP:
    """Refuses a table that is more likely one of transitions whose probabilities go by another name."""
    missing = sheets.no_column("probability", table.frame.columns)
    require("reward" in roles or "weight" in roles, missing)
    pair = pd.MultiIndex.from_arrays([table.encode(roles[role])[0][0] for role in ("state", "action")]).factorize()[0]
    for at in table.unclaimed(roles):
        if table.share_of_numbers(at) == 1 and table.cells(at, blank_ok=True).codes.min() >= 0:
            sums = np.bincount(pair, table.numbers(at))
            require(not any(np.allclose(sums, whole, rtol=_MOST_ROUNDING) for whole in (1, 100)), missing)
    demos = Demonstrations.of_columns(table, roles, True, check_labels)
    listing = "episode" not in roles and demos.weight is None and pair.max() + 1 < len(table)
    repeats = pd.MultiIndex.from_arrays([demos.pair, demos.next_code]).duplicated().any()
    require(repeats or not listing, f"{missing}; or, if this is a log, read it with read_log")
    return logged_model(demos)


def from_transitions(
    table: Table, roles: dict[str, list[int]], terminal: Any, known: Labels, check_labels: bool
) -> MDP:
    """A pair with no row is not allowed, and a state with none is terminal."""
    require(len(table), "the transition table has no rows")
    require("next_state" in roles, sheets.no_column("next_state", table.frame.columns))
    ends = table.flags(roles["ended"][0]) if "ended" in roles else np.zeros(len(table), bool)
    (state, successor), states = table.encode(roles["state"], roles["next_state"], blank_ok=1, check=check_labels)
    table.refuse((successor < 0) & ~ends, "the next_state cell is empty or NaN")
    (action,), actions = table.encode(roles["action"], check=check_labels)
    pairs = (len(states), len(actions))
    require_memory("the model", 100 * pairs[0] * pairs[1])
    pair = state.astype(np.int64) * pairs[1] + action
    probs = table.numbers(roles["probability"][0])
    sums = np.bincount(pair, probs, pairs[0] * pairs[1])
    wrong = np.abs(sums[pair] - 1) > SUM_TOLERANCE
    if wrong.any():
        wrong &= np.abs(sums - 1)[pair] >= _rounding(table.decimals(roles["probability"][0]), pair, probs)
    for faulty, cause in ((probs < 0, "include a negative one"), (wrong, "sum to {:.6g}, not 1")):
        at = faulty.argmax()
        where = f"state {states[state[at]].item()!r}, action {actions[action[at]].item()!r}"
        table.refuse(faulty, f"the probabilities from {where} {cause.format(sums[pair[at]])}")
    probs, allowed = probs / sums[pair], sums.reshape(pairs) > 0
    rowless: Any = ~allowed.any(1)
    if terminal is not None:
        places = label.locate(terminal, states)
        if places.min(initial=0) < 0:
            raise InputError(f"the terminal state {terminal[places.argmin()].item()!r} is not in the table")
        listed = np.isin(np.arange(pairs[0]), places)
        _refuse_arrival(
            table,
            successor,
            states,
            rowless & ~listed & _entered(successor[~ends], states),
            "has no rows, and is not among the terminal states",
        )
        rowless |= listed
    elif check_labels:
        suspects = rowless & (label.locate(states, known) < 0)
        once = np.bincount(successor[successor >= 0], minlength=pairs[0]) == 1
        if slip := label.near_miss(states[suspects], once[suspects], states[~rowless]):
            cause = f"has no rows, and may be a slip for {slip[1]!r}. If not, list it in terminal= (--terminal)"
            _refuse_arrival(table, successor, states, states == slip[0], cause)
    moves = ~ends | ((successor >= 0) & rowless[successor])
    matrix = sparse.coo_array((probs[moves], (pair[moves], successor[moves])), shape=(len(sums), pairs[0]))
    ending = np.bincount(pair, probs * ~moves, len(sums)).reshape(pairs)
    dynamics, reward = Dynamics.from_sparse(matrix, terminal=rowless, allowed=allowed, ending=ending), None
    if "reward" in roles:
        earned = np.where(probs > 0, table.numbers(roles["reward"][0], infinite_ok=True), 0)
        reward = np.bincount(pair, probs * earned, len(sums)).reshape(pairs)
    return MDP(dynamics, reward, states=states, actions=actions)


def _entered(successor: Codes, states: Labels) -> NDArray[np.bool_]:
    return np.bincount(successor, minlength=len(states)) > 0


def _refuse_arrival(table: Table, successor: Codes, states: Labels, faulty: NDArray[np.bool_], cause: str) -> None:
    rows = (successor >= 0) & faulty[successor]
    table.refuse(rows, f"the next state {states[successor[rows.argmax()]].item()!r} {cause}")


def _rounding(decimals: Codes, pair: Codes, probs: Floats) -> Floats:
    """For each row, how far its pair's sum may be off: half of the last place shown, for each of the pair's rows."""
    shown = np.full(pair.max() + 1, 2)  # 0.5 and 0.4 are a mistake, not rounding
    np.maximum.at(shown, pair, decimals)
    return np.minimum(np.bincount(pair, probs > 0) * 0.4999 * 10.0**-shown, _MOST_ROUNDING)[pair]
