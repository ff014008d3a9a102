"""A bound on how far a policy's value is from the expert's, which holds however often it is read.

Call a step and state settled once the expert's action there is known. A policy that takes those actions differs from
the expert only after an episode reaches an unsettled one, and with rewards in [0, 1] loses at most the steps then left.
That loss can be measured on episodes, with no model.

While no two answers contradict each other, one answer settles. A wrong one would be contradicted at least every second
time that it is met, and the measuring would then start afresh. From there on it takes a significant majority.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betaln

from jaxirl.planning.evaluation import one_hot_policy
from jaxirl.shapes import Scalar

UNSETTLED = -1
_WINDOWS = np.arange(30)  # each starts once 2^j - 1 episodes are in, so that early losses are forgotten


class Record(NamedTuple):
    settled: Any  # [H, S]: the expert's action, or UNSETTLED
    episodes: Any  # in each window
    losses: Any  # their total, in shares of the horizon
    contradicted: Any

    @classmethod
    def blank(cls, horizon: int, n_states: int) -> Self:
        episodes, losses = np.zeros((2, len(_WINDOWS)))
        return cls(np.full((horizon, n_states), UNSETTLED, np.int32), episodes, losses, np.False_)


def is_check(confident: Scalar, rounds_played: Scalar) -> Scalar:
    """Every second round of a confident run takes the settled actions, and only those rounds are measured."""
    return confident & (rounds_played % 2 == 1)


def following(record: Record, policy: Array, when: Scalar) -> Array:
    """The policy with the settled actions in it."""
    return jnp.where(when & (record.settled != UNSETTLED)[:, None], one_hot_policy(record.settled, policy), policy)


def loss(record: Record, state: Any, action: Any, going: Any) -> Any:
    """Of episodes `[H, ...]`, in total. One that leaves the settled actions counts as if it met an unsettled state."""
    horizon = len(state)
    step = np.arange(horizon).reshape(-1, *[1] * (state.ndim - 1))
    return ((going & (record.settled[step, state] != action)) * (horizon - step)).max(0).sum() / horizon


def advanced(record: Record, episodes: Scalar, lost: Scalar, answers: Array, delta: Scalar) -> Record:
    """After a round whose episodes were measured against `record`. `answers[H, A, S]` holds all so far."""
    started = record.episodes[0] >= 2.0**_WINDOWS - 1
    asked, agreed = answers.sum(1), answers.max(1)
    contradicted = (agreed < asked).any()
    kept = contradicted == record.contradicted
    # Against "at most half of the answers name this action", mixed over the larger shares: a test martingale.
    evidence = asked * math.log(2) + betaln(agreed + 1, asked - agreed + 1)
    significant = (2 * agreed > asked) & (evidence >= jnp.log(2 * asked.size / delta))
    new = jnp.where(jnp.where(contradicted, significant, asked > 0), answers.argmax(1).astype(jnp.int32), UNSETTLED)
    return Record(
        jnp.where(kept & (record.settled != UNSETTLED), record.settled, new),
        (record.episodes + started * episodes) * kept,
        (record.losses + started * lost) * kept,
        contradicted,
    )


def value_bound(record: Record, policy: Array, delta: Scalar) -> Array:
    """Losses x in [0, 1] whose mean is at least m have `E 2^-x <= exp(-m / 2)`, and their mean only falls."""
    surprise = jnp.log(4 * (_WINDOWS + 1) * (_WINDOWS + 2) / delta)  # half of delta went to settling, and half is left
    share = (2 * (math.log(2) * record.losses + surprise) / record.episodes).min()
    follows = (following(record, policy, True) == policy).all()
    return len(policy) * jnp.where(follows, jnp.minimum(share, 1), 1).astype(policy.dtype)
