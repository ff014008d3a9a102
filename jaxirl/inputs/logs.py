"""Which of a log's columns say what. A column that may change the answer is never passed over in silence."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxirl.errors import InputError, require
from jaxirl.inputs.labels import Labels, matches
from jaxirl.inputs.sheets import name_key
from jaxirl.inputs.tables import Codes, Table
from jaxirl.shapes import Floats, HostArray

# What `next_code` holds where no next state is known.
CUT_OFF = -1
ENDED = -2

USUAL = {
    "episode": ["episode"],
    "next_state": ["next_state"],
    "ended": ["ended", "terminated"],
    "reward": ["reward"],
}
_STEPS = ("step", "timestep", "time_step")
_TIMES = ("t", "time", "timestamp", "datetime", "date", "period")
_CHOSEN = ("chosen", "selected", "choice", "is_chosen")
_WEIGHTS = re.compile(
    r"((sample|sampling|survey|case|row|obs|person|trip|choice|decision|importance|freq|frequency)_)?"
    r"(counts?|weights?|wt|wgt|freq|frequency)|[fp]weight|n|n_obs|occurrences|multiplicity"
)


class Decisions(NamedTuple):
    """A log's rows, in the table's order."""

    table: Table
    state: Codes
    action: Codes
    following: Codes
    episode: Codes
    weight: Floats | None
    order: Codes | None  # what groups them by episode and sorts those by step; None if they are so already
    states: Labels
    actions: Labels
    episodes: Labels | None
    goal: Codes | None


def decisions(table: Table, roles: Mapping[str, list[int]], check_labels: bool) -> Decisions:
    if "chosen" in roles:
        table = table.take(table.flags(roles["chosen"][0]))
    require(len(table), "there are no demonstrations: at least one decision is needed")
    places = {role: roles[role] for role in ("state", "next_state", "goal") if role in roles}
    codes, states = table.encode(*places.values(), blank_ok=1 if "next_state" in roles else -1, check=check_labels)
    state, given_next, goal = (
        dict(zip(places, codes, strict=True)).get(role) for role in ("state", "next_state", "goal")
    )
    assert state is not None
    (action,), actions = table.encode(roles["action"], check=check_labels)
    following = np.full(len(table), CUT_OFF, state.dtype) if given_next is None else given_next.copy()
    if "ended" in roles:
        following[table.flags(roles["ended"][0])] = ENDED
    names: Any
    if "episode" in roles:
        (episode,), names = table.encode(roles["episode"])
        if check_labels and names.dtype.kind == "U" and len(table) > 10:
            _check_numbering(table, episode, names)
        order = _order(table, roles, episode)
    else:
        episode, order, names = np.arange(len(table), dtype=np.int32), None, None
    weight = _weights(table, roles, [state, action, following])
    return Decisions(table, state, action, following, episode, weight, order, states, actions, names, goal)


def _check_numbering(table: Table, episode: Codes, names: Labels) -> None:
    words = ~matches(names, r"^[-+]?[0-9][0-9.,eE+-]*$")
    if words.sum() == 1 and (rows := words[episode]).sum() == 1:
        table.refuse(rows, f"the episode is {names[words].item()!r}, where every other row has a number")


def _weights(table: Table, roles: Mapping[str, list[int]], codes: list[Codes]) -> Floats | None:
    at = roles["weight"][0] if "weight" in roles else None
    for column in table.unclaimed(roles) if at is None else ():
        name, key = table.name(column), name_key(table.name(column))
        if not (key in _CHOSEN or _WEIGHTS.fullmatch(key)) or table.share_of_numbers(column) < 0.5:
            continue
        cells = table.cells(column, blank_ok=True)
        if cells.codes.min() == 0 and np.isin(cells.values.astype(str), ("1", "1.0")).all():
            continue
        if key in _CHOSEN and ("chosen" in roles or len(cells.values) > 2):
            continue
        # Only in a table of distinct rows with no episodes can "count" mean nothing else.
        tally = key == "count" and "episode" not in roles and not pd.MultiIndex.from_arrays(codes).duplicated().any()
        role = "chosen" if key in _CHOSEN else "weight"
        require(
            tally,
            f"the column {name!r} may say how much each row counts. Use it with {role}={name!r} (--{role}), or leave"
            f" it out with ignore={name!r} (--ignore)",
        )
        at = column
    if at is None:
        return None
    weight = table.numbers(at)
    table.refuse(weight < 0, f"{table.name(at)} is negative")
    require(weight.any(), f"there are no demonstrations: every {table.name(at)} is 0")
    return weight


def _times(table: Table, at: int) -> HostArray:
    if table.share_of_numbers(at) > 0.5:
        return table.numbers(at)
    codes, values = table.cells(at)
    times = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
    table.refuse(times.isna()[codes], f"{table.name(at)} must be a number, or a date and time such as 2024-01-31 12:00")
    return np.asarray(times.asi8)[codes]


def _has_digits(table: Table, at: int) -> bool:
    """A step that is only ever a word, such as "checkout", is no order."""
    values = table.cells(at, blank_ok=True).values
    return bool(len(values) and (values.dtype.kind != "U" or matches(values, "[0-9]").any()))


def _order(table: Table, roles: Mapping[str, list[int]], episode: Codes) -> Codes | None:
    grouped = np.argsort(episode, kind="stable") if (episode[1:] < episode[:-1]).any() else slice(None)
    inside = episode[grouped][1:] == episode[grouped][:-1]
    free = {name_key(table.name(at)): at for at in table.unclaimed(roles)}
    named = (free[name] for name in _STEPS if name in free)
    step = roles["step"][0] if "step" in roles else next((at for at in named if _has_digits(table, at)), None)
    if step is None:
        _check_joins(table, episode)
        for name in _TIMES:
            if name in free:
                _check_times(table, free[name], episode, grouped, inside)
    else:
        try:
            times = _times(table, step)
        except InputError as error:
            raise InputError(f"{error}. If it does not order the rows, pass ignore={table.name(step)!r}") from error
        if (np.diff(times[grouped])[inside] < 0).any():
            grouped = np.lexsort((times, episode))
            twice = np.zeros(len(table), bool)
            twice[grouped[1:]] = inside & (np.diff(times[grouped]) == 0)
            table.refuse(twice, f"its episode has this {table.name(step)} twice, so the order of its rows is unknown")
    return None if isinstance(grouped, slice) else grouped


def _check_joins(table: Table, episode: Codes) -> None:
    """Two joined files may both number their episodes from 1. Only the episode at the seam can be one and the same."""
    for join in table.joins:
        again = np.zeros(len(table), bool)
        again[join:] = np.isin(episode[join:], episode[:join])
        again[join:] &= ~np.logical_and.accumulate(episode[join:] == episode[join - 1])
        table.refuse(
            again, "this episode also stands above the repeated header; give each file's episodes their own names"
        )


def _check_times(table: Table, at: int, episode: Codes, grouped: Any, inside: NDArray[np.bool_]) -> None:
    """A column called time may be a duration. It is an order if it runs backwards throughout, or counts the rows."""
    try:
        times = _times(table, at)
    except InputError:
        return
    gaps = np.diff(times[grouped])[inside]
    if (gaps < 0).any():
        counting = (np.diff(times[np.lexsort((times, episode))])[inside] == 1).all()
        name = table.name(at)
        require(
            not counting and (gaps > 0).any(),
            f"the rows are not in the order of {name!r}. Sort by it with step={name!r} (--step), or leave it out with"
            f" ignore={name!r} (--ignore)",
        )
