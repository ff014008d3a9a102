"""`fit`: one method on one log, over any discounts, horizons and priors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import Problem
from jaxirl.errors import require
from jaxirl.identity import description
from jaxirl.inputs.estimation import seen_pairs
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.maxent_loss import score_bytes
from jaxirl.irl.method import Method, Setting
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs, joined
from jaxirl.runtime.running import run

# Standard errors need a matrix with a row and a column for each weight.
MAX_ERROR_WEIGHTS = 1_024
_MAX_ERROR_BYTES = 4e8


def fit(
    dynamics: Any,
    demos: Any,
    method: Method | str | None = None,
    *,
    features: Any = None,
    discount: Any = None,
    horizon: Any = None,
    prior: Any = None,
    standard_errors: bool | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Learn a reward and a policy from demonstrations.

    Args:
        dynamics: `Dynamics`, an `MDP`, a model file, or None to count transitions from the log.
        demos: `Demonstrations`, a DataFrame or a log file. A list of them, or of dynamics, becomes
            the `environment` dimension, and is matched by label.
        method: `MaxEnt()` by default.
        features: `[S, F]`, `[S, A, F]`, or a table keyed by state. By default the MDP's own, or else
            one weight per state.
        prior: replaces the method's own; a list becomes a dimension.
        standard_errors: by the outer product of scores. By default given for MaxEnt's likelihood with
            at most 1,024 linear weights, where the call holds one fit or few weights.

    >>> import jaxirl as ji
    >>> switch = ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> demos = ji.Demonstrations.from_arrays(state=[0, 1], action=[1, 0])
    >>> fit(switch, demos, ji.LP.paper(), discount=0.9).reward.values.round(4).tolist()
    [-1.0, 1.0]
    """
    chosen, batch = cases.as_method(method), Batch()
    inputs = [dynamics, demos]
    for item in inputs:
        if isinstance(item, list | tuple):
            batch.add_axis("environment", len(item))
    count = batch.sizes.get("environment", 1)
    models, logs = (item if isinstance(item, list | tuple) else [item] * count for item in inputs)
    listed = Problem.listed(models, logs, chosen, features, discount)
    settings = cases.candidates(batch, chosen, discount, horizon, prior)
    return fit_problems(listed, batch, settings, Runtime.of(options), standard_errors)


def fit_problems(
    listed: Sequence[Problem],
    batch: Batch,
    settings: dict[str, Batched],
    runtime: Runtime,
    standard_errors: bool | None,
) -> xr.Dataset:
    """One problem for each environment, which is the batch's slowest axis."""
    first, each = listed[0], batch.size // len(listed)
    method, mdp = first.method, first.mdp
    shapes = {(p.mdp.dynamics.n_states, p.mdp.dynamics.n_actions, p.n_parameters) for p in listed}
    require(len(shapes) == 1, "the environments of a batch need the same numbers of states, actions and features")
    kernel = [cases.fit_kernel(method, problem.mdp, settings) for problem in listed][0]  # noqa: RUF015
    steps = kernel.steps
    with_errors = _gives_errors(first, steps, batch.size, standard_errors)
    keep = cases.without(["log_policy"] if with_errors else ["log_policy", "params", "value"])

    def job(at: int, problem: Problem) -> Job:
        counts = {horizon: cases.count(problem.demos, method, horizon, steps) for horizon in cases.horizons(settings)}
        cells = cases.with_counts(batch, settings, counts)
        return problem.job(each, lambda indices: cells(indices + at * each), kernel, keep)

    jobs = [job(at, problem) for at, problem in enumerate(listed)]
    parts = run(jobs, runtime)
    if with_errors:
        follow_ups = [
            _uncertainty_job(job, part, first.n_parameters, batch.size == 1)
            for job, part in zip(jobs, parts, strict=True)
        ]
        parts = [part | more for part, more in zip(parts, run(follow_ups, runtime), strict=True)]
    outputs = joined(parts)
    fisher, units = outputs.pop("fisher", None), outputs.pop("units", None)

    table = ("step", "state", "action")
    core: dict[str, tuple[str, ...]] = {
        "weights": ("feature",),
        "weights_se": ("feature",),
        "information_gain": ("state",),
    }
    core["policy"] = table[4 - outputs["policy"].ndim :]
    if "reward" in outputs:
        core["reward"] = table[1 : outputs["reward"].ndim]
    variables = batch.variables(outputs, core)
    if fisher is not None:
        variables["unidentified"] = xr.Variable(("direction", "feature"), unidentified(fisher[0], units[0]))
    if len(listed) == 1:
        visits = first.demos.total(first.demos.state_code, mdp.dynamics.n_states)
        variables["decisions"] = xr.Variable("state", visits)
        if first.estimated:
            variables["seen_pairs"] = xr.Variable((), seen_pairs(first.demos, mdp.dynamics))
    coords = batch.coords | batches.scalar_coords(
        discount=settings["discount"], horizon=settings["horizon"] if steps else None
    )
    if "weights" in outputs and getattr(method, "reward", None) is None:
        coords["feature"] = mdp.states if mdp.features is None else mdp.feature_names
    record = {"method": method.name, "options": description(method), "estimated_model": first.estimated}
    return batches.dataset("fit", variables, coords, mdp, record, runtime)


def _gives_errors(problem: Problem, steps: int | None, cells: int, asked: bool | None) -> bool:
    method, weights = problem.method, problem.n_parameters
    possible = isinstance(method, MaxEnt) and method.objective == "likelihood"
    small = weights <= MAX_ERROR_WEIGHTS and score_bytes(problem.mdp.dynamics, weights, steps) <= _MAX_ERROR_BYTES
    require(possible or not asked, "standard errors need MaxEnt with the likelihood as its objective")
    if asked is not None:
        return asked
    return possible and small and getattr(method, "reward", None) is None and (cells == 1 or weights <= 64)


@dataclass(frozen=True)
class _Uncertainty:
    method: MaxEnt
    steps: int | None

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        setting = Setting(cell["discount"], cell["horizon"], cell["prior"])
        dynamics, features = shared
        return self.method.uncertainty(
            dynamics, features, cell["counts"], setting, self.steps, cell["params"], cell["value"]
        )


def _uncertainty_job(fits: Job, outputs: Outputs, weights: int, with_fisher: bool) -> Job:
    """A second program, so that cross-validation and the bootstrap reuse the first."""
    solution = {name: outputs.pop(name) for name in ("params", "value")}
    kernel: Any = fits.kernel

    def cells(indices: Indices) -> Any:
        return fits.cells(indices) | {name: values[indices] for name, values in solution.items()}

    work_bytes = 6 * score_bytes(fits.shared[0], weights, kernel.steps) + 48 * weights**2
    keep = None if with_fisher else cases.without(["fisher", "units"])
    io_bytes = fits.io_bytes + 8 * weights**2
    return Job(
        _Uncertainty(kernel.method, kernel.steps), fits.shared, fits.size, cells, io_bytes, work_bytes, keep=keep
    )


def unidentified(fisher: Any, units: Any) -> Any:
    """A basis of the changes to the weights that leave the logged states' policy as it is.

    Each row has a 1 at a weight where the others have 0, which makes it readable.
    """
    from scipy.linalg import qr

    if not np.isfinite(fisher).all():
        return np.zeros((0, len(units)))
    sizes, directions = np.linalg.eigh(fisher.astype(float))
    floor = min(1e4 * np.finfo(fisher.dtype).eps, 1e-5) * max(sizes[-1], 1.0)
    flat = directions[:, sizes <= floor].T
    if not len(flat):
        return flat
    pivots = np.sort(qr(flat, mode="r", pivoting=True)[1][: len(flat)])
    basis = np.linalg.solve(flat[:, pivots], flat)
    return np.where(np.abs(basis) < 1e-6, 0, basis) / units * units[pivots, None]
