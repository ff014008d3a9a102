"""Where a policy leads on the way to its goal. `chances[steps or 1, moves]` is each move's from its source."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import spsolve

from jaxirl.errors import require
from jaxirl.routing.moves import Moves, graph
from jaxirl.shapes import Floats, HostArray

_LONGEST = 100_000


def likeliest(moves: Moves, chances: Floats, goal: int) -> Floats:
    """Chances of 1 for the moves that begin the likeliest route from each state."""
    with np.errstate(divide="ignore"):
        costs = 1e-9 - np.log(chances.clip(max=1))
    ahead, chosen = np.where(np.arange(moves.n_states) == goal, 0, np.inf), np.zeros_like(chances)
    if len(costs) == 1:
        order = np.argsort(costs[0])  # of parallel moves, only the cheapest may count
        order = order[np.unique((moves.source * moves.n_states + moves.target)[order], return_index=True)[1]]
        ahead = dijkstra(graph(moves.target[order], moves.source[order], costs[0, order], moves.n_states), indices=goal)
    for step in reversed(range(len(costs))):
        through, ahead = costs[step] + ahead[moves.target], np.where(np.arange(moves.n_states) == goal, 0, np.inf)
        np.minimum.at(ahead, moves.source, through)
        best = np.flatnonzero((through == ahead[moves.source]) & np.isfinite(through))
        chosen[step, best[np.unique(moves.source[best], return_index=True)[1]]] = 1
    return chosen


def walks(
    moves: Moves, chances: Floats, goal: int, origins: HostArray, rng: np.random.Generator
) -> tuple[HostArray, HostArray]:
    """For every move of a walk from each origin, the walk's number and the move; in the order taken."""
    bounds = np.searchsorted(moves.source, np.arange(moves.n_states + 1))
    ladders, walk, state = np.pad(chances.cumsum(1), ((0, 0), (1, 0))), np.arange(len(origins)), origins
    taken = [(walk[:0], walk[:0])]
    while (going := state != goal).any():
        require(len(taken) <= _LONGEST, f"a route had not reached its goal after {_LONGEST:,} moves")
        walk, state, ladder = walk[going], state[going], ladders[min(len(taken), len(ladders)) - 1]
        low, high = ladder[bounds[state]], ladder[bounds[state + 1]]
        move = np.searchsorted(ladder, low + rng.uniform(1e-9, 1 - 1e-9, len(state)) * (high - low)) - 1
        taken.append((walk, move))
        state = moves.target[move]
    walk, move = (np.concatenate(column) for column in zip(*taken, strict=True))
    order = np.argsort(walk, kind="stable")
    return walk[order], move[order]


def flow(moves: Moves, chances: Floats, start: Floats) -> Floats:
    """How often each move is taken."""
    if len(chances) == 1:
        system = sparse.eye_array(moves.n_states) - graph(moves.target, moves.source, chances[0], moves.n_states)
        return np.asarray(spsolve(system.tocsc(), start)[moves.source] * chances[0])
    total = np.zeros(len(moves.source))
    for step in chances:
        taken = start[moves.source] * step
        total, start = total + taken, np.bincount(moves.target, taken, moves.n_states).astype(float)
    return total
