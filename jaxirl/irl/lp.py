"""LP-IRL: the effective-horizon paper's program (Appendix D), and one that keeps to the data."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxirl.errors import require
from jaxirl.irl import interior_point, normal_equations
from jaxirl.irl.interior_point import Program, Solution
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Storage
from jaxirl.numerics.linear import largest
from jaxirl.numerics.loops import UNROLL_LIMIT, iterate, max_rows, sum_rows
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import backups
from jaxirl.planning.optimal import optimal_plan
from jaxirl.planning.timescale import DISCOUNTED, Timescale
from jaxirl.shapes import Scalar
from jaxirl.theory.feasible import expert_estimate

PAPER_MARGIN = 1e-3
_TIE = 1e-4  # in margins; smaller leads are the solver's noise


class _Block(NamedTuple):
    """Some of a `Program`'s constraints. All but the rows broadcast to `[J, S]`."""

    rows: Array  # [J, K, S]
    links: list[Any]  # a coefficient for each helper
    bound: Any
    active: Any
    price: Any = 1


@dataclass(frozen=True)
class _LinearProgram(Method):
    temperature, uses_features, timescales = 0.0, False, (DISCOUNTED,)

    def check(self, dynamics: Dynamics, timescale: Timescale) -> None:
        require(np.max(timescale.discount) < 1, f"{self.name} needs a discount below 1")

    def prepare(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> Dynamics:
        return dynamics.regular

    def cell_bytes(self, dynamics: Dynamics, n_weights: int, steps: int | None) -> int:
        n_actions, width, n_states = dynamics.table.shape
        rows = 8 * (2 * n_actions + 4) * n_states
        factors = normal_equations.factor_bytes(dynamics.storage)
        if normal_equations.on_host(dynamics.storage):
            return 16 * rows * width + factors
        return (rows * 6 * width + 16 * width**2 * n_states if width <= UNROLL_LIMIT else 6 * rows * n_states) + factors


@dataclass(frozen=True)
class LP(_LinearProgram):
    """An LP whose reward makes every demonstrated action optimal in the true dynamics.

    It finds the least values that no reward below zero could give and under which each demonstrated
    action leads by a unit margin. Reward then gathers on the few states that the expert heads for.
    `slack_cost` is the price, per state of the MDP, of a unit of missed margin where every state was seen.
    """

    slack_cost: float = 0.1
    tie_break: float = 0.01

    name = "lp"

    @staticmethod
    def paper(*, l1_penalty: float = 0.0, margin: float | None = None) -> "PaperLP":
        """The LP as published. With Ng and Russell's `l1_penalty`, the margin is theirs too: 0."""
        return PaperLP(l1_penalty, (0.0 if l1_penalty else PAPER_MARGIN) if margin is None else margin)

    def program_for(self, dynamics: Dynamics, counts: Array, discount: Scalar) -> Program:
        table, itself = dynamics.slots()
        shown, dtype = counts > 0, counts.dtype
        seen = shown.any(0)
        expert = _followed(table, shown / jnp.maximum(shown.sum(0), 1).astype(dtype))
        leads = expert - table.probs
        blocks = [
            _Block(leads, [1], 1, _rivals(dynamics, leads, shown)),
            _Block(0 * itself[None], [1], 0, seen),
            _Block(itself - discount * table.probs, [0], 0, dynamics.restrict(jnp.ones_like(shown), False)),
        ]
        # A unit margin lifts values by about 1 / (1 - discount), so this price suits every discount.
        # It lifts all the states, however few were seen, so with fewer margins to gain each must be worth more.
        price = (1 - discount) / (self.slack_cost * dynamics.n_states) * jnp.maximum(seen.sum(), 1) / dynamics.n_states
        cost = jnp.full(dynamics.n_states, price, dtype)
        return _assemble(table, blocks, cost, seen[None], self.tie_break * (1 - discount) * price, jnp.inf)

    def fit(self, problem: Problem) -> Fit:
        dynamics, counts, discount = problem.dynamics.regular, problem.counts.T, problem.discount

        solution = interior_point.minimise(self.program_for(dynamics, counts, discount))
        value, shown = dynamics.live(solution.value), counts > 0
        ahead = discount * dynamics.expect(value)
        # Lemma 4.3: with R = V + advantage - discount * P V, V is the optimal value in the true dynamics.
        advantage = dynamics.restrict(ahead - backups.hard_max(dynamics, ahead), 0)
        gap = jnp.maximum(discount, 0.01) / 100
        advantage = jnp.where(advantage > -_TIE * discount, 0, advantage)
        advantage = jnp.where(shown, 0, jnp.where(shown.any(0), jnp.minimum(advantage, -gap), advantage))
        reward = dynamics.live(dynamics.restrict(value + advantage - ahead, 0))
        return Fit(
            reward=(reward / jnp.maximum(largest(reward), gap)).T,
            policy=backups.greedy_policy(dynamics, advantage).T,
            objective=solution.objective,
            iterations=solution.steps,
            status=first_status((~solution.solved, _failure(solution))),
        )


@dataclass(frozen=True)
class PaperLP(_LinearProgram):
    """Maximise the sum of the demonstrated actions' leads, with `|R| <= 1`. See `LP.paper`."""

    l1_penalty: float
    margin: float

    name = "lp-paper"

    def __post_init__(self) -> None:
        require(self.l1_penalty >= 0 and self.margin >= 0, "l1_penalty and margin must be at least 0")

    def program_for(self, dynamics: Dynamics, counts: Array, discount: Scalar, margin: Scalar) -> Program:
        table, itself = dynamics.slots()
        chosen = expert_estimate(counts)
        expert = _followed(table, chosen)
        leads, reward = expert - table.probs, (itself - discount * expert)[None]
        rivals = _rivals(dynamics, leads, chosen > 0)
        contested = rivals.any(0)
        # Helper 0 is the state's smallest lead t; helper 1, with a penalty, is |R|.
        # The expert's lead over itself is zero, so its row is free to say `t >= margin`.
        # The prices of a state's leads must sum to t's cost and more, so they start as even shares.
        floor, share = (chosen > 0) & contested, 1 / jnp.maximum(sum_rows(rivals.astype(counts.dtype)), 1)
        blocks = [
            _Block(leads, [2 * floor - 1, 0], margin * floor, rivals | floor, share),
            _Block(jnp.concatenate([reward, -reward]), [0, 0], -1, True),
        ]
        costs = [-contested.astype(counts.dtype)]
        if self.l1_penalty:
            blocks.append(_Block(jnp.concatenate([reward, -reward]), [0, 1], 0, True))
            costs.append(jnp.full_like(costs[0], self.l1_penalty))
        return _assemble(table, blocks, 0 * costs[0], jnp.stack(costs), 0.0, 2 / (1 - discount))

    def fit(self, problem: Problem) -> Fit:
        dynamics, counts, discount = problem.dynamics.regular, problem.counts.T, problem.discount

        def settled(solution: Solution) -> Array:
            return (solution.steps > 0) & ~solution.infeasible

        def attempt(before: Solution) -> Solution:
            margin = jnp.where(before.infeasible, 0, jnp.asarray(self.margin, counts.dtype))
            solution = interior_point.minimise(self.program_for(dynamics, counts, discount, margin), ~settled(before))
            return solution._replace(steps=solution.steps + before.steps)

        # A loop, so that the solver is compiled once for both attempts.
        zeros, no = jnp.zeros((1 + bool(self.l1_penalty), dynamics.n_states), counts.dtype), jnp.array(False)
        blank = Solution(zeros[0], zeros, zeros[0, 0], jnp.int32(0), no, no)
        solution, attempts = iterate(attempt, blank, settled, 2)
        value = dynamics.live(solution.value)
        reward = value - discount * sum_rows(expert_estimate(counts) * dynamics.expect(value))
        plan = optimal_plan(dynamics, reward, discount)
        status = first_status(
            (~solution.solved, _failure(solution)),
            (plan.status != Status.CONVERGED, plan.status),
            (largest(reward) < 1e-6, Status.DEGENERATE),
            (attempts > 1, Status.MARGIN_DROPPED),
        )
        return Fit(
            reward=reward.T,
            policy=plan.policy.T,
            objective=-solution.objective,
            iterations=solution.steps,
            status=status,
        )


def _failure(solution: Solution) -> Array:
    return first_status(
        (solution.steps >= interior_point.MAX_STEPS, Status.ITERATION_LIMIT), otherwise=Status.PRECISION_LIMIT
    )


def _followed(table: Storage, policy: Array) -> Array:
    """The policy's `[K, S]` transitions. The barriers keep XLA from computing them again for each action."""
    return lax.optimization_barrier(table.mix(lax.optimization_barrier(policy)).probs[0])


def _rivals(dynamics: Dynamics, leads: Array, shown: Array) -> Array:
    """The actions that a demonstrated one must beat. A copy of it cannot be beaten."""
    distinct = max_rows(jnp.abs(leads).swapaxes(0, 1)) > 16 * jnp.finfo(leads.dtype).eps
    return dynamics.restrict(distinct & ~shown & shown.any(0), False)


def _assemble(
    table: Storage, blocks: list[_Block], cost: Array, helper_cost: Array, curvature: Scalar, radius: Scalar
) -> Program:
    def stacked(part: Any, dtype: Any) -> Array:
        return jnp.concatenate([jnp.broadcast_to(jnp.asarray(part(b), dtype), b.rows.shape[::2]) for b in blocks])

    rows = replace(table, probs=jnp.concatenate([block.rows for block in blocks]))
    links = jnp.stack([stacked(lambda b, m=m: b.links[m], cost.dtype) for m in range(len(helper_cost))])
    bounds, active = stacked(lambda b: b.bound, cost.dtype), stacked(lambda b: b.active, bool)
    prices = stacked(lambda b: b.price, cost.dtype)
    return Program(rows, links, bounds, active, prices, cost, helper_cost.astype(cost.dtype), curvature, radius)
