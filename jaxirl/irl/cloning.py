"""Behaviour cloning: the baseline that uses neither dynamics nor a reward."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxirl.errors import require
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.numerics.loops import sum_rows
from jaxirl.planning.evaluation import uniform_policy


@dataclass(frozen=True)
class Cloning(Method):
    """Each state's action frequencies, as if it had `smoothing` more decisions spread evenly."""

    smoothing: float = 1.0

    name, temperature, uses_features, uses_model = "cloning", 1.0, False, False

    def __post_init__(self) -> None:
        require(self.smoothing > 0, f"smoothing must be positive, not {self.smoothing}")

    def takes_padding(self, with_features: bool) -> bool:
        return type(self) is Cloning

    def fit(self, problem: Problem) -> Fit:
        smoothed = problem.counts.T + self.smoothing * uniform_policy(problem.dynamics)
        policy = smoothed / sum_rows(smoothed)
        likelihood = (problem.counts.T * jnp.log(problem.dynamics.restrict(policy, 1))).sum()
        return Fit(policy=policy.T, log_likelihood=likelihood, objective=likelihood)
