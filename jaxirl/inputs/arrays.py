"""Series, DataFrames, dicts and DataArrays, matched to a model's states and actions by label."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from jaxirl.errors import InputError, distribution, number_array, require
from jaxirl.inputs import labels as label
from jaxirl.inputs.labels import Labels
from jaxirl.inputs.sheets import name_key
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import Floats

TABLE = ("step", "state", "action")
_AXES = (*TABLE, "next_state")


class Arranged(NamedTuple):
    """Numbers in the model's order: first any `batch` axes, each with its labels or None, then one cell's."""

    values: Floats
    batch: Mapping[str, Any]
    dims: tuple[str, ...] | None = None  # of one cell, where the input named them

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.batch) :]

    def alone(self, name: str) -> Floats:
        require(not self.batch, f"here the {name} cannot have the dimension {', '.join(self.batch)}")
        return self.values


class Matcher:
    """Puts inputs in one model's order. A model with no labels takes them from the first input that has words."""

    def __init__(self, dynamics: Dynamics, states: Labels, actions: Labels) -> None:
        self.dynamics, self.labels = dynamics, {"state": states, "action": actions}

    def places(self, name: str, dim: str, given: Any, extra_ok: bool = False) -> NDArray[np.int32]:
        """Where each of the model's labels stands in `given`, or -1."""
        axis = dim.removeprefix("next_")
        own, given = self.labels[axis], label.as_labels(given)
        places = label.locate(own, given)
        used = np.zeros(len(given) + 1, bool)
        used[places] = True
        if used[:-1].all():
            return places
        twice = pd.Index(label.keys(given)).duplicated()
        require(not twice.any(), f"{name} lists {dim} {given[twice.argmax()].item()!r} twice")
        if places.max() < 0 and len(own) == len(given):  # numbers against words: one side has no labels
            if label.numbered(own) and label.plain(given).dtype.kind == "U":
                self.labels[axis] = given
                return np.arange(len(own), dtype=np.int32)
            if label.numbered(given) and label.plain(own).dtype.kind == "U":
                return np.arange(len(own), dtype=np.int32)
        if not extra_ok:
            shown = ", ".join(map(repr, own[:4].tolist())) + ", ..." * (len(own) > 4)
            raise InputError(
                f"{name} has {dim} {given[used.argmin()].item()!r}, which is not in the model; its {axis}s are {shown}."
                " Use the same labels, or a plain array in the model's order"
            )
        return places

    def arrange(
        self, name: str, value: Any, core: Sequence[str], fill: float = np.nan, extra_ok: bool = False
    ) -> Arranged:
        """`core` dimensions belong to one cell. Labels that the input lacks get `fill`. A plain array stays as is."""
        if not isinstance(value, xr.DataArray | pd.Series | pd.DataFrame | Mapping):
            return Arranged(number_array(name, value), {})
        if not isinstance(value, xr.DataArray):
            value = self._as_array(name, value, fill)
        named = "state" in value.dims or ("next_state" in core and {"action", "next_state"} & set(value.dims))
        require(named, f"{name} has no dimension called state, only {value.dims}")
        batch = {str(dim): value.indexes.get(dim) for dim in value.dims if dim not in core}
        for dim in set(batch) & set(_AXES):
            raise InputError(f"{name} cannot have a dimension called {dim}")
        dims = tuple(dim for dim in core if dim in value.dims)
        values = number_array(name, value.variable.transpose(*batch, *dims).values)
        for axis, dim in enumerate(dims, len(batch)):
            if dim in value.indexes and dim in _AXES:
                given = value.indexes[dim]
                places = _steps(name, given) if dim == "step" else self.places(name, dim, given, extra_ok)
                if not np.array_equal(places, np.arange(len(given))):
                    values = values.take(places, axis)
                    np.moveaxis(values, axis, 0)[places < 0] = fill
        return Arranged(values, batch, dims)

    def _as_array(self, name: str, value: Any, fill: float) -> xr.DataArray:
        if isinstance(value, Mapping):
            nested = any(isinstance(item, Mapping) for item in value.values())
            value = pd.DataFrame.from_dict(dict(value), orient="index").fillna(fill) if nested else pd.Series(value)
        if isinstance(value, pd.DataFrame):
            if keys := [column for column in value.columns if name_key(column) in _AXES]:
                value = value.set_index(keys, append=any(value.index.names))
            by_action = "action" in map(name_key, value.index.names) and name_key(value.columns.name) != "state"
            lone = value.shape[1] == 1 and (len(self.labels["action"]) > 1 or name_key(value.columns[0]) == name)
            if by_action or lone:
                column = [at for at, column in enumerate(value.columns) if name_key(column) == name] or [0]
                require(
                    value.shape[1] == 1 or name_key(value.columns[column[0]]) == name,
                    f"{name} needs a column called {name}",
                )
                value = value.iloc[:, column[0]]
        levels = self._levels(value.index)
        if isinstance(value, pd.DataFrame):
            across = name_key(value.columns.name) if name_key(value.columns.name) in _AXES else "action"
            levels = {"action": value.index} if across == "state" and len(levels) == 1 else levels
        cells = number_array(name, value)
        for dim, index in levels.items():
            require(not index.hasnans, f"{name} has an empty {dim}")
        codes, coords = zip(*(pd.factorize(index.to_numpy()) for index in levels.values()), strict=True)
        twice = pd.MultiIndex.from_arrays(codes).duplicated()
        require(not twice.any(), f"{name} lists {value.index[twice.argmax()]!r} twice")
        shape = (*map(len, coords), *cells.shape[1:])
        require_memory(f"the {name}", 16 * np.prod(shape, dtype=float))
        array = np.full(shape, fill)
        array[codes] = cells
        axes = dict(zip(levels, coords, strict=True)) | ({across: value.columns} if cells.ndim == 2 else {})
        return xr.DataArray(array, {dim: label.as_labels(given) for dim, given in axes.items()}, list(axes))

    def _levels(self, index: pd.Index) -> dict[str, pd.Index]:
        """An index's levels by axis. Unnamed ones are the parts of a state, or else state, action and next state."""
        names = [name_key(name) for name in index.names]
        if not set(names) <= set(_AXES):
            whole = index.to_flat_index()
            if index.nlevels == 1 or label.locate(label.as_labels(whole[:1]), self.labels["state"]).min() >= 0:
                return {"state": whole}
            require(index.nlevels <= 3, "name the levels of the index state, action, next_state or step")
            spare = iter(axis for axis in _AXES[1:] if axis not in names)
            names = [name if name in _AXES else next(spare) for name in names]
        return {name: index.get_level_values(at) for at, name in enumerate(names)}

    def complete(self, name: str, table: Arranged, forbidding: bool = False) -> Arranged:
        """Refuse a NaN or an infinity, except where no action can be taken. `forbidding` lets -inf stand."""
        values = table.values
        faulty = ~np.isfinite(values) & ~((values == -np.inf) & forbidding)
        if not faulty.any():
            return table
        by_action, unused = len(table.cell_shape) > 1, self.dynamics.terminal
        unused = unused[:, None] | ~self.dynamics.allowed if by_action else unused
        if (wrong := faulty & ~unused).any():
            where = np.argwhere(wrong)[0].tolist()
            found = "NaN" if np.isnan(values[tuple(where)]) else "infinite"
            if table.dims is None:
                raise InputError(f"{name}{where} is {found}; it must be a finite number")
            place = zip(("state", "action"), where[-1 - by_action :], strict=False)
            shown = ", ".join(f"{axis} {self.labels[axis][at].item()!r}" for axis, at in place)
            raise InputError(f"{name} is {'missing or NaN' if found == 'NaN' else found} for {shown}")
        return table._replace(values=np.where(faulty, 0, values))

    def by_state(self, name: str, value: Any) -> Arranged:
        """One number for each state. Those that a labelled input leaves out get 0."""
        table = self.arrange(name, value, ("state",), fill=0.0)
        size, shape = self.dynamics.n_states, list(table.cell_shape)
        require(shape == [size], f"{name} must have shape [{size}], not {shape}")
        require(np.isfinite(table.values).all(), f"{name} must hold finite numbers")
        return table

    def final_value(self, value: Any) -> Arranged:
        single = not isinstance(value, Mapping) and np.ndim(value) == 0
        return self.by_state("final_value", np.full(self.dynamics.n_states, value) if single else value)


def _steps(name: str, given: pd.Index) -> NDArray[np.intp]:
    steps = label.plain(label.as_labels(given))
    consecutive = steps.dtype.kind == "i" and (np.diff(np.sort(steps)) == 1).all()
    require(consecutive, f"the steps of {name} must be consecutive whole numbers")
    return np.argsort(steps)


def arranged_policy(matcher: Matcher, value: Any) -> Arranged:
    """`[S, A]` or `[steps, S, A]`, with rounding removed from its sums."""
    table, dynamics = matcher.arrange("policy", value, TABLE, fill=0.0), matcher.dynamics
    pairs, shape = (dynamics.n_states, dynamics.n_actions), table.cell_shape
    require(
        pairs in (shape, shape[1:]) and table.dims != TABLE[:2],
        f"policy must hold probabilities of shape {list(pairs)}, or one such table a step, not {list(shape)}",
    )
    values = matcher.complete("policy", table).values
    sums = values.sum(-1)
    # Nothing is chosen in a terminal state, or in the steps past a shorter horizon.
    idle = (sums == 0) & (dynamics.terminal | (len(shape) == 3) & ~sums.any(-1, keepdims=True))
    distribution("policy", values[~idle] if idle.any() else values)
    return table._replace(values=values / np.where(idle, 1, sums)[..., None])
