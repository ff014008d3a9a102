"""One context's model, with what is worth keeping between the plans for its goals."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxirl.inputs.mdp import MDP
from jaxirl.numerics.status import Status, usable
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, Timescale
from jaxirl.routing.moves import Moves
from jaxirl.routing.one_goal import OneGoal
from jaxirl.routing.shared import NoValues, Points, SharedFactors, Summed
from jaxirl.runtime.executors import spread
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Floats, HostArray

NO_GOAL = -1
_ONE_LANE = 10**6  # states times goals: less is not worth a second factorisation
_POLICY_NUMBERS = 2 * 10**7


class World:
    """`features` is `[S, A, F]` or `[S, 1, F]`. Values that span thousands need float64, so all runs in that."""

    def __init__(self, mdp: MDP, features: Floats, runtime: Runtime) -> None:
        self.mdp, self.features, self.moves = mdp, features, Moves(mdp.dynamics)
        self.runtime, self._safe = replace(runtime, precision="float64", progress=False), dict[int, HostArray]()

    @cached_property
    def factors(self) -> SharedFactors:
        return SharedFactors(self.moves)

    @cached_property
    def move_features(self) -> Floats:
        return np.asarray(self.features[self.moves.source, self.moves.pair % self.features.shape[1]])

    def shares_factors(self, timescale: Timescale) -> bool:
        return self.moves.deterministic and timescale.kind == DISCOUNTED and bool(timescale.discount == 1)

    def safe(self, goal: int) -> HostArray:
        if goal not in self._safe:
            self._safe[goal] = np.packbits(self.moves.safe(goal))
        return np.unpackbits(self._safe[goal], count=self.moves.n_states).astype(bool)

    def summed(self, weights: Floats, points: Points, counts: Floats, slopes: bool = True) -> Summed:
        """Each core or worker takes a share of the goals, and factors for itself."""
        goals, reward = np.unique(points.goal), self.move_features @ weights
        features = self.move_features[:, : None if slopes else 0]

        def shares(lanes: int) -> list[tuple[Any, ...]]:
            lanes = min(lanes, len(goals), len(goals) * self.moves.n_states // _ONE_LANE + 1)
            cuts = np.searchsorted(points.goal, [some[0] for some in np.array_split(goals, lanes)[1:]])
            parts = zip(*(np.split(x, cuts) for x in (*points, counts)), strict=True)
            return [(self.factors, reward, features, Points(goal, state), own) for goal, state, own in parts]

        value, slope, hessian, flow = zip(*spread(SharedFactors.summed, shares, self.runtime), strict=True)
        return Summed(np.concatenate(value), np.concatenate(slope), np.sum(hessian, 0), np.sum(flow, 0))

    def planned(
        self, weights: Floats, timescale: Timescale, goals: HostArray, places: Callable[[Indices], HostArray] | None
    ) -> Outputs:
        """`OneGoal`'s outputs for each goal, or for NO_GOAL alone."""
        steps = timescale.horizon and 1 << int(timescale.horizon - 1).bit_length()
        kernel = OneGoal(Timescale(kind=timescale.kind, steps=steps, undiscounted=bool(timescale.discount == 1)))
        numbers: dict[str, Any] = {"weights": weights, "discount": np.float64(timescale.discount)}
        numbers |= {"horizon": np.int32(timescale.horizon)} if steps else {}
        safe = None if goals[0] == NO_GOAL else np.packbits([self.safe(goal) for goal in goals.tolist()], 1)
        dynamics = self.mdp.dynamics

        def cells(at: Indices) -> Any:
            cell = {name: np.broadcast_to(x, (len(at), *np.shape(x))) for name, x in numbers.items()}
            if safe is not None:
                cell |= {"goal": goals[at], "safe": np.unpackbits(safe[at], 1, dynamics.n_states).astype(bool)}
            return cell | ({"places": places(at)} if places else {})

        table = 8 * dynamics.allowed.size * (steps or 1)
        slopes = len(weights) + 2 if places else 1
        kept = 4 * places(np.zeros(1, np.int64)).size * dynamics.n_actions * slopes if places else table
        job = Job(
            kernel,
            [(dynamics, self._laid)],
            len(goals),
            cells,
            kept + dynamics.n_states,
            4 * (dynamics.nbytes + table * slopes),
        )
        (outputs,) = run([job], self.runtime)
        if not usable(worst := outputs["status"].max()):
            raise NoValues(Status(worst))
        return outputs

    @cached_property
    def _laid(self) -> Floats:
        return np.ascontiguousarray(self.features.T)

    def agents(self, weights: Floats, timescale: Timescale, points: Points) -> Iterator[tuple[int, Floats, Floats]]:
        """Each goal with its policy `[steps or 1, S, A]` and its values. The policy is 0 where it is out of reach."""
        moves, goals = self.moves, np.unique(points.goal)
        if goals[0] != NO_GOAL and self.shares_factors(timescale):
            reward = self.move_features @ weights
            for goal, value in self.factors.values(reward, points):
                policy, going = np.zeros(moves.offered.size), np.isfinite(value[moves.source]) & (moves.source != goal)
                policy[moves.pair[going]] = np.exp(
                    reward[going] + value[moves.target[going]] - value[moves.source[going]]
                )
                yield goal, policy.reshape(1, *moves.shape), value
            return
        steps = timescale.horizon if timescale.kind == DEADLINE else 1
        for some in np.array_split(
            goals, min(len(goals) * steps * moves.offered.size // _POLICY_NUMBERS + 1, len(goals))
        ):
            outputs = self.planned(weights, timescale, some, None)
            for goal, log_policy, value in zip(some.tolist(), outputs["log_policy"], outputs["value"], strict=True):
                going = True if goal == NO_GOAL else (self.safe(goal) & (np.arange(len(value)) != goal))[:, None]
                yield goal, np.exp(log_policy[:steps].mT) * going, value
