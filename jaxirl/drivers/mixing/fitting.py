"""`fit` and `cross_validate` for several agents."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases, checks
from jaxirl.drivers.fitting.cases import Case
from jaxirl.drivers.fitting.held_out import LIKELIHOOD, Scores, paired_error
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.drivers.mixing import results
from jaxirl.drivers.mixing.runs import Runs
from jaxirl.errors import InputError, require
from jaxirl.files.results import to_json
from jaxirl.irl.types import Mixture, Switching
from jaxirl.numerics.status import Status
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import Cell, Floats, Numbers

_FIRST_DISCOUNT = 0.7


def _prepared(case: Case, discount: Numbers, horizon: Numbers, prior: Any, runtime: Runtime) -> tuple[Runs, Batch]:
    """With neither a discount nor a horizon, the discount is learned."""
    method: Any = case.method
    unknown, batch = discount is None and horizon is None, Batch()
    choices = np.unique(method.choices)
    batch.add_axis(method.axis, len(choices), choices)
    settings = cases.candidates(batch, method, _FIRST_DISCOUNT if unknown else discount, horizon, prior)
    settings["choice"] = Batched((method.axis,), choices)
    runs = Runs(case, method, settings, unknown or method.own_discounts, runtime)
    if isinstance(method, Mixture):
        chained = isinstance(method, Switching)
        what, units = (
            "subjects" if case.demos.subject is not None else "episodes",
            max(runs.units.copies.sum(), len(runs.units.copies)),
        )
        what, units = ("decisions", len(case.demos)) if chained else (what, units)
        require(choices.max() <= units, f"{choices.max()} types need as many {what}, and the log has {units:g}")
    return runs, batch


def _cell(runs: Runs, batch: Batch, at: int, times: Floats) -> Cell:
    return runs.cell({name: x[0] for name, x in batch.take(runs.settings, np.array([at])).items()}, times)


def fit(
    case: Case, discount: Numbers, horizon: Numbers, prior: Any, standard_errors: Any, runtime: Runtime
) -> xr.Dataset:
    runs, batch = _prepared(case, discount, horizon, prior, runtime)
    several = " and ".join(name for name, size in batch.sizes.items() if size > 1)
    require(not several, f"fit takes one value of {several} here; cross_validate chooses among several")
    require(not isinstance(standard_errors, str), f"{case.method.name} has one kind of standard error")
    (cell,) = runs.best([_cell(runs, batch, 0, runs.units.copies)])
    return results.dataset(runs, cell, standard_errors is not False)


def cross_validate(
    case: Case,
    tested: Case | None,
    discount: Numbers,
    horizon: Numbers,
    prior: Any,
    folds: int | None,
    seed: int,
    runtime: Runtime,
) -> xr.Dataset:
    whole, batch = runs, _ = _prepared(case, discount, horizon, prior, runtime)
    if tested:
        runs = replace(whole, case=replace(case, demos=case.demos.followed_by(tested.demos)))
        shared = len(runs.units.copies) < len(whole.units.copies) + len(np.unique(tested.demos.subject))
        require(
            runs.units.of_row is not runs.case.demos.subject or not shared, "the held-out log needs subjects of its own"
        )
    demos, units = runs.case.demos, runs.units
    held = (tested or case).demos
    held = (
        replace(held, cluster=held.subject) if units.of_row is demos.subject else held
    )  # a type is tested on new subjects
    split = Split.dealt(held, seed).after_training(case.demos.n_episodes) if tested else Split.of(held, folds, seed)
    # Each unit stands at its first episode.
    present, first = np.unique(units.of_row[demos.step == 0], return_index=True)
    episode = np.zeros(len(units.copies), int)
    episode[present] = first
    cells = [
        _cell(runs, batch, at, times[episode] * units.copies) for at in range(batch.size) for times in split.training()
    ]
    outputs = runs.run(runs.best(cells), ("by_unit", "status"))
    by_episode = np.zeros((len(cells), demos.n_episodes))
    by_episode[:, first] = (outputs["by_unit"] * units.copies)[:, present]
    by_unit = [split.tested(each) for each in by_episode.reshape(batch.size, split.n_folds, -1)]
    scores = Scores(np.array(by_unit), outputs["status"].reshape(batch.size, -1).max(1))
    if not np.isfinite(scores.totals).any():
        failure = Status(scores.codes.max())
        raise InputError(f"no candidate could be fitted on every fold: {failure.label}. {failure.advice}")
    rows = np.where(scores.plausible, scores.totals, -np.inf).reshape(batch.sizes[runs.method.axis], -1)
    simplest = int(np.isfinite(rows).any(1).argmax())
    best = simplest * rows.shape[1] + int(rows[simplest].argmax())

    refit = results.dataset(whole, whole.best([_cell(whole, batch, best, whole.units.copies)])[0], True)
    by_candidate = {
        "score": scores.by_unit.sum(1),
        "score_se": paired_error(scores.by_unit[scores.best], scores.by_unit),
    }
    variables = batch.variables(by_candidate | {"status": scores.codes, "plausible": scores.plausible})
    variables |= {f"best_{name}": batch.coords[name][at] for name, at in batch.positions(np.array(best)).items()}
    variables |= {f"best_{name}": refit[name].values for name in ("discount", "horizon") if name in refit.coords}
    if runs.learn_discount:
        variables["best_discount"] = np.average(refit["learned_discount"], weights=refit.get("share"))
    variables |= {"best_score": scores.totals[best], "flat": bool(scores.plausible.size > 1 and scores.plausible.all())}
    variables |= checks.against_counts(scores.by_unit[best], demos, case.mdp.dynamics.allowed, split)
    result = refit.drop_vars(["discount", "horizon", "spread"], errors="ignore")
    result = result.rename(status="fit_status", converged="fit_converged").assign(variables).assign_coords(batch.coords)
    record = json.loads(refit.attrs["settings"]) | {"folds": 0 if tested else split.n_folds, "seed": seed}
    record |= {"bootstrap": 0, "episodes": Split.dealt(case.demos, seed).episodes, "score": LIKELIHOOD}
    return result.assign_attrs(kind="cross-validation", settings=to_json(record))
