"""Logged decisions, with any labels, checked against a model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxirl.errors import InputError, require
from jaxirl.model import tables
from jaxirl.model.mdp import MDP

Codes = NDArray[np.integer]

# What `next_code` holds where no next state is known.
CUT_OFF = -1
ENDED = -2


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """Decisions in episodes. Build them with `from_arrays` or `from_table`.

    >>> Demonstrations.from_arrays(state=["home", "work", "home"], action=["go", "go", "stay"], episode=[1, 1, 2])
    Demonstrations(3 decisions, 2 episodes, 2 states, 2 actions)
    """

    state_code: Codes  # positions in `states`; rows are grouped by episode
    action_code: Codes
    next_code: Codes
    episode: Codes  # numbered from 0, in order
    states: NDArray[Any]
    actions: NDArray[Any]
    rows: pd.Index  # what an error message calls each row
    check_steps: bool = True

    @classmethod
    def from_arrays(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        episode: ArrayLike | None = None,
        *,
        next_state: ArrayLike | None = None,
        ended: ArrayLike | None = None,
        check_steps: bool = True,
    ) -> Self:
        """One entry per decision. Without `episode`, each decision is an episode of its own.

        `ended` is true where an episode ended with that decision; other episodes were cut off.
        `check_steps=False` accepts steps to which the model gives no probability.
        """
        given = {"state": state, "action": action, "episode": episode, "next_state": next_state, "ended": ended}
        columns: dict[str, Any] = {name: values for name, values in given.items() if values is not None}
        for name, values in columns.items():
            require(np.ndim(values) == 1, f"{name} must be one-dimensional, with one entry per decision")
            size, expected = len(values), len(columns["state"])
            require(size == expected, f"{name} has {size} entries and state has {expected}")
        series = {name: pd.Series(values).reset_index(drop=True) for name, values in columns.items()}
        return cls._from_columns(series, check_steps)

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        state: str | None = None,
        action: str | None = None,
        episode: str | None = None,
        next_state: str | None = None,
        ended: str | None = None,
        step: str | None = None,
        check_steps: bool = True,
    ) -> Self:
        """Read a DataFrame, or a CSV, TSV or Parquet file. The keywords name columns.

        Columns called state, action, episode, next_state and ended (or terminated) are found in any
        letter case. An episode's rows count in the order given, or in that of the `step` column.
        """
        required = {"state": state or "state", "action": action or "action"}
        named = {"episode": episode, "next_state": next_state, "ended": ended, "step": step}
        required |= {role: name for role, name in named.items() if name}
        optional = {"episode": ["episode"], "next_state": ["next_state"], "ended": ["ended", "terminated"]}
        return cls._from_columns(tables.read_columns(table, required, optional), check_steps)

    @classmethod
    def _from_columns(cls, columns: dict[str, pd.Series], check_steps: bool) -> Self:
        rows = columns["state"].index
        require(len(rows), "there are no demonstrations: at least one decision is needed")
        (state, *given_next), states = tables.encode(
            {name: columns[name] for name in ("state", "next_state") if name in columns}, blank_ok="next_state"
        )
        (action,), actions = tables.encode({"action": columns["action"]})
        episode: Codes = np.arange(len(rows), dtype=np.int32)
        if "episode" in columns:
            (episode,), _ = tables.encode({"episode": columns["episode"]})
        next_code = given_next[0] if given_next else np.full(len(rows), CUT_OFF, np.int32)
        if "ended" in columns:
            next_code[tables.flags("ended", columns["ended"])] = ENDED
        demos = cls(state, action, next_code, episode, states, actions, rows, check_steps)
        if "step" in columns:
            demos = demos._take(np.lexsort((tables.numbers("step", columns["step"]), episode)))
        elif (episode[1:] < episode[:-1]).any():
            demos = demos._take(np.argsort(episode, kind="stable"))
        return demos._linked()

    def _linked(self) -> Self:
        """Fill in next states from the following rows."""
        inside, next_code = self.episode[1:] == self.episode[:-1], self.next_code[:-1]
        self._refuse(inside & (next_code == ENDED), "the episode ends here, yet more of its rows follow")
        np.copyto(next_code, self.state_code[1:], where=inside & (next_code == CUT_OFF))
        return self

    def _take(self, rows: NDArray[Any]) -> Self:
        names = ("state_code", "action_code", "next_code", "episode", "rows")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def _refuse(self, faulty: NDArray[np.bool_], cause: str) -> None:
        if faulty.any():
            at = int(faulty.argmax())
            state, action = self.states[self.state_code[at]], self.actions[self.action_code[at]]
            following = self.states[max(self.next_code[at], 0)]
            cause = cause.format(state=repr(state.item()), action=repr(action.item()), next=repr(following.item()))
            raise InputError(f"row {self.rows[at]}: {cause}")

    def __len__(self) -> int:
        return len(self.state_code)

    def __repr__(self) -> str:
        return (
            f"Demonstrations({len(self)} decisions, {self.n_episodes} episodes,"
            f" {len(self.states)} states, {len(self.actions)} actions)"
        )

    @property
    def state(self) -> NDArray[Any]:
        return self.states[self.state_code]

    @property
    def action(self) -> NDArray[Any]:
        return self.actions[self.action_code]

    @property
    def n_episodes(self) -> int:
        return int(self.episode[-1]) + 1 if len(self) else 0

    @cached_property
    def lengths(self) -> Codes:
        return np.bincount(self.episode)

    @property
    def step(self) -> Codes:
        """Each decision's position in its episode."""
        return np.arange(len(self)) - (np.cumsum(self.lengths) - self.lengths)[self.episode]

    @property
    def pair(self) -> Codes:
        """Each decision's position in a flattened `[A, S]` array."""
        return self.action_code.astype(np.int64) * len(self.states) + self.state_code

    def subset(self, keep: NDArray[np.bool_]) -> Self:
        """The decisions where `keep` is true, with the same labels."""
        part = self._take(keep)
        return replace(part, episode=np.unique(part.episode, return_inverse=True)[1])

    def to_table(self) -> pd.DataFrame:
        """A table that `from_table` reads back."""
        following = pd.Series(self.states[np.maximum(self.next_code, 0)]).convert_dtypes()
        columns = {"episode": self.episode, "state": self.state, "action": self.action}
        return pd.DataFrame(columns).assign(
            next_state=following.where(self.next_code >= 0), ended=self.next_code == ENDED
        )

    def relabelled(self, states: NDArray[Any], actions: NDArray[Any]) -> Self:
        """These decisions, numbered by their labels' positions in `states` and `actions`."""
        places = tables.locate(self.states, states)
        state, action = places[self.state_code], tables.locate(self.actions, actions)[self.action_code]
        following = np.append(places, np.array([ENDED, CUT_OFF], np.int32))[self.next_code]
        self._refuse(state < 0, f"state {{state}} {_outside('states', self.states, states)}")
        self._refuse(action < 0, f"action {{action}} {_outside('actions', self.actions, actions)}")
        self._refuse(
            (following < 0) & (self.next_code >= 0), f"next state {{next}} {_outside('states', self.states, states)}"
        )
        return replace(self, state_code=state, action_code=action, next_code=following, states=states, actions=actions)

    def on(self, mdp: MDP) -> Self:
        """These decisions in the model's numbering. Refuses any that the model rules out."""
        demos = self.relabelled(mdp.states, mdp.actions)
        state, action = demos.state_code, demos.action_code
        dynamics = mdp.dynamics
        if dynamics.ended is not None:
            demos._refuse(dynamics.terminal[state], "state {state} is terminal, so no action is taken there")
        if dynamics.permitted is not None:
            demos._refuse(~dynamics.allowed[state, action], "the model does not allow action {action} in state {state}")
        if self.check_steps and dynamics.n_steps is None:
            demos._check_steps(mdp)
        return demos

    def _check_steps(self, mdp: MDP) -> None:
        n_states = len(self.states)
        inverse, distinct = pd.factorize(self.pair * (n_states + 2) + self.next_code + 2)
        pair, following = np.divmod(distinct, n_states + 2)
        action, state = np.divmod(pair, n_states)
        following -= 2
        row, successor, probs = mdp.dynamics.entries(action, state)
        reached = np.bincount(row, probs * (successor == following[row]), len(distinct))
        if (forbidden := (following >= 0) & (reached == 0)).any():
            self._refuse(
                forbidden[inverse], "the model forbids the step from state {state} to {next} by action {action}"
            )
        goes_on = np.bincount(row, probs * ~mdp.dynamics.terminal[successor], len(distinct))
        if (forbidden := (following == ENDED) & (goes_on > 1 - 1e-12)).any():
            self._refuse(forbidden[inverse], "the model forbids an ending after action {action} in state {state}")


def _outside(what: str, logged: NDArray[Any], labels: NDArray[Any]) -> str:
    if labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels))):
        hint = f"; an MDP can label its {what}" if logged.dtype.kind == "U" else ""
        return f"is out of range: the model's {what} are 0 to {len(labels) - 1}{hint}"
    return f"is an unknown label: it is not among the model's {what}"
