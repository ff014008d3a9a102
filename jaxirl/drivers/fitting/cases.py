"""A model, a log and a method, checked and laid out for the kernels: what fits and sweeps share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jaxirl.drivers import batches, padding
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import reuse
from jaxirl.drivers.gathering import with_logs
from jaxirl.errors import require, require_choice
from jaxirl.identity import ByValue
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.irl import outputs
from jaxirl.irl.cloning import Cloning
from jaxirl.irl.lp import LP
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Method, Problem
from jaxirl.irl.posterior import Posterior
from jaxirl.irl.priors import Penalty, Prior
from jaxirl.irl.rewards import RewardFunction, summed_weights
from jaxirl.irl.types import Mixture, Subjects, Switching
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics, alike
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, Timescale
from jaxirl.runtime.jobs import Indices, Job, Keep, Outputs
from jaxirl.shapes import ByFeature, Cell, Floats, HostArray, Numbers, flip

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        LP.paper(),
        LP(),
        MaxEnt.paper(),
        MaxEnt(),
        Posterior(),
        Cloning(),
        Mixture(),
        Switching(),
        Subjects(),
    )
}

DISCOUNTS = (*(step / 20 for step in range(1, 20)), 0.99)
HORIZONS = tuple(range(4, 21))
OWN = "own"  # the method's prior, where None is no prior

Settings = dict[str, Batched]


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
    """Its inputs have the state axis last, and the method sees their transposes."""

    method: ByValue[Method]
    timescale: Timescale
    state_weights: bool

    def sizes(self, dynamics: Dynamics, features: Floats | None) -> tuple[int, int | None]:
        """The numbers of weights and of steps."""
        n_weights = count_weights(self.method.value, dynamics, features)
        return n_weights + self.state_weights * dynamics.n_states, self.timescale.steps

    @property
    def on_host(self) -> bool | None:
        return self.method.value.on_host or None

    def problem(self, shared: Any, cell: Cell) -> Problem:
        dynamics, features = shared
        prior = Penalty(*cell["prior"]) if "prior" in cell else None
        given = None if features is None else features.T, prior, cell.get("initial"), cell.get("start")
        return Problem(
            dynamics, flip(cell["counts"]), self.timescale.of(cell), *given, state_weights=self.state_weights
        )

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        return outputs.fit_outputs(self.method.value, self.problem(shared, cell))


def is_own(prior: Any) -> bool:
    return isinstance(prior, str) and prior == OWN


def candidates(batch: Batch, method: Method, discount: Numbers, horizon: Numbers, prior: Any) -> Settings:
    """The discount of every cell, and its horizon and prior if it has them."""
    settings = batches.timescales(batch, discount, horizon)
    require(prior is None or is_own(prior) or method.takes_prior, f"{method.name} takes no prior")
    prior = getattr(method, "prior", None) if is_own(prior) else prior
    if method.takes_prior and np.ndim(prior) == 0:
        settings["prior"] = Batched((), np.array(Prior.of(prior).penalty))
    elif method.takes_prior:
        listed = [Prior.of(item) for item in prior]
        numeric = all(isinstance(item, int | float | np.number) for item in prior)
        batch.add_axis("prior", len(listed), [item.scale if numeric else str(item) for item in listed])
        settings["prior"] = Batched(("prior",), np.array([item.penalty for item in listed]))
    return settings


def prior_name(settings: Settings) -> str | None:
    """None where the method has no prior, or each cell its own."""
    prior = settings.get("prior")
    return None if prior is None or prior.dims else str(Prior.with_penalty(Penalty(*prior.values)))


def fit_kernel(method: Method, mdp: MDP, settings: Settings) -> FitKernel:
    """Refuse settings that do not suit, and fix what is static."""
    kinds = [kind for kind in method.timescales if (kind == DISCOUNTED) != ("horizon" in settings)]
    wanted = "a discount, not a horizon" if "horizon" in settings else "a horizon, not a discount alone"
    require(kinds, f"{method.name} takes {wanted}")
    timescale = batches.static_timescale(settings, kinds[0])
    method.check(mdp.dynamics, timescale.of({name: item.values for name, item in settings.items()}))
    if method.uses_model:
        batches.check_timescales(mdp, settings["discount"], timescale.steps)
    if timescale.steps and timescale.steps <= 20 and timescale.kind != DEADLINE:  # short ones share two programs
        timescale = replace(timescale, steps=-(-timescale.steps // 10) * 10)
    return FitKernel(ByValue(method.program()), timescale, bool(with_state_weights(settings).all()))


def with_state_weights(settings: Settings) -> HostArray:
    """For each prior."""
    return np.asarray(Penalty(*settings["prior"].values.T).states > 0 if "prior" in settings else False)


def require_one_model(settings: Settings) -> None:
    by_state = with_state_weights(settings)
    require(by_state.all() or not by_state.any(), "give priors that all have +states, or that all lack it")


def is_one_hot(mdp: MDP) -> bool:
    features = mdp.features
    square = np.shape(features) == (mdp.dynamics.n_states,) * 2
    return bool(square and np.count_nonzero(features) == len(features) and (np.diagonal(features) == 1).all())


def kernel_features(mdp: MDP, method: Method) -> Floats | None:
    """Features with the state axis last. One-hot states become None, which needs no product."""
    if mdp.features is None or not method.uses_features or (method.linear and is_one_hot(mdp)):
        return None
    if method.linear and mdp.dynamics.ended is not None:
        refuse_terminal_features(mdp)
    return np.ascontiguousarray(mdp.features.T)


def refuse_terminal_features(mdp: MDP) -> None:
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


def count_weights(method: Method, dynamics: Dynamics, features: Floats | None) -> int:
    return method.n_weights(dynamics.n_states if features is None else len(features))


def entries(demos: Demonstrations, method: Method, timescale: Timescale) -> tuple[Codes, tuple[int, int, int]]:
    """Each decision's place in the method's flattened `[channels, A, S]` counts, and that shape."""
    channel, n_channels = method.channels(demos, timescale)
    shape = (n_channels, len(demos.actions), len(demos.states))
    require_memory(f"counting {n_channels:,} steps", 32 * int(np.prod(shape)))
    return demos.pair + channel * (shape[1] * shape[2]), shape


def count(demos: Demonstrations, method: Method, timescale: Timescale) -> Floats:
    places, shape = entries(demos, method, timescale)
    return demos.total(places, int(np.prod(shape))).reshape(shape).astype(float)


def by_horizon(kernel: FitKernel, settings: Settings) -> dict[int | None, Timescale]:
    """A method may count the decisions differently at each."""
    horizons = np.unique(settings["horizon"].values).tolist() if "horizon" in settings else [None]
    return {horizon: replace(kernel.timescale, horizon=horizon) for horizon in horizons}


def horizons_of(cells: dict[str, Any]) -> list[int | None]:
    return list(cells["horizon"].tolist()) if "horizon" in cells else [None] * len(cells["discount"])


@dataclass(frozen=True, eq=False)
class Case:
    mdp: MDP
    demos: Any  # `Demonstrations` in the MDP's numbering, or an `Occupancy`
    method: Method
    features: Floats | None
    estimated: bool
    replaced_features: bool = False  # whether the model had others

    @classmethod
    def listed(
        cls, models: Sequence[Any], logs: Sequence[Any], method: Method, features: ByFeature, discount: Numbers
    ) -> list[Self]:
        require(features is None or method.uses_features, f"{method.name} takes no features")
        myopic = (discount is not None and not np.any(discount)) or not method.uses_model
        pairs = with_logs(models, logs, features, myopic)
        laid = {id(mdp): kernel_features(mdp, method) for mdp in dict.fromkeys(mdp for mdp, _ in pairs)}
        if len({each is None for each in laid.values()}) > 1:  # only some are one-hot
            laid = {id(mdp): np.ascontiguousarray(mdp.features.T) for mdp, _ in pairs}
        first = pairs[0][0]
        if first.history is not None and first.features is None:
            places, count = first.history.nested()
            if nested := method.with_reward(RewardFunction(summed_weights, np.zeros(count))):
                method, laid = nested, dict.fromkeys(laid, np.ascontiguousarray(places.T, float))
        own = getattr(models[0], "features", None)
        replaced = own is not None and not np.array_equal(own, first.features)
        return [cls(mdp, demos, method, laid[id(mdp)], models[0] is None, replaced) for mdp, demos in pairs]

    @property
    def n_weights(self) -> int:
        return count_weights(self.method, self.mdp.dynamics, self.features)


def fit_job(listed: Sequence[Case], size: int, cells: Callable[[Indices], Any], kernel: FitKernel, keep: Keep) -> Job:
    """Fits whose inputs, `counts` among them, come from `cells`. Each case has an equal run of them."""
    method, n_states = listed[0].method, listed[0].mdp.dynamics.n_states
    sizes = kernel.sizes(listed[0].mdp.dynamics, listed[0].features)
    prepared = alike([method.prepare(case.mdp.dynamics, *sizes) for case in listed])
    if method.takes_padding(listed[0].features is not None) and not kernel.state_weights:
        prepared = padding.for_batch(prepared, None)
    largest = max(prepared, key=lambda dynamics: dynamics.layout.entries)
    wider = partial(padding.padded, n_states=largest.n_states)

    def padded_cells(indices: Indices) -> Cell:
        return {name: wider(x, zeros=True) if name in ("counts", "start") else x for name, x in cells(indices).items()}

    def kept(outputs: Outputs, indices: Indices) -> Outputs:
        return keep(padding.trimmed(n_states, outputs, indices), indices)

    io_bytes = 2 * padded_cells(np.zeros(1, np.int64))["counts"].nbytes + 24 * largest.allowed.size
    work_bytes = method.cell_bytes(largest, *sizes)
    features = {id(case.features): jax.tree.map(wider, case.features) for case in listed}
    shared = [(dynamics, features[id(case.features)]) for dynamics, case in zip(prepared, listed, strict=True)]
    return Job(kernel, shared, size, padded_cells, io_bytes, work_bytes, keep=kept)


def with_counts(
    batch: Batch, settings: Settings, counts: Sequence[dict[int | None, Floats]]
) -> Callable[[Indices], Any]:
    """The cells of a batch, with the counts of their environment and horizon. They hold no rows, so travel light."""

    def cells(indices: Indices) -> Any:
        taken = batch.take(settings, indices)
        places = zip((indices // (batch.size // len(counts))).tolist(), horizons_of(taken), strict=True)
        return taken | {"counts": np.array([counts[at][horizon] for at, horizon in places])}

    return cells


def keeping(wanted: Callable[[str], Any]) -> Keep:
    return lambda chunk, _: {key: values for key, values in chunk.items() if wanted(outputs.parse(key)[0])}


def source_of_features(case: Case) -> str | None:
    """`transfer` takes a new model's own features only if the fit did not set its model's aside."""
    if case.mdp.features is None or not case.method.uses_features:
        return None
    return "replaced" if case.replaced_features else "model" if case.method.linear else reuse.digest(case.mdp.features)
