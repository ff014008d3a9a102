"""MaxEnt's posterior as a density to sample: over the weights, or over the values, which needs no inner problem."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.irl.maxent_loss import Loss, gram
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul
from jaxirl.numerics.status import usable
from jaxirl.planning.backups import Softened
from jaxirl.planning.evaluation import DIRECT_STATES
from jaxirl.shapes import Scalar

_EXACT_STATES = 32  # up to here a determinant costs no more than its stand-in


class WeightDensity:
    """The log-posterior is `log_density + correction`. A sampler follows the gradient of the first alone."""

    def __init__(self, loss: Loss, params: Array, value: Array) -> None:
        self.loss, self.mode, self.value = loss, params, value

    def log_density(self, point: Array) -> Array:
        value, status = self.loss.solve(point, self.value)
        total = self.loss.outputs(point, value, DIRECT_STATES)[1] + self.loss.penalty(point)
        return jnp.where(usable(status), -total, -jnp.inf)

    def correction(self, point: Array) -> Array:
        return jnp.zeros((), point.dtype)

    def parameters(self, point: Array) -> Array:
        return point

    def prior_precision(self, params: Array) -> Array:
        precision = self.loss.prior.inverse_variance * jnp.ones_like(self.loss.split(params)[0])
        return jnp.append(precision, self.loss.discount_precision) if self.loss.learn_discount else precision

    def precision(self, point: Array) -> Array:
        """The Fisher matrix plus the prior's."""
        (log_policy, _), (scores, _) = self.loss.derivatives(point, self.loss.solve(point, self.value)[0])
        return gram(scores, self.loss.totals * jnp.exp(log_policy)) + jnp.diag(self.prior_precision(point))


class ValueDensity(WeightDensity):
    """A state's value takes the place of its weight, which is then that value less the soft maximum.

    This change of variables has the Jacobian `det(I - discount * P_policy)`. Factoring that at every gradient would
    cost more than all the rest, so trajectories follow a local stand-in, and `correction` makes up the difference.
    """

    def __init__(self, loss: Loss, params: Array, value: Array) -> None:
        self.loss, self.dynamics, n_states = loss, loss.dynamics, loss.dynamics.n_states
        self.slots = loss.state_slots
        self.mode = params.at[self.slots].set(jnp.where(self.dynamics.terminal, params[self.slots], value))
        # The determinant moves too far with the discount for a stand-in to follow it.
        self.exact = n_states <= _EXACT_STATES or loss.learn_discount or not self.dynamics.is_regular
        if not self.exact:
            self.table, self.own = self.dynamics.slots()
            self.successors = jnp.asarray(self.table.successors()[0], jnp.int32)
            returns = (self.successors[:, self.successors] == jnp.arange(n_states)) & (self.own == 0)
            returns &= (jnp.max(self.table.probs, 0) > 0)[:, self.successors]
            self.way_back, self.two_way = returns.argmax(0) * n_states + self.successors, returns.any(0)

    def _agent(self, point: Array) -> tuple[Array, Softened, Scalar]:
        return *self.loss.from_values(point), self.loss.split(point)[1]

    def _log_determinant(self, policy: Array, discount: Scalar) -> Array:
        dynamics: Dynamics = self.dynamics
        matrix = dynamics.live(dynamics.under(policy).matrix())
        return jnp.asarray(jnp.linalg.slogdet(jnp.eye(len(matrix), dtype=matrix.dtype) - discount * matrix)[1])

    def _stand_in(self, policy: Array, discount: Scalar) -> Array:
        """The determinant's factors for staying put, and for each pair of states that lead to each other."""
        moves = lax.optimization_barrier(discount * self.table.mix(policy).probs[0])
        leaving = 1 - (moves * self.own).sum(0)
        onward = lax.optimization_barrier(moves / leaving)
        round_trips = (onward * onward.ravel()[self.way_back] * self.two_way).sum(0)
        return jnp.log(leaving**2 * (1 - round_trips)).sum() / 2

    def log_density(self, point: Array) -> Array:
        params, agent, discount = self._agent(point)
        volume = (self._log_determinant if self.exact else self._stand_in)(agent.policy, discount)
        return (self.loss.decisions[0] * agent.log_policy).sum() - self.loss.penalty(params) + volume

    def correction(self, point: Array) -> Array:
        if self.exact:
            return super().correction(point)
        _, agent, discount = self._agent(point)
        return self._log_determinant(agent.policy, discount) - self._stand_in(agent.policy, discount)

    def parameters(self, point: Array) -> Array:
        return self._agent(point)[0]

    def precision(self, point: Array) -> Array:
        (params, agent, _), linear = jax.linearize(self._agent, point)
        slopes, scores, _ = jax.vmap(linear)(jnp.eye(len(point), dtype=point.dtype))
        fisher = gram(scores.log_policy, self.loss.totals[0] * agent.policy)
        return fisher + matmul(slopes * self.prior_precision(params), slopes.T)
