"""Deterministic moves at discount 1, where one factorisation serves every goal: the recursive logit.

With `M = exp(reward)` on the moves, let `Z = (I - M)^-1` and `U = log Z`. The soft value of state s for goal g is
`U[s, g] - U[g, g]`: the second term takes away the walks that go on after first reaching g.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from jaxirl.limits import require_memory
from jaxirl.numerics.status import Status
from jaxirl.routing.elimination import Elimination, Solver
from jaxirl.routing.moves import Moves, graph, reached
from jaxirl.shapes import Floats, HostArray

_RANGE = 600.0  # of a logarithm, well within float64's
_CACHED_NUMBERS, _MOST_NUMBERS = 10**6, 3 * 10**7  # in a chunk of goals


class NoValues(Exception):
    """Its argument is the status."""


class Points(NamedTuple):
    """Entries of U, sorted by goal."""

    goal: HostArray
    state: HostArray


class _Frame(NamedTuple):
    """M scaled by `exp(potential)` on one side and its inverse on the other, which brings some goals into range."""

    potential: Floats  # by state
    weights: Floats  # by move
    solve: Solver
    transposed: Solver


class _Chunk(NamedTuple):
    frame: _Frame
    goals: HostArray
    z: Floats  # [states by rank, goals]
    at: HostArray  # which of the points are here
    places: tuple[HostArray, HostArray]  # and where in z


class Summed(NamedTuple):
    """U at the points and its slopes; then their weighted sum's Hessian, and its gradient in each move's reward."""

    value: Floats
    slope: Floats
    hessian: Floats
    flow: Floats


class SharedFactors:
    def __init__(self, moves: Moves) -> None:
        self.source, self.target, self.size = moves.source, moves.target, moves.n_states
        require_memory("factoring the network", 20_000 * self.size)
        self.elimination = Elimination(self.source, self.target, self.size)
        self.rank = self.elimination.rank

    def _potential(self, reward: Floats, goal: int) -> Floats:
        """Minus the cost of the best route to the goal. Where there is none, the most that lets no move gain."""
        cost, size = np.maximum(-reward, 1e-9), self.size
        distance = dijkstra(graph(self.target, self.source, cost, size), indices=goal)
        known = np.flatnonzero(np.isfinite(distance))
        lift = distance[known].max() + 1
        ends = np.append(self.source, np.full(len(known), size)), np.append(self.target, known)
        potential = dijkstra(graph(*ends, np.append(cost, lift - distance[known]), size + 1), indices=size)[:-1] - lift
        return np.where(np.isfinite(potential), potential, potential[np.isfinite(potential)].max())

    def _frame(self, reward: Floats, centre: int | None, origins: HostArray | None) -> _Frame | None:
        """Given `origins`, only the moves that they can take on the way to the centre."""
        potential = np.zeros(self.size) if centre is None else self._potential(reward, centre)
        with np.errstate(over="ignore"):
            weights = np.exp(reward + potential[self.target] - potential[self.source])
        if origins is not None:
            kept = (self.source != centre) & reached(self.target, self.source, centre, self.size)[self.target]
            weights[~(kept & reached(self.source[kept], self.target[kept], origins, self.size)[self.source])] = 0
        solvers = self.elimination.factor(weights)
        return solvers and _Frame(potential, weights, *solvers)

    def _chunks(self, reward: Floats, points: Points, width: int) -> Iterator[_Chunk]:
        """Goals whose points underflow get a frame nearer to them. If M's series diverges, each gets its own."""
        pending, centre, alone = np.unique(points.goal), None, False
        while len(pending):
            frame = self._frame(reward, centre, points.state[points.goal == centre] if alone else None)
            if frame is None:
                if alone:
                    raise NoValues(Status.INFINITE)
                centre, alone = int(pending[0]), True
                continue
            near = pending[:1] if alone else pending[np.abs(frame.potential[pending]) < _RANGE / 2]
            for goals in np.array_split(near, -(-len(near) // width)):
                z = np.zeros((self.size, len(goals)))
                z[self.rank[goals], np.arange(len(goals))] = 1
                at = np.arange(*np.searchsorted(points.goal, [goals[0], goals[-1] + 1]))
                at = at[np.isin(points.goal[at], goals)]
                row, column = self.rank[points.state[at]], np.searchsorted(goals, points.goal[at])
                with np.errstate(all="ignore"):
                    outside = ~(np.abs(np.log(frame.solve(z)[row, column])) < _RANGE)
                served = np.bincount(column, outside, len(goals)) == 0
                if served.any():
                    kept, z = served[column], z if served.all() else np.ascontiguousarray(z[:, served])
                    yield _Chunk(frame, goals[served], z, at[kept], (row[kept], (np.cumsum(served) - 1)[column[kept]]))
                    pending = np.setdiff1d(pending, goals[served], assume_unique=True)
            if len(pending) and pending[0] == centre:
                raise NoValues(Status.NOT_FINITE)
            centre = int(pending[0]) if len(pending) else None

    def summed(self, reward: Floats, features: Floats, points: Points, counts: Floats) -> Summed:
        """`features[moves, F]` may have no columns."""
        size, count = self.size, features.shape[1]
        source, target = self.rank[self.source], self.rank[self.target]
        value, slope = np.zeros(len(counts)), np.zeros((len(counts), count))
        cross, flow, held = np.zeros((count, count)), np.zeros(len(reward)), None
        move, feature = np.nonzero(features)
        for frame, _, z, at, places in self._chunks(reward, points, self._width(count)):
            if held is not frame:  # M's derivative in every weight, and the same transposed
                held, entries = frame, frame.weights[move] * features[move, feature]
                ahead, behind = (
                    sparse.csr_array((entries, (rows[move] * count + feature, columns[move])), (size * count, size))
                    for rows, columns in ((source, target), (target, source))
                )
            here = z[places]
            value[at] = np.log(here) + frame.potential[points.state[at]] - frame.potential[points.goal[at]]
            adjoint = np.zeros_like(z)
            adjoint[places] = counts[at] / here
            frame.transposed(adjoint)
            for part in np.array_split(
                np.arange(len(flow)), len(flow) // 2_048 + 1
            ):  # so that the copies stay in cache
                flow[part] += frame.weights[part] * np.vecdot(adjoint[source[part]], z[target[part]])
            if count:
                tangent = frame.solve((ahead @ z).reshape(size, -1)).reshape(size, count, -1)
                slope[at] = tangent[places[0], :, places[1]] / here[:, None]
                cross += ((behind @ adjoint).reshape(tangent.shape) @ tangent.mT).sum(0)
        return Summed(value, slope, cross + cross.T + features.T * flow @ features - slope.T * counts @ slope, flow)

    def values(self, reward: Floats, points: Points) -> Iterator[tuple[int, Floats]]:
        """Each goal's soft values. They are -inf where it cannot be reached, or only at vastly more cost than from
        the points."""
        for frame, goals, z, *_ in self._chunks(reward, points, self._width(0)):
            with np.errstate(divide="ignore"):
                columns = np.log(z.T[:, self.rank]) + frame.potential
            yield from ((goal, column - column[goal]) for goal, column in zip(goals.tolist(), columns, strict=True))

    def _width(self, n_features: int) -> int:
        numbers = self.size * (n_features + 1)
        return max(min(max(_CACHED_NUMBERS // numbers, 32), _MOST_NUMBERS // numbers), 2)
