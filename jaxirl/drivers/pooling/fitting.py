"""`fit` and `cross_validate` for goals and contexts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.fitting import cases, checks, covariance, profile
from jaxirl.drivers.fitting.held_out import LIKELIHOOD, Scores, paired_error
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.drivers.pooling import results
from jaxirl.drivers.pooling.newton import Newton, Solution
from jaxirl.drivers.pooling.pool import Pool
from jaxirl.errors import InputError, require, require_choice
from jaxirl.files.agents import Agent
from jaxirl.files.results import to_json
from jaxirl.identity import description
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Method
from jaxirl.irl.priors import Penalty, Prior
from jaxirl.numerics.status import Status, usable
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, LOOKAHEAD, Timescale
from jaxirl.runtime.executors import one_blas_thread
from jaxirl.shapes import Floats, Numbers


def candidates(
    pool: Pool,
    method: Method,
    discount: Numbers,
    horizon: Numbers,
    prior: Any,
    timescales: Sequence[Timescale] | None = None,
) -> tuple[Batch, list[Newton]]:
    require(
        isinstance(method, MaxEnt) and type(method) is MaxEnt and method.linear and method.objective == "likelihood",
        f"goals and contexts need MaxEnt's likelihood, with a reward that is linear in features; not {method!r}",
    )
    assert isinstance(method, MaxEnt)
    batch = Batch()
    if timescales is not None:
        require(discount is None and horizon is None, "give timescales, or discounts and horizons, not both")
        require(all(isinstance(each, Timescale) for each in timescales), "timescales must be a list of Timescale")
        timescales = [checked(each) for each in timescales]
        batch.add_axis("timescale", len(timescales), list(map(str, timescales)))
    settings = cases.candidates(batch, method, 1.0 if discount is None else discount, horizon, prior)
    require(not cases.with_state_weights(settings).any(), "goals and contexts take no prior with +states")
    require(horizon is not None or timescales or not method.deadline, "a deadline needs a horizon")
    kind = DISCOUNTED if horizon is None else DEADLINE if method.deadline else LOOKAHEAD
    taken, listed = batch.take(settings, np.arange(batch.size)), []
    for at, steps in enumerate(cases.horizons_of(taken)):
        own = Timescale(float(taken["discount"][at]), steps, kind)
        own = own if timescales is None else timescales[at * len(timescales) // batch.size]
        listed.append(Newton(pool, method, Penalty(*taken["prior"][at]), own))
    return batch, listed


def checked(timescale: Timescale) -> Timescale:
    require_choice("kind of timescale", timescale.kind, (DISCOUNTED, LOOKAHEAD, DEADLINE))
    horizon, discount = timescale.horizon, 1.0 if timescale.discount is None else timescale.discount
    batches.timescales(Batch(), discount, horizon)
    require(horizon is not None or timescale.kind == DISCOUNTED, f"a {timescale.kind} needs a horizon")
    kind = LOOKAHEAD if horizon is not None and timescale.kind == DISCOUNTED else timescale.kind
    return Timescale(float(discount), horizon and int(horizon), kind)


def _solved(listed: list[Newton], start: Floats | None = None) -> list[Solution]:
    """Each starts from the one before it."""
    solutions = []
    for newton in listed:
        solutions.append(newton.solve(np.ones(len(newton.pool.firsts)), start))
        start = solutions[-1].weights if usable(solutions[-1].status) else None
    return solutions


def fit(
    pool: Pool, batch: Batch, listed: list[Newton], start: Floats | None, standard_errors: bool | str | None
) -> xr.Dataset:
    with one_blas_thread():
        return _dataset(batch, listed, _solved(listed, None if start is None else start * pool.units), standard_errors)


def _dataset(
    batch: Batch, listed: list[Newton], solutions: list[Solution], standard_errors: bool | str | None
) -> xr.Dataset:
    first, kind = listed[0], standard_errors if isinstance(standard_errors, str) else "auto"
    require_choice("kind of standard_errors", kind, covariance.KINDS)
    pool, method, cells = first.pool, first.method, []
    longest = max(newton.timescale.horizon or 0 for newton in listed)
    for newton, solution in zip(listed, solutions, strict=True):
        cell: dict[str, Any] = {"weights/feature": solution.weights / pool.units, "objective": solution.objective}
        cell |= {"iterations": solution.evaluations, "status": np.int32(solution.status)}
        cell["log_likelihood"] = np.nan if solution.by_run is None else solution.by_run.sum()
        cell |= {"learned_discount": solution.discount} if method.learn_discount else {}
        if standard_errors is not False and solution.by_run is not None:
            cell |= results.errors(newton, solution, kind)
        if not pool.with_goals:
            policy = results.policies(pool, solution, replace(newton.timescale, discount=solution.discount))
            if policy.ndim == 4:
                policy = np.pad(policy, ((0, 0), (0, longest - policy.shape[1]), (0, 0), (0, 0)))
            cell["policy/context/" + "step/" * (policy.ndim == 4) + "state/action"] = policy
        cells.append(cell)
    fullest = max(cells, key=len)
    stacked = {
        key: np.array([cell[key] if key in cell else np.nan * x for cell in cells]) for key, x in fullest.items()
    }
    coords: dict[str, Any] = (
        dict(batch.coords) | {"feature_2": pool.names} if "clusters" in stacked else dict(batch.coords)
    )
    for name in ("discount", "horizon"):
        if name not in coords and getattr(first.timescale, name) is not None:
            coords[name] = np.array(getattr(first.timescale, name))
    result = results.models(pool).assign(batch.variables(stacked)).assign_coords(coords)
    result["reward"] = xr.dot(result["weights"], result["features"], dim="feature", optimize=True)
    if batch.size == 1 and solutions[0].by_run is not None:
        result = result.assign(results.identification(pool, solutions[0]))
    if "discount_se" in result:
        for side, sign in (("low", -1), ("high", 1)):
            reach = sign * profile.critical(result) * result["discount_se"]
            result[f"discount_{side}"] = (result["learned_discount"] + reach).clip(0, 1)
    record = {"method": method.name, "options": description(method), "estimated_model": False, "goals": pool.with_goals}
    record |= {"features": "model", "prior": None if "prior" in batch.sizes else str(Prior.with_penalty(first.prior))}
    record |= {"errors": "information" if kind == "auto" else kind}
    attrs = batches.dataset("fit", {}, {}, None, record, replace(pool.runtime, precision="float64")).attrs
    return result.assign_attrs(attrs | Agent(1.0, first.timescale.kind).attrs())


def _baselines(pool: Pool, times: Floats) -> tuple[Floats, Floats]:
    """Each run's score under cloning, and under chance. With goals, a goal's own counts refine those of all goals."""
    scores = np.zeros((2, len(times)))
    for world, rows, demos in pool.logged:
        weight, state = demos.weights * times[pool.run[rows]], demos.state_code.astype(np.int64)
        cloned = uniform = 1 / world.moves.offered.sum(1).clip(1)[state]
        for key in (state,) if demos.goal is None else (state, state * len(demos.states) + demos.goal):
            place, choice = pd.factorize(key)[0], pd.factorize(key * len(demos.actions) + demos.action_code)[0]
            cloned = (np.bincount(choice, weight)[choice] + cloned) / (np.bincount(place, weight)[place] + 1)
        scores += [np.bincount(pool.run[rows], demos.weights * np.log(x), len(times)) for x in (cloned, uniform)]
    return scores[0], scores[1]


def cross_validate(batch: Batch, listed: list[Newton], split: Split, whole: list[Newton]) -> xr.Dataset:
    """`whole` holds the same candidates on the log that the final fit sees."""
    pool = listed[0].pool
    members = sparse.csr_array(split.members[:, pool.demos.episode[pool.firsts]])
    training = split.training()[:, pool.demos.episode[pool.firsts]]
    tested = [members[split.fold == fold] for fold in range(split.n_folds)]

    def held_out(newton: Newton, full: Solution) -> tuple[Floats, int]:
        units = sum(rows.shape[0] for rows in tested)
        if not usable(full.status):
            return np.full(units, np.nan), full.status
        folds = [newton.solve(times, full.weights, full.discount) for times in training]
        if not usable(worst := max(fold.status for fold in folds)):
            return np.full(units, np.nan), worst
        return np.concatenate([rows @ fold.by_run for rows, fold in zip(tested, folds, strict=True)]), worst

    with one_blas_thread():
        solutions = _solved(whole)
        by_unit, codes = zip(*map(held_out, listed, solutions), strict=True)
    scores = Scores(np.array(by_unit), np.array(codes, np.int32))
    if not np.isfinite(scores.totals).any():
        failure = Status(scores.codes.max())
        raise InputError(f"no candidate could be fitted on every fold: {failure.label}. {failure.advice}")
    best, plain = scores.best, [_baselines(pool, times) for times in training]
    cloning, uniform = (np.concatenate([rows @ x[at] for rows, x in zip(tested, plain, strict=True)]) for at in (0, 1))
    refit = _dataset(Batch(), [whole[best]], [solutions[best]], None)
    by_candidate = {"score": scores.by_unit.sum(1), "score_se": paired_error(scores.by_unit[best], scores.by_unit)}
    variables = batch.variables(by_candidate | {"status": scores.codes, "plausible": scores.plausible})
    variables |= {f"best_{name}": batch.coords[name][at] for name, at in batch.positions(np.array(best)).items()}
    if "prior" in batch.sizes:
        variables["plausible"] = variables["plausible"].any("prior")
    variables |= {f"best_{name}": refit[name].values for name in ("discount", "horizon") if name in refit.coords}
    variables |= {
        "best_score": scores.totals[best],
        "flat": bool(variables["plausible"].size > 1 and variables["plausible"].all()),
    }
    variables |= checks.verdict(scores.by_unit[best], cloning, uniform)
    # Weights move with the timescale, so their intervals span those of every plausible candidate.
    reach = float(profile.critical(refit))
    spans = [
        (
            solutions[at].weights / whole[at].pool.units,
            results.errors(whole[at], solutions[at], "auto")["weights_se/feature"],
        )
        for at in np.flatnonzero(scores.plausible)
    ]
    variables["weights_low"] = ("feature", np.min([weights - reach * error for weights, error in spans], 0))
    variables["weights_high"] = ("feature", np.max([weights + reach * error for weights, error in spans], 0))
    result = refit.drop_vars(["discount", "horizon"], errors="ignore")
    result = result.rename(status="fit_status", converged="fit_converged").assign(variables).assign_coords(batch.coords)
    record = json.loads(refit.attrs["settings"]) | {"folds": split.n_folds * (whole is listed), "seed": split.seed}
    record |= {"bootstrap": 0, "episodes": Split.dealt(whole[0].pool.demos, split.seed).episodes, "score": LIKELIHOOD}
    return result.assign_attrs(kind="cross-validation", settings=to_json(record))
