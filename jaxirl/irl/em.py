"""EM for several MaxEnt agents, as one compiled loop.

Each step is an E-step, and then one Fisher-scoring M-step from the last weights. Secant updates learn the information
that the hidden types withhold, and lengthen the step by that. A step is kept only if the objective rose.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxirl.identity import ByValue
from jaxirl.irl import descent
from jaxirl.irl.descent import Evaluation
from jaxirl.irl.maxent_loss import Loss, gram
from jaxirl.irl.method import Problem
from jaxirl.irl.priors import Penalty
from jaxirl.irl.rewards import RewardFunction
from jaxirl.numerics.linear import cholesky, matmul
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning.evaluation import DIRECT_STATES
from jaxirl.planning.timescale import Timescale
from jaxirl.shapes import Cell

_ABSENT = -1e3  # the logit of a type that this cell does not use


def _accelerated() -> optax.GradientTransformationExtraArgs:
    """Jamshidian and Jennrich's (1997) quasi-Newton acceleration: BFGS on what the inverse curvature lacks."""

    def update(gradient: Any, state: Any, params: Any = None, *, curvature: Array, **_: Any) -> tuple[Any, Any]:
        extra, moved, turned = state[0], params - state[1], gradient - state[2]
        factor = cholesky(curvature + jnp.diag(descent.ridge(curvature)))
        plain = jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(params), dtype=params.dtype))
        guessed, bend = matmul(plain + extra, turned), matmul(moved, turned)
        cross = jnp.outer(moved, guessed)
        extra += ((1 + matmul(turned, guessed) / bend) * jnp.outer(moved, moved) - cross - cross.T) / bend
        step = matmul(plain, gradient)
        longer = (bend > 0) & (matmul(gradient, matmul(extra, gradient)) >= -matmul(gradient, step) / 2)
        extra = jnp.where(longer, extra, 0)
        return step + matmul(extra, gradient), (extra, params, gradient)

    def first(params: Any) -> Any:
        return jnp.zeros((len(params),) * 2, params.dtype), params, jnp.zeros_like(params)

    return optax.GradientTransformationExtraArgs(first, update)  # type: ignore[arg-type]


class _Joint:
    """The parameters are a common row and a row for each agent, and then the mixing's logits.

    An agent's are `common * gains[0] + own * gains[1]`. Those that are not `free` have a standard normal prior, which
    is a subject's about the population's, and which holds unused ones at 0.
    """

    def __init__(self, loss: Loss, evidence: Any, cell: Cell) -> None:
        self.loss, self.evidence, self.cell = loss, evidence, cell
        self.free, self.active = cell["free"], cell["active"]

    def split(self, params: Array) -> tuple[Array, Array]:
        return params[: self.free.size].reshape(self.free.shape), params[self.free.size :].reshape(-1, len(self.active))

    def agents(self, params: Array) -> Array:
        rows, gains = self.split(params)[0], self.cell["gains"]
        return rows[0] * gains[0] + rows[1:] * gains[1]

    def log_mixing(self, params: Array) -> Array:
        return jax.nn.log_softmax(jnp.where(self.active, self.split(params)[1], _ABSENT))

    def penalty(self, params: Array) -> Array:
        """Each share and transition gets one pseudo-count, so that none reaches 0."""
        rows = self.split(params)[0]
        weights = jax.vmap(self.loss.penalty)(rows * self.free).sum() + ((rows * ~self.free) ** 2).sum() / 2
        return weights - (self.log_mixing(params) * self.active).sum()

    def by_unit(self, log_policy: Array, log_mixing: Array) -> Array:
        return jnp.asarray(
            self.evidence.by_unit(log_policy.reshape(len(log_policy), -1), log_mixing, len(self.cell["times"]))
        )

    def _expected(self, params: Array, log_policy: Array) -> tuple[Array, tuple[Array, Array]]:
        """The E-step: the log-likelihood, and the expected counts of decisions and of types."""
        likelihood = jax.value_and_grad(lambda *tables: matmul(self.by_unit(*tables), self.cell["times"]), (0, 1))
        return likelihood(log_policy, self.log_mixing(params))  # type: ignore[no-any-return]

    def _evaluation(self, params: Array, likelihood: Array, gradient: Array, *rest: Any) -> Evaluation:
        (penalty, slope), (curvature, log_policy, values, status) = jax.value_and_grad(self.penalty)(params), rest
        noise = 16 * jnp.finfo(params.dtype).eps * (self.cell["size"] * (jnp.abs(values).max() + 1) + jnp.abs(penalty))
        return Evaluation(penalty - likelihood, noise, slope - gradient, curvature, log_policy, (values, status.max()))

    def with_fisher(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        def one(each: tuple[Array, Array]) -> Any:
            value, status = self.loss.solve(*each)
            (log_policy, _), (scores, _) = self.loss.derivatives(each[0], value)
            return value, status, log_policy[0], scores[:, 0]

        values, status, log_policy, scores = lax.map(one, (self.agents(params), inner[0]))
        likelihood, (counts, mixed) = self._expected(params, log_policy)
        backwards = jax.vjp(lambda params: (self.agents(params), self.log_mixing(params)), params)[1]
        (gradient,) = backwards(((scores * counts[:, None]).sum((2, 3)), mixed))
        fishers = jax.vmap(gram)(scores, counts.sum(1, keepdims=True) * jnp.exp(log_policy))
        spread = jax.jacfwd(self.agents)(params)
        fisher = matmul(spread.reshape(-1, len(params)).T, matmul(fishers, spread).reshape(-1, len(params)))
        prior = jnp.where(self.free, jax.vmap(self.loss.prior_curvature)(self.split(params)[0]), 1)
        mixed += 1
        of_mixing = jnp.maximum(mixed.sum(1, keepdims=True) * jnp.exp(self.log_mixing(params)), mixed)
        return self._evaluation(
            params, likelihood, gradient, fisher + jnp.diag(jnp.append(prior, of_mixing)), log_policy, values, status
        )

    def with_gradient(self, params: Array, inner: tuple[Array, Array]) -> Evaluation:
        values, status = lax.map(lambda each: self.loss.solve(*each), (self.agents(params), inner[0]))

        def tables(params: Array) -> tuple[Array, Array]:
            agents = self.agents(params), values
            return lax.map(
                lambda each: self.loss.outputs(each[0], each[1], DIRECT_STATES)[0][0], agents
            ), self.log_mixing(params)

        (log_policy, _), backwards = jax.vjp(tables, params)
        likelihood, expected = self._expected(params, log_policy)
        return self._evaluation(params, likelihood, backwards(expected)[0], None, log_policy, values, status)


@dataclass(frozen=True)
class EM:
    """One run from `cell["start"]`, as a kernel. Without `fisher`, L-BFGS takes the E-step's gradient."""

    reward: ByValue[RewardFunction | None]
    timescale: Timescale
    learn_discount: bool
    fisher: bool

    def __call__(self, shared: Any, cell: Cell) -> dict[str, Array]:
        (dynamics, features, evidence), start = shared, cell["start"]
        nothing = jnp.zeros((1, dynamics.n_states, dynamics.n_actions), start.dtype)
        given = None if features is None else features.T
        problem = Problem(dynamics, nothing, self.timescale.of(cell), given, Penalty(*cell["prior"]))
        joint = _Joint(loss := Loss(problem, self.reward.value, self.learn_discount), evidence, cell)
        tolerance = jnp.maximum(cell["tolerance"], 1e3 * jnp.finfo(start.dtype).eps)
        state, steps = descent.minimise(
            joint.with_fisher if self.fisher else joint.with_gradient,
            start,
            (jnp.zeros((len(joint.active), dynamics.n_states), start.dtype), jnp.int32(0)),
            _accelerated() if self.fisher else optax.scale_by_lbfgs(),
            backtrack=True,
            watched=jnp.array(False),
            size=cell["size"],
            tolerance=tolerance,
            max_steps=cell["max_steps"],
        )
        at, log_mixing = state.at, joint.log_mixing(state.params)
        weights, discounts = jax.vmap(loss.split)(joint.agents(state.params))
        status = first_status(
            (~jnp.isfinite(at.loss), Status.NOT_FINITE),
            (at.inner[1] != Status.CONVERGED, at.inner[1]),
            (state.promised <= tolerance, Status.CONVERGED),
            (steps >= cell["max_steps"], Status.ITERATION_LIMIT),
            otherwise=Status.PRECISION_LIMIT,
        )
        return {
            "params": state.params,
            "gradient": at.gradient,
            "objective": -at.loss,
            "iterations": steps,
            "status": status,
            "by_unit": joint.by_unit(at.log_policy, log_mixing),
            "log_policy": dynamics.restrict(at.log_policy, -jnp.inf),
            "mixing": jnp.exp(log_mixing),
            "weights": jax.vmap(loss.rewards.reported)(weights),
            "reward": jax.vmap(loss.full_reward)(weights),
            "discounts": discounts,
            "units": loss.rewards.units,
        }
