"""`fuse`: the user's own function of kernels, over environments and settings, as one compiled program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.gathering import as_models
from jaxirl.errors import require
from jaxirl.identity import ByValue
from jaxirl.inputs.mdp import in_one_order
from jaxirl.irl.outputs import key, named_axes
from jaxirl.model.dynamics import Dynamics, alike
from jaxirl.runtime.jobs import Job, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Cell, Features, Reward, States

_TABLES = 4  # a guess at a cell's inputs and outputs, which only sizes a CPU's calls


class Environment(NamedTuple):
    """An MDP's arrays, as a fused function sees them. Those that it lacks are None."""

    dynamics: Dynamics
    reward: Reward | None
    start: States | None
    features: Features | None
    final_value: States | None


def fuse(function: Callable[..., Mapping[str, Any]], dynamics: Any, /, **settings: Any) -> xr.Dataset:
    """Call `function(mdp, **settings)` in every cell of a batch, as the drivers run their own kernels.

    Args:
        function: a JAX function of one cell. Its `mdp` has `dynamics`, `reward`, `start`, `features` and
            `final_value`. It returns a dict whose values are arrays, or pairs of dimension names and an array. A
            kernel's `status`, under that name, is spelled out.
        dynamics: as for `solve`. A list becomes the `environment` dimension.
        settings: numbers, or lists or DataArrays that become dimensions; and the keywords that every driver takes.

    >>> import jaxirl as ji
    >>> def best(mdp, discount):
    ...     return {"value": ("state", ji.kernels.optimal_values(mdp.dynamics, mdp.reward, discount).value)}
    >>> switch = ji.MDP(ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]]), [0, 1])
    >>> fuse(best, switch, discount=[0.5, 0.9]).value.values.round(6).tolist()
    [[1.0, 2.0], [9.0, 10.0]]
    """
    options: Any = {field.name: settings.pop(field.name) for field in fields(Runtime) if field.name in settings}
    runtime, batch, listed = Runtime.of(options), Batch(), isinstance(dynamics, list | tuple)
    mdps = in_one_order(as_models(dynamics if listed else [dynamics]), with_features=True)
    if listed:
        batch.add_axis("environment", len(mdps))
    inputs = {name: batch.axis(name, value) for name, value in settings.items()}
    whole = tuple(name for name, value in settings.items() if np.asarray(value).dtype.kind in "iu")
    shared = [
        (each, *(getattr(mdp, name) for name in Environment._fields[1:]))
        for each, mdp in zip(alike([mdp.dynamics for mdp in mdps]), mdps, strict=True)
    ]
    first = mdps[0]
    kernel = _Fused(ByValue(function), whole, (*batch.sizes, *inputs))
    cells = partial(batch.take, inputs | {"": batches.Batched((), np.zeros(()))})  # a cell needs some input
    io_bytes = 8 * _TABLES * first.dynamics.allowed.size
    (outputs,) = run([Job(kernel, shared, batch.size, cells, io_bytes, first.dynamics.nbytes)], runtime)
    coords = batch.coords | {name: item.values for name, item in inputs.items() if not item.dims}
    variables = batch.variables(outputs)
    if first.features is not None and any("feature" in variable.dims for variable in variables.values()):
        coords["feature"] = first.feature_names
    record = {"function": getattr(function, "__name__", type(function).__name__)}
    return batches.dataset("fuse", variables, coords, first, record, runtime)


@dataclass(frozen=True)
class _Fused:
    function: ByValue[Callable[..., Mapping[str, Any]]]
    whole: tuple[str, ...]  # the settings that were given as integers
    taken: tuple[str, ...]

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        mdp = Environment(*shared)
        settings = {name: x.astype(int) if name in self.whole else x for name, x in cell.items() if name}
        returned = self.function.value(mdp, **settings)
        require(isinstance(returned, Mapping) and returned, "a fused function must return a dict of arrays by name")
        sizes, outputs = {"state": mdp.dynamics.n_states, "action": mdp.dynamics.n_actions}, {}
        for name, value in returned.items():
            free = str(name).isidentifier() and name not in (*self.taken, *sizes, "converged")
            require(free, f"the function returned an output called {name!r}; give it a plain name of its own")
            dims, array = named_axes(name, value)
            fits = len(dims) == array.ndim and all(sizes.setdefault(d, n) == n for d, n in zip(dims, array.shape))  # noqa: B905
            require(fits, f"the function returned {name} with shape {list(array.shape)}, for dimensions {list(dims)}")
            outputs[key(name, dims)] = array
        return outputs
