"""The protocol that every IRL method follows."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.model.dynamics import Dynamics


class Setting(NamedTuple):
    """What varies from one cell to the next. These are traced, so no new value compiles again."""

    discount: Any
    horizon: Any  # 0 in a discounted problem
    prior: Any  # the parameters of a `Prior`
    undiscounted: bool = False  # static: whether the discount may be 1 with no horizon


@dataclass(frozen=True)
class Method:
    """A method sees counts of decisions, never rows, so its cost does not grow with the log."""

    # Cross-validation scores a soft policy by likelihood, and a greedy one by its wrong decisions.
    soft: ClassVar[bool] = False
    uses_features: ClassVar[bool] = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    def check(self, dynamics: Dynamics, discounts: Any, horizons: Any) -> None:
        """Refuse settings for which the method is not defined. `horizons` is None if discounted."""

    def prepare(self, dynamics: Dynamics) -> Dynamics:
        """The dynamics in the storage that `fit` needs."""
        return dynamics

    def channels(self, demos: Demonstrations, horizon: int, steps: int | None) -> tuple[Codes, int]:
        """Which of how many `[A, S]` tallies each decision is counted in."""
        return np.zeros(1, np.int64), 1

    def program(self) -> Self:
        """This method without the options that a `Setting` carries: the key of its compiled program."""
        return self

    def cell_bytes(self, dynamics: Dynamics, n_features: int, steps: int | None) -> int:
        """About how much working memory one fit needs."""
        return 4 * dynamics.nbytes

    def fit(
        self, dynamics: Dynamics, features: Array | None, counts: Array, setting: Setting, steps: int | None
    ) -> dict[str, Array]:
        """One fit, as a pure function: at least `policy[A, S]` and `status`.

        `features` is `[F, S]`, `[F, A, S]` or None for one-hot states. `counts` is `[channels, A, S]`.
        `steps` is the static maximum of the horizon, or None in a discounted problem.
        """
        raise NotImplementedError
