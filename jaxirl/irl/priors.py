"""Priors on reward weights: one convex family, so that one compiled program serves them all."""

import re
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxirl.errors import InputError, require


@dataclass(frozen=True)
class Prior:
    """Independent priors on each weight times its feature's largest magnitude, so units do not matter.

    A plain number stands for `Prior.gaussian(number)`, and None for no prior. So does the text that
    a prior prints as, such as "sparse(3)".
    """

    kind: str
    scale: float

    def __post_init__(self) -> None:
        require(self.scale > 0, f"a prior's scale must be positive, not {self.scale}")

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
        text = {"auto": "10", "none": "inf"}.get(text.strip().lower(), text.strip().lower())
        match = re.fullmatch(r"(?:(gaussian|sparse)\()?(inf|[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)\)?", text)
        if match is None:
            raise InputError(f"unknown prior {text!r}; give a number, none, gaussian(SCALE) or sparse(SCALE)")
        return cls(match[1] or "gaussian", float(match[2]))

    def __str__(self) -> str:
        return "none" if self.scale == np.inf else f"{self.kind}({self.scale:g})"

    @property
    def parameters(self) -> np.ndarray:
        """The precision, the slopes above and below zero, and the width of the corner between them."""
        if self.kind == "gaussian":
            return np.array([self.scale**-2, 0, 0, 1])
        return np.array([0, 1 / self.scale, 30 / self.scale, self.scale / 100])


def penalty(weights: Array, parameters: Any) -> Array:
    """The negative log density of each weight, zero at its mode: a Gaussian plus a skewed hyperbola."""
    precision, above, below, corner = parameters
    steepness, tilt, floor = (above + below) / 2, (above - below) / 2, jnp.sqrt(above * below)
    return precision * weights**2 / 2 + steepness * jnp.sqrt(corner**2 + weights**2) + tilt * weights - corner * floor


def curvature(weights: Array, parameters: Any) -> Array:
    precision, above, below, corner = parameters
    return precision + (above + below) / 2 * corner**2 / (corner**2 + weights**2) ** 1.5
