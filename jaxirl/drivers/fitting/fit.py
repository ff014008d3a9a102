"""`fit`: one method on one log, over any discounts, horizons and priors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases, covariance, profile, reuse
from jaxirl.drivers.fitting.cases import Case, FitKernel, Settings
from jaxirl.drivers.fitting.covariance import Sample
from jaxirl.drivers.gathering import as_demonstrations
from jaxirl.drivers.mixing import fitting as mixed
from jaxirl.drivers.pooling import fitting as pooled
from jaxirl.drivers.pooling.pool import Pool, is_pooled, models_of
from jaxirl.drivers.remembering import history_variables
from jaxirl.errors import finite_array, require, require_choice
from jaxirl.files.agents import Agent
from jaxirl.identity import description
from jaxirl.inputs import labels
from jaxirl.inputs.arrays import Arranged
from jaxirl.inputs.estimation import seen_pairs
from jaxirl.inputs.occupancy import Occupancy
from jaxirl.inputs.tables import Names, is_table
from jaxirl.irl.method import Method
from jaxirl.irl.outputs import by_name, extra_outputs
from jaxirl.irl.types import Several
from jaxirl.planning.timescale import LOOKAHEAD
from jaxirl.runtime.jobs import Indices, Keep, Outputs, joined
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import ByFeature, Cell, Numbers

# Standard errors need a matrix with a row and a column for each weight.
MAX_ERROR_WEIGHTS = 1_024
_MAX_ERROR_BYTES = 2.5e9
_MAX_COVARIANCES = 10**7  # numbers in a result


def fit(
    dynamics: Any,
    demos: Any,
    method: Method | str | None = None,
    *,
    features: ByFeature = None,
    discount: Numbers = None,
    horizon: Numbers = None,
    prior: Any = cases.OWN,
    initial: Any = None,
    standard_errors: bool | str | None = None,
    cluster: Names = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Learn a reward and a policy from demonstrations.

    Args:
        dynamics: `Dynamics`, an `MDP`, a model file, or None to count transitions from the log. A dict of them, by
            the log's contexts, shares one set of weights. So do a log's goals, and their discount is by default 1.
        demos: `Demonstrations`, a DataFrame, a log file or an `Occupancy`. A list of them, or of dynamics,
            becomes the `environment` dimension, and is matched by label.
        method: `MaxEnt()` by default.
        features: `[S, F]`, `[S, A, F]`, or a table keyed by state. By default the MDP's own, or else
            one weight per state.
        prior: replaces the method's own. None is no prior, and a list becomes a dimension.
        initial: the weights to start from, as an array or by feature, or an earlier fit.
        standard_errors: by default given for MaxEnt's likelihood with at most 1,024 linear weights, where the call
            holds one fit or few weights. They are the larger of "clustered" and "scores" (the outer product) in every
            direction; name one of those, or "information", for that kind alone.
        cluster: the column of a log's table by which errors are clustered, in place of the episode.

    >>> import jaxirl as ji
    >>> switch = ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> demos = ji.Demonstrations.from_arrays(state=[0, 1], action=[1, 0])
    >>> fit(switch, demos, ji.LP.paper(), discount=0.9).reward.values.round(4).tolist()
    [-1.0, 1.0]
    """
    chosen, batch = cases.as_method(method), Batch()
    if is_table(demos) or isinstance(chosen, Several):
        demos, cluster = as_demonstrations(demos, cluster, getattr(chosen, "by", None)), None
    if is_pooled(dynamics, demos):
        demos = as_demonstrations(demos, cluster)
        require(
            demos.goal is not None or discount is not None or horizon is not None, "give a discount, a horizon, or both"
        )
        pool = Pool(models_of(dynamics, features, demos), demos, Runtime.of(options))
        start = None if initial is None else _initial(Batch(), pool.names, len(pool.names), initial)
        require(start is None or not start.dims, "goals and contexts take one set of initial weights")
        return pooled.fit(
            pool,
            *pooled.candidates(pool, chosen, discount, horizon, prior),
            None if start is None else start.values,
            standard_errors,
        )
    if isinstance(chosen, Several):
        require(initial is None, f"{chosen.name} starts from restarts of its own")
        (case,) = Case.listed([dynamics], [demos], chosen, features, discount)
        return mixed.fit(case, discount, horizon, prior, standard_errors, Runtime.of(options))
    inputs = [dynamics, demos]
    for item in inputs:
        if isinstance(item, list | tuple):
            batch.add_axis("environment", len(item))
    count = batch.sizes.get("environment", 1)
    models, logs = (item if isinstance(item, list | tuple) else [item] * count for item in inputs)
    logs = [as_demonstrations(log, cluster) for log in logs] if cluster else logs
    listed = Case.listed(models, logs, chosen, features, discount)
    settings = cases.candidates(batch, chosen, discount, horizon, prior)
    if initial is not None:
        require(chosen.uses_features, f"{chosen.name} has no weights to start from")
        names = _weight_names(listed[0]) if listed[0].method.linear else None
        settings["initial"] = _initial(batch, names, listed[0].n_weights, initial)
    return fit_cases(listed, batch, settings, Runtime.of(options), standard_errors)


def _weight_names(case: Case) -> Any:
    return case.mdp.states if case.mdp.features is None else case.mdp.feature_names


def _initial(batch: Batch, names: Any, count: int, initial: Any) -> Batched:
    initial = initial["weights"] if isinstance(initial, xr.Dataset) else initial
    if isinstance(initial, dict | pd.Series):
        initial = pd.Series(initial).rename_axis("feature").to_xarray()
    axes = {}
    if isinstance(initial, xr.DataArray):
        require("feature" in initial.dims, "initial needs a dimension called feature")
        if names is not None and "feature" in initial.indexes:
            places = labels.locate(names, labels.as_labels(initial.indexes["feature"]))
            require(places.min() >= 0, f"initial has no weight for {names[places.argmin()].item()!r}")
            initial = initial.isel(feature=places)
        initial = initial.transpose(..., "feature")
        axes = {str(dim): initial.indexes.get(dim) for dim in initial.dims[:-1]}
    batched = batch.add(Arranged(finite_array("initial", initial), axes))
    require(batched.cell_shape == (count,), f"initial must hold {count} weights")
    return batched


def _cells(listed: Sequence[Case], kernel: FitKernel, batch: Batch, settings: Settings) -> Any:
    method, timescales = listed[0].method, cases.by_horizon(kernel, settings)
    measures = [isinstance(case.demos, Occupancy) for case in listed]
    if not any(measures):
        counts = [{at: cases.count(case.demos, method, t) for at, t in timescales.items()} for case in listed]
        return cases.with_counts(batch, settings, counts)
    require(all(measures), "give logs or occupancy measures, not some of each")
    require(method.takes_occupancy, f"{method.name} needs a log, not an occupancy measure")
    require(kernel.timescale.kind != LOOKAHEAD, "an occupancy measure over a horizon needs deadline=True")
    visits, starts = zip(*(case.demos.on(case.mdp) for case in listed), strict=True)
    for at, indices in enumerate(np.split(np.arange(batch.size), len(listed))):
        if not listed[at].mdp.dynamics.can_end:
            _check_total(visits[at].sum() / starts[at].sum(), batch.take(settings, indices))
    start = Batched(("environment",), np.array(starts)) if len(listed) > 1 else Batched((), starts[0])
    counts = [dict.fromkeys(timescales, table.T[None]) for table in visits]
    cells = cases.with_counts(batch, settings | {"start": start}, counts)
    if kernel.timescale.steps or not all(case.demos.by_action(case.mdp) for case in listed):
        return cells
    # Sampled visits break the flow equations, so no reward matches them. They do hold for the start that they imply.
    totals = np.array([table.sum(1) for table in visits])
    inflows = np.array(
        [table.ravel() @ case.mdp.dynamics.to_sparse() for case, table in zip(listed, visits, strict=True)]
    )
    each = batch.size // len(listed)

    def balanced(indices: Indices) -> Any:
        taken = cells(indices)
        return taken | {"start": totals[indices // each] - taken["discount"][:, None] * inflows[indices // each]}

    return balanced


def _check_total(total: float, cells: dict[str, Any]) -> None:
    """No reward matches visits of another total: a constant would run off to infinity."""
    discount, horizon = cells["discount"], cells.get("horizon", np.inf)
    expected = np.where(discount == 1, horizon, (1 - discount**horizon) / np.where(discount == 1, 1, 1 - discount))
    wrong = ~np.isclose(expected, total, rtol=1e-4)
    require(
        not wrong.any(),
        f"the visits sum to {total:.6g}, and an episode at this timescale has {expected[wrong.argmax()]:.6g}."
        " A horizon of H covers H states; if yours also count the state after the last decision, give H + 1",
    )


def fit_cases(
    listed: Sequence[Case], batch: Batch, settings: Settings, runtime: Runtime, standard_errors: bool | str | None
) -> xr.Dataset:
    """One case for each environment, which is the batch's slowest axis."""
    first = listed[0]
    method, mdp = first.method, first.mdp
    cases.require_one_model(settings)
    kernel, *_ = [cases.fit_kernel(method, each, settings) for each in dict.fromkeys(case.mdp for case in listed)]
    error_bytes = _error_bytes(first, kernel, batch.size, standard_errors)
    keep = cases.keeping(lambda name: name != "log_policy" and (error_bytes or name[0] != "_"))
    cells = _cells(listed, kernel, batch, settings)
    (outputs,) = run([cases.fit_job(listed, batch.size, cells, kernel, keep)], runtime)
    if error_bytes:
        kind = standard_errors if isinstance(standard_errors, str) else "auto"
        require_choice("kind of standard_errors", kind, covariance.KINDS)
        extras = _pop_hidden(outputs)

        def with_extras(indices: Indices) -> Any:
            return cells(indices) | {"extras": {name: values[indices] for name, values in extras.items()}}

        # A second program, so that cross-validation and the bootstrap reuse the first.
        second = _Uncertainty(kernel.method, kernel.timescale, kernel.state_weights, first.estimated)
        job = cases.fit_job(listed, batch.size, with_extras, second, _errors(listed, kernel, batch, settings, kind))
        outputs |= run([replace(job, io_bytes=job.io_bytes + error_bytes // 6, work_bytes=error_bytes)], runtime)[0]
    hidden = _pop_hidden(outputs)
    variables = batch.variables(outputs)
    if "discount_se" in variables and "discount_low" not in variables:
        reach = profile.critical(xr.Dataset({"clusters": variables["clusters"]})).variable * variables["discount_se"]
        for side, sign in (("low", -1), ("high", 1)):
            variables[f"discount_{side}"] = (variables["learned_discount"] + sign * reach).clip(0, 1)
    if "_fisher" in hidden:
        directions = covariance.unidentified(hidden["_fisher"][0], hidden["_units"][0])
        variables["unidentified"] = xr.Variable(("direction", "feature"), directions)
    if len(listed) == 1 and not isinstance(first.demos, Occupancy):
        variables["decisions"] = xr.Variable("state", first.demos.total(first.demos.state_code, mdp.dynamics.n_states))
        if first.estimated:
            variables["seen_pairs"] = xr.Variable((), seen_pairs(first.demos, mdp.dynamics))
    variables |= history_variables(mdp.history)
    coords = batch.coords | batches.scalar_coords(settings)
    if method.linear and any("feature" in variable.dims for variable in variables.values()):
        coords["feature"] = _weight_names(first)
        coords |= {"feature_2": coords["feature"]} if "covariance" in variables else {}
    if "reward" in variables and (mdp.dynamics.ended is not None or mdp.dynamics.permitted is not None):
        variables["reward_known"] = _reward_known(listed, variables["reward"].dims[-1] == "action")
    record = {"method": method.name, "options": description(method), "estimated_model": first.estimated}
    record |= {"features": cases.source_of_features(first), "prior": cases.prior_name(settings)}
    record |= {"errors": kind} if error_bytes else {}
    result = batches.dataset("fit", variables, coords, mdp, record, runtime)
    agent = Agent(method.temperature, kernel.timescale.kind, method.extra_backups)
    if agent.temperature is None and "reward" in result:
        agent = reuse.shown_agent(result, [case.mdp for case in listed], agent)
    result.attrs |= agent.attrs()
    return result


def _errors(listed: Sequence[Case], kernel: FitKernel, batch: Batch, settings: Settings, kind: str) -> Keep:
    """Turns a method's sensitivity into standard errors. Anything else that it returns is kept as it is."""
    samples = {
        (at, horizon): Sample.of(case.demos, cases.entries(case.demos, case.method, timescale)[0], case.estimated)
        for at, case in enumerate(listed)
        for horizon, timescale in cases.by_horizon(kernel, settings).items()
    }
    size, cells_each = batch.size, batch.size // len(listed)
    few = size * listed[0].n_weights ** 2 <= _MAX_COVARIANCES
    wanted = cases.keeping(lambda name: (size == 1 or name[0] != "_") and (few or name != "covariance"))

    def keep(outputs: Outputs, indices: Indices) -> Outputs:
        if "_scores" not in by_name(outputs):
            return wanted(outputs, indices)
        owners = list(
            zip((indices // cells_each).tolist(), cases.horizons_of(batch.take(settings, indices)), strict=True)
        )
        parts, hidden, first = [], _pop_hidden(outputs), 0
        for owner, run_of_cells in groupby(owners):
            last = first + len(list(run_of_cells))
            parts.append(covariance.errors(samples[owner], kind, {name: x[first:last] for name, x in hidden.items()}))
            first = last
        return wanted(joined(parts) | outputs, indices)

    return keep


def _reward_known(listed: Sequence[Case], by_action: bool) -> xr.Variable:
    """Where no action could be taken, a fit's reward is a placeholder, unless features gave it."""

    def known(case: Case) -> Any:
        dynamics = case.mdp.dynamics
        described = by_action and case.features is not None and case.features.ndim == 3 and case.features.any(0).T
        return (dynamics.allowed | described) & ~dynamics.terminal[:, None]

    everywhere = np.all([known(case) for case in listed], 0)
    return xr.Variable(("state", "action"), everywhere) if by_action else xr.Variable("state", everywhere.any(1))


def _pop_hidden(outputs: Outputs) -> Outputs:
    return by_name({key: outputs.pop(key) for key in list(outputs) if key[0] == "_"})


def _error_bytes(case: Case, kernel: FitKernel, cells: int, asked: bool | str | None) -> int:
    """The memory for one cell's standard errors, or 0 if they are not to be computed."""
    n_weights, steps = kernel.sizes(case.mdp.dynamics, case.features)
    needed = case.method.error_bytes(case.mdp.dynamics, n_weights, steps)
    needed = 0 if needed is None or isinstance(case.demos, Occupancy) else needed
    require(needed or not asked, "standard errors need a log, and a method that has them, such as MaxEnt's likelihood")
    cheap = needed <= _MAX_ERROR_BYTES and n_weights <= (MAX_ERROR_WEIGHTS if cells == 1 else 64)
    return needed * (cheap and case.method.linear if asked is None else bool(asked))


@dataclass(frozen=True)
class _Uncertainty(FitKernel):
    estimated: bool

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        method, problem = self.method.value, replace(self.problem(shared, cell), estimated=self.estimated)
        return extra_outputs(method, problem, method.uncertainty(problem, cell["extras"]))
