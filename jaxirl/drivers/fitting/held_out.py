"""Fit candidates without some of a log's units, and score them on those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import Case, FitKernel, Settings
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.errors import require
from jaxirl.inputs.estimation import estimate_dynamics
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.outputs import by_name
from jaxirl.model.dynamics import alike
from jaxirl.numerics import status
from jaxirl.planning.timescale import DEADLINE, Timescale
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Floats, HostArray, flip

LIKELIHOOD, MATCHED = "log-likelihood", "decisions matched"
SAME_SCORE = 1.92  # a likelihood-ratio test at 5% cannot tell smaller differences apart either


class Scores(NamedTuple):
    by_unit: Floats  # [candidates, units]
    codes: NDArray[np.int32]  # each candidate's worst status over the folds

    @classmethod
    def joined(cls, parts: list["Scores"], order: Indices) -> "Scores":
        return cls(np.concatenate([x.by_unit for x in parts])[order], np.concatenate([x.codes for x in parts])[order])

    @property
    def totals(self) -> Floats:
        """-inf for a candidate that failed."""
        total = self.by_unit.sum(1)
        return np.where(status.usable(self.codes) & np.isfinite(total), total, -np.inf)

    @property
    def best(self) -> int:
        return int(self.totals.argmax())

    @property
    def plausible(self) -> NDArray[np.bool_]:
        return np.isfinite(self.totals) & ~exceeds(self.by_unit[self.best], self.by_unit)


def paired_error(one: Floats, other: Floats) -> Floats:
    """The standard error of the difference between total scores, paired by unit."""
    units = one.shape[-1]
    with np.errstate(invalid="ignore"):
        return np.asarray((one - other).std(-1, ddof=min(units - 1, 1)) * np.sqrt(units))


def exceeds(one: Floats, other: Floats) -> NDArray[np.bool_]:
    """Whether a paired t-test finds the one score higher."""
    margin = np.maximum(stdtrit(max(one.shape[-1] - 1, 1), 0.975) * paired_error(one, other), SAME_SCORE)
    with np.errstate(invalid="ignore"):
        return np.asarray((one - other).sum(-1) > margin)


def tallies(case: Case, split: Split, kernel: FitKernel, settings: Settings) -> dict[int | None, Callable[[Any], Any]]:
    """For each horizon, a function from how often each unit counts to the method's counts."""

    def tally(timescale: Timescale) -> Callable[[Any], Any]:
        places, shape = cases.entries(case.demos, case.method, timescale)
        by_unit = split.tally(case.demos, places, int(np.prod(shape)))
        return lambda times: (1.0 * times @ by_unit).reshape(shape)

    return {horizon: tally(timescale) for horizon, timescale in cases.by_horizon(kernel, settings).items()}


class HeldOut:
    """A log's folds, for candidates like those in `settings`. Estimated dynamics never see a fold's own rows."""

    def __init__(self, case: Case, split: Split, settings: Settings, runtime: Runtime) -> None:
        self.case, self.split, self.runtime = case, split, runtime
        self.kernel = kernel = cases.fit_kernel(case.method, case.mdp, settings)
        demos, dynamics, temperature = case.demos, case.mdp.dynamics, case.method.temperature
        # A policy that rules actions out has no useful likelihood. Where the method does not say, its policies decide.
        self.kinds = [LIKELIHOOD, MATCHED] if temperature is None else [LIKELIHOOD if temperature else MATCHED]
        self.possible, steps = dynamics.allowed & ~dynamics.terminal[:, None], kernel.timescale.steps or 1
        self.tested = [split.tally(demos, demos.pair, self.possible.size)]
        counting = tallies(case, split, kernel, settings)
        if kernel.timescale.kind == DEADLINE:
            require(demos.lengths.max() <= steps, f"an episode has {demos.lengths.max()} decisions, more than {steps}")
            size = self.possible.size
            self.tested.append(split.tally(demos, demos.pair + demos.step * size, steps * size))
        folds = range(split.n_folds)
        self.counts = [{horizon: tally(split.fold != k) for horizon, tally in counting.items()} for k in folds]
        self.trained = [case] * len(folds)
        if case.estimated:
            models = alike(estimate_dynamics(demos, dynamics.allowed, split.training()))
            self.trained = [replace(case, mdp=MDP(model, states=case.mdp.states)) for model in models]
            for each in self.trained if kernel.timescale.undiscounted else ():
                cases.fit_kernel(case.method, each.mdp, settings)

    @property
    def kind(self) -> str:
        """The score, once `scores` has run."""
        return self.kinds[0]

    def _scorer(self, fold: int) -> Any:
        return partial(_scored, self.kinds, self.possible, [rows[self.split.fold == fold] for rows in self.tested])

    def _run(self, jobs: list[Job]) -> Scores:
        parts = run(jobs, self.runtime)
        self.kinds = self.kinds[-1:] if any(np.any(part.get("rules out")) for part in parts) else self.kinds[:1]
        by_unit = np.concatenate([part[self.kind] for part in parts], axis=1).astype(float)
        return Scores(by_unit, np.max([part["status"] for part in parts], axis=0))

    def scores(self, batch: Batch, settings: Settings) -> Scores:
        cells = [cases.with_counts(batch, settings, [counts]) for counts in self.counts]
        by_state = np.resize(cases.with_state_weights(settings), batch.size)  # the prior is the fastest axis

        def scored(chosen: Indices) -> Scores:
            kernel = replace(self.kernel, state_weights=bool(by_state[chosen[0]]))

            def job(fold: int) -> Job:
                case = self.trained[fold]
                return cases.fit_job(
                    [case], len(chosen), lambda at: cells[fold](chosen[at]), kernel, self._scorer(fold)
                )

            return self._run([job(fold) for fold in range(self.split.n_folds)])

        groups = [np.flatnonzero(by_state == each) for each in np.unique(by_state)]
        return Scores.joined([scored(group) for group in groups], np.argsort(np.concatenate(groups)))

    def baselines(self) -> Floats:
        """The scores by unit of cloning on the training rows; and on none, which is the uniform policy."""
        cloning = replace(self.case, method=Cloning(), features=None)
        plain = cases.fit_kernel(cloning.method, cloning.mdp, {"discount": Batched((), np.zeros(()))})

        def job(fold: int) -> Job:
            counts = np.outer([1.0, 0.0], self.split.fold != fold) @ self.tested[0]
            counts = counts.reshape(2, 1, *self.possible.T.shape)
            return cases.fit_job(
                [cloning], 2, lambda at: {"discount": 0.0 * at, "counts": counts[at]}, plain, self._scorer(fold)
            )

        return self._run([job(fold) for fold in range(self.split.n_folds)]).by_unit


def _scored(kinds: list[str], possible: HostArray, tested: list[Any], outputs: Outputs, _: Indices) -> Outputs:
    """`tested` holds the held-out units' decisions, and then the same by step."""
    fits = by_name(outputs)
    policy, rows = fits["policy"], tested[fits["policy"].ndim - 3]
    scores = {"status": fits["status"]}
    for kind in kinds:
        table = fits["log_policy"] if kind == LIKELIHOOD else _most_likely(policy)
        scores[kind] = (rows @ flip(table).reshape(len(table), -1).T).T
    if len(kinds) > 1:
        first = policy if policy.ndim == 3 else policy[:, 0]
        scores["rules out"] = ((first == 0) & possible).any((1, 2)) & status.usable(fits["status"])
    return scores


def _most_likely(policy: Floats) -> Floats:
    top = policy == policy.max(-1, keepdims=True)
    return top / top.sum(-1, keepdims=True)
