"""The whole exploration loop against a known MDP: explore, count, estimate, fit, bound, evaluate."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxirl.exploration import bounds
from jaxirl.exploration import knowledge as know
from jaxirl.exploration.knowledge import Knowledge, Observations
from jaxirl.exploration.strategies import Proposal, Strategy, pick_ties, proposed, updated
from jaxirl.identity import ByValue
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.linear import matmul
from jaxirl.numerics.loops import iterate
from jaxirl.planning import finite
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.shapes import Cell, Scalar

ROUNDS = 32  # in one call; the host resumes from the knowledge, so the budget does not shape the program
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
    strategy: Strategy, world: World, knowledge: Knowledge, proposal: Proposal, episodes: Array, key: Array
) -> Knowledge:
    """Record `episodes` episodes, or as many samples from the generative model."""
    dynamics, horizon, dtype = world.dynamics, len(world.reward), world.start.dtype
    probs, successors = dynamics.table, dynamics.successors()
    key, offset_key = jax.random.split(key)
    offset = jax.random.uniform(offset_key, (), jnp.float32, minval=0.001, maxval=0.999).astype(dtype)

    def outcome(step: Any, state: Array, action: Array, uniform: Array) -> Array:
        chances = probs[step, action, :, state] if dynamics.n_steps else probs[action, :, state]
        return draw(chances, uniform, not dynamics.can_end)

    def block(number: Array, knowledge: Knowledge) -> Knowledge:
        noise_key, cell_key = jax.random.split(jax.random.fold_in(key, number))
        noise = jax.random.uniform(noise_key, (3, horizon, _LANES), jnp.float32).astype(dtype)
        episode = number * _LANES + jnp.arange(_LANES)
        step, wanted = jnp.broadcast_arrays(jnp.arange(horizon)[:, None], episode < episodes)
        if strategy.generative:
            index = episode * horizon + step
            step, action, state = cells_to_sample(
                proposal.table, strategy.independent, index, episodes * horizon, cell_key, offset
            )
            slot = outcome(step, state, action, noise[1])
        else:

            def move(carry: Any, h: Array) -> tuple[Any, Any]:
                state, going = carry
                going &= True if dynamics.ended is None else ~dynamics.ended[state]
                action = draw(proposal.table[h, :, state], noise[0, h])
                slot = outcome(h, state, action, noise[1, h])
                following = successors[jnp.minimum(slot, len(successors) - 1), state]
                return (following, going & (slot < len(successors))), (state, action, slot, going)

            first = draw(world.start[None], jax.random.uniform(cell_key, (_LANES,), jnp.float32).astype(dtype))
            _, (state, action, slot, wanted) = lax.scan(move, (first, wanted[0]), jnp.arange(horizon))
        answer = draw(world.expert[step, :, state], noise[2])
        return know.record(knowledge, Observations(step, state, action, slot, answer, wanted.astype(dtype)))

    return lax.fori_loop(0, -(-episodes // _LANES), block, knowledge)


@dataclass(frozen=True)
class Rounds:
    """Up to ROUNDS rounds of one seed, as a kernel. Its outputs are the next call's inputs."""

    strategy: ByValue[Strategy]

    def __call__(self, shared: Any, cell: Cell) -> dict[str, Any]:
        (dynamics, settings), strategy = shared, self.strategy.value
        reward, start, horizon = cell["true_reward"], cell["start"], len(cell["true_reward"])
        episodes, delta = settings["episodes"], settings["delta"]
        expert_key, key = jax.random.split(jax.random.key(cell["seed"], impl="threefry2x32"))
        best = finite.finite_plan(dynamics, reward, horizon)
        expert = pick_ties(best.policy, expert_key)
        others = uniform_policy(dynamics) * (1 - expert)
        others = jnp.where(others.sum(1, keepdims=True) > 0, others / others.sum(1, keepdims=True), expert)
        world = World(dynamics, reward, start, expert + settings["expert_error"] * (others - expert))
        top, bottom = matmul(start, best.value[0]), -bounds.best_return(dynamics, start, -reward)

        def plan(knowledge: Knowledge) -> Array:
            return finite.finite_plan(
                strategy.model(knowledge), knowledge.reward_t if strategy.irl else reward, horizon
            ).policy

        def play(state: tuple[Knowledge, Array, Array, Array]) -> tuple[Knowledge, Array, Array, Array]:
            knowledge, curves, played, _ = state
            propose_key, sample_key, tie_key = jax.random.split(jax.random.fold_in(key, cell["rounds"] + played), 3)
            proposal = proposed(strategy, knowledge, episodes.astype(start.dtype), delta, propose_key)
            knowledge = updated(strategy, collect(strategy, world, knowledge, proposal, episodes, sample_key))
            policy = plan(knowledge)
            policy = jnp.where(settings["random_ties"], pick_ties(policy, tie_key), policy)
            earned = matmul(start, finite.policy_values(dynamics, policy, reward, horizon)[0][0])
            regret = jnp.maximum(top - earned, 0) / jnp.maximum(
                top - bottom, 1e3 * best.error + jnp.finfo(top.dtype).tiny
            )
            accuracy = know.accuracy(knowledge, delta, strategy.generative)
            stop = (regret < settings["threshold"]) | (accuracy <= settings["epsilon"])
            return (knowledge, curves.at[played].set(jnp.stack([regret, accuracy, proposal.gap])), played + 1, stop)

        knowledge = Knowledge(
            dynamics.with_table(cell["counts"]), cell["visits"], cell["expert"], start, cell["reward"]
        )
        first = (knowledge, jnp.full((ROUNDS, 3), jnp.nan, start.dtype), jnp.int32(0), jnp.array(False))
        limit = jnp.minimum(ROUNDS, settings["rounds"] - cell["rounds"])
        (knowledge, curves, played, stopped), _ = iterate(play, first, lambda state: state[3], limit)
        return {
            "counts": knowledge.counts.table,
            "visits": knowledge.visits_t,
            "expert": knowledge.expert_t,
            "reward": knowledge.reward_t,
            "policy": plan(knowledge),
            "curves": curves,
            "rounds": cell["rounds"] + played,
            "stopped": stopped,
        }
