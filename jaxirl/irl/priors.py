"""Priors on reward weights: one convex family, so that one compiled program serves them all."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jaxirl.errors import InputError, require
from jaxirl.shapes import Scalar

FEW_WEIGHTS = 16  # with fewer, a weak prior serves, and each weight keeps its meaning


@dataclass(frozen=True)
class Prior:
    """Independent priors on each weight times its feature's range, so units do not matter.

    A plain number stands for `Prior.gaussian(number)`, and None for no prior. So does the text that
    a prior prints as, such as "sparse(3)". With `states`, as in "sparse(3)+states", each state has a weight of its
    own beside the features, under the same prior.
    """

    kind: str
    scale: float
    states: bool = False

    def __post_init__(self) -> None:
        require(self.scale > 0, f"a prior's scale must be positive, not {self.scale}")
        require(self.scale < np.inf or not self.states, "weights for the states beside features need a prior")

    @classmethod
    def gaussian(cls, scale: float) -> Self:
        """Mean 0 and standard deviation `scale`."""
        return cls("gaussian", float(scale))

    @classmethod
    def sparse(cls, scale: float) -> Self:
        """Most weights near 0, and a few positive ones of about `scale`: rewards at goals."""
        return cls("sparse", float(scale))

    @classmethod
    def of(cls, prior: "Prior | float | str | None") -> "Prior":
        if isinstance(prior, Prior):
            return prior
        if isinstance(prior, str):
            return cls._parse(prior)
        require(
            prior is None or isinstance(prior, int | float | np.number),
            f"a prior is a number, a Prior or None, not {prior!r}",
        )
        return cls.gaussian(np.inf if prior is None else prior)

    @classmethod
    def _parse(cls, text: str) -> Self:
        text, states, rest = text.lower().replace(" ", "").partition("+states")
        text += rest
        text = {"auto": "10", "none": "inf"}.get(text.strip(), text.strip())
        match = re.fullmatch(r"(?:(gaussian|sparse)\()?(inf|[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)\)?", text)
        if match is None:
            raise InputError(f"unknown prior {text!r}; give a number, none, gaussian(SCALE) or sparse(SCALE)")
        return cls(match[1] or "gaussian", float(match[2]), bool(states))

    @classmethod
    def with_penalty(cls, penalty: "Penalty") -> Self:
        if penalty.above:
            return cls("sparse", float(1 / penalty.above), bool(penalty.states))
        return cls("gaussian", float(penalty.precision**-0.5) if penalty.precision else np.inf, bool(penalty.states))

    def __str__(self) -> str:
        return "none" if self.scale == np.inf else f"{self.kind}({self.scale:g})" + "+states" * self.states

    @property
    def penalty(self) -> "Penalty":
        if self.kind == "gaussian":
            return Penalty(self.scale**-2, 0.0, 0.0, 1.0, float(self.states))
        return Penalty(0.0, 1 / self.scale, 30 / self.scale, self.scale / 100, float(self.states))

    def log_density(self, weights: Array) -> Array:
        """Up to a constant, and differentiable."""
        return self.penalty.log_density(weights)


class Penalty(NamedTuple):
    """A prior as numbers that can be traced: a Gaussian plus a skewed hyperbola."""

    precision: Scalar
    above: Scalar  # the slope above zero
    below: Scalar
    corner: Scalar  # the width of the bend between the slopes
    states: Scalar = 0.0  # 1 if features come with a weight for each state

    @property
    def is_flat(self) -> Scalar:
        return self.precision + self.above + self.below == 0

    @property
    def inverse_variance(self) -> Scalar:
        """Unlike the curvature, which at a sharp mode would claim to know a weight that no data touch."""
        return self.precision + (self.above * self.below) ** 2 / (self.above**2 + self.below**2 + 1e-30)

    def log_density(self, weights: Any) -> Any:
        """Zero at the mode. Like the next two, it takes JAX's arrays or NumPy's."""
        steepness, tilt = (self.above + self.below) / 2, (self.above - self.below) / 2
        hyperbola = steepness * (self.corner**2 + weights**2) ** 0.5 + tilt * weights
        return -(self.precision * weights**2 / 2 + hyperbola - self.corner * (self.above * self.below) ** 0.5).sum()

    def slope(self, weights: Any) -> Any:
        """Of the penalty, which is minus the log-density."""
        lean = weights / (self.corner**2 + weights**2) ** 0.5
        return self.precision * weights + ((self.above + self.below) * lean + self.above - self.below) / 2

    def curvature(self, weights: Any) -> Any:
        return self.precision + (self.above + self.below) / 2 * self.corner**2 / (self.corner**2 + weights**2) ** 1.5
