"""Named batch axes: from labelled inputs to flat cells, and from stacked outputs back to a Dataset."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxirl.errors import InputError, finite_array, require
from jaxirl.files.results import provenance
from jaxirl.inputs.arrays import Arranged
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.outputs import parse
from jaxirl.numerics import status
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.jobs import Indices, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import ByPair, HostArray, Numbers, flip

MAX_HORIZON = 1_000_000
MAX_CELLS = 10**9
_KEPT_LABEL_BYTES = 1 << 18


@dataclass(frozen=True)
class Batched:
    """An input whose leading axes are the batch dimensions `dims`."""

    dims: tuple[str, ...]
    values: HostArray

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.dims) :]


@dataclass
class Batch:
    """The product of the inputs' batch dimensions. Dimensions of one name are paired, not crossed."""

    sizes: dict[str, int] = field(default_factory=dict)
    coords: dict[str, HostArray] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def add_axis(self, name: str, size: int, labels: Any = None) -> None:
        require(size, f"the {name} dimension is empty")
        known = self.sizes.setdefault(name, size)
        require(known == size, f"the {name} dimension has {known} entries in one input and {size} in another")
        if labels is not None:
            same = np.array_equal(self.coords.setdefault(name, np.asarray(labels)), labels)
            require(same, f"the {name} dimension has different labels in two inputs")
        require(self.size <= MAX_CELLS, f"the batch has {self.size:,} cells; the limit is {MAX_CELLS:,}")

    def add(self, table: Arranged) -> Batched:
        for (dim, labels), size in zip(table.batch.items(), table.values.shape, strict=False):
            self.add_axis(dim, size, labels)
        return Batched(tuple(table.batch), table.values)

    def axis(self, name: str, value: Any) -> Batched:
        """A number, or a list of numbers that becomes the dimension `name`."""
        batch = {str(dim): value.indexes.get(dim) for dim in value.dims} if isinstance(value, xr.DataArray) else {}
        batched = self.add(Arranged(finite_array(name, value), batch))
        if batched.values.ndim == len(batched.dims):
            return batched
        require(batched.values.ndim == 1, f"{name} must be a number or a flat list")
        labels = batched.values.astype(np.int64) if name in ("horizon", "seed") else batched.values
        self.add_axis(name, len(labels), labels)
        return Batched((name,), batched.values)

    def positions(self, indices: Indices) -> dict[str, Indices]:
        return (
            dict(zip(self.sizes, np.unravel_index(indices, tuple(self.sizes.values())), strict=True))
            if self.sizes
            else {}
        )

    def take(self, inputs: Mapping[str, Batched], indices: Indices) -> dict[str, HostArray]:
        """The inputs of some cells, stacked."""
        at = self.positions(indices)
        return {
            name: item.values[tuple(at[dim] for dim in item.dims)]
            if item.dims
            else np.broadcast_to(item.values, (len(indices), *item.values.shape))
            for name, item in inputs.items()
        }

    def variables(self, outputs: Outputs) -> dict[str, Any]:
        """Dataset variables from stacked outputs, with `status` spelled out and `converged` beside it."""
        dims, shape = tuple(self.sizes), tuple(self.sizes.values())
        variables: dict[str, Any] = {}
        for key, values in outputs.items():
            (name, core), values = parse(key), values.reshape(shape + values.shape[1:])
            if core[-2:] == ("action", "state"):
                core, values = (*core[:-2], "state", "action"), flip(values)
            if name == "status":
                variables["converged"] = xr.Variable(dims, np.asarray(status.usable(values)), fastpath=True)
                variables[name] = xr.Variable(dims, status.labels(values), fastpath=True)  # or pandas inspects each
            else:
                variables[name] = xr.Variable(dims + core, values, fastpath=True)
        return variables


def timescales(batch: Batch, discount: Numbers, horizon: Numbers) -> dict[str, Batched]:
    """The discount, which is 1 where only a horizon is given, and any horizon."""
    require(discount is not None or horizon is not None, "give a discount, a horizon, or both")
    discounts = batch.axis("discount", 1.0 if discount is None else discount)
    outside = discounts.values[(discounts.values < 0) | (discounts.values > 1)]
    if len(outside):
        raise InputError(f"a discount must lie between 0 and 1, not {outside[0]:g}")
    if horizon is None:
        return {"discount": discounts}
    horizons = batch.axis("horizon", horizon)
    wrong = horizons.values[(horizons.values < 1) | (horizons.values > MAX_HORIZON) | (horizons.values % 1 != 0)]
    if len(wrong):
        raise InputError(f"a horizon must be a whole number from 1 to {MAX_HORIZON:,}, not {wrong[0]:.10g}")
    return {"discount": discounts, "horizon": Batched(horizons.dims, horizons.values.astype(np.int32))}


def static_timescale(settings: Mapping[str, Batched], kind: str) -> Timescale:
    """What the cells share, where `kind` says what a horizon means."""
    if "horizon" in settings:
        return Timescale(kind=kind, steps=int(settings["horizon"].values.max()))
    return Timescale(undiscounted=bool(settings["discount"].values.max() == 1))


def check_timescales(mdp: MDP, discounts: Batched, longest: int | None) -> None:
    dynamics = mdp.dynamics
    if longest:
        require(longest <= (dynamics.n_steps or longest), f"the dynamics cover {dynamics.n_steps} steps, not {longest}")
        return
    require(dynamics.n_steps is None, "per-step dynamics need a horizon")
    if discounts.values.max() == 1:
        require_endings(mdp, dynamics.allowed)


def require_endings(mdp: MDP, possible: NDArray[np.bool_], reward: ByPair = None) -> None:
    """Refuse discount 1 unless `possible[S, A]` actions can end the episode from every state.

    Given a `reward[S, A]`, they may instead settle among states that earn nothing.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import breadth_first_order

    dynamics, advice = mdp.dynamics, "use a discount below 1 or a horizon"
    require(
        dynamics.can_end, f"discount 1 needs episodes that end, and these never do; mark terminal states, or {advice}"
    )
    matrix, end = dynamics.to_sparse(), dynamics.n_states
    steps = matrix.tocoo()
    used = possible.ravel()[steps.row] & (steps.data > 0)

    def reaching(goals: NDArray[np.bool_]) -> NDArray[np.bool_]:
        sources = np.append(steps.row[used] // dynamics.n_actions, np.flatnonzero(goals))
        targets = np.append(steps.col[used], np.full(goals.sum(), end))
        backwards = sparse.csr_array((np.ones(len(sources)), (targets, sources)), shape=(end + 1, end + 1))
        return np.isin(np.arange(end), breadth_first_order(backwards, end, return_predecessors=False))

    ends = (possible & (matrix.sum(1) < 1 - 1e-12).reshape(possible.shape)).any(1) | dynamics.terminal
    if reward is not None:
        ends |= ~reaching(ends | (possible & (reward != 0)).any(1))
    if (trapped := ~reaching(ends)).any():
        state = mdp.states[trapped.argmax()].item()
        raise InputError(f"discount 1 needs episodes that end, and none can from state {state!r}; {advice}")


def dataset(
    kind: str,
    variables: dict[str, Any],
    coords: Mapping[str, Any],
    mdp: MDP | None,
    settings: dict[str, Any],
    runtime: Runtime,
) -> xr.Dataset:
    """A result with its labels and its provenance."""
    used = {dim for variable in variables.values() for dim in variable.dims}
    labels = {"state": mdp.states, "action": mdp.actions} if mdp else {}
    coords = {name: values for name, values in labels.items() if name in used} | dict(coords)
    device = "dask" if runtime.client else runtime.devices()[0].device_kind
    result = _assembled(variables, coords)
    result.attrs = provenance(kind, settings | {"precision": runtime.precision}, device)
    return result


def _assembled(variables: dict[str, Any], coords: dict[str, Any]) -> xr.Dataset:
    """Building a Dataset takes longer than solving a small problem. Filling one of the same form does not."""
    if any(isinstance(x, tuple) or x.nbytes > _KEPT_LABEL_BYTES or x.dtype == object for x in coords.values()):
        return xr.Dataset(variables, coords)
    forms = tuple((name, variable.dims, variable.shape) for name, variable in variables.items())
    labels = tuple((name, x.dtype, x.tobytes()) if x.ndim else (name, None, None) for name, x in coords.items())
    result = _blank(forms, labels).copy(data=variables)
    for name, value in coords.items():
        if not value.ndim:
            result.variables[name].data = value
    return result


@lru_cache(maxsize=32)
def _blank(forms: tuple[Any, ...], labels: tuple[Any, ...]) -> xr.Dataset:
    variables = {name: (dims, np.broadcast_to(0, shape)) for name, dims, shape in forms}
    return xr.Dataset(variables, {name: 0 if raw is None else np.frombuffer(raw, dtype) for name, dtype, raw in labels})


def scalar_coords(settings: Mapping[str, Batched]) -> dict[str, Any]:
    """Record the settings that are single numbers as scalar coordinates, as `.sel` would."""
    names = [name for name in ("discount", "horizon", "temperature") if name in settings]
    return {name: settings[name].values for name in names if not settings[name].dims}
