"""What an explorer has seen, and the model that it estimates from that."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxirl.exploration import bounds
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Spread
from jaxirl.shapes import Scalar, Table, flip


class Knowledge(NamedTuple):
    """What an explorer has seen. `visits`, `expert` and `reward` are `[H, S, A]`, and `start` is `[S]`.

    `visits` counts samples, and `expert` how often the expert named each action. `reward` is the latest estimate.
    `features` is what the driver was given, or None.
    """

    counts: Dynamics  # per-step storage that holds counts of transitions in place of probabilities
    visits_t: Array  # [H, A, S], as are the others that end in _t; more than the counts add up to where episodes ended
    expert_t: Array
    start: Array
    reward_t: Array
    correction_t: Any = 0.0  # what planning adds to the reward, so as to follow the expert's answers
    features: Any = None

    @property
    def planned_t(self) -> Array:
        return self.reward_t + self.correction_t  # type: ignore[no-any-return]

    @property
    def visits(self) -> Table:
        return flip(self.visits_t)

    @property
    def expert(self) -> Table:
        return flip(self.expert_t)

    @property
    def reward(self) -> Table:
        return flip(self.reward_t)

    def model(self, prior_weight: float = 1.0, pooling: float = 0.0) -> Dynamics:
        """Per-step frequencies, after `prior_weight` pseudo-counts spread evenly. An unseen pair is uniform.

        With `pooling`, each step borrows up to that many pseudo-counts from the frequencies of all steps. Its
        own counts outgrow them, so the estimate is consistent for per-step dynamics too.
        """
        layout, counts, visits = self.counts, self.counts.table, self.visits_t
        if pooling:
            borrowed = jnp.minimum(1, pooling / jnp.maximum(visits.sum(0), 1))
            counts, visits = counts + borrowed[:, None] * counts.sum(0), visits + borrowed * visits.sum(0)
        prior = jnp.where(visits > 0, prior_weight, 1).astype(visits.dtype)
        uniform = jnp.full(visits.shape[1:], 1 / layout.n_states, visits.dtype)
        spread = Spread(layout.live(prior / (visits + prior)), uniform)
        return replace(layout.with_table(counts / (visits + prior)[:, :, None]), extras=(spread,))


class Observations(NamedTuple):
    """A batch of samples, one entry each. `slot` is the successor's place in the storage, or past it for an ending."""

    step: Any
    state: Any
    action: Any
    slot: Any
    expert_action: Any
    weight: Any  # 0 marks padding


def record(knowledge: Knowledge, seen: Observations) -> Knowledge:
    probs = knowledge.counts.table.at[seen.step, seen.action, seen.slot, seen.state].add(seen.weight, mode="drop")
    return knowledge._replace(
        counts=knowledge.counts.with_table(probs),
        visits_t=knowledge.visits_t.at[seen.step, seen.action, seen.state].add(seen.weight),
        expert_t=knowledge.expert_t.at[seen.step, seen.expert_action, seen.state].add(seen.weight),
    )


def accuracy(knowledge: Knowledge, delta: Scalar, generative: bool) -> Array:
    """The paper's guarantee, in units of the largest reward: from plain per-step counts, whatever the strategy."""
    layout = knowledge.counts
    widths = layout.live(layout.restrict(bounds.width(knowledge.visits_t, delta), 0))
    if generative:
        return bounds.generative_accuracy(widths)
    model = knowledge.model(0.0)
    return bounds.accuracy(model, knowledge.start, bounds.error_bound(model, widths))
