"""What every IRL method is given and returns, whether it is ours or a user's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.irl.priors import Penalty
from jaxirl.irl.rewards import RewardFunction, linear_reward
from jaxirl.model.dynamics import Dynamics
from jaxirl.planning.timescale import DISCOUNTED, LOOKAHEAD, Timescale
from jaxirl.shapes import Features, Reward, Scalar, States, Table, Weights


@register_dataclass
@dataclass(frozen=True)
class Problem:
    """One fit's input. It holds counts of decisions, never rows, so a fit's cost does not grow with the log.

    Args:
        dynamics: for the functions in `jaxirl.kernels`; on the host, `to_dense()` and `to_sparse()` work too.
        tallies: `[channels, S, A]`, the decisions' weights as `Method.channels` sorts them. `counts` is their sum.
        timescale: `discount` and `horizon` are short for its numbers.
        given_features: None for one weight per state. `features` is then the identity.
        prior: this cell's prior, for a method that `takes_prior`. It has a `log_density(weights)`.
        initial: the weights to start from, if the user gave any.
        start: the start distribution, if `counts` is an occupancy measure, not a log's.
        estimated: whether the dynamics were counted from the log.
        state_weights: whether the prior asks for a weight for each state beside the features.
    """

    dynamics: Dynamics
    tallies: Table
    timescale: Timescale
    given_features: Features | None = None
    prior: Penalty | None = None
    initial: Weights | None = None
    start: States | None = None
    estimated: bool = field(default=False, metadata={"static": True})
    state_weights: bool = field(default=False, metadata={"static": True})

    @property
    def counts(self) -> Table:
        return self.tallies.sum(0)

    @property
    def features(self) -> Features:
        identity: Any = np.eye if isinstance(self.tallies, np.ndarray) else jnp.eye
        return identity(self.dynamics.n_states) if self.given_features is None else self.given_features

    @property
    def discount(self) -> Scalar:
        return self.timescale.discount

    @property
    def horizon(self) -> Scalar:
        return self.timescale.horizon

    def reward(self, weights: Weights) -> Reward:
        """`features @ weights`, without forming an identity."""
        return linear_reward(None if self.given_features is None else self.given_features.T, weights).T


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One fit's output. Only the policy is needed.

    Args:
        policy: `[S, A]` probabilities; with a deadline, it may be `[steps, S, A]`.
        reward: `[S]` or `[S, A]`, which `transfer` needs.
        weights: `[F]`, one for each feature.
        log_policy: where `log(policy)` would underflow.
        learned_discount: where the method fits it.
        status: a `kernels.Status`; by default converged.
        extras: more outputs by name, each an array or a pair of dimension names and an array, such as
            `(("draw", "feature"), draws)`. Names that start with an underscore stay out of results.
    """

    policy: Table | None = None
    reward: Reward | None = None
    weights: Weights | None = None
    log_policy: Table | None = None
    log_likelihood: Scalar = None
    objective: Scalar = None
    iterations: Scalar = None
    learned_discount: Scalar = None
    status: Scalar = None
    extras: Mapping[str, Any] = field(default_factory=dict)


class Method:
    """Subclass this and write `fit`. Drivers compile it if JAX can trace it, and otherwise call it with NumPy arrays.

    The class attributes declare what it needs:

    Args:
        name: by default the class's.
        temperature: of the agent that it fits: 0 for an optimal one. If None, its policies decide.
        timescales: the kinds of `Timescale` that it takes.
        uses_features: false refuses features. `uses_model` false needs no next states.
        linear: whether its weights go with the features.
        takes_prior: whether `prior=` becomes `Problem.prior`. Its own default is the attribute `prior`.
        takes_occupancy: whether it can fit an `Occupancy`.
        on_host: true never traces it, as a method that draws from NumPy's generators needs.
    """

    name: str
    temperature: ClassVar[float | None] = None
    timescales: ClassVar[tuple[str, ...]] = (DISCOUNTED, LOOKAHEAD)
    linear: ClassVar[bool] = True
    uses_features: ClassVar[bool] = True
    uses_model: ClassVar[bool] = True
    takes_prior: ClassVar[bool] = False
    takes_occupancy: ClassVar[bool] = False
    on_host: ClassVar[bool] = False
    on_walks: ClassVar[bool] = False  # in a sweep: walks as long as the horizon, by an expert with a horizon
    extra_backups: ClassVar[int] = 0  # how much further than its horizon its agent looks

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def fit(self, problem: Problem) -> Fit:
        """One fit, as a pure function."""
        raise NotImplementedError(f"{type(self).__name__} needs a method fit(self, problem) that returns a Fit")

    def check(self, dynamics: Dynamics, timescale: Timescale) -> None:
        """Raise `InputError` for settings that do not suit. The timescale holds every cell's numbers."""

    def prepare(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> Dynamics:
        """The dynamics in the storage that `fit` needs."""
        return dynamics

    def takes_padding(self, with_features: bool) -> bool:
        """Whether copies of a state, which nothing reaches and no decision is in, leave the fit as it is."""
        return False

    def channels(self, demos: Demonstrations, timescale: Timescale) -> tuple[Codes, int]:
        """Which of how many tallies each decision is counted in, such as one for each step."""
        return np.zeros(1, np.int64), 1

    def with_reward(self, reward: RewardFunction) -> Self | None:
        """This method with that reward in place of a weight for each state, if it can take one."""
        return None

    def program(self) -> Self:
        """This method without what a `Problem` carries, so that more calls share one compiled program."""
        return self

    def priors(self, dynamics: Dynamics, n_weights: int, with_features: bool) -> Any:
        """The priors among which `cross_validate` chooses by default, or None. The first is the one to beat."""

    def n_weights(self, n_features: int) -> int:
        return n_features

    def cell_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int:
        """About how much working memory one fit needs."""
        return 4 * dynamics.nbytes

    def error_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int | None:
        """The same for `uncertainty`; None if the method has none."""
        return None

    def uncertainty(self, problem: Problem, extras: Mapping[str, Any]) -> Mapping[str, Any]:
        """More extras, such as `weights_se`, from those that `fit` hid. Cross-validation's folds skip this."""
        return {}

    def posterior(self, dynamics: Dynamics, n_weights: int, steps: int | None, seed: int) -> "Method | None":
        """The method that draws from this one's posterior, if there is one that suits a problem of this size."""
        return None
