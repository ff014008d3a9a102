"""Runs of EM on one log, over candidates, folds and restarts. One program serves every number of types."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import logit

from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import Case, Settings
from jaxirl.drivers.mixing import layout
from jaxirl.drivers.mixing.layout import Units
from jaxirl.errors import require, require_choice
from jaxirl.identity import ByValue
from jaxirl.inputs import labels
from jaxirl.irl.em import EM
from jaxirl.irl.maxent import FISHER_PARAMETERS, SCORE_BYTES, MaxEnt
from jaxirl.irl.maxent_loss import TOP_DISCOUNT, lu_bytes, score_bytes
from jaxirl.irl.types import Mixture, Several, Switching
from jaxirl.numerics.status import usable
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Cell, Floats

_FISHER_IN_ALL = 640
_NUDGES = (0.3, 0.05, 1.0)  # of the restarts in turn, in the prior's units
_ROUGHLY = {"tolerance": np.float64(0.1), "max_steps": np.int32(200)}
_STAYING = 2.0  # a type's first logit for lasting another step


@dataclass(frozen=True, eq=False)
class Runs:
    """A cell here is one candidate's discount, horizon, prior and `choice`, and the `times` that each unit counts."""

    case: Case
    method: Several
    settings: Settings
    learn_discount: bool
    runtime: Runtime

    @property
    def hidden(self) -> bool:
        return isinstance(self.method, Mixture)

    @cached_property
    def units(self) -> Units:
        demos, chained = self.case.demos, isinstance(self.method, Switching)
        require(
            self.hidden or demos.subject is not None,
            "name the column of subjects: Subjects(by=...), or subject= in the log",
        )
        return Units.of(demos, self.hidden and not chained and demos.subject is not None)

    @cached_property
    def n_agents(self) -> int:
        """Known subjects get one more, with no decisions, who is the population."""
        return int(np.max(self.method.choices)) if self.hidden else np.size(self.case.demos.subjects) + 1

    @cached_property
    def _first(self) -> Floats:
        reward = self.method.reward
        return (
            np.zeros(self.case.n_weights) if reward is None else np.asarray(ravel_pytree(reward.parameters)[0], float)
        )

    @cached_property
    def own(self) -> Any:
        """Which of an agent's parameters are its own."""
        mdp, own = self.case.mdp, np.ones(len(self._first), bool)
        for name in self.method.shared:
            require(self.method.linear, "only the weights of features can be shared")
            names = mdp.states if mdp.features is None else mdp.feature_names
            if (at := labels.locate(labels.as_labels([name]), names)[0]) < 0:
                require_choice("feature", name, names.astype(str).tolist())
            own[at] = False
        return np.append(own, [self.method.own_discounts] * self.learn_discount).astype(bool)

    @cached_property
    def _job(self) -> Job:
        case, demos, pairs = self.case, self.case.demos, self.case.mdp.dynamics.allowed.size
        timescale = cases.fit_kernel(MaxEnt(), case.mdp, self.settings).timescale
        require(not timescale.undiscounted, f"{self.method.name} needs a discount below 1, or a horizon")
        require(not cases.with_state_weights(self.settings).any(), f"{self.method.name} takes no prior with +states")
        evidence: Any
        if isinstance(self.method, Switching):
            evidence = layout.in_lanes(demos)[0]
        elif self.hidden:
            evidence = layout.counted(self.units.counts(demos.pair, pairs), True)
        else:
            evidence = layout.counted(
                self.units.counts(demos.pair + demos.subject.astype(np.int64) * pairs, self.n_agents * pairs), False
            )
        dynamics, size = case.mdp.dynamics, len(self.own)
        scores = self.n_agents * score_bytes(dynamics, size, timescale.steps)
        fisher = size <= FISHER_PARAMETERS and (self.n_agents + 1) * size <= _FISHER_IN_ALL and scores <= SCORE_BYTES
        kernel = EM(ByValue(self.method.reward), timescale, self.learn_discount, fisher)
        io_bytes = 16 * (len(self.units.copies) + self.n_agents * (pairs + 2 * size))
        work = 4 * scores // (1 if fisher else size) + self.n_agents * (
            800 * size + lu_bytes(dynamics, timescale.steps, fisher)
        )
        work += sum(x.size for x in evidence) * 16 * (self.n_agents if self.hidden else 1)
        return Job(kernel, [(dynamics, case.features, evidence)], 1, lambda _: None, io_bytes, work, first_chunk=1)

    def cell(self, setting: Cell, times: Floats) -> Cell:
        """It starts with all agents alike."""
        agents, own, choice = self.n_agents, self.own, setting["choice"]
        active = np.arange(agents) < (choice if self.hidden else agents)
        gains = np.array([~own, own] if self.hidden else [np.ones(len(own)), own * choice], float)
        free = np.vstack([gains[0] > 0, np.outer(active, own) * self.hidden])
        first = np.append(
            self._first, [logit(np.clip(setting["discount"], 0.01, 0.999) / TOP_DISCOUNT)] * self.learn_discount
        )
        logits = np.vstack([np.zeros(agents), _STAYING * np.eye(agents)])[
            : agents + 1 if isinstance(self.method, Switching) else int(self.hidden)
        ]
        numbers = {name: setting[name] for name in ("discount", "horizon", "prior") if name in setting}
        limits = {"tolerance": np.float64(self.method.tolerance), "max_steps": np.int32(self.method.max_steps)}
        layers = {"start": np.append(first * free, logits), "free": free, "gains": gains, "active": active}
        return numbers | limits | layers | {"times": times, "size": np.float64(max(self.case.demos.n_decisions, 1))}

    def run(self, cells: list[Cell], kept: tuple[str, ...] | None = None) -> Outputs:
        def stacked(at: Indices) -> Cell:
            return {name: np.array([cells[each][name] for each in at]) for name in cells[0]}

        keep = cases.keeping(lambda name: kept is None or name in kept)
        return run([replace(self._job, size=len(cells), cells=stacked, keep=keep)], self.runtime)[0]

    def best(self, cells: list[Cell]) -> list[Cell]:
        """The cells, each starting at the end of its best restart."""
        if not isinstance(self.method, Mixture):
            return cells
        alike = self.run([cell | _ROUGHLY for cell in cells], ("params",))["params"]
        rng, tries = np.random.default_rng(self.method.seed), []
        nudges = rng.standard_normal((self.method.restarts, self.n_agents + 1, len(self.own)))
        nudges[:, 0] = 0
        for number, (cell, centre) in enumerate(zip(cells, alike, strict=True)):
            for restart, nudge in enumerate(nudges[: 1 if cell["active"].sum() == 1 else None]):
                nudge = nudge * cell["free"] * _NUDGES[restart % len(_NUDGES)]
                start = np.append(centre[: nudge.size] + nudge.ravel(), cell["start"][nudge.size :])
                tries.append((number, cell | {"start": start}))
        outputs = self.run([cell for _, cell in tries], ("params", "objective", "status"))
        owner = np.array([number for number, _ in tries])
        ranked = np.lexsort((-np.nan_to_num(outputs["objective"], nan=-np.inf), ~usable(outputs["status"]), owner))
        winners = ranked[np.searchsorted(owner, np.arange(len(cells)))]
        return [cell | {"start": outputs["params"][at].astype(float)} for cell, at in zip(cells, winners, strict=True)]
