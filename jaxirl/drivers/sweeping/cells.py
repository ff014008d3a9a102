"""A sweep's cells: their demonstrations, and the kernel that scores a fit."""

import threading
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxirl import metrics
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import FitKernel, Settings
from jaxirl.drivers.sweeping.experts import Expert, Task, expert_of
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT, Metric, Outcome
from jaxirl.envs import Walker
from jaxirl.errors import require
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.irl.method import Method
from jaxirl.irl.outputs import by_name, parse
from jaxirl.model.dynamics import Dynamics, alike
from jaxirl.numerics.status import Status, first_status, usable
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.shapes import Cell, Floats

TRAIN_SHARE = 0.8

# Lanes that start on the same cells at once would each draw their data, and solve their experts.
_drawing = threading.RLock()


def demonstrations(
    walker: Walker, seed: int, environment: int, coverage: float, walk: int | None = None
) -> tuple[Demonstrations, Demonstrations, Demonstrations]:
    """All of a cell's demonstrations, then those that train and those that validate. `walk` fixes their length."""
    rng = np.random.default_rng([seed, environment, round(coverage * 1e9)])
    total = round(coverage * len(walker.live))
    training = round(TRAIN_SHARE * total)
    if not walk:
        demos = walker.distinct_states(total, rng)
        first = np.arange(len(demos)) < training
        return demos, demos.subset(first), demos.subset(~first)
    # Drawn apart from the walks, so that every horizon is judged on the same decisions.
    validation = walker.distinct_states(total - training, rng)
    demos = walker.walks(total // walk, walk, rng)
    return demos, demos.subset(demos.episode < training // walk), validation


@jax.jit
def _errors(dynamics: Dynamics, policy: Array, status: Array, truth: dict[str, Array]) -> Outputs:
    policy = metrics.most_likely(dynamics, policy.T)
    nothing_held_out = truth["validating"] & (truth["held_out"].sum() == 0)
    return {
        "error_count": metrics.wrong_states(policy, truth["expert"]),
        "value_loss": metrics.value_loss(dynamics, policy, truth["reward"], truth["value"], TRUE_DISCOUNT),
        "validation_error": metrics.wrong_decisions(policy, truth["held_out"]),
        "status": first_status((nothing_held_out, Status.TOO_LITTLE_DATA), otherwise=status),
    }


@dataclass(frozen=True)
class SweepKernel(FitKernel):
    tables: bool = False  # whether the host wants the reward and the policy

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        (dynamics,) = shared
        fit = by_name(super().__call__((dynamics, cell["features"]), cell))
        truth = {name: cell[name] for name in ("validating", "held_out", "expert", "reward", "value")}
        outputs = _errors(dynamics, fit["policy"], fit["status"], truth)
        outputs["objective"] = fit.get("objective", jnp.array(jnp.nan))
        for name in {"reward", "policy"} & set(fit) if self.tables else ():
            outputs[f"{name}/state/action"] = jnp.broadcast_to(fit[name].T, cell["expert"].shape).T
        return outputs


class Wanted(NamedTuple):
    """Beside the errors."""

    metrics: dict[str, Metric]
    tables: tuple[str, ...]


def sweep_jobs(task: Task, method: Method, wanted: Wanted, batch: Batch, inputs: Settings) -> list[Job]:
    """The jobs whose cells, end to end, are the batch's. Seed and environment are its slowest axes."""
    groups = 1 if task.is_uniform else batch.sizes.get("seed", 1) * batch.sizes["environment"]
    each = batch.size // groups
    return [_job(task, method, wanted, batch, inputs, group * each, each) for group in range(groups)]


def _job(task: Task, method: Method, wanted: Wanted, batch: Batch, inputs: Settings, offset: int, size: int) -> Job:
    corner = int(batch.take(inputs, np.array([offset]))["environment"][0])
    mdps = task.mdps[: batch.sizes["environment"]] or [task.first]
    mdps = mdps if task.is_uniform else [mdps[corner % len(mdps)]]
    first = mdps[0]
    require(first.reward is not None and first.reward.ndim < 3, f"task {task.name} needs a stationary true reward")
    cases.require_one_model(inputs)
    fit, *_ = [cases.fit_kernel(method, mdp, inputs) for mdp in {mdp.dynamics: mdp for mdp in mdps}.values()]
    features, steps = cases.kernel_features(first, method), fit.timescale.steps
    cells = _Cells(task, method, wanted, batch, inputs, offset, fit.timescale)
    prepared = alike([method.prepare(mdp.dynamics, *fit.sizes(mdp.dynamics, features)) for mdp in mdps])
    dynamics = max(prepared, key=lambda each: each.layout.entries)
    tables = 3 + (steps or 1) + 2 * any(wanted)
    io_bytes = 8 * tables * dynamics.n_states * dynamics.n_actions + (0 if features is None else features.nbytes)
    work_bytes = method.cell_bytes(dynamics, *fit.sizes(dynamics, features))

    def cost(indices: Indices) -> Floats:
        taken = batch.take(inputs, indices + offset)
        return taken.get("horizon", 0) + taken["discount"] + taken["coverage"] / 100

    def environment(indices: Indices) -> Indices:
        return batch.positions(indices + offset)["environment"] % len(mdps)

    kernel, keep = (
        SweepKernel(fit.method, fit.timescale, fit.state_weights, any(wanted)),
        cells.measured if any(wanted) else None,
    )
    shared = [(each,) for each in prepared]
    return Job(kernel, shared, size, cells, io_bytes, work_bytes, cost, keep=keep, environment=environment)


@dataclass(frozen=True, eq=False)
class _Cells:
    """Builds cells on demand from their coordinates, so memory does not grow with the sweep."""

    task: Task
    method: Method
    wanted: Wanted
    batch: Batch
    inputs: Settings
    offset: int
    timescale: Timescale
    recent: dict[tuple[Any, ...], Cell] = field(default_factory=dict)  # neighbouring chunks mostly fit the same data

    def _places(self, indices: Indices) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
        taken = self.batch.take(self.inputs, indices + self.offset)
        axes = (taken[name].tolist() for name in ("seed", "environment", "coverage"))
        return taken, list(zip(*axes, cases.horizons_of(taken), strict=True))

    def _drawn(self, seed: int, environment: int, coverage: float, horizon: int | None) -> tuple[Expert, Any]:
        expert = expert_of(self.task, seed, environment, self.batch.sizes["environment"], self.method.on_walks)
        return expert, demonstrations(
            expert.walker, seed, environment, coverage, horizon if self.method.on_walks else None
        )

    def __call__(self, indices: Indices) -> Any:
        taken, places = self._places(indices)
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        with _drawing:
            data = {place: self.recent.get(place) or self._data(*place) for place in numbers}
            self.recent.clear()
            self.recent.update(data)
        at = np.array([numbers[place] for place in places])
        cells = jax.tree.map(lambda *leaves: np.array(leaves), *data.values())
        counts = cells.pop("counts")[at, taken["validating"].astype(int)]
        cells = jax.tree.map(lambda table: table[at], cells) | {"counts": counts}
        return cells | {name: taken[name] for name in ("discount", "horizon", "prior", "validating") if name in taken}

    def _data(self, seed: int, environment: int, coverage: float, horizon: int | None) -> dict[str, Any]:
        (walker, policy, value, reward), (*fitted, validation) = self._drawn(seed, environment, coverage, horizon)
        return {
            "counts": np.stack(
                [cases.count(demos, self.method, replace(self.timescale, horizon=horizon)) for demos in fitted]
            ),
            "held_out": np.bincount(validation.pair, minlength=policy.size).reshape(policy.shape).astype(np.int32),
            "features": cases.kernel_features(walker.mdp, self.method),
            "expert": policy > 0,
            "reward": reward,
            "value": value,
        }

    def measured(self, outputs: Outputs, indices: Indices) -> Outputs:
        """Add the metrics of the fits to all the data, and drop the tables that were needed only for those."""
        (taken, places), fits = self._places(indices), by_name(outputs)
        measures = {name: np.full(len(indices), np.nan) for name in self.wanted.metrics}
        for at in np.flatnonzero(usable(fits["status"]) & ~taken["validating"]) if measures else ():
            expert, (demos, *_) = self._drawn(*places[at])
            truth = expert.walker.mdp, demos, expert.policy.T, np.broadcast_to(expert.reward, expert.policy.shape).T
            fit = fits["reward"][at] if "reward" in fits else None, fits["policy"][at]
            outcome = Outcome(*truth, *fit, float(taken["discount"][at]), places[at][3])
            for name, metric in self.wanted.metrics.items():
                value = metric(outcome)
                require(np.ndim(value) == 0 and value is not None, f"the metric {name} must return one number")
                measures[name][at] = value
        return {
            key: x for key, x in outputs.items() if "/" not in key or parse(key)[0] in self.wanted.tables
        } | measures
