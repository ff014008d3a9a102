"""The whole exploration loop against a known MDP: explore, count, estimate, fit, bound, evaluate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.exploration import bounds, confidence, learners
from jaxirl.exploration import knowledge as know
from jaxirl.exploration.confidence import Record
from jaxirl.exploration.knowledge import Knowledge, Observations
from jaxirl.exploration.strategies import Strategy, pick_ties, proposed, updated
from jaxirl.identity import ByValue
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul
from jaxirl.numerics.loops import iterate
from jaxirl.planning import finite
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.shapes import Cell, Scalar

ROUNDS = 32  # in one call; the host resumes from the knowledge, so the budget does not shape the program
CURVES = ("regret", "value_gap", "accuracy", "value_bound", "ace_gap")  # and then the regret after each change
_LANES = 16  # episodes sampled at once


class World(NamedTuple):
    """The truth, which only the sampler and the evaluation see."""

    dynamics: Dynamics
    reward: Array  # [H, A, S]
    start: Array
    expert: Array  # [H, A, S]


def draw(chances: Array, uniform: Array, complete: bool = True) -> Array:
    """An index into each row of `chances`. Rows that are not `complete` can give one past the end."""
    ladder = jnp.cumsum(chances, -1)
    return (ladder <= (uniform * (ladder[..., -1] if complete else 1))[..., None]).sum(-1, dtype=jnp.int32)


def cells_to_sample(
    table: Array, independent: bool, index: Any, total: Scalar, key: Array, offset: Array
) -> tuple[Array, ...]:
    """The step, action and state of samples `index` out of `total`: drawn at random, or dealt out in proportion."""
    ladder = jnp.cumsum(table.ravel())
    place = (
        jax.random.uniform(key, index.shape, jnp.float32)
        if independent
        else (index.astype(table.dtype) + offset) / total
    )
    flat = jnp.searchsorted(ladder, place.astype(table.dtype) * ladder[-1], side="right")
    return jnp.unravel_index(jnp.minimum(flat, table.size - 1), table.shape)


def collect(
    strategy: Strategy, world: World, knowledge: Knowledge, record: Record, table: Array, episodes: Array, key: Array
) -> tuple[Knowledge, Array]:
    """Record `episodes` episodes, or as many samples from the generative model. Also returns `confidence.loss`."""
    dynamics, horizon, dtype = world.dynamics, len(world.reward), world.start.dtype
    probs, successors = dynamics.table, dynamics.successors()
    key, offset_key = jax.random.split(key)
    offset = jax.random.uniform(offset_key, (), jnp.float32, minval=0.001, maxval=0.999).astype(dtype)

    def outcome(step: Any, state: Array, action: Array, uniform: Array) -> Array:
        chances = probs[step, action, :, state] if dynamics.n_steps else probs[action, :, state]
        return draw(chances, uniform, not dynamics.can_end)

    def block(number: Array, carry: tuple[Knowledge, Array]) -> tuple[Knowledge, Array]:
        noise_key, cell_key = jax.random.split(jax.random.fold_in(key, number))
        noise = jax.random.uniform(noise_key, (3, horizon, _LANES), jnp.float32).astype(dtype)
        episode = number * _LANES + jnp.arange(_LANES)
        step, wanted = jnp.broadcast_arrays(jnp.arange(horizon)[:, None], episode < episodes)
        if strategy.generative:
            index = episode * horizon + step
            step, action, state = cells_to_sample(
                table, strategy.independent, index, episodes * horizon, cell_key, offset
            )
            slot = outcome(step, state, action, noise[1])
        else:

            def move(carry: Any, h: Array) -> tuple[Any, Any]:
                state, going = carry
                going &= True if dynamics.ended is None else ~dynamics.ended[state]
                action = draw(table[h, :, state], noise[0, h])
                slot = outcome(h, state, action, noise[1, h])
                following = successors[jnp.minimum(slot, len(successors) - 1), state]
                return (following, going & (slot < len(successors))), (state, action, slot, going)

            first = draw(world.start[None], jax.random.uniform(cell_key, (_LANES,), jnp.float32).astype(dtype))
            _, (state, action, slot, wanted) = lax.scan(move, (first, wanted[0]), jnp.arange(horizon))
        answer = draw(world.expert[step, :, state], noise[2])
        lost = wanted[0].sum() if strategy.generative else confidence.loss(record, state, action, wanted)
        seen = Observations(step, state, action, slot, answer, wanted.astype(dtype))
        return know.record(carry[0], seen), carry[1] + lost.astype(dtype)

    return lax.fori_loop(0, -(-episodes // _LANES), block, (knowledge, jnp.zeros((), dtype)))


def judge(dynamics: Dynamics, reward: Array, start: Array) -> Callable[[Array], tuple[Array, Array]]:
    """A policy's regret, between the best policy's 0 and the worst's 1; and its shortfall in value."""
    best = finite.finite_plan(dynamics, reward, len(reward))
    top, bottom = matmul(start, best.value[0]), -bounds.best_return(dynamics, start, -reward)

    def shortfall(policy: Array) -> tuple[Array, Array]:
        gap = jnp.maximum(top - matmul(start, finite.policy_values(dynamics, policy, reward, len(reward))[0][0]), 0)
        return gap / jnp.maximum(top - bottom, 1e3 * best.error + jnp.finfo(top.dtype).tiny), gap

    return shortfall


def _replanned(dynamics: Dynamics, knowledge: Knowledge, weights: Array | None, features: Array | None) -> Array:
    """The learned reward's policy in other dynamics, without the corrections."""
    reward = knowledge.reward_t
    if weights is not None:
        reward = learners.reward_of(weights, features, learners.ending_chance(dynamics.at(0)))
    return finite.finite_plan(dynamics, reward, len(knowledge.reward_t)).policy


@dataclass(frozen=True)
class Rounds:
    """Up to ROUNDS rounds of one seed, as a kernel. Its outputs are the next call's inputs."""

    strategy: ByValue[Strategy]

    def __call__(self, shared: Any, cell: Cell) -> dict[str, Any]:
        ((dynamics, *changed), settings), strategy = shared, self.strategy.value
        (truth, *changes), state = cell["truths"], cell["state"]
        reward, start, horizon = truth["reward"], truth["start"], len(truth["reward"])
        episodes, delta, confident = settings["episodes"], settings["delta"], settings["confident"]
        expert_key, key = jax.random.split(jax.random.key(cell["seed"], impl="threefry2x32"))
        expert = pick_ties(finite.finite_plan(dynamics, reward, horizon).policy, expert_key)
        others = uniform_policy(dynamics) * (1 - expert)
        others = jnp.where(others.sum(1, keepdims=True) > 0, others / others.sum(1, keepdims=True), expert)
        world = World(dynamics, reward, start, expert + settings["expert_error"] * (others - expert))
        shortfall = judge(dynamics, reward, start)
        judges = [judge(each, own["reward"], own["start"]) for each, own in zip(changed, changes, strict=True)]

        def play(carry: tuple[dict[str, Any], Array]) -> tuple[dict[str, Any], Array]:
            now, curves = carry
            counts, record = dynamics.with_table(now["counts"]), Record(*(now[name] for name in Record._fields))
            knowledge = Knowledge(
                counts, now["visits"], now["expert"], start, now["reward"], now["correction"], truth["features"]
            )
            propose_key, sample_key, tie_key = jax.random.split(jax.random.fold_in(key, now["rounds"]), 3)
            table, gap = proposed(strategy, knowledge, episodes.astype(start.dtype), delta, propose_key)
            checking = confidence.is_check(confident, now["rounds"])
            table = confidence.following(record, table, checking)
            knowledge, lost = collect(strategy, world, knowledge, record, table, episodes, sample_key)
            measured = (checking | ~confident).astype(start.dtype)
            record = confidence.advanced(record, episodes * measured, lost * measured, knowledge.expert_t, delta)
            knowledge, weights = updated(strategy, knowledge)
            plan = finite.finite_plan(
                strategy.model(knowledge), knowledge.planned_t if strategy.irl else reward, horizon
            )
            policy = confidence.following(record, plan.policy, confident)
            regret, value_gap = shortfall(jnp.where(settings["random_ties"], pick_ties(policy, tie_key), policy))
            accuracy = know.accuracy(knowledge, delta, strategy.generative)
            bound = confidence.value_bound(record, policy, delta)
            transferred = [
                judged(_replanned(each, knowledge, weights, own["features"]))[0]
                for judged, each, own in zip(judges, changed, changes, strict=True)
            ]
            row = jnp.stack([regret, value_gap, accuracy, bound, gap, *transferred])
            stop = (regret < settings["threshold"]) | (jnp.where(confident, bound, accuracy) <= settings["epsilon"])
            tables = {"counts": knowledge.counts.table, "visits": knowledge.visits_t, "expert": knowledge.expert_t}
            tables |= {"reward": knowledge.reward_t, "correction": knowledge.correction_t, "policy": policy}
            tables |= record._asdict() | ({} if weights is None else {"weights": weights})
            later = tables | {"rounds": now["rounds"] + 1, "stopped": stop}
            return later, curves.at[now["rounds"] - state["rounds"]].set(row)

        curves = jnp.full((ROUNDS, len(CURVES) + len(changes)), jnp.nan, start.dtype)
        limit = jnp.minimum(ROUNDS, settings["rounds"] - state["rounds"])
        (last, curves), _ = iterate(play, (state, curves), lambda carry: carry[0]["stopped"], limit)
        return last | {"curves": curves}
