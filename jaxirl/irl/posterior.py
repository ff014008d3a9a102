"""Bayesian IRL: draws from the posterior of MaxEnt's model."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.errors import require, require_choice, require_count
from jaxirl.irl import sampling
from jaxirl.irl.densities import ValueDensity, WeightDensity
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.maxent_loss import Loss, lu_bytes, score_bytes
from jaxirl.irl.method import Fit, Problem
from jaxirl.irl.sampling import Sampled
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.status import Status, first_status, usable

MOST_PARAMETERS = 4_096  # the metric has a row and a column for each
MOST_R_HAT = 1.05
FEWEST_EFFECTIVE = 100


@dataclass(frozen=True)
class Posterior(MaxEnt):
    """The posterior of `MaxEnt`'s weights, and of its discount with `learn_discount`. It takes the same arguments.

    The weights are the posterior mean, and the policy is the agent's under their reward.

    Args:
        sampler: "nuts"; "laplace"; or "auto", for Laplace's draws where importance weights can make them exact.
        chains, warmup, draws: NUTS's chains, and each one's iterations. Laplace gives as many draws in all.
    """

    sampler: str = "auto"
    chains: int = 4
    warmup: int = 200
    draws: int = 500
    seed: int = 0

    name, takes_occupancy = "posterior", False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.objective == "likelihood", "a posterior needs the likelihood as its objective")
        require_choice("sampler", self.sampler, ("auto", "laplace", "nuts"))
        require_count("chains", self.chains)
        require_count("seed", self.seed, 0)
        for name in ("warmup", "draws"):
            require_count(name, count := getattr(self, name), 2 * sampling.WINDOW)
            require(not count % sampling.WINDOW, f"{name} must be a multiple of {sampling.WINDOW}, not {count}")

    def cell_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int:
        require(n_weights <= MOST_PARAMETERS, f"a posterior takes up to {MOST_PARAMETERS:,} weights, not {n_weights:,}")
        kept = 48 * self.chains * (self.warmup + self.draws) * max(n_weights, dynamics.allowed.size // 4)
        return 6 * score_bytes(dynamics, n_weights, steps) + lu_bytes(dynamics, steps, True) + 80 * n_weights**2 + kept

    def error_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> None:
        return None

    def _sampled(self, model: Loss, params: Array, value: Array) -> tuple[Sampled, Array]:
        """The draws, and whether they are NUTS's."""
        keys, count = jax.random.split(jax.random.key(self.seed)), self.chains * self.draws
        by_weight = WeightDensity(model, params, value)

        def nuts() -> Sampled:
            density = ValueDensity(model, params, value) if model.rewards.by_state and not model.steps else by_weight
            return sampling.nuts(density, keys[0], self.chains, self.warmup, self.draws)

        if self.sampler == "nuts":
            return nuts(), jnp.array(True)
        gaussian = sampling.laplace(by_weight, keys[1], count, self.sampler == "auto")
        if self.sampler == "laplace":
            return gaussian, jnp.array(False)
        poor = gaussian.effective < sampling.ACCURATE_SHARE * count
        return lax.cond(poor, nuts, lambda: gaussian), poor

    def fit(self, problem: Problem) -> Fit:
        model, mode = self._loss(problem), super().fit(problem)
        sampled, by_nuts = self._sampled(model, mode.extras["_params"], mode.extras["_value"])
        weights, discounts = jax.vmap(model.split)(sampled.draws)
        value, inner = model.solve(mean := model.joined(weights.mean(0), discounts.mean()), mode.extras["_value"])
        enough = jnp.where(by_nuts, FEWEST_EFFECTIVE, 0.5 * len(weights))
        status = first_status(
            (~usable(mode.status), mode.status),
            (~(sampled.effective >= enough) | (sampled.r_hat > MOST_R_HAT), Status.POOR_DRAWS),
            otherwise=inner,
        )
        rewards = jax.vmap(model.full_reward)(weights)
        drawn: dict[str, Any] = {"weights": (("feature",), jax.vmap(model.rewards.reported)(weights))}
        drawn |= {"state_weights": (("state",), weights[:, model.state_slots])} if problem.state_weights else {}
        drawn |= {"discount": ((), discounts)} if self.learn_discount else {}
        extras: dict[str, Any] = {"r_hat": sampled.r_hat, "effective_draws": sampled.effective, "by_nuts": by_nuts}
        for name, (dims, draws) in drawn.items():
            extras |= {f"{name}_draws": (("draw", *dims), draws), f"{name}_se": (dims, draws.std(0))}
        for name, (dims, draws) in (drawn | {"reward": (("state", "action")[: rewards.ndim - 1], rewards)}).items():
            low, high = jnp.quantile(draws, jnp.array([0.025, 0.975], draws.dtype), axis=0)
            extras |= {f"{name}_low": (dims, low), f"{name}_high": (dims, high)}
        log_policy, misfit = model.outputs(mean, value, 0)
        objective = -misfit - model.penalty(mean)
        return self._described(
            model, mean, log_policy, objective=objective, iterations=sampled.gradients, status=status, extras=extras
        )
