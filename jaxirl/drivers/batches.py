"""Named batch axes: from labelled inputs to flat cells, and from stacked outputs back to a Dataset."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxirl.errors import InputError, finite_array, require
from jaxirl.files.results import provenance
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.mdp import MDP
from jaxirl.numerics import status
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import Indices, Outputs

MAX_HORIZON = 1_000_000
MAX_CELLS = 10**9


@dataclass(frozen=True)
class Batched:
    """An input whose leading axes are the batch dimensions `dims`."""

    dims: tuple[str, ...]
    values: NDArray[Any]

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.dims) :]


@dataclass
class Batch:
    """The product of the inputs' batch dimensions. Dimensions of one name are paired, not crossed."""

    sizes: dict[str, int] = field(default_factory=dict)
    coords: dict[str, NDArray[Any]] = field(default_factory=dict)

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

    def array(self, name: str, value: Any, core: Sequence[str] = ()) -> Batched:
        """An array, whose `core` dimensions belong to one cell. Only a DataArray has others."""
        if not isinstance(value, xr.DataArray):
            return Batched((), finite_array(name, value))
        require(not core or "state" in value.dims, f"{name} has no dimension called state, only {value.dims}")
        dims = tuple(str(dim) for dim in value.dims if dim not in core)
        for dim in dims:
            self.add_axis(dim, value.sizes[dim], value.indexes.get(dim))
        ordered = value.variable.transpose(*dims, *(dim for dim in core if dim in value.dims))
        return Batched(dims, finite_array(name, ordered.values))

    def axis(self, name: str, value: Any) -> Batched:
        """A number, or a list of numbers that becomes the dimension `name`."""
        batched = self.array(name, value)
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

    def take(self, inputs: Mapping[str, Batched], indices: Indices) -> dict[str, NDArray[Any]]:
        """The inputs of some cells, stacked."""
        at = self.positions(indices)
        return {
            name: item.values[tuple(at[dim] for dim in item.dims)]
            if item.dims
            else np.broadcast_to(item.values, (len(indices), *item.values.shape))
            for name, item in inputs.items()
        }

    def variables(self, outputs: Outputs, core_dims: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        """Dataset variables from stacked outputs, with `status` spelled out and `converged` beside it."""
        dims, shape = tuple(self.sizes), tuple(self.sizes.values())
        variables: dict[str, Any] = {}
        for name, values in outputs.items():
            values = values.reshape(shape + values.shape[1:])
            core = core_dims.get(name, ())
            if core[-2:] == ("state", "action"):
                values = values.swapaxes(-1, -2)
            if name == "status":
                variables["converged"] = xr.Variable(dims, np.asarray(status.usable(values)))
            if name.endswith("status"):  # fastpath, or pandas would inspect every label
                variables[name] = xr.Variable(dims, status.labels(values), fastpath=True)
            else:
                variables[name] = xr.Variable(dims + core, values)
        return variables


def timescales(batch: Batch, discount: Any, horizon: Any) -> tuple[Batched, Batched | None]:
    """The discount, which is 1 where only a horizon is given, and the horizon."""
    require(discount is not None or horizon is not None, "give a discount, a horizon, or both")
    discounts = batch.axis("discount", 1.0 if discount is None else discount)
    outside = discounts.values[(discounts.values < 0) | (discounts.values > 1)]
    if len(outside):
        raise InputError(f"a discount must lie between 0 and 1, not {outside[0]:g}")
    if horizon is None:
        return discounts, None
    horizons = batch.axis("horizon", horizon)
    wrong = horizons.values[(horizons.values < 1) | (horizons.values > MAX_HORIZON) | (horizons.values % 1 != 0)]
    if len(wrong):
        raise InputError(f"a horizon must be a whole number from 1 to {MAX_HORIZON:,}, not {wrong[0]:.10g}")
    return discounts, Batched(horizons.dims, horizons.values.astype(np.int32))


def check_timescales(dynamics: Dynamics, discounts: Batched, horizons: Batched | None) -> None:
    if horizons is not None:
        longest = int(horizons.values.max())
        require(longest <= (dynamics.n_steps or longest), f"the dynamics cover {dynamics.n_steps} steps, not {longest}")
        return
    require(dynamics.n_steps is None, "per-step dynamics need a horizon")
    if discounts.values.max() == 1:
        require_endings(dynamics, dynamics.allowed)


def require_endings(dynamics: Dynamics, possible: NDArray[np.bool_]) -> None:
    """Refuse discount 1 unless `possible[S, A]` actions can end the episode from every state."""
    from scipy import sparse
    from scipy.sparse.csgraph import breadth_first_order

    advice = "use a discount below 1 or a horizon"
    require(
        dynamics.can_end, f"discount 1 needs episodes that end, and these never do; mark terminal states, or {advice}"
    )
    matrix, end = dynamics.to_sparse(), dynamics.n_states
    steps = matrix.tocoo()
    used = possible.ravel()[steps.row]
    ending = np.flatnonzero(possible.ravel() & (matrix.sum(1) < 1 - 1e-12))
    sources = np.concatenate([steps.row[used], ending]) // dynamics.n_actions
    targets = np.concatenate([steps.col[used], np.full(len(ending), end)])
    backwards = sparse.csr_array((np.ones(len(sources)), (targets, sources)), shape=(end + 1, end + 1))
    trapped = np.setdiff1d(np.arange(end), breadth_first_order(backwards, end, return_predecessors=False))
    if len(trapped):
        raise InputError(f"discount 1 needs episodes that end, and none can from state {trapped[0]}; {advice}")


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
    return xr.Dataset(variables, coords, provenance(kind, settings | {"precision": runtime.precision}, device))


def scalar_coords(**axes: Batched | None) -> dict[str, Any]:
    """Record the settings that are single numbers as scalar coordinates, as `.sel` would."""
    return {name: axis.values for name, axis in axes.items() if axis is not None and not axis.dims}


def aligned(value: Any, mdp: MDP) -> Any:
    """Put a DataArray's states and actions in the model's order, if it has the model's labels."""
    if isinstance(value, xr.DataArray):
        for dim, labels in (("state", mdp.states), ("action", mdp.actions)):
            own = value.indexes.get(dim)
            if own is not None and not np.array_equal(own, labels) and set(own) == set(labels):
                value = value.sel({dim: labels})
    return value
