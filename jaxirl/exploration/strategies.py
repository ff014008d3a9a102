"""Exploration strategies: each proposes where to go next."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxirl.errors import require, require_choice
from jaxirl.exploration import bounds, learners
from jaxirl.exploration import knowledge as know
from jaxirl.exploration.ace import Ace, game, normalised, solve_ace
from jaxirl.exploration.knowledge import Knowledge
from jaxirl.exploration.learners import Learned, Learner
from jaxirl.irl.maxent import MaxEnt
from jaxirl.irl.priors import Prior
from jaxirl.model.dynamics import Dynamics
from jaxirl.planning import finite
from jaxirl.planning.evaluation import one_hot_policy, uniform_policy
from jaxirl.shapes import Scalar, Table, flip

# Within a run, (ACE) gets a bounded effort; results report the largest gap that remained.
_EFFORT: dict[str, Any] = {"tolerance": 1e-3, "min_iterations": 32, "max_iterations": 96}
_TRACE = 1e-3  # so that a state keeps an action where (ACE) chose only those that the expert does not


class Proposal(NamedTuple):
    """What `propose` may return in place of a bare table: with it, the relative duality gap of the (ACE) behind it."""

    table: Table
    gap: Scalar = 0.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Strategy:
    """Subclass this and write `propose`. It is compiled if JAX can trace it, and otherwise called with NumPy arrays.

    `irl` learns the reward after each round: a function from the `Knowledge` and the estimated dynamics to a reward
    `[H, S, A]`, or None where the reward is given only afterwards. The class attribute `generative` says that the
    strategy samples any step, state and action that it likes. `name` is by default the class's.
    """

    irl: Learner | None = learners.OccupancyMatching()  # noqa: RUF009  (frozen)

    name: ClassVar[str]
    generative: ClassVar[bool] = False
    independent: ClassVar[bool] = False  # whether cells are drawn with replacement, or dealt out in proportion

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def model(self, knowledge: Knowledge) -> Dynamics:
        """The dynamics with which to fit and to plan."""
        return knowledge.model(knowledge.counts.n_states)

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Table | Proposal:
        """Weights `[H, S, A]`, or `[S, A]` for all steps: of each state's actions, or if `generative` of all cells."""
        raise NotImplementedError(f"{self.name} needs a method propose(self, knowledge, episodes, delta, key)")


def _table(what: str, knowledge: Knowledge, table: Any) -> Array:
    shape = knowledge.visits.shape
    require(
        np.shape(table) in (shape, shape[1:]),
        f"{what} has shape {list(np.shape(table))}; it must be [H, S, A], {list(shape)}",
    )
    return flip(jnp.broadcast_to(jnp.asarray(table, knowledge.start.dtype), shape))


def proposed(strategy: Strategy, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
    """The strategy's proposal with the state axis last, over allowed actions only."""

    def call(knowledge: Knowledge, *rest: Any) -> Proposal:
        proposal = strategy.propose(knowledge, *rest)
        table, gap = proposal if isinstance(proposal, Proposal) else Proposal(proposal)
        return Proposal(_table(f"{strategy.name}'s proposal", knowledge, table), gap)

    def on_host(*arguments: Any) -> Any:
        *rest, bits = jax.tree.map(np.array, arguments)
        return np.asarray(call(*rest, jax.random.wrap_key_data(bits, impl="threefry2x32")).table, np.float32)

    try:
        table, gap = call(knowledge, episodes, delta, key)
    except (TypeError, jax.errors.JAXIndexError):  # what NumPy makes of a tracer; a real fault comes up again
        like = jax.ShapeDtypeStruct(knowledge.visits_t.shape, jnp.float32)
        table = jax.pure_callback(
            on_host, like, knowledge, episodes, delta, jax.random.key_data(key), vmap_method="sequential"
        )
        table, gap = table.astype(knowledge.start.dtype), 0.0
    table = knowledge.counts.restrict(jnp.maximum(table, 0), 0)
    return Proposal(
        knowledge.counts.live(table) if strategy.generative else normalised(table, _anything(knowledge)), gap
    )


def updated(strategy: Strategy, knowledge: Knowledge) -> tuple[Knowledge, Array | None]:
    """Fit the reward again, once a round's observations are recorded. Also returns its weights, if it has any."""
    if strategy.irl is None:
        return knowledge, None
    learned = strategy.irl(knowledge, strategy.model(knowledge))
    reward, correction, weights = learned if isinstance(learned, Learned) else Learned(learned)
    reward = _table("the reward from irl", knowledge, reward)
    correction = flip(correction) if jnp.ndim(correction) else jnp.zeros_like(reward)
    return knowledge._replace(reward_t=reward, correction_t=correction), weights


def has_weights(strategy: Strategy) -> bool:
    return isinstance(strategy.irl, learners.CorrectedMaxEnt) and (strategy.irl.method or MaxEnt()).linear


def pick_ties(policy: Array, key: Array) -> Array:
    """One deterministic policy, drawn from among the actions that `policy` takes."""
    noise = jax.random.uniform(key, policy.shape, jnp.float32, minval=0.5)
    return one_hot_policy(jnp.argmax(jnp.where(policy > 0, noise, 0), -2), policy)


def _anything(knowledge: Knowledge) -> Array:
    return jnp.broadcast_to(uniform_policy(knowledge.counts), knowledge.visits_t.shape)


def _any_cell(knowledge: Knowledge) -> Array:
    return knowledge.counts.live(_anything(knowledge) > 0).astype(knowledge.visits_t.dtype)


def _most_uncertain(model: Dynamics, knowledge: Knowledge, delta: Array) -> Array:
    widths = bounds.width(knowledge.visits_t, delta, clip=False)
    return finite.finite_plan(model, widths, len(widths)).policy


def _gap(ace: Ace) -> Array:
    return (ace.upper - ace.lower) / ace.upper


@dataclass(frozen=True, kw_only=True)
class Random(Strategy):
    """Take every action with equal probability."""

    name: ClassVar[str] = "random"

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        return Proposal(flip(_anything(knowledge)))


@dataclass(frozen=True, kw_only=True)
class Greedy(Strategy):
    """AceIRL Greedy: one deterministic policy that collects the most width. With `irl=None`, reward-free UCRL."""

    name: ClassVar[str] = "greedy"

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        return Proposal(flip(pick_ties(_most_uncertain(self.model(knowledge), knowledge, delta), key)))


@dataclass(frozen=True, kw_only=True)
class PaperAceIRL(Strategy):
    """Full AceIRL as its published code runs it. See `AceIRL.paper`."""

    name: ClassVar[str] = "aceirl-paper"

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        model, start = self.model(knowledge), knowledge.start
        epsilon = jnp.minimum(len(knowledge.visits_t) / 10, know.accuracy(knowledge, delta, False) / 4)
        plausible = bounds.plausible_set(model, start, knowledge.reward_t, epsilon)
        played = game(knowledge.visits_t, delta, 1.0)._replace(bonus=knowledge.reward_t, plausible=plausible)
        ace = solve_ace(model, start, played, **_EFFORT)
        return Proposal(flip(ace.policy), _gap(ace))


@dataclass(frozen=True, kw_only=True)
class AceRF(Strategy):
    """(ACE) with no expert and no reward (Appendix E)."""

    irl: Learner | None = None

    name: ClassVar[str] = "ace-rf"

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        ace = solve_ace(self.model(knowledge), knowledge.start, game(knowledge.visits_t, delta, episodes), **_EFFORT)
        return Proposal(flip(ace.policy), _gap(ace))


@dataclass(frozen=True, kw_only=True)
class AceIRL(Strategy):
    """Active exploration for IRL, with only the policies that agree with the expert counted as plausible.

    `irl` is the step that learns the reward: a `MaxEnt(deadline=True)`, or any JAX function from the
    knowledge and the estimated dynamics to a reward `[H, S, A]`.
    """

    irl: Any = field(default_factory=learners.CorrectedMaxEnt)

    name: ClassVar[str] = "aceirl"

    def __post_init__(self) -> None:
        if isinstance(self.irl, MaxEnt):
            require(
                self.irl.deadline and self.irl.objective == "likelihood",
                "the IRL step must be MaxEnt(deadline=True), on the likelihood",
            )
            require(not Prior.of(self.irl.prior).states, "the IRL step corrects its reward, and so takes no +states")
            object.__setattr__(self, "irl", learners.CorrectedMaxEnt(self.irl))
        require(callable(self.irl), f"irl must be a MaxEnt or a function, not {self.irl!r}")

    @staticmethod
    def paper(**options: Any) -> PaperAceIRL:
        """The algorithm that produced the paper's table."""
        return PaperAceIRL(**options)

    def model(self, knowledge: Knowledge) -> Dynamics:
        return knowledge.model(prior_weight=0.1, pooling=20.0)

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        model, start, visits = self.model(knowledge), knowledge.start, knowledge.visits_t
        horizon = len(visits)
        _, q = finite.best_values(model, knowledge.planned_t, horizon)
        q = model.restrict(q)
        settled = knowledge.expert_t.sum((0, 1)) > 0
        allowed = (q >= q.max(1, keepdims=True) - 1e-6) | ~settled
        ace = solve_ace(model, start, game(visits, delta, episodes)._replace(allowed=allowed), **_EFFORT)
        # Leaving the expert's path early on only delays reaching its far end.
        policy = normalised((ace.policy + _TRACE) * allowed, ace.policy)
        along = finite.forward(model, policy, start, horizon)
        # The guarantee covers every action, so in time half of the samples go wherever the width is.
        share = visits.sum() / (2 * visits.sum() + 10 * visits.size)
        anywhere = finite.forward(model, _most_uncertain(model, knowledge, delta), start, horizon)
        return Proposal(flip(normalised((1 - share) * along + share * anywhere, policy)), _gap(ace))


@dataclass(frozen=True, kw_only=True)
class FollowExpert(Strategy):
    """Take the expert's known actions, and clone them. It needs no model, reward or solver."""

    irl: Learner | None = learners.clone

    name: ClassVar[str] = "follow-expert"

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        anything = _anything(knowledge)
        return Proposal(flip(normalised(flip(learners.clone(knowledge, knowledge.counts)) * anything, anything)))


@dataclass(frozen=True, kw_only=True)
class Uniform(Strategy):
    """Sample steps, states and actions uniformly from a generative model."""

    name: ClassVar[str] = "uniform"
    generative: ClassVar[bool] = True
    independent: ClassVar[bool] = True

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        return Proposal(flip(_any_cell(knowledge)))


@dataclass(frozen=True, kw_only=True)
class Travel(Strategy):
    """TRAVEL: (ACE) with a free allocation of samples. The "published" rounding flattens the allocation."""

    rounding: str = "faithful"

    name: ClassVar[str] = "travel"
    generative: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("rounding", self.rounding, ("faithful", "published"))

    def propose(self, knowledge: Knowledge, episodes: Array, delta: Array, key: Array) -> Proposal:
        played = game(knowledge.visits_t, delta, episodes)._replace(bonus=knowledge.reward_t)
        ace = solve_ace(self.model(knowledge), knowledge.start, played, free=True, **_EFFORT)
        allocation, cells = ace.visits * episodes, _any_cell(knowledge)
        if self.rounding == "published":  # its solver leaves a trace in every cell, which rounds up to 1
            return Proposal(
                flip(trimmed(jnp.maximum(jnp.ceil(allocation), 1) * cells, episodes * len(cells), key)), _gap(ace)
            )
        return Proposal(flip(allocation * cells), _gap(ace))


def trimmed(counts: Array, budget: Array, key: Array) -> Array:
    """Take one from a largest entry, ties at random, until `counts` sums to `budget`."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.ceil((ends[0] + ends[1]) / 2)
        fits = jnp.minimum(counts, middle).sum() <= budget
        return jnp.where(fits, middle, ends[0]), jnp.where(fits, ends[1], middle - 1)

    level, _ = lax.fori_loop(0, 32, halve, (0 * counts.max(), counts.max()))
    kept = jnp.minimum(counts, level)
    order = jnp.argsort(jnp.where(counts > level, jax.random.uniform(key, counts.shape, jnp.float32), 2).ravel())
    extra = jnp.zeros(counts.size, counts.dtype).at[order].set(jnp.arange(counts.size) < budget - kept.sum())
    return kept + extra.reshape(counts.shape) * (counts > level)


STRATEGIES: dict[str, Strategy] = {
    "aceirl": AceIRL(),
    "aceirl-paper": PaperAceIRL(),
    "greedy": Greedy(),
    "random": Random(),
    "uniform": Uniform(),
    "travel": Travel(),
    "travel-paper": Travel(rounding="published"),
    "reward-free-ucrl": Greedy(irl=None),
    "ace-rf": AceRF(),
    "follow-expert": FollowExpert(),
}


def as_strategy(strategy: Strategy | str) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    require_choice("strategy", str(strategy), STRATEGIES)
    return STRATEGIES[strategy]


def name_of(strategy: Strategy) -> str:
    return next((name for name, known in STRATEGIES.items() if known == strategy), strategy.name)
