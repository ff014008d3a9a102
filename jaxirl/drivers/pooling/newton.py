"""Newton's method on a pool's few weights. Each evaluation is a batch of plans, so the loop runs on the host."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from jaxirl.drivers.pooling import pool as pooling
from jaxirl.drivers.pooling.pool import Pool, Total
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.maxent_loss import DISCOUNT_PRECISION, TOP_DISCOUNT
from jaxirl.irl.priors import Penalty
from jaxirl.numerics.status import Status, usable
from jaxirl.planning.timescale import Timescale
from jaxirl.routing.shared import NoValues
from jaxirl.shapes import Floats

_LOWERINGS = 40
_MOST_EVALUATIONS = 500
_ROUGH_GOALS = 16  # the first steps need no more
_ROUGH_GAIN = 10.0
_QUADRATIC_GAIN = 1e-3  # from here one exact Newton step leaves about its square


class Solution(NamedTuple):
    weights: Floats
    discount: float
    status: Status
    evaluations: int = 0
    objective: float = np.nan
    by_run: Any = None  # each run's log-likelihood
    slopes: Any = None
    informations: Any = None  # of each context


class _Point(NamedTuple):
    params: Floats
    objective: float
    step: Floats
    gain: float  # that the step promises
    total: Total


@dataclass(frozen=True)
class Newton:
    pool: Pool
    method: MaxEnt
    prior: Penalty
    timescale: Timescale

    @cached_property
    def likelihoods(self) -> list[Any]:
        return self.pool.likelihoods(self.timescale, self.method.learn_discount)

    def _split(self, params: Floats) -> tuple[Floats, float]:
        if self.method.learn_discount:
            return params[:-1], float(TOP_DISCOUNT * expit(params[-1]))
        return params, self.timescale.discount

    def _penalty(self, params: Floats) -> tuple[float, Floats, Floats]:
        """With its slope and curvature."""
        weights, prior = self._split(params)[0], self.prior
        precision, extra = DISCOUNT_PRECISION * (not prior.is_flat), params[len(weights) :]
        value = precision * extra @ extra / 2 - prior.log_density(weights)
        return (
            value,
            np.append(prior.slope(weights), precision * extra),
            np.append(prior.curvature(weights), precision + 0 * extra),
        )

    def _point(self, params: Floats, times: Floats, everything: bool) -> _Point:
        (weights, discount), size = self._split(params), len(params)
        total = pooling.total(self.likelihoods, weights, replace(self.timescale, discount=discount), times, everything)
        if not np.isfinite(total.value + total.information.sum()):
            raise NoValues(Status.NOT_FINITE)
        chain = np.append(np.ones(len(weights)), discount * (1 - discount / TOP_DISCOUNT))[:size]
        penalty, slope, curvature = self._penalty(params)
        gradient = total.gradient[:size] * chain - slope
        sizes, directions = np.linalg.eigh(
            total.information[:size, :size] * np.outer(chain, chain) + np.diag(curvature)
        )
        seen = np.abs(sizes) > 1e-13 * np.abs(sizes).max() + 1e-20
        step = directions[:, seen] @ (gradient @ directions[:, seen] / np.abs(sizes[seen]))
        return _Point(params, total.value - penalty, step, float(gradient @ step), total)

    def _lowered(self, params: Floats) -> Floats:
        """A Newton step on the sum of exp(reward), which makes moves cost, so that loops stop earning for ever."""
        features, weights = self.pool.offered_features, self._split(params)[0]
        odds = np.exp(np.clip(features @ weights, -30, 30))
        return params - np.pad(
            np.linalg.lstsq(features.T * odds @ features, odds @ features)[0], (0, len(params) - len(weights))
        )

    def _climb(self, params: Floats, times: Floats, enough: float, everything: bool) -> tuple[_Point, Status, int]:
        for count in range(1, _LOWERINGS + 1):
            try:
                point = self._point(params, times, everything)
                break
            except NoValues as error:
                if count == _LOWERINGS or error.args[0] == Status.TOO_LATE:
                    raise
                params = self._lowered(params)
        length = 1.0
        while point.gain > enough:
            if count >= min(self.method.max_steps, _MOST_EVALUATIONS) or length < 1e-10:
                return point, Status.PRECISION_LIMIT if length < 1e-10 else Status.ITERATION_LIMIT, count
            length = min(length, 3 * max(np.abs(point.params).max(), 1) / np.abs(point.step).max())
            try:
                count, trial = count + 1, self._point(point.params + length * point.step, times, everything)
                better = trial.objective > point.objective + 1e-4 * length * point.gain - 1e-13 * abs(point.objective)
            except NoValues:
                better = False
            point, length = (trial, 1.0) if better else (point, length / 3)
        return point, Status.CONVERGED, count

    def _rough(self, times: Floats) -> Iterator[Floats]:
        """The runs of ever more of the goals, evenly spread, up to a fifth of them."""
        goal = np.zeros(0) if self.pool.demos.goal is None else self.pool.demos.goal[self.pool.firsts]
        goals = np.unique(goal)
        for stride in (125, 25, 5):
            if len(goals) >= _ROUGH_GOALS * stride:
                yield times * np.isin(goal, goals[::stride])

    def solve(self, times: Floats, start: Floats | None = None, discount: float | None = None) -> Solution:
        """`times` says how often each run counts. A `start` is taken to be near the answer."""
        params = np.zeros(len(self.pool.names)) if start is None else start
        if self.method.learn_discount:
            first = np.clip(self.timescale.discount, 0.01, 0.999) if discount is None else discount
            params = np.append(params, logit(min(first / TOP_DISCOUNT, 1 - 1e-9)))
        exact = all(each.exact for each in self.likelihoods)
        enough = _QUADRATIC_GAIN if exact and self.method.tolerance >= MaxEnt.tolerance else self.method.tolerance
        try:
            for some in self._rough(times) if start is None else ():
                rough = self._climb(params, some, _ROUGH_GAIN, False)[0]
                params = rough.params + rough.step * (np.abs(rough.step).max() < 1)
            point, status, evaluations = self._climb(params, times, enough, True)
        except NoValues as error:
            return Solution(*self._split(params * np.nan), error.args[0])
        size = len(self.pool.names)
        if status == Status.CONVERGED and self.prior.is_flat and np.abs(point.step[:size]).max() > 0.3:
            status = Status.UNBOUNDED  # steps keep their size while what they gain vanishes
        # An exact last step is too short to need planning again.
        step = point.step * (exact and usable(status))
        by_run, slopes = pooling.by_run(self.likelihoods, point.total.terms)
        if step.any():
            by_run = by_run + slopes[:, :size] @ step
            by_run -= step @ point.total.information[:size, :size] @ step / 2 / times.sum()
        params = point.params + step
        objective, informations = (
            times @ by_run - self._penalty(params)[0],
            [each.information for each in point.total.terms],
        )
        return Solution(
            *self._split(params), status, evaluations, float(objective), by_run, slopes, np.array(informations)
        )
