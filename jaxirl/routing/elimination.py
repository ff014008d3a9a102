"""Solve `(I - M) X = B` for many columns, where M is sparse and not negative.

SuperLU factors the matrix, but solves for one column at a time. Here the rows that do not depend on each other form a
level, which is one sparse product over all the columns, and the dense top of the factors is one dense product.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import splu

from jaxirl.routing.moves import graph
from jaxirl.shapes import Floats, HostArray

# No pivoting: the pivots are then all positive exactly where the series I + M + M^2 + ... converges.
_ON_DIAGONAL: dict[str, Any] = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
_LEAST_PIVOT = 1e-12
_MOST_CORE = 2_000

Level = tuple[slice, sparse.csr_array]


class Solver(NamedTuple):
    forward: list[Level]
    core: Floats  # the inverse of the last block
    backward: list[Level]

    def __call__(self, columns: Floats) -> Floats:
        """In place, on a C-ordered array."""
        for rows, block in self.forward:
            columns[rows] = block @ columns
        top = len(columns) - len(self.core)
        columns[top:] = self.core @ columns[top:]
        for rows, block in self.backward:
            columns[rows] = block @ columns
        return columns


def _heights(one: HostArray, other: HostArray, size: int) -> HostArray:
    """In the elimination tree of these edges, by Liu's algorithm."""
    below = graph(np.maximum(one, other), np.minimum(one, other), 1, size)
    bounds, neighbours = below.indptr.tolist(), below.indices.tolist()
    height, ancestor = [0] * size, [-1] * size
    for node in range(size):
        for at in neighbours[bounds[node] : bounds[node + 1]]:
            while at != node and (above := ancestor[at]) != node:
                ancestor[at] = node
                if above < 0:
                    height[node] = max(height[node], height[at] + 1)
                    break
                at = above
    return np.array(height)


class Elimination:
    """What depends only on M's pattern. Solvers number the states by `rank`."""

    def __init__(self, source: HostArray, target: HostArray, size: int) -> None:
        share = 0.5 / np.bincount(source, minlength=size)[source]
        system = sparse.eye_array(size) - graph(source, target, share, size)
        position = splu(system.tocsc(), "MMD_AT_PLUS_A", **_ON_DIAGONAL).perm_c
        self.size, self.edges = size, (position[source], position[target])
        height = _heights(*self.edges, size)
        self.rank_at = np.argsort(np.argsort(height, kind="stable")).astype(np.int32)
        self.rank = self.rank_at[position]
        bounds = np.append(0, np.cumsum(np.bincount(height)))
        self.bounds = bounds[: np.argmax(size - bounds <= min(3 * size**0.5 + 16, _MOST_CORE)) + 1].tolist()

    def factor(self, weights: Floats) -> tuple[Solver, Solver] | None:
        """Solvers for the matrix and its transpose, or None where M's series diverges."""
        size, top = self.size, self.bounds[-1]
        if not np.isfinite(weights).all():
            return None
        try:
            factors = splu(
                (sparse.eye_array(size) - graph(*self.edges, weights, size)).tocsc(), "NATURAL", **_ON_DIAGONAL
            )
        except RuntimeError:  # singular
            return None
        lower, upper, pivots = factors.L.tocoo(), factors.U.tocoo(), np.empty(size)
        if (factors.perm_r != factors.perm_c).any() or not (upper.diagonal() > _LEAST_PIVOT).all():
            return None
        rank = self.rank_at[np.argsort(factors.perm_c)]
        pivots[rank] = upper.diagonal()
        # Both as unit lower triangles, with the pivots between them.
        triangles = (
            (rank[lower.row], rank[lower.col], lower.data),
            (rank[upper.col], rank[upper.row], upper.data / pivots[rank[upper.row]]),
        )
        inverses, forward, backward = [], [], []
        for row, column, value in triangles:
            dense, inside = np.zeros((size - top,) * 2), column >= top
            dense[row[inside] - top, column[inside] - top] = value[inside]
            inverses.append(solve_triangular(dense, np.eye(size - top), lower=True, check_finite=False))
            kept = ~inside | (row == column)
            row, column, value = row[kept], column[kept], value[kept]
            forward.append(
                _levels(graph(row, column, np.where(row == column, 1, -value), size), [*self.bounds[1:], size])
            )
            backward.append(
                _levels(graph(column, row, np.where(row == column, 1 / pivots[row], -value), size), self.bounds)[::-1]
            )
        core = inverses[1].T / pivots[top:] @ inverses[0]
        return Solver(forward[0], core, backward[1]), Solver(forward[1], np.ascontiguousarray(core.T), backward[0])


def _levels(matrix: sparse.csr_array, bounds: list[int]) -> list[Level]:
    return [(slice(first, last), matrix[first:last]) for first, last in pairwise(bounds) if last > first]
