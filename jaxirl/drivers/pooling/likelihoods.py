"""A context's log-likelihood as a sum over items, each with its slopes. `design` says how often each run holds each.

A run is a stretch of one episode whose total is wanted.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxirl.drivers.pooling.worlds import NO_GOAL, World
from jaxirl.errors import require
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.limits import require_memory
from jaxirl.numerics.status import Status
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.routing.one_goal import DOOMED
from jaxirl.routing.shared import NoValues, Points
from jaxirl.shapes import Floats, HostArray


class Terms(NamedTuple):
    log_prob: Floats  # [items]
    slopes: Floats  # [items, F + 1]; the last is the discount's
    information: Floats


def _refuse_pruned(world: World, demos: Demonstrations, rows: HostArray) -> None:
    if not len(rows):
        return
    pair, lost = demos.state_code.astype(np.int64) * len(demos.actions) + demos.action_code, np.zeros(len(demos), bool)
    for goal, at in pd.Series(rows).groupby(demos.goal[rows]):
        lost[at] = ~world.moves.keeping(world.safe(goal))[pair[at]]
    demos.refuse(lost, "after action {action} in state {state}, the goal {goal} can no longer be reached for sure")


class Telescoped:
    """Along deterministic moves at discount 1 the values cancel, and leave the rewards and U at both ends."""

    exact = True  # its information is the Hessian

    def __init__(self, world: World, demos: Demonstrations, run: Codes, n_runs: int) -> None:
        self.world, moves, weight = world, world.moves, demos.weights
        pair = demos.state_code.astype(np.int64) * moves.n_actions + demos.action_code
        following = moves.successor[pair]
        joined = (run[1:] == run[:-1]) & (following[:-1] == demos.state_code[1:]) & (weight[1:] == weight[:-1])
        firsts, lasts = np.flatnonzero(np.append(True, ~joined)), np.flatnonzero(np.append(~joined, True))
        unsure = lasts[following[lasts] != demos.goal[lasts]]
        goes_on = np.append((demos.episode[1:] == demos.episode[:-1]) & (following[:-1] == demos.state_code[1:]), False)
        _refuse_pruned(world, demos, unsure[~goes_on[unsure]])
        rows, states = np.append(firsts, lasts), np.append(demos.state_code[firsts], following[lasts])
        keys, point = np.unique(demos.goal[rows].astype(np.int64) * moves.n_states + states, return_inverse=True)
        self.points, self.n_moves = Points(*np.divmod(keys, moves.n_states)), len(moves.pair)
        move = np.zeros(moves.offered.size, np.int32)
        move[moves.pair] = np.arange(self.n_moves)
        taken = sparse.csr_array(
            (weight, move[pair], np.searchsorted(run, np.arange(n_runs + 1))), (n_runs, self.n_moves)
        )
        ends = sparse.csr_array((np.append(-weight[firsts], weight[lasts]), (run[rows], point)), (n_runs, len(keys)))
        self.design = sparse.hstack([taken, ends], "csr")

    def terms(self, weights: Floats, timescale: Timescale, counts: Floats, everything: bool) -> Terms:
        """Unless `everything` is wanted, goals with no counts are passed over."""
        counts, features = counts[self.n_moves :], self.world.move_features
        at = np.flatnonzero(everything | np.isin(self.points.goal, self.points.goal[counts != 0]))
        log_prob, slopes = np.zeros(self.design.shape[1]), np.zeros((self.design.shape[1], len(weights) + 1))
        log_prob[: self.n_moves], slopes[: self.n_moves, :-1] = features @ weights, features
        if not len(at):
            return Terms(log_prob, slopes, np.zeros((len(weights) + 1,) * 2))
        summed = self.world.summed(weights, Points(*(x[at] for x in self.points)), counts[at])
        log_prob[self.n_moves + at], slopes[self.n_moves + at, :-1] = summed.value, summed.slope
        return Terms(log_prob, slopes, np.pad(-summed.hessian, (0, 1)))


class ByGoal:
    """Each goal is planned for on its own. An item is an action at a step and state that the goal's episodes visit."""

    exact = False

    def __init__(self, world: World, demos: Demonstrations, run: Codes, n_runs: int, by_step: bool) -> None:
        self.world, (n_states, n_actions) = world, world.moves.shape
        if demos.goal is not None:
            _refuse_pruned(world, demos, np.arange(len(demos)))
        goal = np.full(len(demos), NO_GOAL) if demos.goal is None else demos.goal.astype(np.int64)
        step, self.longest = demos.step * by_step, int(demos.lengths.max()) * by_step
        shape = (n_states + 1, self.longest or 1, n_states)
        keys, place = np.unique(np.ravel_multi_index((goal + 1, step, demos.state_code), shape), return_inverse=True)
        goals, *self.places = np.unravel_index(keys, shape)
        self.goals, self.firsts, self.sizes = np.unique(goals - 1, return_index=True, return_counts=True)
        self.width = 1 << int(self.sizes.max() - 1).bit_length()
        require_memory(
            "the policies' slopes", 32 * len(self.goals) * self.width * n_actions * (world.features.shape[-1] + 2)
        )
        entries = (run, place * n_actions + demos.action_code)
        self.design = sparse.csr_array((demos.weights, entries), (n_runs, len(keys) * n_actions))
        self.design.eliminate_zeros()

    def terms(self, weights: Floats, timescale: Timescale, counts: Floats, everything: bool) -> Terms:
        require(
            timescale.kind != DEADLINE or self.longest <= timescale.horizon,
            f"an episode has {self.longest} decisions, more than the deadline of {timescale.horizon}",
        )
        visits = counts.reshape(-1, self.world.moves.n_actions).sum(1)
        log_prob = np.zeros((len(visits), self.world.moves.n_actions))
        slopes: Floats = np.zeros((*log_prob.shape, len(weights) + 1))
        if len(wanted := np.flatnonzero(everything | (np.add.reduceat(visits, self.firsts) != 0))):
            real = np.arange(self.width) < self.sizes[wanted, None]
            at = self.firsts[wanted, None] + np.arange(self.width) * real
            places = np.stack([axis[at] for axis in self.places], 1).astype(np.int32)
            outputs = self.world.planned(weights, timescale, self.goals[wanted], places.__getitem__)
            log_prob[at[real]], slopes[at[real]] = outputs["log_policy"][real], outputs["slopes"][real]
        if (log_prob.ravel()[counts > 0] < DOOMED).any():
            raise NoValues(Status.TOO_LATE)
        slopes = slopes.reshape(log_prob.size, -1)
        return Terms(log_prob.ravel(), slopes, slopes.T * (visits[:, None] * np.exp(log_prob)).ravel() @ slopes)
