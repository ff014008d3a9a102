"""States that remember: the last few actions and states, and the step."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxirl.errors import require
from jaxirl.inputs import labels
from jaxirl.shapes import HostArray

if TYPE_CHECKING:
    from jaxirl.inputs.demonstrations import Demonstrations

BLANK = -1  # before an episode began


@dataclass(frozen=True, eq=False)
class History:
    """Each row of `table` is a state, its last `actions` and its last `states`, latest first, and its step."""

    base: HostArray  # the labels of the states without memory
    n_actions: int
    actions: int
    states: int
    steps: int  # the last stands for all that follow
    table: HostArray

    def key(self, rows: HostArray) -> HostArray:
        sizes = [len(self.base), *[self.n_actions] * self.actions, *[len(self.base)] * self.states, self.steps]
        require(math.prod(size + 1 for size in sizes) < 2**63, "that is too much memory for a model of this size")
        return np.asarray(np.ravel_multi_index(tuple(rows.T + 1), [size + 1 for size in sizes]))

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.key(self.table))

    def locate(self, rows: HostArray) -> HostArray:
        return np.asarray(self._index.get_indexer(pd.Index(self.key(rows))))

    def fresh(self, state: HostArray) -> HostArray:
        past = np.full((len(state), self.actions + self.states), BLANK)
        return np.column_stack([state, past, np.zeros(len(state))]).astype(np.int32)

    def after(self, rows: HostArray, action: HostArray, following: HostArray) -> HostArray:
        did = np.column_stack([action, rows[:, 1 : 1 + self.actions]])[:, : self.actions]
        saw = np.column_stack([rows[:, 0], rows[:, 1 + self.actions : -1]])[:, : self.states]
        return np.column_stack([following, did, saw, np.minimum(rows[:, -1] + 1, self.steps - 1)]).astype(np.int32)

    def names(self, actions: HostArray) -> HostArray:
        """Such as "hall after (left, right) via (door) at step 2"."""
        states, actions, names = labels.keys(self.base).tolist(), labels.keys(actions).tolist(), []
        for state, *past, step in self.table.tolist():
            did = [actions[at] for at in past[: self.actions] if at != BLANK]
            saw = [states[at] for at in past[self.actions :] if at != BLANK]
            parts = [f" {word} {labels.of_parts(known)}" for word, known in (("after", did), ("via", saw)) if known]
            names.append(states[state] + "".join(parts) + f" at step {step}" * (self.steps > 1))
        return np.array(names)

    def expanded(self, demos: "Demonstrations", states: HostArray, actions: HostArray) -> "Demonstrations":
        """The log on these `states`, which are the table's."""
        if np.array_equal(demos.states, states):
            return demos.relabelled(states, actions)
        require(demos.goal is None, "a model with memory takes no goals")
        demos = demos.relabelled(self.base, actions)
        lags = [(demos.action_code, self.actions), (demos.state_code, self.states)]
        past = [
            np.where(demos.step >= lag, np.roll(codes, lag), BLANK)
            for codes, most in lags
            for lag in range(1, most + 1)
        ]
        rows = np.column_stack([demos.state_code, *past, np.minimum(demos.step, self.steps - 1).astype(np.int32)])
        state, following = self.locate(rows), self.locate(self.after(rows, demos.action_code, demos.next_code.clip(0)))
        demos.refuse(
            (following < 0) & (demos.next_code >= 0),
            "the model forbids the step from state {state} to {next} by action {action}",
        )
        demos.refuse(state < 0, "the model forbids the steps that lead to state {state}")
        return replace(
            demos, state_code=state, next_code=np.where(demos.next_code < 0, demos.next_code, following), states=states
        )

    def nested(self) -> tuple[HostArray, int]:
        """`[S, A, levels]`: each pair's weights, and their number. A long history then adds to what shorter ones earn.

        The levels are the state; the state and the action with ever more of the past; and the actions alone.
        """
        state, *past = (np.repeat(column, self.n_actions).astype(np.int64) + 1 for column in self.table.T)
        action, past = np.tile(np.arange(self.n_actions), len(self.table)), past if self.steps > 1 else past[:-1]
        levels: list[Any] = [state - 1]
        for code, columns in ((state, [action, *past]), (action, past[: self.actions])):
            for column in columns:
                levels.append(code := pd.factorize(code * (column.max() + 1) + column)[0])
        offsets = np.cumsum([0, *(level.max() + 1 for level in levels)])
        return (np.stack(levels, 1) + offsets[:-1]).reshape(len(self.table), self.n_actions, -1), int(offsets[-1])
