"""An IRL problem, checked and laid out for the kernels: what `fit` and `cross_validate` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.gathering import with_logs
from jaxirl.errors import require, require_choice
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.lp import LP
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Method, Setting
from jaxirl.irl.priors import Prior
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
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
    undiscounted: bool = False

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        setting = Setting(cell["discount"], cell["horizon"], cell["prior"], self.undiscounted)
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


def fit_kernel(method: Method, mdp: MDP, settings: dict[str, Batched]) -> FitKernel:
    """Refuse settings that do not suit, and fix what is static: the maximum of the horizon, or a discount of 1."""
    longest = int(settings["horizon"].values.max())
    horizons = settings["horizon"] if longest else None
    method.check(mdp.dynamics, settings["discount"].values, horizons)
    if not isinstance(method, Cloning):
        batches.check_timescales(mdp, settings["discount"], longest)
    if not longest:
        return FitKernel(method.program(), None, bool(settings["discount"].values.max() == 1))
    exact = longest > 20 or getattr(method, "deadline", False)
    return FitKernel(method.program(), longest if exact else -(-longest // 10) * 10)  # short ones share two programs


def is_one_hot(mdp: MDP) -> bool:
    features = mdp.features
    square = np.shape(features) == (mdp.dynamics.n_states,) * 2
    return bool(square and np.count_nonzero(features) == len(features) and (np.diagonal(features) == 1).all())


def kernel_features(mdp: MDP, method: Method) -> NDArray[np.float64] | None:
    """Features with the state axis last. One-hot states become None, which needs no product."""
    features = mdp.features
    if features is None or not method.uses_features:
        return None
    linear = getattr(method, "reward", None) is None
    if linear and is_one_hot(mdp):
        return None
    if linear and mdp.dynamics.ended is not None:
        _refuse_terminal_features(mdp)
    return np.ascontiguousarray(features.T)


def _refuse_terminal_features(mdp: MDP) -> None:
    """Nothing is earned in a terminal state, so the weight of a feature found only there would be 0 by default."""
    present = (mdp.features != 0).reshape(len(mdp.features), -1, len(mdp.feature_names)).any(1)
    terminal = mdp.dynamics.terminal
    one_for_each_state = present[~terminal][:, present.sum(0) == 1].any(1).all()
    lost = present[terminal].any(0) & ~present[~terminal].any(0)
    require(
        one_for_each_state or not lost.any(),
        f"feature {mdp.feature_names[lost.argmax()].item()!r} is found only in terminal states, where nothing is"
        " earned. Put it on the actions that lead there, times the chance that they do",
    )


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
    return demos.total(places, int(np.prod(shape))).reshape(shape).astype(float)


@dataclass(frozen=True, eq=False)
class Problem:
    mdp: MDP
    demos: Demonstrations  # in the MDP's numbering
    method: Method
    features: NDArray[np.float64] | None
    estimated: bool

    @classmethod
    def listed(
        cls, models: Sequence[Any], logs: Sequence[Any], method: Method, features: Any, discount: Any
    ) -> list[Self]:
        require(features is None or method.uses_features, f"{method.name} takes no features")
        myopic = (discount is not None and not np.any(discount)) or isinstance(method, Cloning)
        pairs = with_logs(models, logs, features, myopic)
        return [cls(mdp, demos, method, kernel_features(mdp, method), models[0] is None) for mdp, demos in pairs]

    @property
    def n_parameters(self) -> int:
        return count_parameters(self.method, self.mdp.dynamics, self.features)

    def job(
        self,
        size: int,
        cells: Callable[[Indices], Any],
        kernel: FitKernel,
        keep: Callable[[Outputs], Outputs],
        dynamics: Dynamics | None = None,
    ) -> Job:
        """Fits whose inputs, `counts` among them, come from `cells`. Such jobs share one compiled program."""
        prepared = self.method.prepare(dynamics or self.mdp.dynamics)
        io_bytes = 2 * cells(np.zeros(1, np.int64))["counts"].nbytes + 24 * prepared.n_states * prepared.n_actions
        work_bytes = self.method.cell_bytes(prepared, self.n_parameters, kernel.steps)
        return Job(kernel, (prepared, self.features), size, cells, io_bytes, work_bytes, keep=keep)


def horizons(settings: dict[str, Batched]) -> list[int]:
    return list(np.unique(settings["horizon"].values).tolist())


def with_counts(
    batch: Batch, settings: dict[str, Batched], counts: dict[int, NDArray[np.float64]]
) -> Callable[[Indices], Any]:
    """The cells of a batch, each with the counts for its horizon. They hold no rows, so they travel light."""

    def cells(indices: Indices) -> Any:
        taken = batch.take(settings, indices)
        return taken | {"counts": np.stack([counts[horizon] for horizon in taken["horizon"].tolist()])}

    return cells


def without(names: Sequence[str]) -> Callable[[Outputs], Outputs]:
    return lambda outputs: {name: values for name, values in outputs.items() if name not in names}
