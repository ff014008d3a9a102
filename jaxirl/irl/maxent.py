"""Maximum causal entropy IRL: the reward under which a soft-optimal agent best explains the log."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxirl.errors import require, require_choice, require_count
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.irl import descent, maxent_values, normal_equations
from jaxirl.irl.maxent_loss import Loss, lu_bytes, score_bytes
from jaxirl.irl.maxent_paper import PaperMaxEnt
from jaxirl.irl.maxent_visits import MeasureLoss, VisitLoss
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.irl.priors import FEW_WEIGHTS, Prior
from jaxirl.irl.rewards import RewardFunction
from jaxirl.irl.sensitivity import sensitivity
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning.backups import NEVER
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, LOOKAHEAD, Timescale
from jaxirl.shapes import Scalar, flip

AUTO_PRIORS = ("sparse(3)", "sparse(30)", "gaussian(1)", "gaussian(10)")
WITH_STATES = ("sparse(3)+states", "gaussian(1)+states", "gaussian(10)+states")
FISHER_PARAMETERS = 64  # with more, L-BFGS's many cheap steps win
SAMPLED_STATES = 512  # with more, sampling for intervals would take minutes
SCORE_BYTES = 2e8  # the most memory for the derivatives of the policy in every parameter


class _Search(NamedTuple):
    """What to minimise, from where and by which steps, and how its variables give the parameters."""

    evaluate: Callable[[Array, Any], descent.Evaluation]
    start: Array
    direction: optax.GradientTransformation
    decode: Callable[[Array], tuple[Any, ...]] = lambda params: (params,)
    status: Scalar = Status.CONVERGED


@dataclass(frozen=True)
class MaxEnt(Method):
    """Maximum causal entropy on the soft backups, at temperature 1.

    Args:
        prior: a standard deviation, a `Prior`, or None for plain maximum likelihood. "auto" is
            `Prior.gaussian(10)`, and lets `cross_validate` choose where there are many weights.
        objective: "likelihood" of the demonstrated actions, or "occupancy" matching.
        optimiser: "fisher", "lbfgs", any optax optimiser, or "auto" to choose by size.
        reward: a `RewardFunction`, in place of a reward that is linear in the features.
        learn_discount: fit the discount too, starting from the one given.
        deadline: with a horizon H, each episode has H decisions in all, so the policy changes by step.
            By default the agent looks H steps ahead at every decision.
        tolerance: stop when a step can gain less log-likelihood than this.
        max_steps: the most evaluations of the objective.
    """

    prior: Prior | float | str | None = "auto"
    objective: str = "likelihood"
    optimiser: Any = "auto"
    reward: RewardFunction | None = None
    learn_discount: bool = False
    deadline: bool = False
    tolerance: float = 1e-7
    max_steps: int = 10_000

    name, temperature, takes_prior, takes_occupancy = "maxent", 1.0, True, True

    def __post_init__(self) -> None:
        Prior.of(self.prior)
        require_choice("objective", self.objective, ("likelihood", "occupancy"))
        require_count("max_steps", self.max_steps)
        if not isinstance(descent.as_transformation(self.optimiser), optax.GradientTransformation):
            require_choice("optimiser", self.optimiser, ("auto", "fisher", "lbfgs"))

    @staticmethod
    def paper(*, restarts: int = 10, steps: int = 200, rate: float = 0.01, seed: int = 0) -> PaperMaxEnt:
        """Algorithm 2 of the effective-horizon paper, as its published code runs it. Takes a horizon."""
        return PaperMaxEnt(restarts, steps, rate, seed)

    @property
    def timescales(self) -> tuple[str, ...]:  # type: ignore[override]
        return (DEADLINE,) if self.deadline else (DISCOUNTED, LOOKAHEAD)

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.reward is None

    def n_weights(self, n_features: int) -> int:
        return n_features if self.reward is None else sum(map(np.size, jax.tree.leaves(self.reward.parameters)))

    def priors(self, dynamics: Dynamics, n_weights: int, with_features: bool) -> Any:
        if self.prior != "auto" or n_weights < FEW_WEIGHTS:
            return None
        if not self.linear:
            return ("gaussian(0.3)", *AUTO_PRIORS[2:])
        extended = n_weights + dynamics.n_states
        quick = (
            self.may_use_values(self.prepare(dynamics, extended, None), extended, None) or extended <= FISHER_PARAMETERS
        )
        return WITH_STATES * (with_features and quick and not self.deadline) + AUTO_PRIORS

    def prepare(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> Dynamics:
        small = dynamics.n_states <= min(n_weights, maxent_values.NEWTON_STATES) and not dynamics.is_traced
        small = small and not dynamics.layout.spread
        return dynamics.regular if small and self.may_use_values(dynamics.regular, n_weights, steps) else dynamics

    def with_reward(self, reward: RewardFunction) -> Self | None:
        return replace(self, reward=reward) if self.linear else None

    def program(self) -> Self:
        shared = copy.copy(self)  # `replace` would lose what a subclass keeps outside its fields
        object.__setattr__(shared, "prior", None)
        return shared

    def check(self, dynamics: Dynamics, timescale: Timescale) -> None:
        require(self.deadline or dynamics.n_steps is None, "per-step dynamics need MaxEnt(deadline=True)")
        require(
            timescale.kind != LOOKAHEAD or self.objective == "likelihood",
            "occupancy matching over a horizon needs MaxEnt(deadline=True)",
        )

    def takes_padding(self, with_features: bool) -> bool:
        """A subclass, or a reward function, may count on the number of states."""
        return with_features and self.linear and type(self) is MaxEnt

    def channels(self, demos: Demonstrations, timescale: Timescale) -> tuple[Codes, int]:
        if not self.deadline and self.objective == "likelihood":
            return super().channels(demos, timescale)
        horizon, steps = timescale.horizon, timescale.steps
        longest = int(demos.lengths.max(initial=1))
        require(
            not self.deadline or longest <= horizon,
            f"an episode has {longest} decisions, more than the deadline of {horizon}",
        )
        return demos.step, steps or 1 << (longest - 1).bit_length()

    def uses_fisher(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> bool:
        small = n_weights <= FISHER_PARAMETERS and score_bytes(dynamics, n_weights, steps) <= SCORE_BYTES
        return bool(self.optimiser == "fisher" or (self.optimiser == "auto" and small and self.reward is None))

    def may_use_values(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> bool:
        """Whether one weight per state would be found by Newton's method on the values."""
        plain = self.objective == "likelihood" and self.reward is None and not self.learn_discount and steps is None
        many = self.optimiser == "auto" and n_weights >= dynamics.n_states and n_weights > FISHER_PARAMETERS
        return plain and many and maxent_values.suits(dynamics)

    def cell_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int:
        if self.may_use_values(dynamics, n_weights, steps):
            return 24 * dynamics.nbytes + normal_equations.factor_bytes(dynamics.storage)
        fisher = self.uses_fisher(dynamics, n_weights, steps)
        scores = 4 * score_bytes(dynamics, (n_weights if fisher else 1) + 2, steps)
        return dynamics.nbytes + scores + lu_bytes(dynamics, steps, fisher) + 800 * n_weights

    def error_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int | None:
        if self.objective != "likelihood":
            return None
        return 6 * score_bytes(dynamics, n_weights, steps) + lu_bytes(dynamics, steps, True) + 48 * n_weights**2

    def _loss(self, problem: Problem) -> Loss:
        kind = MeasureLoss if problem.start is not None else VisitLoss if self.objective == "occupancy" else Loss
        return kind(problem, self.reward, self.learn_discount)

    def _search(self, model: Loss) -> _Search:
        dynamics, sizes = model.dynamics, (len(model.start), model.steps)
        # The Hessian in the values is too ill-conditioned for float32.
        exact = model.has_fisher and model.rewards.by_state and model.counts.dtype == np.float64
        if exact and self.may_use_values(dynamics, *sizes):
            values = maxent_values.ValueLoss(model)  # any values belong to some reward, so any start will do
            newton = descent.scale_by_curvature(values.newton_step)
            return _Search(values.with_hessian, values.start, newton, model.from_values)
        start, status = model.feasible_start() if model.undiscounted else (model.start, Status.CONVERGED)
        if model.has_fisher and self.uses_fisher(dynamics, *sizes):
            return _Search(model.with_fisher, start, descent.scale_by_curvature(), status=status)
        ours = isinstance(self.optimiser, str)
        direction = optax.scale_by_lbfgs() if ours else descent.as_transformation(self.optimiser)
        return _Search(model.with_gradient, start, direction, status=status)

    def fit(self, problem: Problem) -> Fit:
        dynamics, model = problem.dynamics, self._loss(problem)
        search, dtype = self._search(model), model.counts.dtype
        tolerance = max(self.tolerance, 1e3 * float(jnp.finfo(dtype).eps))
        state, evaluations = descent.minimise(
            search.evaluate,
            search.start,
            (jnp.zeros(dynamics.n_states, dtype), jnp.int32(0)),
            search.direction,
            backtrack=isinstance(self.optimiser, str),
            watched=model.totals > 0,
            size=jnp.maximum(model.counts.sum(), 1),
            tolerance=tolerance,
            max_steps=self.max_steps,
        )
        at, (value, inner_status) = state.at, state.at.inner
        likelihood = (model.decisions * at.log_policy).sum()
        # Where the data are separable, steps keep their size while what they gain vanishes.
        runs_away = (state.moved > 0.3) | ((likelihood > -1e-3) & (largest(at.log_policy) > 0))
        status = first_status(
            (search.status == Status.INFINITE, Status.INFINITE),
            (~jnp.isfinite(at.loss), Status.NOT_FINITE),
            (model.prior.is_flat & runs_away & (evaluations < self.max_steps), Status.UNBOUNDED),
            (inner_status != Status.CONVERGED, inner_status),
            (state.promised <= tolerance, Status.CONVERGED),
            (evaluations >= self.max_steps, Status.ITERATION_LIMIT),
            otherwise=Status.PRECISION_LIMIT,
        )
        params = search.decode(state.params)[0]
        extras = {"_params": params, "_value": value}
        return self._described(
            model, params, at.log_policy, objective=-at.loss, iterations=evaluations, status=status, extras=extras
        )

    def _described(self, model: Loss, params: Array, log_policy: Array, **fields: Any) -> Fit:
        (weights, discount), likelihood = model.split(params), (model.decisions * log_policy).sum()
        log_policy = model.dynamics.restrict(log_policy if self.deadline else log_policy[0], NEVER)
        policy = jnp.exp(log_policy)
        if self.deadline:
            policy = jnp.where(jnp.arange(len(policy))[:, None, None] < model.problem.horizon, policy, 0)
        if model.problem.state_weights:
            fields["extras"]["state_weights"] = (("state",), weights[model.state_slots])
        return Fit(
            reward=model.full_reward(weights),
            policy=flip(policy),
            log_policy=flip(log_policy),
            weights=model.rewards.reported(weights),
            log_likelihood=likelihood if model.problem.start is None else None,
            learned_discount=discount if self.learn_discount else None,
            **fields,
        )

    def posterior(self, dynamics: Dynamics, n_weights: int, steps: int | None, seed: int) -> Method | None:
        from jaxirl.irl.posterior import Posterior  # which extends this class

        if type(self) is not MaxEnt or max(n_weights, dynamics.n_states) > SAMPLED_STATES:
            return None
        return Posterior(**vars(self), seed=seed)

    def uncertainty(self, problem: Problem, extras: Mapping[str, Any]) -> Mapping[str, Any]:
        if "_params" not in extras:  # a subclass returned a fit of its own
            return {}
        return sensitivity(self._loss(problem), extras["_params"], extras["_value"])
