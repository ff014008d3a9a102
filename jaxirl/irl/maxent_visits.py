"""MaxEnt's losses that match visits, not decisions."""

import jax.numpy as jnp
from jax import Array

from jaxirl.irl.maxent_loss import Loss
from jaxirl.numerics.linear import matmul
from jaxirl.planning import backups


class VisitLoss(Loss):
    """Its gradient is the model's discounted visits minus the log's, less the luck of the log's transitions.

    No policy could match that luck, and a reward that chased it would grow without bound. What remains is the
    likelihood with each decision discounted by its step.
    """

    def _weighted(self) -> Array:
        discounts = jnp.cumprod(jnp.full(len(self.counts), self.timescale.discount).at[0].set(1))
        return self.by_policy(discounts[:, None, None] * self.counts)

    def misfit(self, reward: Array, q: Array, log_policy: Array) -> Array:
        return -(self._weighted() * log_policy).sum()

    def fisher_weights(self) -> Array:
        return self._weighted().sum(1, keepdims=True)


class MeasureLoss(Loss):
    """The same for a given occupancy measure, which does not say at which steps its visits fall."""

    has_fisher = False

    def misfit(self, reward: Array, q: Array, log_policy: Array) -> Array:
        return matmul(self.problem.start, backups.soft_max(self.dynamics, q[0], 1.0)) - (self.counts * reward).sum()
