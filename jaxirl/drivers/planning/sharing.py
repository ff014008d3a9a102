"""Let the cells of a planning call that share their dynamics share the work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxirl.drivers.batches import Batch, Batched
from jaxirl.irl.outputs import parse
from jaxirl.model.columns import Columns
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Dense
from jaxirl.numerics.status import Status
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.jobs import Job, Kernel, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Cell

COLUMNS = 24  # three vectors of eight: narrower rows do not vectorise
_FEWEST_CELLS = 12
_CACHED_BYTES = 1 << 23
_MOST_BYTES = 1 << 26
_TINY_STATES = 32
_MANY_LOOKUPS = 32  # for one state


@dataclass(frozen=True)
class InColumns:
    """A planning kernel for `width` cells at once. The last of the shared inputs holds those that they all have."""

    kernel: Kernel
    width: int = COLUMNS

    def __call__(self, shared: Any, cells: Cell) -> Outputs:
        dynamics, *settings, common = shared
        columns = lax.optimization_barrier({name: jnp.moveaxis(x, 0, -1) for name, x in cells.items()})
        columns |= {name: x[..., None] for name, x in common.items()}
        if "reward" in columns and columns["reward"].ndim == 2:
            columns["reward"] = columns["reward"][None]

        def stacked(output: Array) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(output, (*output.shape[:-1], self.width)), -1, 0)

        outputs = lax.optimization_barrier(self.kernel((Columns.of(dynamics), *settings), columns))
        return {name: stacked(output) for name, output in outputs.items()}


def _pays(dynamics: Dynamics, timescale: Timescale, given_policy: bool) -> bool:
    """As measured. With few successors, one cell's sweeps of a single policy beat any backup."""
    layout = dynamics.layout
    table_bytes = 8 * COLUMNS * dynamics.n_actions * dynamics.n_states * (timescale.steps or 1)
    if timescale.undiscounted or dynamics.n_steps or table_bytes > _MOST_BYTES:
        return False
    if timescale.steps:
        return layout.kind is Dense or table_bytes <= _CACHED_BYTES or layout.lookups >= _MANY_LOOKUPS
    return (
        given_policy or (layout.kind is Dense and dynamics.n_states > _TINY_STATES) or layout.lookups >= _MANY_LOOKUPS
    )


def together(job: Job, batch: Batch, inputs: dict[str, Batched], timescale: Timescale) -> Job | None:
    """The job with cells as columns, where that is the faster."""
    dynamics = job.shared[0][0]
    if batch.size < _FEWEST_CELLS:
        return None
    if not all(
        _pays(each, timescale, "policy" in inputs) for each in {each[0].layout: each[0] for each in job.shared}.values()
    ):
        return None
    tables = ["policy"] if timescale.steps else [name for name, item in inputs.items() if item.cell_shape]
    # A run of cells shares its dynamics and any policy; and, if it is still long then, a linear system's other tables.
    slow = {"environment"} if any(each[0] is not dynamics for each in job.shared) else set()
    common: list[str] = []
    for names in (["policy"], tables) if "policy" in inputs else ():
        wider = slow.union(*(inputs[name].dims for name in names))
        if _run_length(batch, wider) >= _FEWEST_CELLS:
            slow, common = wider, names
    if ("policy" in inputs and not common) or (length := _run_length(batch, slow)) < _FEWEST_CELLS:
        return None
    firsts = np.arange(0, batch.size, length)
    at = batch.positions(firsts)
    shared = [
        (
            *job.shared[owner],
            {name: inputs[name].values[tuple(at[dim][number] for dim in inputs[name].dims)] for name in common},
        )
        for number, owner in enumerate(job.owners(firsts).tolist())
    ]
    cells = partial(batch.take, {name: item for name, item in inputs.items() if name not in common})
    return replace(job, kernel=InColumns(job.kernel), shared=shared, cells=cells, columns=COLUMNS)


def run_to_the_end(job: Job, runtime: Runtime) -> Outputs:
    """The cells that their columns left unfinished run again, one by one."""
    (outputs,) = run([job], runtime)
    if job.together and len(left := np.flatnonzero(outputs["status"] == Status.NOT_RUN)):
        rest = replace(job, size=len(left), cost=None, together=None, environment=job.owners(left).take)
        for name, values in run([replace(rest, cells=lambda at: job.cells(left[at]))], runtime)[0].items():
            outputs[name][left] = values
    return outputs


def _run_length(batch: Batch, slow: set[str]) -> int:
    """How many cells in a row agree in these dimensions."""
    sizes = list(batch.sizes.values())
    return math.prod(sizes[max((at + 1 for at, dim in enumerate(batch.sizes) if dim in slow), default=0) :])


def all_horizons(
    compute: Callable[[Batch, dict[str, Batched]], Outputs], batch: Batch, inputs: dict[str, Batched]
) -> Outputs | None:
    """Where nothing changes by step, a backward pass to the longest horizon ends with that of every shorter one."""
    users = [name for name, item in inputs.items() if "horizon" in item.dims]
    if users != ["horizon"] or inputs["horizon"].dims != ("horizon",):
        return None
    horizons = inputs["horizon"].values
    longest = compute(Batch(batch.sizes | {"horizon": 1}), inputs | {"horizon": Batched((), horizons.max())})
    if longest["status"].any():  # a shorter horizon may not have overflowed
        return None
    after = _run_length(batch, {"horizon"})
    outputs = {}
    for key, values in longest.items():
        values = values.reshape(-1, after, *values.shape[1:])
        spread = np.zeros((len(values), len(horizons), *values.shape[1:]), values.dtype)
        for at, horizon in enumerate(horizons.tolist()):
            if "step" in parse(key)[1]:
                spread[:, at, :, :horizon] = values[:, :, -horizon:]
            else:
                spread[:, at] = horizon if key == "iterations" else values
        outputs[key] = spread.reshape(-1, *spread.shape[3:])
    return outputs
