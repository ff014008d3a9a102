"""The soft agent of one goal, or of none, under any dynamics and timescale."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxirl.irl.rewards import linear_reward
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.status import Status, first_status, usable
from jaxirl.planning.backups import NEVER
from jaxirl.planning.solving import Task, best_plan
from jaxirl.planning.timescale import DEADLINE, LOOKAHEAD, Timescale
from jaxirl.routing.moves import SURE
from jaxirl.shapes import Cell

_LATE = -1e200  # what missing the deadline is worth: any chance of it outweighs every reward
DOOMED = -1e20


def bound_for(dynamics: Dynamics, goal: Array, safe: Array) -> Dynamics:
    """Episodes end at the goal, and only actions that are sure to stay `safe` remain."""
    ended = ~safe | (jnp.arange(len(safe)) == goal)
    sure = dynamics.restrict(dynamics.expect(safe.astype(dynamics.table.dtype)) > SURE, False)
    return replace(dynamics.ending_at(ended), permitted=sure | ended)


@dataclass(frozen=True)
class OneGoal:
    """With `places`, a cell gives the log-policy at those steps and states, and its slopes in the weights and the
    discount. Without, it gives the whole log-policy and the values."""

    timescale: Timescale

    def __call__(self, shared: Any, cell: Cell) -> dict[str, Array]:
        (dynamics, features), kind = shared, self.timescale.kind
        if bound := "goal" in cell:
            dynamics = bound_for(dynamics, cell["goal"], cell["safe"])

        def agent(point: Array) -> tuple[Array, tuple[Array, Array]]:
            reward, timescale = linear_reward(features, point[:-1]), self.timescale.of(cell | {"discount": point[-1]})
            final, before = None, jnp.int32(Status.CONVERGED)
            if bound and kind == LOOKAHEAD:
                best = best_plan(Task(dynamics, reward, Timescale(point[-1], undiscounted=self.timescale.undiscounted)))
                final, before = best.value, best.status
            elif bound and kind == DEADLINE:
                final = jnp.where(jnp.arange(dynamics.n_states) == cell["goal"], 0, _LATE)
            plan: Any = best_plan(Task(dynamics, reward, timescale, final), 1.0, tolerance=1e-11)
            steps = slice(None) if kind == DEADLINE else slice(1) if kind == LOOKAHEAD else None
            value, log_policy = plan.value[steps], plan.log_policy[steps]
            log_policy = jnp.where(value[:, None] < DOOMED, NEVER, log_policy)
            if "places" in cell:
                log_policy = log_policy[cell["places"][0], :, cell["places"][1]]
            return log_policy, (value[0], first_status((~usable(before), before), otherwise=plan.status))

        point = jnp.append(cell["weights"], cell["discount"])
        if "places" not in cell:
            log_policy, (value, status) = agent(point)
            return {"log_policy": log_policy, "value": value, "status": status}
        log_policy, linear, (_, status) = jax.linearize(agent, point, has_aux=True)
        slopes = jax.vmap(linear, out_axes=-1)(jnp.eye(len(point), dtype=point.dtype))
        return {
            "log_policy": log_policy,
            "slopes": jnp.where(log_policy[..., None] < DOOMED, 0, slopes),
            "status": status,
        }
