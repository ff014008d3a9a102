"""Pure functions of one problem, for use under your own `jit`, `vmap` and `grad`.

They follow the caller's precision, so enable x64 for discounts near 1. They check shapes only.
Tables are `[S, A]`, after a step axis where they vary by step. A `horizon` is static; an optional
traced `length` up to it lets one program serve several horizons. A reward of -inf forbids
its action. `final_value[S]` is what stopping is worth, in a terminal state or at the horizon.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxirl import metrics
from jaxirl.errors import InputError, require, require_choice
from jaxirl.exploration import ace, bounds
from jaxirl.exploration.ace import Ace
from jaxirl.identity import ByValue
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.irl import outputs
from jaxirl.irl.method import Method, Problem
from jaxirl.irl.priors import Prior
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.status import Status
from jaxirl.planning import backups, evaluation, finite, optimal, solving
from jaxirl.planning.backups import MAX_ITERATIONS, TOLERANCE, Plan
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, Timescale
from jaxirl.shapes import ByPair, Features, Reward, Scalar, States, Table, Weights, flip

__all__ = [
    "Ace", "Plan", "Status", "accuracy", "action_values", "error_bound", "evaluate", "fit", "generative_accuracy",
    "log_likelihood", "occupancy", "optimal_values", "plausible_accuracy", "push", "soft_values", "solve_ace",
    "value_loss", "width", "wrong_states",
]  # fmt: skip


def _floats(values: Any) -> Array:
    array = jnp.asarray(values)
    return array.astype(jnp.result_type(float))


def _table(dynamics: Dynamics, values: Any, horizon: int | None = None) -> Array:
    array, pairs = _floats(values), (dynamics.n_states, dynamics.n_actions)
    chex.assert_shape(array, {1: pairs[:1], 2: pairs}.get(array.ndim, (horizon or 0, *pairs)))
    return flip(array)


def _discount(dynamics: Dynamics, discount: Scalar, horizon: int | None) -> Array:
    require(discount is not None or horizon, "give a discount, a horizon, or both")
    require(
        (horizon or 0) in range(1, (dynamics.n_steps or 0) + 1) or not dynamics.n_steps,
        f"the dynamics need a horizon of at most {dynamics.n_steps}",
    )
    return _floats(1.0 if discount is None else discount)


def _task(
    dynamics: Dynamics, reward: Reward, discount: Scalar, horizon: int | None, length: Scalar, final: Any
) -> solving.Task:
    kind, undiscounted = DEADLINE if horizon else DISCOUNTED, dynamics.can_end and not horizon
    timescale = Timescale(_discount(dynamics, discount, horizon), length, kind, horizon, undiscounted)
    final = None if final is None else jnp.broadcast_to(_floats(final), dynamics.n_states)
    return solving.Task(dynamics, _table(dynamics, reward, horizon), timescale, final)


def _plan(plan: Plan) -> Plan:
    return plan._replace(policy=flip(plan.policy), log_policy=jax.tree.map(flip, plan.log_policy))


@jax.jit
def action_values(dynamics: Dynamics, reward: Reward, discount: Scalar, value: States) -> Table:
    """One backup: `Q = r + discount * P V`."""
    return flip(backups.action_values(dynamics, _table(dynamics, reward), discount, _floats(value)))


@jax.jit
def push(dynamics: Dynamics, flow: Table) -> States:
    """Where the mass on each state and action is one step later."""
    return dynamics.push(_table(dynamics, flow))


@partial(jax.jit, static_argnames=("horizon", "method"))
def optimal_values(
    dynamics: Dynamics,
    reward: Reward,
    discount: Scalar = None,
    *,
    horizon: int | None = None,
    length: Scalar = None,
    final_value: States | None = None,
    method: str = "auto",
    tolerance: Scalar = TOLERANCE,
    max_iterations: Scalar = MAX_ITERATIONS,
) -> Plan:
    """`V = max_a r + discount * P V`. Its gradient is that of the optimal policy's value."""
    require_choice("method", method, optimal.METHODS)
    task = _task(dynamics, reward, discount, horizon, length, final_value)
    return _plan(solving.best_plan(task, method=method, tolerance=tolerance, max_iterations=max_iterations))


@partial(jax.jit, static_argnames="horizon")
def soft_values(
    dynamics: Dynamics,
    reward: Reward,
    discount: Scalar = None,
    *,
    temperature: Scalar = 1.0,
    horizon: int | None = None,
    length: Scalar = None,
    final_value: States | None = None,
    tolerance: Scalar = TOLERANCE,
) -> Plan:
    """`V = temperature * log sum_a exp(Q / temperature)`, differentiable in reward, discount and temperature.

    >>> import jaxirl as ji
    >>> switch = ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    >>> slope = jax.grad(lambda reward: soft_values(switch, reward, 0.9).value[0])(jnp.array([0.0, 1.0]))
    >>> round(float(slope.sum()), 3)
    10.0
    """
    task = _task(dynamics, reward, discount, horizon, length, final_value)
    return _plan(solving.best_plan(task, temperature, tolerance=tolerance))


@partial(jax.jit, static_argnames="horizon")
def evaluate(
    dynamics: Dynamics,
    policy: Table,
    reward: Reward,
    discount: Scalar = None,
    *,
    horizon: int | None = None,
    length: Scalar = None,
    final_value: States | None = None,
) -> Array:
    """A policy's values: `[S]`, or `[horizon, S]`."""
    task = _task(dynamics, reward, discount, horizon, length, final_value)
    return solving.policy_values(task, _table(dynamics, policy, horizon))


@partial(jax.jit, static_argnames="horizon")
def occupancy(
    dynamics: Dynamics,
    policy: Table,
    start: States,
    discount: Scalar = None,
    *,
    horizon: int | None = None,
    length: Scalar = None,
) -> Table:
    """Expected discounted visits: `[S, A]`, or `[horizon, S, A]`."""
    problem = dynamics, _table(dynamics, policy, horizon), _table(dynamics, start)
    discount = _discount(dynamics, discount, horizon)
    return flip(
        finite.forward(*problem, horizon, discount, length)
        if horizon
        else evaluation.discounted_visits(*problem, discount)
    )


@partial(jax.jit, static_argnames="horizon")
def log_likelihood(
    dynamics: Dynamics,
    reward: Reward,
    counts: Table,
    discount: Scalar = None,
    *,
    temperature: Scalar = 1.0,
    horizon: int | None = None,
    length: Scalar = None,
) -> Array:
    """Of decisions by a soft-optimal agent, differentiable in all but the horizon. `counts` are their weights.

    With a horizon, `counts[S, A]` are of an agent that always looks that far, and `counts[horizon, S, A]` of one
    with a deadline. It is -inf where the soft values do not exist.
    """
    plan = soft_values(dynamics, reward, discount, temperature=temperature, horizon=horizon, length=length)
    counts = flip(_table(dynamics, counts, horizon))
    total = (counts * (plan.log_policy[0] if counts.ndim < plan.policy.ndim else plan.log_policy)).sum()
    return jnp.where(plan.status == Status.INFINITE, -jnp.inf, total)


def fit(
    method: Method,
    dynamics: Dynamics,
    counts: Table,
    discount: Scalar,
    features: Features | None = None,
    *,
    initial: Weights | None = None,
) -> dict[str, Array]:
    """One discounted IRL fit to `counts[S, A]` of decisions. It has no derivatives; `log_likelihood` has."""
    timescale = Timescale(_floats(discount), undiscounted=dynamics.can_end)
    require(DISCOUNTED in method.timescales, f"{method.name} takes a horizon; use jaxirl.fit")
    method.check(dynamics, replace(timescale, discount=0.0))
    one = Demonstrations.from_arrays([0], [0])
    require(method.channels(one, timescale)[1] == 1, f"{method.name} needs whole episodes here; use jaxirl.fit")
    prior = jax.tree.map(_floats, Prior.of(getattr(method, "prior", None)).penalty) if method.takes_prior else None
    given = (None if array is None else _floats(array) for array in (features, initial))
    prepared = method.prepare(
        dynamics, dynamics.n_states if features is None else jnp.shape(_floats(features))[-1], None
    )
    by_state = method.takes_prior and Prior.of(getattr(method, "prior", None)).states
    tallies = flip(_table(dynamics, counts))[None]
    problem = Problem(prepared, tallies, timescale, next(given), prior, next(given), state_weights=by_state)
    return _fit(ByValue(method.program()), problem)


@partial(jax.jit, static_argnums=0)
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fit(method: ByValue[Method], problem: Problem) -> dict[str, Array]:
    return {
        name: x for name, x in outputs.by_name(outputs.fit_outputs(method.value, problem)).items() if name[0] != "_"
    }


@_fit.__wrapped__.defjvp  # type: ignore[attr-defined]
def _no_derivatives(*_: Any) -> Any:
    raise InputError("kernels.fit has no derivatives; differentiate kernels.log_likelihood, soft_values or occupancy")


@jax.jit
def wrong_states(policy: Table, expert: Table) -> Array:
    """How many states take an action that the expert never would. A tied state counts by its wrong share."""
    return metrics.wrong_states(_floats(policy), expert)


@jax.jit
def value_loss(dynamics: Dynamics, policy: Table, reward: Reward, discount: Scalar) -> Array:
    """`max_s V*(s) - V^policy(s)` under the true reward and discount."""
    best = optimal_values(dynamics, reward, discount).value
    return metrics.value_loss(dynamics, _table(dynamics, policy), _table(dynamics, reward), best, discount)


@partial(jax.jit, static_argnames="clip")
def width(visits: Table, delta: Scalar = 0.1, r_max: Scalar = 1.0, *, clip: bool = True) -> Table:
    """AceIRL's reward uncertainty C (Definition C.12), from `visits[H, S, A]`."""
    chex.assert_rank(visits, 3)
    # In the layout of the kernels on either side, so that XLA cancels the transposes.
    return flip(bounds.width(flip(_floats(visits)), delta, r_max, clip))


@jax.jit
def error_bound(dynamics: Dynamics, widths: Table, r_max: Scalar = 1.0, plausible: Any = None) -> Table:
    """(EB1); or (EB2), over the policies that keep to the mask `plausible[H, S, A]`."""
    mask = None if plausible is None else flip(plausible)
    return flip(bounds.error_bound(dynamics, _table(dynamics, widths, len(widths)), r_max, mask))


@jax.jit
def accuracy(dynamics: Dynamics, start: States, errors: Table) -> Array:
    """`4 max_a E^0(s_0, a)`: AceIRL stops once this is at most epsilon."""
    return bounds.accuracy(dynamics, _floats(start), _table(dynamics, errors, len(errors)))


@jax.jit
def generative_accuracy(widths: Table) -> Array:
    """`2 H max C`: uniform sampling stops once this is at most epsilon."""
    return bounds.generative_accuracy(widths)


def _plausible(dynamics: Dynamics, start: Array, like: Array, reward: Reward, epsilon: Scalar) -> bounds.Plausible:
    table = jnp.broadcast_to(_table(dynamics, reward, len(like)), like.shape)
    return bounds.plausible_set(dynamics, start, table, epsilon)


@jax.jit
def plausible_accuracy(dynamics: Dynamics, start: States, widths: Table, reward: Reward, epsilon: Scalar) -> Array:
    """The accuracy update: the most width that a policy within `10 epsilon` of optimal for `reward` collects."""
    start, gain = _floats(start), _table(dynamics, widths, len(widths))
    return bounds.plausible_return(dynamics, start, gain, _plausible(dynamics, start, gain, reward, epsilon))


@jax.jit
def solve_ace(
    dynamics: Dynamics,
    start: States,
    visits: Table,
    episodes: Scalar = 1.0,
    *,
    delta: Scalar = 0.1,
    reward: ByPair = None,
    epsilon: Scalar = None,
    tolerance: Scalar = 1e-3,
    max_iterations: Scalar = 20_000,
) -> Ace:
    """(ACE): the policy whose next `episodes` most shrink the width, given `visits[H, S, A]` so far.

    With `reward` and `epsilon`, only policies within `10 epsilon` of optimal count. The optimum lies
    between `lower` and `upper`, which are within `tolerance` of each other if `status` is 0.
    """
    require((reward is None) == (epsilon is None), "the plausibility constraint needs both reward and epsilon")
    start, game = _floats(start), ace.game(_table(dynamics, visits, len(visits)), delta, episodes)
    if reward is not None:
        game = game._replace(plausible=_plausible(dynamics, start, game.scale, reward, epsilon))
    solution = ace.solve_ace(dynamics, start, game, tolerance=tolerance, max_iterations=max_iterations)
    return solution._replace(policy=flip(solution.policy), visits=flip(solution.visits))
