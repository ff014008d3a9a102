"""Dynamics as a graph, on the host."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import Floats, HostArray

SURE = 1 - 1e-9


def graph(source: HostArray, target: HostArray, weight: Any, size: int) -> sparse.csr_array:
    """Parallel edges add up. SciPy's graph routines take 32-bit indices."""
    places = source.astype(np.int32), target.astype(np.int32)
    return sparse.csr_array((np.broadcast_to(weight, source.shape).astype(float), places), (size, size))


def reached(source: HostArray, target: HostArray, starts: Any, size: int) -> NDArray[np.bool_]:
    edges = graph(np.append(source, np.full(np.size(starts), size)), np.append(target, starts), 1, size + 1)
    found = np.zeros(size + 1, bool)
    found[breadth_first_order(edges, size, return_predecessors=False)] = True
    return found[:-1]


class Moves:
    """Each transition that can happen: its `pair`, which is `state * A + action`, its ends and its chance."""

    def __init__(self, dynamics: Dynamics) -> None:
        self.shape = self.n_states, self.n_actions = dynamics.allowed.shape
        self.offered = dynamics.allowed & ~dynamics.terminal[:, None]
        entries = dynamics.to_sparse().tocoo()
        kept = (entries.data > 0) & self.offered.ravel()[entries.row]
        self.pair, self.target, self.chance = entries.row[kept].astype(np.int64), entries.col[kept], entries.data[kept]
        self.source = self.pair // self.n_actions
        self.deterministic = bool((self.chance > SURE).all())

    @cached_property
    def successor(self) -> HostArray:
        """Of each pair of deterministic dynamics, or -1."""
        successor = np.full(self.offered.size, -1)
        successor[self.pair] = self.target
        return successor

    def keeping(self, safe: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The pairs that are sure to lead into these states."""
        return np.bincount(self.pair, self.chance * safe[self.target], self.offered.size) > SURE

    def safe(self, goal: int) -> NDArray[np.bool_]:
        """The states from which some policy is sure to reach the goal."""
        safe = np.ones(self.n_states, bool)
        while True:
            usable = self.keeping(safe)[self.pair]
            before, safe = safe, reached(self.target[usable], self.source[usable], goal, self.n_states)
            if self.deterministic or (safe == before).all():
                return safe

    def chances(self, policy: Floats) -> Floats:
        """Of each transition from its source, under `policy[S, A]`."""
        return np.asarray(policy.ravel()[self.pair] * self.chance)
