"""`cross_validate`: choose the discount or horizon, and the prior, on held-out episodes."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.special import stdtrit

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import FitKernel, Problem
from jaxirl.drivers.fitting.fit import fit_problems
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.errors import InputError, require, require_count
from jaxirl.files.results import to_json
from jaxirl.inputs.estimation import estimate_dynamics
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.maxent_paper import PaperMaxEnt
from jaxirl.irl.method import Method
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics import status
from jaxirl.numerics.status import Status
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs
from jaxirl.runtime.running import run

AUTO_PRIORS = ("gaussian(1)", "gaussian(10)", "sparse(3)", "sparse(30)")
AUTO_PRIOR_WEIGHTS = 16  # with fewer weights, a weak prior serves, and keeps intervals honest
_SAME_SCORE = 1.92  # a likelihood-ratio test at 5% cannot tell smaller differences apart either


def cross_validate(
    dynamics: Any,
    demos: Any,
    method: Method | str | None = None,
    *,
    features: Any = None,
    discount: Any = None,
    horizon: Any = None,
    prior: Any = None,
    folds: int | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Score every candidate on k folds of whole episodes, and refit at the winner.

    The arguments are those of `fit`. The candidates are by default 20 discounts from 0.05 to 0.99, and
    four priors where there are 16 weights or more. `folds` is 5, or the number of episodes if that is
    smaller. `bootstrap` resamples the episodes that many times for 95% intervals.

    The result is the winner's fit, plus `score` by candidate (held-out log-likelihood, or decisions
    matched for a greedy method), `best_discount` or `best_horizon`, and the `plausible` set.
    """
    runtime, batch = Runtime.of(options), Batch()
    (problem,) = Problem.listed([dynamics], [demos], cases.as_method(method), features, discount)
    require_count("bootstrap", bootstrap, 0)
    settings = cases.candidates(batch, problem.method, *_defaults(problem, discount, horizon, prior))
    require(set(batch.sizes) <= {"discount", "horizon", "prior"}, "candidates must be numbers or lists of numbers")
    kernel = cases.fit_kernel(problem.method, problem.mdp, settings)
    split = Split.of(problem.demos, folds, seed)
    by_unit, codes, baselines = _held_out(problem, split, batch, settings, kernel, runtime)

    score = by_unit.sum(1)
    usable = status.usable(codes) & np.isfinite(score)
    if not usable.any():
        failure = Status(codes.max())
        raise InputError(f"no candidate could be fitted on every fold: {failure.label}. {failure.advice}")
    best = int(np.where(usable, score, -np.inf).argmax())
    plausible = usable & _indistinguishable(by_unit, best)
    winner = {name: Batched((), values[0]) for name, values in batch.take(settings, np.array([best])).items()}
    refit = fit_problems([problem], Batch(), winner, replace(runtime, progress=False), None)

    variables = batch.variables({"score": score, "status": codes}, {})
    variables["score_se"] = variables["score"].copy(data=_paired_error(by_unit, best).reshape(variables["score"].shape))
    variables["plausible"] = variables["score"].copy(data=plausible.reshape(variables["score"].shape))
    result = refit.drop_vars(["discount", "horizon"], errors="ignore").rename(
        status="fit_status", converged="fit_converged"
    )
    result = result.assign(variables | baselines).assign_coords(batch.coords)
    if "prior" in batch.sizes:
        result["plausible"] = result["plausible"].any("prior")
        result["best_prior"] = batch.coords["prior"][batch.positions(np.array(best))["prior"]]
    result["best_discount"] = winner["discount"].values
    if kernel.steps:
        result["best_horizon"] = winner["horizon"].values
    result["flat"] = bool(result["plausible"].size > 1 and result["plausible"].all())
    if bootstrap:
        result = result.assign(
            _bootstrap(problem, split, batch, settings, kernel, plausible, best, bootstrap, result, runtime)
        )
    record = json.loads(refit.attrs["settings"]) | {"folds": split.n_folds, "seed": seed, "bootstrap": bootstrap}
    record |= {
        "episodes": split.episodes,
        "score": "log-likelihood" if problem.method.soft else "decisions matched",
    }
    return result.assign_attrs(kind="cross-validation", settings=to_json(record))


def _defaults(problem: Problem, discount: Any, horizon: Any, prior: Any) -> tuple[Any, Any, Any]:
    method = problem.method
    if discount is None and horizon is None:
        discount, horizon = (None, cases.HORIZONS) if isinstance(method, PaperMaxEnt) else (cases.DISCOUNTS, None)
    if (
        prior is None
        and isinstance(method, MaxEnt)
        and method.prior == "auto"
        and problem.n_parameters >= AUTO_PRIOR_WEIGHTS
    ):
        prior = AUTO_PRIORS if method.reward is None else AUTO_PRIORS[:2]
    return discount, horizon, prior


def _models(problem: Problem, split: Split) -> list[Dynamics]:
    """The dynamics that each fold trains with. Estimated ones never see the fold's own rows."""
    if problem.estimated:
        return estimate_dynamics(problem.demos, problem.mdp.dynamics.allowed, split.training())
    return [problem.mdp.dynamics] * split.n_folds


def _tallies(problem: Problem, split: Split, horizons: Any, steps: int | None) -> dict[int, Callable[[Any], Any]]:
    """For each horizon, a function from how often each unit counts to the method's counts."""

    def tally(horizon: int) -> Callable[[Any], Any]:
        places, shape = cases.entries(problem.demos, problem.method, horizon, steps)
        by_unit = split.tally(problem.demos, places, int(np.prod(shape)))
        return lambda times: (1.0 * times @ by_unit).reshape(shape)

    return {horizon: tally(horizon) for horizon in horizons}


def _held_out(
    problem: Problem, split: Split, batch: Batch, settings: dict[str, Batched], kernel: FitKernel, runtime: Runtime
) -> tuple[NDArray[np.float64], NDArray[np.int32], dict[str, Any]]:
    """Each candidate's score on each unit, its worst status over the folds, and the baselines' scores."""
    demos, soft, steps = problem.demos, problem.method.soft, kernel.steps
    size = len(demos.states) * len(demos.actions)
    stationary = tested = split.tally(demos, demos.pair, size)
    tallies = _tallies(problem, split, cases.horizons(settings), steps)
    if steps and getattr(problem.method, "deadline", False):
        tested = split.tally(demos, demos.pair + demos.step * size, steps * size)

    def scored(rows: Any, outputs: Outputs) -> Outputs:
        table = outputs["log_policy"] if soft else _most_likely(outputs["policy"])
        return {"score": (rows @ table.reshape(len(table), -1).T).T, "status": outputs["status"]}

    def candidates(fold: int, dynamics: Dynamics) -> Job:
        if problem.estimated and kernel.undiscounted:
            cases.fit_kernel(problem.method, replace(problem.mdp, dynamics=dynamics), settings)
        counts = {horizon: tally(split.fold != fold) for horizon, tally in tallies.items()}
        cells = cases.with_counts(batch, settings, counts)
        return problem.job(batch.size, cells, kernel, partial(scored, tested[split.fold == fold]), dynamics)

    def baselines(fold: int) -> Job:
        """Cloning on the training rows; and on none, which is the uniform policy."""
        counts = (np.outer([1.0, 0.0], split.fold != fold) @ stationary).reshape(2, 1, len(demos.actions), -1)
        cloning = replace(problem, method=Cloning(), features=None)

        def cells(indices: Indices) -> Any:
            return batch.take(settings, 0 * indices) | {"counts": counts[indices]}

        return cloning.job(2, cells, FitKernel(Cloning(), None), partial(scored, stationary[split.fold == fold]))

    jobs = [candidates(fold, dynamics) for fold, dynamics in enumerate(_models(problem, split))]
    parts = run(jobs + [baselines(fold) for fold in range(split.n_folds)], runtime)
    fits, plain = parts[: split.n_folds], parts[split.n_folds :]
    cloning, uniform = np.sum([part["score"].sum(1) for part in plain], axis=0)
    by_unit = np.concatenate([part["score"] for part in fits], axis=1).astype(float)
    return (
        by_unit,
        np.max([part["status"] for part in fits], axis=0),
        {"cloning_score": cloning, "uniform_score": uniform},
    )


def _most_likely(policy: NDArray[Any]) -> NDArray[Any]:
    top = policy == policy.max(-2, keepdims=True)
    return top / top.sum(-2, keepdims=True)


def _paired_error(by_unit: NDArray[np.float64], best: int) -> NDArray[np.float64]:
    """The standard error of each candidate's total shortfall from the best, paired by unit."""
    return (by_unit - by_unit[best]).std(1, ddof=1) * np.sqrt(by_unit.shape[1])


def _indistinguishable(by_unit: NDArray[np.float64], best: int) -> NDArray[np.bool_]:
    shortfall = (by_unit[best] - by_unit).sum(1)
    return shortfall <= np.maximum(stdtrit(by_unit.shape[1] - 1, 0.975) * _paired_error(by_unit, best), _SAME_SCORE)


def _bootstrap(
    problem: Problem,
    split: Split,
    batch: Batch,
    settings: dict[str, Batched],
    kernel: FitKernel,
    plausible: NDArray[np.bool_],
    best: int,
    replicates: int,
    refit: xr.Dataset,
    runtime: Runtime,
) -> dict[str, Any]:
    """Weights move with the timescale, so an interval spans those at the best, shortest and longest plausible ones."""
    names = [name for name in ("weights", "reward") if name in refit]
    require(names, f"{problem.method.name} has no reward to bootstrap")
    priors = batch.sizes.get("prior", 1)  # the fastest axis
    open_cells = np.flatnonzero(plausible.reshape(-1, priors).any(1)) * priors + best % priors
    timescales = batch.take(settings, open_cells)
    ends = open_cells[np.lexsort((timescales["discount"], timescales["horizon"]))[[0, -1]]]
    turns = np.unique([best, *ends])
    units = len(split.fold)
    weights = np.random.default_rng([split.seed, 1]).multinomial(units, np.full(units, 1 / units), replicates)
    tallies = _tallies(problem, split, set(batch.take(settings, turns)["horizon"].tolist()), kernel.steps)

    def cells(indices: Indices) -> Any:
        taken = batch.take(settings, turns[indices % len(turns)])
        counts = [tallies[horizon](weights[at]) for at, horizon in zip(indices, taken["horizon"].tolist(), strict=True)]
        return taken | {"counts": np.stack(counts)}

    job = problem.job(replicates, cells, kernel, lambda outputs: {name: outputs[name] for name in (*names, "status")})
    (outputs,) = run([job], runtime)
    # A replicate whose likelihood has no maximum belongs in the tail, and so is kept.
    kept = status.usable(outputs["status"]) | (outputs["status"] == Status.UNBOUNDED)
    variables: dict[str, Any] = {"bootstrap_failures": int((~kept).sum())}
    for name in names if kept.any() else ():
        turn = np.flatnonzero(kept) % len(turns)
        bounds = [np.quantile(outputs[name][kept][turn == at], [0.025, 0.975], axis=0) for at in np.unique(turn)]
        low, high = np.min(bounds, axis=(0, 1)), np.max(bounds, axis=(0, 1))
        variables |= {f"{name}_low": (refit[name].dims, low.T), f"{name}_high": (refit[name].dims, high.T)}
    return variables
