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
from jaxirl.drivers.fitting.cases import Case, FitKernel, Settings
from jaxirl.drivers.fitting.fit import fit_cases
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.drivers.gathering import as_demonstrations
from jaxirl.errors import InputError, require, require_count
from jaxirl.files.results import to_json
from jaxirl.inputs.estimation import estimate_dynamics
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.method import Method
from jaxirl.irl.outputs import by_name
from jaxirl.model.dynamics import Dynamics, alike
from jaxirl.numerics import status
from jaxirl.numerics.status import Status
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, Timescale
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import ByFeature, Floats, HostArray, Numbers, flip

LIKELIHOOD, MATCHED = "log-likelihood", "decisions matched"
_SAME_SCORE = 1.92  # a likelihood-ratio test at 5% cannot tell smaller differences apart either


def cross_validate(
    dynamics: Any,
    demos: Any,
    method: Method | str | None = None,
    *,
    features: ByFeature = None,
    discount: Numbers = None,
    horizon: Numbers = None,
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
    (case,) = Case.listed([dynamics], [as_demonstrations(demos)], cases.as_method(method), features, discount)
    require_count("bootstrap", bootstrap, 0)
    if discount is None and horizon is None:
        discount, horizon = (cases.DISCOUNTS, None) if DISCOUNTED in case.method.timescales else (None, cases.HORIZONS)
    prior = case.method.priors(case.n_weights) if prior is None else prior
    settings = cases.candidates(batch, case.method, discount, horizon, prior)
    require(set(batch.sizes) <= {"discount", "horizon", "prior"}, "candidates must be numbers or lists of numbers")
    kernel = cases.fit_kernel(case.method, case.mdp, settings)
    split = Split.of(case.demos, folds, seed)
    scoring, by_unit, codes, baselines = _held_out(case, split, batch, settings, kernel, runtime)

    score = by_unit.sum(1)
    usable = status.usable(codes) & np.isfinite(score)
    if not usable.any():
        failure = Status(codes.max())
        raise InputError(f"no candidate could be fitted on every fold: {failure.label}. {failure.advice}")
    best = int(np.where(usable, score, -np.inf).argmax())
    plausible = usable & _indistinguishable(by_unit, best)
    winner = {name: Batched((), values[0]) for name, values in batch.take(settings, np.array([best])).items()}
    refit = fit_cases([case], Batch(), winner, replace(runtime, progress=False), None)

    variables = batch.variables({"score": score, "status": codes})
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
    if "horizon" in winner:
        result["best_horizon"] = winner["horizon"].values
    result["flat"] = bool(result["plausible"].size > 1 and result["plausible"].all())
    if bootstrap:
        result = result.assign(
            _bootstrap(case, split, batch, settings, kernel, plausible, best, bootstrap, result, runtime)
        )
    record = json.loads(refit.attrs["settings"]) | {"folds": split.n_folds, "seed": seed, "bootstrap": bootstrap}
    record |= {
        "episodes": split.episodes,
        "score": scoring,
    }
    return result.assign_attrs(kind="cross-validation", settings=to_json(record))


def _models(case: Case, split: Split) -> list[Dynamics]:
    """The dynamics that each fold trains with. Estimated ones never see the fold's own rows."""
    if case.estimated:
        return list(alike(estimate_dynamics(case.demos, case.mdp.dynamics.allowed, split.training())))
    return [case.mdp.dynamics] * split.n_folds


def _tallies(case: Case, split: Split, kernel: FitKernel, settings: Settings) -> dict[int | None, Callable[[Any], Any]]:
    """For each horizon, a function from how often each unit counts to the method's counts."""

    def tally(timescale: Timescale) -> Callable[[Any], Any]:
        places, shape = cases.entries(case.demos, case.method, timescale)
        by_unit = split.tally(case.demos, places, int(np.prod(shape)))
        return lambda times: (1.0 * times @ by_unit).reshape(shape)

    return {horizon: tally(timescale) for horizon, timescale in cases.by_horizon(kernel, settings).items()}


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


def _held_out(
    case: Case, split: Split, batch: Batch, settings: Settings, kernel: FitKernel, runtime: Runtime
) -> tuple[str, Floats, NDArray[np.int32], dict[str, Any]]:
    """The kind of score; each candidate's on each unit, and its worst status over the folds; and the baselines'.

    A policy that rules actions out has no useful likelihood. Where the method does not say, its policies decide.
    """
    demos, temperature, steps = case.demos, case.method.temperature, kernel.timescale.steps or 1
    kinds = [LIKELIHOOD, MATCHED] if temperature is None else [LIKELIHOOD if temperature else MATCHED]
    size, possible = (
        len(demos.states) * len(demos.actions),
        case.mdp.dynamics.allowed & ~case.mdp.dynamics.terminal[:, None],
    )
    tested, tallies = [split.tally(demos, demos.pair, size)], _tallies(case, split, kernel, settings)
    if kernel.timescale.kind == DEADLINE:
        require(demos.lengths.max() <= steps, f"an episode has {demos.lengths.max()} decisions, more than {steps}")
        tested.append(split.tally(demos, demos.pair + demos.step * size, steps * size))
    scorers = [
        partial(_scored, kinds, possible, [rows[split.fold == k] for rows in tested]) for k in range(split.n_folds)
    ]

    def candidates(fold: int, dynamics: Dynamics) -> Job:
        trained = replace(case, mdp=MDP(dynamics, states=case.mdp.states)) if case.estimated else case
        if case.estimated and kernel.timescale.undiscounted:
            cases.fit_kernel(case.method, trained.mdp, settings)
        counts = {horizon: tally(split.fold != fold) for horizon, tally in tallies.items()}
        return cases.fit_job([trained], batch.size, cases.with_counts(batch, settings, [counts]), kernel, scorers[fold])

    cloning = replace(case, method=Cloning(), features=None)
    plain = cases.fit_kernel(cloning.method, case.mdp, {"discount": Batched((), np.zeros(()))})

    def baselines(fold: int) -> Job:
        """Cloning on the training rows; and on none, which is the uniform policy."""
        counts = (np.outer([1.0, 0.0], split.fold != fold) @ tested[0]).reshape(2, 1, len(demos.actions), -1)
        return cases.fit_job(
            [cloning], 2, lambda at: {"discount": 0.0 * at, "counts": counts[at]}, plain, scorers[fold]
        )

    jobs = [candidates(fold, dynamics) for fold, dynamics in enumerate(_models(case, split))]
    parts = run(jobs + [baselines(fold) for fold in range(split.n_folds)], runtime)
    fits, others = parts[: split.n_folds], parts[split.n_folds :]
    kind = kinds[-1] if any(np.any(part.get("rules out")) for part in fits) else kinds[0]
    totals = dict(
        zip(("cloning_score", "uniform_score"), np.sum([part[kind].sum(1) for part in others], axis=0), strict=True)
    )
    by_unit = np.concatenate([part[kind] for part in fits], axis=1).astype(float)
    return kind, by_unit, np.max([part["status"] for part in fits], axis=0), totals


def _most_likely(policy: Floats) -> Floats:
    top = policy == policy.max(-1, keepdims=True)
    return top / top.sum(-1, keepdims=True)


def _paired_error(by_unit: Floats, best: int) -> Floats:
    """The standard error of each candidate's total shortfall from the best, paired by unit."""
    return (by_unit - by_unit[best]).std(1, ddof=1) * np.sqrt(by_unit.shape[1])


def _indistinguishable(by_unit: Floats, best: int) -> NDArray[np.bool_]:
    shortfall = (by_unit[best] - by_unit).sum(1)
    return shortfall <= np.maximum(stdtrit(by_unit.shape[1] - 1, 0.975) * _paired_error(by_unit, best), _SAME_SCORE)


def _bootstrap(
    case: Case,
    split: Split,
    batch: Batch,
    settings: Settings,
    kernel: FitKernel,
    plausible: NDArray[np.bool_],
    best: int,
    replicates: int,
    refit: xr.Dataset,
    runtime: Runtime,
) -> dict[str, Any]:
    """Weights move with the timescale, so an interval spans those at the best, shortest and longest plausible ones."""
    names = [name for name in ("weights", "reward") if name in refit]
    if not names:
        return {}
    priors = batch.sizes.get("prior", 1)  # the fastest axis
    open_cells = np.flatnonzero(plausible.reshape(-1, priors).any(1)) * priors + best % priors
    timescales = batch.take(settings, open_cells)
    ends = open_cells[np.lexsort([timescales[name] for name in ("discount", "horizon") if name in timescales])[[0, -1]]]
    turns = np.unique([best, *ends])
    units = len(split.fold)
    weights = np.random.default_rng([split.seed, 1]).multinomial(units, np.full(units, 1 / units), replicates)
    tallies = _tallies(case, split, kernel, settings)

    def cells(indices: Indices) -> Any:
        taken = batch.take(settings, turns[indices % len(turns)])
        counts = [tallies[horizon](weights[at]) for at, horizon in zip(indices, cases.horizons_of(taken), strict=True)]
        return taken | {"counts": np.stack(counts)}

    job = cases.fit_job([case], replicates, cells, kernel, cases.keeping(lambda name: name in (*names, "status")))
    outputs = by_name(run([job], runtime)[0])
    # A replicate whose likelihood has no maximum belongs in the tail, and so is kept.
    kept = status.usable(outputs["status"]) | (outputs["status"] == Status.UNBOUNDED)
    variables: dict[str, Any] = {"bootstrap_failures": int((~kept).sum())}
    for name in names if kept.any() else ():
        turn = np.flatnonzero(kept) % len(turns)
        bounds = [np.quantile(outputs[name][kept][turn == at], [0.025, 0.975], axis=0) for at in np.unique(turn)]
        low, high = np.min(bounds, axis=(0, 1)), np.max(bounds, axis=(0, 1))
        variables |= {f"{name}_low": (refit[name].dims, low), f"{name}_high": (refit[name].dims, high)}
    return variables
