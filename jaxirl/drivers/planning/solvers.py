"""`solve`, `evaluate` and `occupancy`."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from jaxirl.drivers.planning.call import Call
from jaxirl.errors import require, require_choice, require_count
from jaxirl.irl.outputs import key
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import size
from jaxirl.numerics.loops import once, sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups, evaluation, finite, optimal, soft, solving
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.jobs import Outputs
from jaxirl.runtime.options import Options
from jaxirl.shapes import ByPair, ByState, Cell, Numbers

_COLUMN_ROUNDS = 8  # columns wait for the slowest, so a cell that needs more is solved on its own


def solve(
    dynamics: Any,
    reward: ByPair = None,
    *,
    discount: Numbers = None,
    horizon: Numbers = None,
    temperature: Numbers = None,
    final_value: ByState = None,
    reward_order: str | None = None,
    method: str = "auto",
    tolerance: float = backups.TOLERANCE,
    max_iterations: int | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Optimal values and policies; soft ones at a `temperature`.

    Args:
        dynamics: `Dynamics`, an `MDP`, or anything that `read_model` takes. A list becomes the `environment`
            dimension.
        reward: by default the MDP's own. Labelled ones are matched by label, and -inf forbids an action.
        horizon: gives the results a `step` dimension. With no discount it is the MDP's own; `math.inf` is none.
        final_value: what stopping in each state is worth, in a terminal one or at the horizon.
        reward_order: "SAS", "ASS" or "SSA" for a reward that depends on the next state; "TSA" for one by step.
        method: "auto", "value-iteration", "policy-iteration" or "modified-policy-iteration".
        tolerance: bounds the error of the values.

    >>> switch = Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> solve(switch, [0, 1], discount=[0.5, 0.9]).value.values.round(6).tolist()
    [[1.0, 2.0], [9.0, 10.0]]
    """
    require_choice("method", method, optimal.METHODS)
    require(tolerance > 0, f"tolerance must be positive, not {tolerance}")
    call = Call(dynamics, options)
    call.add_reward(reward, reward_order, final_value)
    call.add_timescales(discount, horizon)
    if temperature is not None and np.any(temperature):
        call.inputs["temperature"] = call.batch.axis("temperature", temperature)
        require(call.inputs["temperature"].values.min() > 0, "temperature must be positive")
    is_soft = "temperature" in call.inputs
    require(
        method == "auto" or not (is_soft or call.timescale.steps),
        f"{method} is for discounted problems with no temperature",
    )
    limit = (soft.MAX_NEWTON_STEPS if is_soft else backups.MAX_ITERATIONS) if max_iterations is None else max_iterations
    require_count("max_iterations", limit)
    outputs = call.run(
        _Solve(method, call.timescale),
        np.float64(tolerance),
        np.int32(min(limit, 2**31 - 1)),
        keeps_policy=True,
        shares=method == "auto",
    )
    return call.dataset("solve", outputs, {"method": method, "tolerance": tolerance})


def evaluate(
    dynamics: Any,
    policy: ByPair,
    reward: ByPair = None,
    *,
    discount: Numbers = None,
    horizon: Numbers = None,
    final_value: ByState = None,
    reward_order: str | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """The values of a given policy `[S, A]`, or `[steps, S, A]` with a horizon. The rest is as for `solve`."""
    call = Call(dynamics, options)
    call.add_reward(reward, reward_order, final_value)
    call.add_policy(policy, discount, horizon)
    return call.dataset("evaluate", call.run(_Evaluate(call.timescale)), {})


def occupancy(
    dynamics: Any,
    policy: ByPair,
    start: ByState = None,
    *,
    discount: Numbers = None,
    horizon: Numbers = None,
    by_step: bool = False,
    **options: Unpack[Options],
) -> xr.DataArray:
    """Expected discounted visits by state and action; `converged` and `status` are coordinates.

    >>> switch = Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> occupancy(switch, [[0, 1], [1, 0]], [1, 0], discount=0.5, horizon=3).sum("action").values.tolist()
    [1.0, 0.75]
    """
    call = Call(dynamics, options)
    call.add_start(start)
    call.add_policy(policy, discount, horizon)
    require(call.timescale.steps or not by_step, "by_step needs a horizon")
    result = call.dataset("occupancy", call.run(_Occupancy(call.timescale, by_step)), {})
    return result.set_coords(["converged", "status"])["visits"].assign_attrs(result.attrs)


def _task(dynamics: Dynamics, cell: Cell, timescale: Timescale) -> solving.Task:
    return solving.Task(dynamics, cell["reward"], timescale.of(cell), cell.get("final_value"))


def _key(name: str, by_step: Any, *dims: str) -> str:
    return key(name, ("step", *dims) if by_step else dims)


@dataclass(frozen=True)
class _Solve:
    method: str
    timescale: Timescale

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        (dynamics, tolerance, limit), steps = shared, self.timescale.steps
        limit = jnp.minimum(limit, _COLUMN_ROUNDS) if dynamics.cell_axes else limit
        stop = {"method": self.method, "tolerance": tolerance, "max_iterations": limit}
        plan = solving.best_plan(_task(dynamics, cell, self.timescale), cell.get("temperature"), **stop)
        if dynamics.cell_axes and not steps:
            unfinished = (plan.status != Status.CONVERGED) | (plan.iterations >= limit)
            plan = plan._replace(status=first_status((unfinished, Status.NOT_RUN)))
        tables = {_key("value", steps, "state"): plan.value, _key("policy", steps, "action", "state"): plan.policy}
        return tables | {"error_bound": plan.error, "iterations": plan.iterations, "status": plan.status}


def _by_cell(dynamics: Dynamics, table: Array) -> Array:
    return table.reshape(-1, *table.shape[table.ndim - dynamics.cell_axes :])


def _finite_status(dynamics: Dynamics, table: Array) -> Array:
    return first_status((~jnp.isfinite(size(_by_cell(dynamics, table))), Status.NOT_FINITE))


def _solved(dynamics: Dynamics, solution: Array, residual: Array, discount: Array) -> Array:
    """The status of a linear system. A column that has more than rounding left is solved again on its own."""
    if dynamics.cell_axes:
        return first_status((backups.verdict(solution, residual, discount, 0.0)[1] != 0, Status.NOT_RUN))
    return backups.verdict(solution, residual, discount, backups.TOLERANCE)[1]


@dataclass(frozen=True)
class _Evaluate:
    timescale: Timescale

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        dynamics, policy, discount = shared[0], cell["policy"], cell["discount"]
        task = _task(dynamics, cell, self.timescale)
        value = solving.policy_values(task, policy)
        if self.timescale.steps:
            return {"value/step/state": value, "status": _finite_status(dynamics, value)}
        earned = sum_rows(policy * task.finite_under(policy).reward)
        change = once(dynamics.live(earned + discount * dynamics.under(policy).expect(value)[0] - value), 1)
        residual = size(change)
        if dynamics.cell_axes:  # beside a huge value, the others' residuals pass for rounding
            residual = jnp.where(backups.unsettled(change, value, discount, 0.0), jnp.inf, residual)
        return {"value/state": value, "status": _solved(dynamics, value, residual, discount)}


@dataclass(frozen=True)
class _Occupancy:
    timescale: Timescale
    by_step: bool

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        problem = dynamics, _, start = shared[0], cell["policy"], cell["start"]
        name = _key("visits", self.by_step, "action", "state")
        if self.timescale.steps:
            visits = finite.forward(*problem, self.timescale.steps, cell["discount"], cell["horizon"])
            return {name: visits if self.by_step else sum_rows(visits), "status": _finite_status(dynamics, visits)}
        visits = evaluation.discounted_visits(*problem, cell["discount"])
        residual = dynamics.live(
            start + cell["discount"] * dynamics.under(cell["policy"]).push(sum_rows(visits)[None])
        ) - sum_rows(visits)
        total = evaluation.total_mass(sum_rows(visits))[None]
        return {name: visits, "status": _solved(dynamics, total, evaluation.total_mass(residual), cell["discount"])}
