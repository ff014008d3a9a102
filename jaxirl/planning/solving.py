"""Planning as users pose it, with final values and forbidden actions: what the kernels and the drivers share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import max_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import evaluation, finite, optimal, reaching, soft
from jaxirl.planning.backups import MAX_ITERATIONS, TOLERANCE, Plan
from jaxirl.planning.timescale import Timescale
from jaxirl.planning.undiscounted import undiscounted_plan
from jaxirl.shapes import Scalar


class Task(NamedTuple):
    dynamics: Dynamics
    reward: Array
    timescale: Timescale
    final: Array | None = None  # [S]: the value of stopping, in a terminal state or at the horizon

    def at_terminals(self) -> Any:
        return 0.0 if self.final is None else self.final - self.dynamics.live(self.final)

    def earned(self) -> Array:
        """The reward, plus the final value of a terminal state on the way into it."""
        if self.final is None:
            return self.reward
        return self.reward + self.timescale.discount * self.dynamics.expect(self.at_terminals())

    def finite_under(self, policy: Array) -> "Task":
        """An action that is never taken earns nothing, even where its reward is -inf."""
        if policy.ndim == self.reward.ndim == 3 + self.dynamics.cell_axes:
            policy, self = policy[: self.timescale.steps], self._replace(reward=self.reward[: self.timescale.steps])
        return self._replace(reward=jnp.where((self.reward == -jnp.inf) & (policy == 0), 0, self.reward))


def best_plan(
    task: Task,
    temperature: Scalar = None,
    *,
    method: str = "auto",
    tolerance: Scalar = TOLERANCE,
    max_iterations: Scalar = None,
) -> Plan:
    """The optimal plan, or the soft one at a temperature."""
    dynamics, discount = task.dynamics, task.timescale.discount
    if task.timescale.steps:
        return finite.finite_plan(
            dynamics, task.reward, task.timescale.steps, discount, task.timescale.horizon, temperature, task.final
        )
    if max_iterations is None:
        max_iterations = MAX_ITERATIONS if temperature is None else soft.MAX_NEWTON_STEPS
    stop, reward = {"tolerance": tolerance, "max_iterations": max_iterations}, task.earned()
    if temperature is not None:
        plan = soft.soft_plan(dynamics, reward, discount, temperature, undiscounted=task.timescale.undiscounted, **stop)
    else:
        plan = _optimal(*lax.stop_gradient((dynamics, reward, discount)), task.timescale.undiscounted, method, **stop)
        plan = plan._replace(
            value=_with_policy_gradient(
                task.timescale.undiscounted, plan.value, dynamics, plan.policy, reward, discount
            )
        )
    never_ends = (discount == 1) & (not dynamics.can_end)
    status = first_status((never_ends, Status.INFINITE), otherwise=plan.status)
    return plan._replace(value=plan.value + task.at_terminals(), status=status)


def _optimal(
    dynamics: Dynamics,
    reward: Array,
    discount: Scalar,
    undiscounted: bool,
    method: str,
    tolerance: Scalar,
    max_iterations: Scalar,
) -> Plan:
    def discounted(limit: Scalar) -> Plan:
        return optimal.optimal_plan(
            dynamics, reward, discount, method=method, tolerance=tolerance, max_iterations=limit
        )

    if not undiscounted:
        return discounted(max_iterations)
    # Under `vmap` both branches run, so each gets no iterations where it is not wanted.
    return lax.cond(
        discount == 1,
        lambda: undiscounted_plan(dynamics, reward, tolerance, max_iterations, discount == 1),
        lambda: discounted(jnp.where(discount == 1, 1, max_iterations)),
    )


def _with_policy_gradient(undiscounted: bool, *arguments: Any) -> Array:
    """Optimal values have the derivatives of the optimal policy's values."""

    def values(dynamics: Dynamics, policy: Array, reward: Array, discount: Scalar) -> Array:
        return policy_values(Task(dynamics, reward, Timescale(discount, undiscounted=undiscounted)), policy)

    unchanged = jax.custom_jvp(lambda value, *problem: value)
    unchanged.defjvp(lambda primals, tangents: (primals[0], jax.jvp(values, primals[1:], tangents[1:])[1]))
    return jnp.asarray(unchanged(*arguments))


def policy_values(task: Task, policy: Array) -> Array:
    """`[S]`, or `[steps, S]`."""
    task = task.finite_under(policy)
    dynamics, discount = task.dynamics, task.timescale.discount
    if task.timescale.steps:
        return finite.policy_values(
            dynamics, policy, task.reward, task.timescale.steps, discount, task.timescale.horizon, task.final
        )[0]
    reward = task.earned()
    if task.timescale.undiscounted:  # a state that will never earn or end is worth 0, but makes the equations singular
        taken = lax.stop_gradient(policy) > 0
        eventful = max_rows(taken & ((reward != 0) | (reaching.ending_chance(dynamics) > 0)))
        policy = policy * (reaching.can_reach(dynamics, taken, eventful, discount == 1) | (discount < 1))
    return evaluation.policy_values(dynamics, policy, reward, discount) + task.at_terminals()
