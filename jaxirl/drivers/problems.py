"""An IRL problem, checked and laid out for the kernels: what `fit` and `cross_validate` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.errors import require, require_choice
from jaxirl.files.models import read_model, with_feature_table
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.lp import LP
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Method, Setting
from jaxirl.irl.priors import Prior
from jaxirl.model.demonstrations import Codes, Demonstrations
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.estimation import estimate_dynamics
from jaxirl.model.mdp import MDP, as_mdp
from jaxirl.model.validation import require_memory
from jaxirl.numerics.status import Status, first_status
from jaxirl.runtime.programs import Indices, Job, Outputs

METHODS: dict[str, Method] = {method.name: method for method in (LP.paper(), LP(), MaxEnt.paper(), MaxEnt(), Cloning())}

DISCOUNTS = (*(step / 20 for step in range(1, 20)), 0.99)
HORIZONS = tuple(range(4, 21))


def as_method(method: Method | str | None) -> Method:
    if isinstance(method, Method):
        return method
    require(
        method is None or isinstance(method, str), f"expected a method such as ji.MaxEnt() or ji.LP(), not {method!r}"
    )
    require_choice("method", method or "maxent", METHODS)
    return METHODS[method or "maxent"]


@dataclass(frozen=True)
class FitKernel:
    method: Method
    steps: int | None

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        setting = Setting(cell["discount"], cell["horizon"], cell["prior"])
        dynamics, features = shared
        outputs = self.method.fit(dynamics, features, cell["counts"], setting, self.steps)
        empty = cell["counts"].sum() == 0
        return outputs | {"status": first_status((empty, Status.TOO_LITTLE_DATA), otherwise=outputs["status"])}


def candidates(batch: Batch, method: Method, discount: Any, horizon: Any, prior: Any) -> dict[str, Batched]:
    """The discount, horizon and prior of every cell. A horizon of 0 stands for none."""
    discounts, horizons = batches.timescales(batch, discount, horizon)
    require(prior is None or isinstance(method, MaxEnt), f"{method.name} takes no prior")
    prior = getattr(method, "prior", None) if prior is None else prior
    if np.ndim(prior) == 0:
        priors = Batched((), Prior.of(prior).parameters)
    else:
        listed = [Prior.of(item) for item in prior]
        numeric = all(isinstance(item, int | float | np.number) for item in prior)
        batch.add_axis("prior", len(listed), [item.scale if numeric else str(item) for item in listed])
        priors = Batched(("prior",), np.stack([item.parameters for item in listed]))
    return {"discount": discounts, "horizon": horizons or Batched((), np.zeros((), np.int32)), "prior": priors}


def checked_steps(method: Method, dynamics: Dynamics, settings: dict[str, Batched]) -> int | None:
    """Refuse settings that do not suit, and return the static maximum of the horizon."""
    longest = int(settings["horizon"].values.max())
    horizons = settings["horizon"] if longest else None
    method.check(dynamics, settings["discount"].values, horizons)
    if not isinstance(method, Cloning):
        batches.check_timescales(dynamics, settings["discount"], horizons)
    if not longest or getattr(method, "deadline", False):
        return longest or None
    return longest if longest > 20 else -(-longest // 10) * 10  # short horizons share two programs


def kernel_features(mdp: MDP, method: Method) -> NDArray[np.float64] | None:
    """Features with the state axis last. One-hot states become None, which needs no product."""
    features = mdp.features
    if features is None or not method.uses_features:
        return None
    square = features.shape == (mdp.dynamics.n_states,) * 2 and getattr(method, "reward", None) is None
    if square and np.count_nonzero(features) == len(features) and (np.diagonal(features) == 1).all():
        return None
    return np.ascontiguousarray(features.T)


def count_parameters(method: Method, dynamics: Dynamics, features: NDArray[Any] | None) -> int:
    if isinstance(method, MaxEnt) and method.reward is not None:
        return sum(np.size(leaf) for leaf in jax.tree.leaves(method.reward.parameters))
    return dynamics.n_states if features is None else len(features)


def entries(
    demos: Demonstrations, method: Method, horizon: int, steps: int | None
) -> tuple[Codes, tuple[int, int, int]]:
    """Each decision's place in the method's flattened `[channels, A, S]` counts, and that shape."""
    channel, n_channels = method.channels(demos, horizon, steps)
    shape = (n_channels, len(demos.actions), len(demos.states))
    require_memory(f"counting {n_channels:,} steps", 32 * int(np.prod(shape)))
    return demos.pair + channel * (shape[1] * shape[2]), shape


def count(demos: Demonstrations, method: Method, horizon: int, steps: int | None) -> NDArray[np.float64]:
    places, shape = entries(demos, method, horizon, steps)
    return np.bincount(places, minlength=np.prod(shape)).reshape(shape).astype(float)


@dataclass(frozen=True, eq=False)
class Problem:
    mdp: MDP
    demos: Demonstrations  # in the MDP's numbering
    method: Method
    features: NDArray[np.float64] | None
    estimated: bool

    @classmethod
    def of(cls, model: Any, demos: Any, method: Method, features: Any) -> Self:
        demos = as_demonstrations(demos)
        if model is None:
            mdp = MDP(estimate_dynamics(demos)[0], states=demos.states, actions=demos.actions)
        else:
            mdp = as_model(model)
            demos = demos.on(mdp)
        require(features is None or method.uses_features, f"{method.name} takes no features")
        if isinstance(features, str | Path | pd.DataFrame):
            mdp = with_feature_table(mdp, features, own_states=model is not None)
        elif isinstance(features, xr.DataArray):
            names = features.indexes.get("feature")
            ordered = batches.aligned(features, mdp).transpose("state", "action", ..., missing_dims="ignore")
            mdp = replace(mdp, features=ordered.values, feature_names=names)
        elif features is not None and features is not mdp.features:
            mdp = replace(mdp, features=features, feature_names=None)
        return cls(mdp, demos, method, kernel_features(mdp, method), model is None)

    @property
    def n_parameters(self) -> int:
        return count_parameters(self.method, self.mdp.dynamics, self.features)

    def tally(self, unit: Codes, horizon: int, steps: int | None) -> Callable[[NDArray[Any]], NDArray[np.float64]]:
        """A function from weights `[..., units]` to counts, where `unit` groups the rows."""
        places, shape = entries(self.demos, self.method, horizon, steps)
        by_unit = by_units(unit, places, int(np.prod(shape)))
        return lambda weights: (weights @ by_unit).reshape(*weights.shape[:-1], *shape)

    def job(
        self,
        size: int,
        cells: Callable[[Indices], Any],
        steps: int | None,
        keep: Callable[[Outputs], Outputs],
        dynamics: Dynamics | None = None,
    ) -> Job:
        """Fits whose inputs, `counts` among them, come from `cells`. Such jobs share one compiled program."""
        prepared = self.method.prepare(dynamics or self.mdp.dynamics)
        io_bytes = 2 * cells(np.zeros(1, np.int64))["counts"].nbytes + 24 * prepared.n_states * prepared.n_actions
        work_bytes = self.method.cell_bytes(prepared, self.n_parameters, steps)
        return Job(
            FitKernel(self.method.program(), steps),
            (prepared, self.features),
            size,
            cells,
            io_bytes,
            work_bytes,
            keep=keep,
        )


def as_demonstrations(demos: Any) -> Demonstrations:
    if isinstance(demos, str | Path | pd.DataFrame):
        demos = Demonstrations.from_table(demos)
    require(isinstance(demos, Demonstrations), f"expected Demonstrations, not {type(demos).__name__}")
    require(len(demos), "there are no demonstrations: at least one decision is needed")
    return demos


def as_model(model: Any) -> MDP:
    if isinstance(model, str | Path | pd.DataFrame):
        return read_model(model)
    return MDP(Dynamics.from_sparse(model)) if sparse.issparse(model) else as_mdp(model)


def by_units(unit: Codes, places: Codes, size: int) -> sparse.csr_array:
    """How often each unit's rows fall in each place."""
    key, distinct = pd.factorize(unit.astype(np.int64) * size + places)
    return sparse.csr_array((np.bincount(key).astype(float), np.divmod(distinct, size)), shape=(unit.max() + 1, size))


def with_counts(
    batch: Batch, settings: dict[str, Batched], counts: Callable[[int], NDArray[np.float64]]
) -> Callable[[Indices], Any]:
    """The cells of a batch, each with the counts for its horizon."""
    counts = cache(counts)

    def cells(indices: Indices) -> Any:
        taken = batch.take(settings, indices)
        return taken | {"counts": np.stack([counts(horizon) for horizon in taken["horizon"].tolist()])}

    return cells


def without(names: Sequence[str]) -> Callable[[Outputs], Outputs]:
    return lambda outputs: {name: values for name, values in outputs.items() if name not in names}
