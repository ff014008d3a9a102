"""Maximum causal entropy IRL: the reward under which a soft-optimal agent best explains the log."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxirl.errors import require, require_choice, require_count
from jaxirl.inputs.demonstrations import ENDED, Codes, Demonstrations
from jaxirl.irl import descent, maxent_values
from jaxirl.irl.maxent_loss import Loss, score_bytes
from jaxirl.irl.maxent_paper import PaperMaxEnt
from jaxirl.irl.method import Method, Setting
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction, reward_model
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import largest
from jaxirl.numerics.status import Status, first_status

FISHER_PARAMETERS = 64  # with more, L-BFGS's many cheap steps win
SCORE_BYTES = 2e8  # the most memory for the derivatives of the policy in every parameter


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

    soft: ClassVar[bool] = True
    uses_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        Prior.of(self.prior)
        require_choice("objective", self.objective, ("likelihood", "occupancy"))
        require_count("max_steps", self.max_steps)
        if not isinstance(self.optimiser, optax.GradientTransformation):
            require_choice("optimiser", self.optimiser, ("auto", "fisher", "lbfgs"))

    @staticmethod
    def paper(*, restarts: int = 10, steps: int = 200, rate: float = 0.01, seed: int = 0) -> PaperMaxEnt:
        """Algorithm 2 of the effective-horizon paper, as its published code runs it. Takes a horizon."""
        return PaperMaxEnt(restarts, steps, rate, seed)

    @property
    def name(self) -> str:
        return "maxent"

    def program(self) -> Self:
        return replace(self, prior=None)

    def check(self, dynamics: Dynamics, discounts: Any, horizons: Any) -> None:
        require(horizons is not None or not self.deadline, "deadline=True needs a horizon")
        require(self.deadline or dynamics.n_steps is None, "per-step dynamics need MaxEnt(deadline=True)")
        require(
            horizons is None or self.deadline or self.objective == "likelihood",
            "occupancy matching over a horizon needs MaxEnt(deadline=True)",
        )

    def channels(self, demos: Demonstrations, horizon: int, steps: int | None) -> tuple[Codes, int]:
        if not self.deadline and self.objective == "likelihood":
            return super().channels(demos, horizon, steps)
        longest = int(demos.lengths.max(initial=1))
        require(
            not self.deadline or longest <= horizon,
            f"an episode has {longest} decisions, more than the deadline of {horizon}",
        )
        count = steps or 1 << (longest - 1).bit_length()
        if self.objective == "likelihood":
            return demos.step, count
        require(demos.even_weights, "occupancy matching needs one weight for all of an episode's decisions")
        cut = np.append(demos.episode[1:] != demos.episode[:-1], True) & (demos.next_code != ENDED)
        return demos.step + count * cut, 2 * count

    def uses_fisher(self, dynamics: Dynamics, n_parameters: int, steps: int | None) -> bool:
        small = n_parameters <= FISHER_PARAMETERS and score_bytes(dynamics, n_parameters, steps) <= SCORE_BYTES
        return bool(self.optimiser == "fisher" or (self.optimiser == "auto" and small and self.reward is None))

    def may_use_values(self, dynamics: Dynamics, n_parameters: int, steps: int | None) -> bool:
        """Whether one weight per state would be found by Newton's method on the values."""
        plain = self.objective == "likelihood" and self.reward is None and not self.learn_discount and steps is None
        many = self.optimiser == "auto" and n_parameters == dynamics.n_states > FISHER_PARAMETERS
        return plain and many and maxent_values.suits(dynamics)

    def cell_bytes(self, dynamics: Dynamics, n_features: int, steps: int | None) -> int:
        if self.may_use_values(dynamics, n_features, steps):
            return 16 * dynamics.nbytes + 48 * dynamics.n_states**2
        directions = n_features if self.uses_fisher(dynamics, n_features, steps) else 1
        return dynamics.nbytes + 4 * score_bytes(dynamics, directions + 2, steps) + 800 * n_features

    def fit(
        self, dynamics: Dynamics, features: Array | None, counts: Array, setting: Setting, steps: int | None
    ) -> dict[str, Array]:
        model = self._loss(dynamics, features, counts, setting, steps)
        fisher = self.uses_fisher(dynamics, len(model.start), steps)
        own = isinstance(self.optimiser, str)
        evaluate, start, by_values = model.with_fisher if fisher else model.with_gradient, model.start, None
        # The Hessian in the values is too ill-conditioned for float32.
        if features is None and counts.dtype == np.float64 and self.may_use_values(dynamics, len(start), steps):
            by_values = maxent_values.ValueLoss(model)
            evaluate, start = by_values.with_hessian, by_values.start
        start_status: Any = Status.CONVERGED
        if model.undiscounted and not by_values:  # any values belong to some reward
            start, start_status = model.feasible_start()
        direction = descent.scale_by_curvature() if fisher or by_values else optax.scale_by_lbfgs()
        tolerance = max(self.tolerance, 1e3 * float(jnp.finfo(counts.dtype).eps))
        state, evaluations = descent.minimise(
            evaluate,
            start,
            (jnp.zeros(dynamics.n_states, counts.dtype), jnp.int32(0)),
            direction if own else self.optimiser,
            backtrack=own,
            watched=model.totals > 0,
            size=jnp.maximum(counts.sum(), 1),
            tolerance=tolerance,
            max_steps=self.max_steps,
        )
        at, (_, inner_status) = state.at, state.at.inner
        likelihood = (model.decisions * at.log_policy).sum()
        # Where the data are separable, steps keep their size while what they gain vanishes.
        runs_away = (state.moved > 0.3) | ((likelihood > -1e-3) & (largest(at.log_policy) > 0))
        status = first_status(
            (start_status == Status.INFINITE, Status.INFINITE),
            (~jnp.isfinite(at.loss), Status.NOT_FINITE),
            ((setting.prior[:3].sum() == 0) & runs_away & (evaluations < self.max_steps), Status.UNBOUNDED),
            (inner_status != Status.CONVERGED, inner_status),
            (state.promised <= tolerance, Status.CONVERGED),
            (evaluations >= self.max_steps, Status.ITERATION_LIMIT),
            otherwise=Status.PRECISION_LIMIT,
        )
        params = by_values.weights_and_log_policy(state.params)[0] if by_values else state.params
        weights, discount = model.split(params)
        policy = dynamics.restrict(jnp.exp(at.log_policy), 0)
        if self.deadline:
            policy = jnp.where(jnp.arange(len(policy))[:, None, None] < setting.horizon, policy, 0)
        return {
            "reward": dynamics.live(model.rewards.reward(weights)),
            "policy": policy if self.deadline else policy[0],
            "log_policy": at.log_policy if self.deadline else at.log_policy[0],
            "weights": weights / model.rewards.units,
            "log_likelihood": likelihood,
            "objective": -at.loss,
            "iterations": evaluations,
            "status": status,
            "params": params,
            "value": at.inner[0],
        } | ({"learned_discount": discount} if self.learn_discount else {})

    def uncertainty(
        self,
        dynamics: Dynamics,
        features: Array | None,
        counts: Array,
        setting: Setting,
        steps: int | None,
        params: Array,
        value: Array,
    ) -> dict[str, Array]:
        """Standard errors and related figures at the `params` and `value` that `fit` returned."""
        return self._loss(dynamics, features, counts, setting, steps).uncertainty(params, value)

    def _loss(
        self, dynamics: Dynamics, features: Array | None, counts: Array, setting: Setting, steps: int | None
    ) -> Loss:
        rewards = reward_model(dynamics, features, self.reward, counts.dtype)
        options = {
            "occupancy": self.objective == "occupancy",
            "deadline": self.deadline,
            "learn_discount": self.learn_discount,
        }
        return Loss(dynamics, rewards, counts, setting, steps, **options)
