"""What an explorer has seen, and the model that it estimates from that."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxirl.exploration import bounds
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Spread


class Knowledge(NamedTuple):
    """A strategy's whole state, and so its checkpoint."""

    counts: Dynamics  # per-step storage that holds counts of transitions in place of probabilities
    visits: Array  # [H, A, S]; more than the counts add up to where episodes ended
    expert: Array  # [H, A, S]: how often the expert named each action
    start: Array  # [S]
    reward: Array  # [H, A, S], the latest estimate


class Observations(NamedTuple):
    """A batch of samples, one entry each. `slot` is the successor's place in the storage, or past it for an ending."""

    step: Any
    state: Any
    action: Any
    slot: Any
    expert_action: Any
    weight: Any  # 0 marks padding


def blank(layout: Dynamics, start: Array, horizon: int) -> Knowledge:
    """Nothing seen yet. Of `layout`, only the storage's shape and the masks are used, never a probability."""
    probs = jnp.zeros((horizon, *layout.storage.probs.shape[-3:]), start.dtype)
    zeros = probs[:, :, 0]
    return Knowledge(replace(layout, storage=replace(layout.storage, probs=probs)), zeros, zeros, start, zeros)


def record(knowledge: Knowledge, seen: Observations) -> Knowledge:
    storage = knowledge.counts.storage
    probs = storage.probs.at[seen.step, seen.action, seen.slot, seen.state].add(seen.weight, mode="drop")
    return knowledge._replace(
        counts=replace(knowledge.counts, storage=replace(storage, probs=probs)),
        visits=knowledge.visits.at[seen.step, seen.action, seen.state].add(seen.weight),
        expert=knowledge.expert.at[seen.step, seen.expert_action, seen.state].add(seen.weight),
    )


def estimate(knowledge: Knowledge, prior_weight: float, pooling: float = 0.0) -> Dynamics:
    """Frequencies, after `prior_weight` pseudo-counts spread over all successors. An unseen pair is uniform.

    With `pooling`, each step borrows up to that many pseudo-counts from the frequencies of all steps. Its
    own counts outgrow them, so the estimate is consistent for per-step dynamics too.
    """
    layout, counts, visits = knowledge.counts, knowledge.counts.storage.probs, knowledge.visits
    if pooling:
        borrowed = jnp.minimum(1, pooling / jnp.maximum(visits.sum(0), 1))
        counts, visits = counts + borrowed[:, None] * counts.sum(0), visits + borrowed * visits.sum(0)
    prior = jnp.where(visits > 0, prior_weight, 1).astype(visits.dtype)
    uniform = jnp.full(visits.shape[1:], 1 / layout.n_states, visits.dtype)
    storage = replace(layout.storage, probs=counts / (visits + prior)[:, :, None])
    return replace(layout, storage=storage, extras=(Spread(layout.live(prior / (visits + prior)), uniform),))


def accuracy(knowledge: Knowledge, delta: Any, generative: bool) -> Array:
    """The paper's guarantee, in units of the largest reward: from plain per-step counts, whatever the strategy."""
    layout = knowledge.counts
    widths = layout.live(layout.restrict(bounds.width(knowledge.visits, delta), 0))
    if generative:
        return bounds.generative_accuracy(widths)
    model = estimate(knowledge, 0.0)
    return bounds.accuracy(model, knowledge.start, bounds.error_bound(model, widths))
