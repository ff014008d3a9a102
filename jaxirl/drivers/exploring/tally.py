"""Counts of transitions by step, kept for the successors that each state has shown."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Table
from jaxirl.shapes import Floats, HostArray

_FIRST_SLOTS = 8  # they double when a state needs more, which compiles again
_SPELLED_NUMBERS = 10**7
_FREE = -1


@dataclass
class Tally:
    counts: Floats  # [H, A, K, S]
    successors: HostArray  # [K, S]

    @classmethod
    def blank(cls, horizon: int, n_states: int, n_actions: int) -> Self:
        tally = cls(np.zeros((horizon, n_actions, 0, n_states)), np.zeros((0, n_states), np.int32))
        tally._widen(_FIRST_SLOTS)
        return tally

    @classmethod
    def of(cls, saved: xr.Dataset) -> Self:
        if "successors" in saved:
            counts = np.moveaxis(saved["successor_counts"].values, 1, -1)
            return cls(counts.copy(), saved["successors"].values.T.astype(np.int32))
        spelled = saved["transitions"].values  # format 1
        tally = cls.blank(*spelled.shape[:3])
        for step, state, action, successor in np.argwhere(spelled):
            tally.add(step, state, action, successor, spelled[step, state, action, successor])
        return tally

    def _widen(self, slots: int) -> None:
        horizon, n_actions, held, n_states = self.counts.shape
        slots = min(slots, n_states)
        require_memory("counting the transitions", 80 * horizon * n_actions * slots * n_states)
        self.counts = np.pad(self.counts, ((0, 0), (0, 0), (0, slots - held), (0, 0)))
        self.successors = np.pad(self.successors, ((0, slots - held), (0, 0)), constant_values=_FREE)

    def add(self, step: int, state: int, action: int, successor: int, count: float = 1) -> None:
        known = self.successors[:, state].tolist()
        slot = next((at for at, each in enumerate(known) if each in (successor, _FREE)), len(known))
        if slot == len(known):
            self._widen(2 * slot)
        self.successors[slot, state] = successor
        self.counts[step, action, slot, state] += count

    def dynamics(self) -> Dynamics:
        return Dynamics(Table(self.counts, np.maximum(self.successors, 0)[None]), can_end=True)

    def variables(self) -> dict[str, xr.Variable]:
        counts = np.moveaxis(self.counts, -1, 1).copy()
        variables = {
            "successors": xr.Variable(("state", "slot"), self.successors.T.copy()),
            "successor_counts": xr.Variable(("step", "state", "action", "slot"), counts),
        }
        if np.prod(shape := (*counts.shape[:3], counts.shape[1])) <= _SPELLED_NUMBERS:
            spelled, (slot, state) = np.zeros(shape), np.nonzero(self.successors != _FREE)
            spelled[:, state, :, self.successors[slot, state]] = counts[:, state, :, slot]
            variables["transitions"] = xr.Variable(("step", "state", "action", "next_state"), spelled)
        return variables
