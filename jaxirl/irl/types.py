"""Logs of several agents: hidden types, changing intentions, and known subjects."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from jaxirl.errors import InputError, require, require_count
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.irl.priors import Prior
from jaxirl.irl.rewards import RewardFunction

MOST_TYPES = 32


@dataclass(frozen=True, kw_only=True)
class Several(Method):
    """Each of several agents is `MaxEnt`'s, with weights of its own."""

    by: str | None = None
    shared: Sequence[Any] = ()
    own_discounts: bool = False
    prior: Prior | float | str | None = "auto"
    reward: RewardFunction | None = None
    tolerance: float = 1e-5
    max_steps: int = 3_000

    temperature, takes_prior = 1.0, True
    axis: ClassVar[str]  # the candidates' dimension

    def __post_init__(self) -> None:
        Prior.of(self.prior)
        require_count("max_steps", self.max_steps)
        object.__setattr__(self, "shared", (self.shared,) if np.ndim(self.shared) == 0 else tuple(self.shared))

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.reward is None

    @property
    def choices(self) -> Any:
        """A number, or a list among which `cross_validate` chooses."""
        return getattr(self, self.axis)

    def n_weights(self, n_features: int) -> int:
        return MaxEnt(reward=self.reward).n_weights(n_features)

    def with_reward(self, reward: RewardFunction) -> Self | None:
        return replace(self, reward=reward) if self.linear else None

    def fit(self, problem: Problem) -> Fit:
        raise InputError(f"{self.name} needs one log's whole episodes; use it in fit or cross_validate")


@dataclass(frozen=True)
class Mixture(Several):
    """Each episode has a hidden type. If the log has subjects, each subject does.

    Args:
        types: how many; or a list, among which `cross_validate` takes the fewest that are plausible.
        by: the column of subjects, where the log is a table.
        shared: the features whose weights all types share.
        own_discounts: learn a discount for each type.
        prior, reward, tolerance, max_steps: as for `MaxEnt`.
        restarts: of EM, from random points around the fit of one type.
    """

    types: int | Sequence[int] = (1, 2, 3, 4)
    _: KW_ONLY
    restarts: int = 6
    seed: int = 0

    name, axis = "mixture", "types"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("restarts", self.restarts)
        require_count("seed", self.seed, 0)
        for count in np.ravel(self.types).tolist() or [None]:
            require_count("types", count)
            require(count <= MOST_TYPES, f"at most {MOST_TYPES} types, not {count:,}")


@dataclass(frozen=True)
class Switching(Mixture):
    """The type follows a Markov chain within each episode, and each acts as if it would last.

    The arguments are those of `Mixture`.
    """

    name = "switching"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.by is None, "types switch within episodes, so Switching takes no subjects")


@dataclass(frozen=True)
class Subjects(Several):
    """A fit for each known subject, drawn towards the population's. The other arguments are as for `Mixture`.

    Args:
        by: the column of subjects, where the log is a table.
        spread: the standard deviation of a subject's weights about the population's, in the prior's units; or a list,
            among which `cross_validate` takes the least that is plausible.
    """

    by: str | None = None
    spread: float | Sequence[float] = field(default=(0.0, 0.1, 0.3, 1.0, 3.0), kw_only=True)

    name, axis = "subjects", "spread"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            np.size(self.spread) and np.isfinite(self.spread).all() and np.min(self.spread) >= 0,
            "spread must not be negative",
        )
