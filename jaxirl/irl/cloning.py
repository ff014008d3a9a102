"""Behaviour cloning: the baseline that uses neither dynamics nor a reward."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxirl.errors import require
from jaxirl.irl.method import Method, Setting
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.loops import sum_rows
from jaxirl.numerics.status import Status
from jaxirl.planning.evaluation import uniform_policy


@dataclass(frozen=True)
class Cloning(Method):
    """Each state's action frequencies, as if it had `smoothing` more decisions spread evenly."""

    smoothing: float = 1.0

    soft: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require(self.smoothing > 0, f"smoothing must be positive, not {self.smoothing}")

    @property
    def name(self) -> str:
        return "cloning"

    def fit(
        self, dynamics: Dynamics, features: Array | None, counts: Array, setting: Setting, steps: int | None
    ) -> dict[str, Array]:
        smoothed = counts[0] + self.smoothing * uniform_policy(dynamics)
        policy = smoothed / sum_rows(smoothed)
        log_policy = jnp.log(dynamics.restrict(policy, 1))
        likelihood = (counts[0] * log_policy).sum()
        return {
            "policy": policy,
            "log_policy": log_policy,
            "log_likelihood": likelihood,
            "objective": likelihood,
            "status": jnp.int32(Status.CONVERGED),
        }
