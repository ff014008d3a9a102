"""`solve`, `evaluate` and `occupancy`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.errors import distribution, require, require_choice, require_count
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.mdp import MDP, as_mdp, checked_reward, checked_start
from jaxirl.model.validation import require_memory
from jaxirl.numerics.linear import largest
from jaxirl.numerics.loops import sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups, evaluation, finite, optimal, soft
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.programs import Indices, Job, Outputs, joined
from jaxirl.runtime.running import run

Models = Dynamics | MDP | Sequence[Dynamics | MDP]

_TABLE = ("step", "state", "action")


def solve(
    dynamics: Models,
    reward: Any = None,
    *,
    discount: Any = None,
    horizon: Any = None,
    temperature: Any = None,
    method: str = "auto",
    tolerance: float = backups.TOLERANCE,
    max_iterations: int | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Optimal values and policies; soft ones at a `temperature`.

    A list of dynamics becomes the `environment` dimension, and an MDP supplies its own reward. `method`
    is "auto", "value-iteration", "policy-iteration" or "modified-policy-iteration". `tolerance` bounds
    the error of the values. With a horizon, results have a `step` dimension.

    >>> switch = Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> solve(switch, [0, 1], discount=[0.5, 0.9]).value.values.round(6).tolist()
    [[1.0, 2.0], [9.0, 10.0]]
    """
    require_choice("method", method, optimal.METHODS)
    require(tolerance > 0, f"tolerance must be positive, not {tolerance}")
    call = _Call(dynamics, options)
    call.add_reward(reward)
    call.add_timescales(discount, horizon)
    if temperature is not None and np.any(temperature):
        call.inputs["temperature"] = call.batch.axis("temperature", temperature)
        require(call.inputs["temperature"].values.min() > 0, "temperature must be positive")
    is_soft = "temperature" in call.inputs
    require(method == "auto" or not (is_soft or call.steps), f"{method} is for discounted problems with no temperature")
    limit = (soft.MAX_NEWTON_STEPS if is_soft else backups.MAX_ITERATIONS) if max_iterations is None else max_iterations
    require_count("max_iterations", limit)
    outputs = call.run(_Solve(method, call.steps), np.float64(tolerance), np.int32(min(limit, 2**31 - 1)))
    by_step = ("step",) if call.steps else ()
    core = {"value": (*by_step, "state"), "policy": (*by_step, "state", "action")}
    return call.dataset("solve", outputs, core, {"method": method, "tolerance": tolerance})


def evaluate(
    dynamics: Models,
    policy: Any,
    reward: Any = None,
    *,
    discount: Any = None,
    horizon: Any = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """The values of a given policy `[S, A]`, or `[steps, S, A]` with a horizon."""
    call = _Call(dynamics, options)
    call.add_reward(reward)
    call.add_policy(policy, discount, horizon)
    core = {"value": ("step", "state") if call.steps else ("state",)}
    return call.dataset("evaluate", call.run(_Evaluate(call.steps)), core, {})


def occupancy(
    dynamics: Models,
    policy: Any,
    start: Any = None,
    *,
    discount: Any = None,
    horizon: Any = None,
    by_step: bool = False,
    **options: Unpack[Options],
) -> xr.DataArray:
    """Expected discounted visits by state and action; `converged` and `status` are coordinates.

    >>> switch = Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> occupancy(switch, [[0, 1], [1, 0]], [1, 0], discount=0.5, horizon=3).sum("action").values.tolist()
    [1.0, 0.75]
    """
    call = _Call(dynamics, options)
    starts = call.add("start", start, ("state",), checked_start)
    call.inputs["start"] = Batched(starts.dims, distribution("start", starts.values))
    call.add_policy(policy, discount, horizon)
    require(call.steps or not by_step, "by_step needs a horizon")
    core = {"visits": _TABLE if by_step else _TABLE[1:]}
    result = call.dataset("occupancy", call.run(_Occupancy(call.steps, by_step)), core, {})
    return result.set_coords(["converged", "status"])["visits"].assign_attrs(result.attrs)


class _Call:
    """The inputs of one planning call, as they are checked and batched."""

    def __init__(self, models: Models, options: Options) -> None:
        self.runtime, self.batch = Runtime.of(options), Batch()
        self.inputs: dict[str, Batched] = {}
        self.steps: int | None = None
        self.listed = isinstance(models, list | tuple) and len(models) > 0
        self.mdps = [as_mdp(model) for model in (models if self.listed else [models])]  # type: ignore[arg-type, union-attr]
        shapes = {(mdp.dynamics.n_states, mdp.dynamics.n_actions) for mdp in self.mdps}
        require(len(shapes) == 1, "the environments of a batch need the same numbers of states and actions")
        if self.listed:
            self.batch.add_axis("environment", len(self.mdps))
        self.distinct = list({id(mdp.dynamics): mdp.dynamics for mdp in self.mdps}.values())

    def add(self, name: str, value: Any, core: Sequence[str], check: Callable[[Dynamics, Any], Any]) -> Batched:
        """Batch an array; where it is not given, it comes from the MDPs."""
        if value is None:
            owned = [getattr(mdp, name, None) for mdp in self.mdps]
            require(all(item is not None for item in owned), f"give a {name}")
            batched = Batched(("environment",), np.stack(owned)) if self.listed else Batched((), owned[0])  # type: ignore[arg-type]
        else:
            batched = self.batch.array(name, batches.aligned(value, self.mdps[0]), core)
        check(self.distinct[0], batched.values[(0,) * len(batched.dims)])
        return batched

    def _add_table(self, name: str, batched: Batched) -> None:
        values = batched.values.swapaxes(-1, -2) if len(batched.cell_shape) > 1 else batched.values
        self.inputs[name] = Batched(batched.dims, values)

    def add_reward(self, reward: Any) -> None:
        if isinstance(reward, xr.DataArray) and "step" in reward.dims and "action" not in reward.dims:
            reward = reward.expand_dims(action=self.mdps[0].actions)
        self._add_table("reward", self.add("reward", reward, _TABLE, checked_reward))

    def add_policy(self, policy: Any, discount: Any, horizon: Any) -> None:
        batched = self.add("policy", policy, _TABLE, _check_policy_shape)
        # The steps past a shorter horizon hold zeros.
        rows = batched.values[batched.values.any((-1, -2))] if len(batched.cell_shape) == 3 else batched.values
        distribution("policy", rows)
        self._add_table("policy", batched)
        self.add_timescales(discount, horizon)
        for at, mdp in enumerate(self.mdps):
            dynamics, taken = mdp.dynamics, batched.values
            if self.listed and "environment" in batched.dims:
                taken = taken.take(at, batched.dims.index("environment"))
            if dynamics.permitted is not None:
                require(not taken[..., ~dynamics.allowed].any(), "the policy takes an action that is not allowed")
            if not self.steps and self.inputs["discount"].values.min() == 1:
                for table in taken.reshape(-1, *batched.cell_shape):
                    batches.require_endings(dynamics, table > 0)

    def add_timescales(self, discount: Any, horizon: Any) -> None:
        if discount is None and horizon is None:
            horizon = self.mdps[0].horizon
        self.inputs["discount"], horizons = batches.timescales(self.batch, discount, horizon)
        for dynamics in self.distinct:
            batches.check_timescales(dynamics, self.inputs["discount"], horizons)
        if horizons is not None:
            self.inputs["horizon"], self.steps = horizons, int(horizons.values.max())
        for name, batched in self.inputs.items():
            if len(batched.cell_shape) == 3:
                covered = batched.cell_shape[0]
                require(self.steps, f"a {name} with a step axis needs a horizon")
                require(covered >= (self.steps or 0), f"the {name} covers {covered} steps, not {self.steps}")

    def run(self, kernel: Any, *settings: Any) -> Outputs:
        """One job for each distinct dynamics."""
        first = self.distinct[0]
        table_bytes = 8 * first.n_states * (first.n_actions + 1) * (self.steps or 1)
        kept = table_bytes if isinstance(kernel, _Solve) else table_bytes // (self.steps or 1)
        require_memory("the result", self.batch.size * kept)
        io_bytes = table_bytes + sum(8 * int(np.prod(item.cell_shape)) for item in self.inputs.values())
        work_bytes = first.nbytes // first.n_actions + 6 * table_bytes

        def job(dynamics: Dynamics, offset: int, size: int) -> Job:
            def cells(indices: Indices) -> Any:
                return self.batch.take(self.inputs, indices + offset)

            def cost(indices: Indices) -> Any:
                return self.batch.take({"discount": self.inputs["discount"]}, indices + offset)["discount"]

            return Job(kernel, (dynamics, *settings), size, cells, io_bytes, work_bytes, cost, 1 + 2**22 // io_bytes)

        if len(self.distinct) == 1:
            return run([job(first, 0, self.batch.size)], self.runtime)[0]
        each = self.batch.size // len(self.mdps)  # environment is the slowest axis
        return joined(run([job(mdp.dynamics, at * each, each) for at, mdp in enumerate(self.mdps)], self.runtime))

    def dataset(self, kind: str, outputs: Outputs, core: dict[str, Any], settings: dict[str, Any]) -> xr.Dataset:
        scalars = batches.scalar_coords(
            **{name: self.inputs.get(name) for name in ("discount", "horizon", "temperature")}
        )
        variables = self.batch.variables(outputs, core)
        return batches.dataset(kind, variables, self.batch.coords | scalars, self.mdps[0], settings, self.runtime)


def _check_policy_shape(dynamics: Dynamics, policy: Any) -> None:
    pairs = (dynamics.n_states, dynamics.n_actions)
    require(
        pairs in (policy.shape, policy.shape[1:]),
        f"policy must hold probabilities of shape {list(pairs)}, or one such table a step, not {list(policy.shape)}",
    )


@dataclass(frozen=True)
class _Solve:
    method: str
    steps: int | None

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        dynamics, tolerance, limit = shared
        problem, stop = (dynamics, cell["reward"]), {"tolerance": tolerance, "max_iterations": limit}
        if self.steps:
            plan = finite.finite_plan(*problem, self.steps, cell["discount"], cell["horizon"], cell.get("temperature"))
        elif "temperature" in cell:
            plan = soft.soft_plan(*problem, cell["discount"], cell["temperature"], **stop)
        else:
            plan = optimal.optimal_plan(*problem, cell["discount"], method=self.method, **stop)
        return {"error_bound" if name == "error" else name: value for name, value in plan._asdict().items()}


def _finite_status(values: Any) -> Any:
    return first_status((~jnp.isfinite(values).all(), Status.NOT_FINITE))


@dataclass(frozen=True)
class _Evaluate:
    steps: int | None

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        problem = dynamics, policy, reward = shared[0], cell["policy"], cell["reward"]
        if self.steps:
            value, _ = finite.policy_values(*problem, self.steps, cell["discount"], cell["horizon"])
            return {"value": value, "status": _finite_status(value)}
        value = evaluation.policy_values(*problem, cell["discount"])
        backed_up = dynamics.live(sum_rows(policy * backups.action_values(dynamics, reward, cell["discount"], value)))
        _, status = backups.verdict(value, largest(backed_up - value), cell["discount"], backups.TOLERANCE)
        return {"value": value, "status": status}


@dataclass(frozen=True)
class _Occupancy:
    steps: int | None
    by_step: bool

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        problem = dynamics, _, start = shared[0], cell["policy"], cell["start"]
        if self.steps:
            visits = finite.forward(*problem, self.steps, cell["discount"], cell["horizon"])
            return {"visits": visits if self.by_step else sum_rows(visits), "status": _finite_status(visits)}
        visits = evaluation.discounted_visits(*problem, cell["discount"])
        residual = dynamics.live(start + cell["discount"] * dynamics.push(visits)) - sum_rows(visits)
        _, status = backups.verdict(visits.sum(), evaluation.total_mass(residual), cell["discount"], backups.TOLERANCE)
        return {"visits": visits, "status": status}
