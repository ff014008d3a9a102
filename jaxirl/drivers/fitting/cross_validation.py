"""`cross_validate`: choose the discount or horizon, and the prior, on held-out episodes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases, checks, choosing
from jaxirl.drivers.fitting.cases import Case, Settings
from jaxirl.drivers.fitting.fit import fit_cases
from jaxirl.drivers.fitting.held_out import LIKELIHOOD, HeldOut, paired_error
from jaxirl.drivers.fitting.intervals import Winner
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.drivers.gathering import as_demonstrations
from jaxirl.drivers.mixing import fitting as mixed
from jaxirl.drivers.pooling import fitting as pooled
from jaxirl.drivers.pooling.pool import Pool, is_pooled, models_of
from jaxirl.errors import InputError, require, require_count
from jaxirl.files.results import to_json
from jaxirl.inputs.tables import Names
from jaxirl.irl.method import Method
from jaxirl.irl.priors import FEW_WEIGHTS
from jaxirl.irl.types import Several
from jaxirl.numerics.status import Status
from jaxirl.planning.timescale import DISCOUNTED, Timescale
from jaxirl.runtime.options import Options, Runtime
from jaxirl.shapes import ByFeature, Numbers


def cross_validate(
    dynamics: Any,
    demos: Any,
    method: Method | str | None = None,
    *,
    features: ByFeature = None,
    discount: Numbers = None,
    horizon: Numbers = None,
    prior: Any = cases.OWN,
    timescales: Sequence[Timescale] | None = None,
    folds: int | None = None,
    held_out: Any = None,
    cluster: Names = None,
    intervals: bool | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Score every candidate on k folds of whole episodes, and refit at the winner.

    The arguments are those of `fit`. The default candidates are 20 discounts from 0.05 to 0.99, then any past or
    between them that the scores call for; and several priors where there are 16 weights or more.

    The result is the winner's fit, plus the `verdict`, `score` by candidate (held-out log-likelihood, or decisions
    matched for a greedy method), `best_discount` or `best_horizon`, the `plausible` set, and 95% intervals.

    Args:
        timescales: for goals and contexts, candidates of different kinds, in place of `discount` and `horizon`. With
            goals the only default is discount 1.
        folds: 5, or the number of episodes if that is smaller.
        held_out: a second log to score on, in place of folds. The final fit does not see it.
        intervals: by default, those that need no sampling. True samples the posterior where the prior matters.
        bootstrap: resamples of the episodes. They give the intervals of a method that has no standard errors, and
            can only widen the others. It implies `intervals`.
    """
    runtime, chosen = Runtime.of(options), cases.as_method(method)
    require(held_out is None or folds is None, "give folds or a held-out log, not both")
    require_count("bootstrap", bootstrap, 0)
    logs = [
        as_demonstrations(log, cluster, getattr(chosen, "by", None))
        for log in ([demos] if held_out is None else [demos, held_out])
    ]
    if is_pooled(dynamics, logs[0]):
        require(not bootstrap, "goals and contexts have no bootstrap; their intervals are clustered by episode")
        if logs[0].goal is None and discount is None and horizon is None and timescales is None:
            discount = cases.DISCOUNTS
        mdps = models_of(dynamics, features, logs[0])
        batch, whole = pooled.candidates(Pool(mdps, logs[0], runtime), chosen, discount, horizon, prior, timescales)
        if held_out is None:
            return pooled.cross_validate(batch, whole, Split.of(logs[0], folds, seed), whole)
        pool = Pool(mdps, logs[0].followed_by(logs[1]), runtime)
        split = Split.dealt(logs[1], seed).after_training(logs[0].n_episodes)
        return pooled.cross_validate(batch, [replace(each, pool=pool) for each in whole], split, whole)
    require(timescales is None, "timescales are for goals and contexts; give discount or horizon")
    case, *tested = Case.listed([dynamics] * len(logs), logs, chosen, features, discount)
    if isinstance(chosen := case.method, Several):
        require(not bootstrap, f"{chosen.name} has no bootstrap; its intervals come from the Hessian")
        return mixed.cross_validate(case, tested[0] if tested else None, discount, horizon, prior, folds, seed, runtime)
    searching = discount is None and horizon is None and DISCOUNTED in chosen.timescales
    if discount is None and horizon is None:
        discount, horizon = (cases.DISCOUNTS, None) if searching else (None, cases.HORIZONS)
    with_features = case.features is not None and horizon is None
    own_priors = chosen.priors(case.mdp.dynamics, case.n_weights, with_features) if cases.is_own(prior) else None
    prior = own_priors or prior

    def candidates(discounts: Numbers) -> tuple[Batch, Settings]:
        return (batch := Batch()), cases.candidates(batch, chosen, discounts, horizon, prior)

    batch, settings = candidates(discount)
    require(set(batch.sizes) <= {"discount", "horizon", "prior"}, "candidates must be numbers or lists of numbers")
    split = Split.dealt(case.demos, seed) if tested else Split.of(case.demos, folds, seed)
    if tested:
        both = replace(case, demos=case.demos.followed_by(tested[0].demos))
        held = HeldOut(
            both, Split.dealt(tested[0].demos, seed).after_training(case.demos.n_episodes), settings, runtime
        )
    else:
        held = HeldOut(case, split, settings, runtime)
    scores = held.scores(batch, settings)
    if not np.isfinite(scores.totals).any():
        failure = Status(scores.codes.max())
        raise InputError(f"no candidate could be fitted on every fold: {failure.label}. {failure.advice}")
    if searching := searching and held.kind == LIKELIHOOD:
        tried, scores = choosing.search(lambda more: held.scores(*candidates(more)), cases.DISCOUNTS, scores)
        batch, settings = candidates(tried)

    best, quiet = scores.best, replace(runtime, progress=False)
    if own_priors and case.demos.n_decisions < case.mdp.dynamics.n_states:
        best = choosing.usual(scores, tried if searching else None, len(own_priors))
    won = {name: Batched((), values[0]) for name, values in batch.take(settings, np.array([best])).items()}
    refit = fit_cases([case], Batch(), won, quiet, None)
    by_candidate = {
        "score": scores.by_unit.sum(1),
        "score_se": paired_error(scores.by_unit[scores.best], scores.by_unit),
    }
    variables = batch.variables(by_candidate | {"status": scores.codes, "plausible": scores.plausible})
    if "prior" in batch.sizes:
        variables["plausible"] = variables["plausible"].any("prior")
        variables["best_prior"] = batch.coords["prior"][batch.positions(np.array(best))["prior"]]
    variables |= {f"best_{name}": won[name].values for name in ("discount", "horizon") if name in won}
    variables["best_score"] = scores.totals[best]
    variables["flat"] = bool(variables["plausible"].size > 1 and variables["plausible"].all())
    variables |= checks.verdict(scores.by_unit[best], *held.baselines())
    if held.kind == LIKELIHOOD and case.demos.n_episodes < len(case.demos):
        counted = checks.against_counts(scores.by_unit[best], held.case.demos, case.mdp.dynamics.allowed, held.split)
        variables |= {name: x for name, x in counted.items() if name.startswith("memory")}
    if refit["converged"]:
        if case.features is not None and case.n_weights < FEW_WEIGHTS and held.kind == LIKELIHOOD:
            variables |= checks.misfit(case.demos, split, refit["policy"])
        if intervals is not False or bootstrap:
            discounts = settings["discount"].values
            ends = choosing.RANGE if searching else (float(discounts.min()), float(discounts.max()))
            winner = Winner(case, batch, settings, best, scores.plausible, refit, quiet)
            variables |= winner.intervals(ends, bool(intervals or bootstrap), split, bootstrap)

    result = refit.drop_vars(["discount", "horizon"], errors="ignore")
    result = result.rename(status="fit_status", converged="fit_converged").assign(variables).assign_coords(batch.coords)
    record = json.loads(refit.attrs["settings"]) | {"folds": 0 if tested else split.n_folds, "seed": seed}
    record |= {"bootstrap": bootstrap, "episodes": split.episodes, "score": held.kind}
    return result.assign_attrs(kind="cross-validation", settings=to_json(record))
