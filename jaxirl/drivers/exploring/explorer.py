"""`Explorer`: an exploration strategy driven by hand, in an environment that only the user can step."""

import json
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import xarray as xr

from jaxirl.drivers import batches
from jaxirl.errors import InputError, require, require_count
from jaxirl.exploration import knowledge as know
from jaxirl.exploration.knowledge import Knowledge
from jaxirl.exploration.simulation import cells_to_sample
from jaxirl.exploration.strategies import STRATEGIES, Strategy, as_strategy, name_of, proposed, updated
from jaxirl.files import results
from jaxirl.identity import ByValue
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.storage import Dense
from jaxirl.planning import finite
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import make_room
from jaxirl.shapes import HostArray
from jaxirl.theory.bounds import require_delta

_propose = jax.jit(lambda strategy, *arguments: proposed(strategy.value, *arguments).table, static_argnums=0)


@jax.jit(static_argnums=0)
def _update(keyed: ByValue[Strategy], knowledge: Knowledge, delta: Any) -> tuple[Any, Any, Any]:
    strategy = keyed.value
    knowledge = updated(strategy, knowledge)
    policy = finite.finite_plan(strategy.model(knowledge), knowledge.reward_t, len(knowledge.reward_t)).policy
    return knowledge.reward_t, policy, know.accuracy(knowledge, delta, strategy.generative)


class Explorer:
    """A strategy's state. Call `propose`, `observe` and `update` in turn, or let `run` do so.

    `env` is a Gymnasium environment with `Discrete` spaces, or a pair (states, actions). States, actions
    and steps are numbered from 0.
    """

    def __init__(
        self, env: Any, strategy: Strategy | str = "aceirl", *, horizon: int, delta: float = 0.1, seed: int = 0
    ) -> None:
        require_count("horizon", horizon)
        require_count("seed", seed, 0)
        make_room()
        require_delta(delta)
        self.strategy, self.delta, self.seed, self.rounds = as_strategy(strategy), delta, seed, 0
        n_states, n_actions = _sizes(env)
        require_memory("counting the transitions", 80 * horizon * n_actions * n_states**2)
        self._counts = np.zeros((horizon, n_actions, n_states, n_states))
        self._visits, self._expert, self._reward = np.zeros((3, horizon, n_actions, n_states))

    @property
    def samples(self) -> int:
        return int(self._visits.sum())

    def _knowledge(self) -> Knowledge:
        starts = self._visits[0].sum(0)
        start = starts / starts.sum() if starts.any() else np.full_like(starts, 1 / len(starts))
        parts = (Dynamics(Dense(self._counts), can_end=True), self._visits, self._expert, start, self._reward)
        return Knowledge(*jax.tree.map(np.array, parts))  # JAX may share a host array's memory

    def propose(self, episodes: int = 1) -> HostArray:
        """The policy `[step, state, action]` to run next; or, for a generative strategy, how often to sample each."""
        require_count("episodes", episodes)
        with jax.enable_x64(True):
            key, cell_key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.rounds))
            table = _propose(
                ByValue(self.strategy), self._knowledge(), np.float64(episodes), np.float64(self.delta), key
            )
            if not self.strategy.generative:
                return np.asarray(table).swapaxes(1, 2)
            total = episodes * len(table)
            counts = np.zeros(table.shape, np.int64)
            offset = jax.random.uniform(cell_key, minval=0.001, maxval=0.999)
            np.add.at(
                counts, cells_to_sample(table, self.strategy.independent, np.arange(total), total, cell_key, offset), 1
            )
            return counts.swapaxes(1, 2)

    def observe(self, step: int, state: int, action: int, next_state: int | None, expert_action: int | None) -> None:
        """Record one sample. `next_state` is None if the episode ended, and `expert_action` if no one was asked."""
        horizon, n_actions, n_states = self._visits.shape
        given = {"step": (step, horizon), "state": (state, n_states), "action": (action, n_actions)}
        optional = {"next state": (next_state, n_states), "expert action": (expert_action, n_actions)}
        require(
            expert_action is not None or self.strategy.irl is None,
            f"the expert named no action at step {step}, state {state}",
        )
        for name, (value, count) in (
            given | {name: pair for name, pair in optional.items() if pair[0] is not None}
        ).items():
            if not (isinstance(value, Integral) and 0 <= int(value) < count):
                raise InputError(
                    f"{name} {value!r} at step {step}, state {state} is out of range: "
                    f"it must be a whole number from 0 to {count - 1}. The {self.samples:,} samples so far are kept"
                )
        self._visits[step, action, state] += 1
        if next_state is not None:
            self._counts[step, action, next_state, state] += 1
        if expert_action is not None:
            self._expert[step, expert_action, state] += 1

    def update(self) -> xr.Dataset:
        """End a round: fit the reward to everything observed, and return the `result`."""
        self.rounds += 1
        result = self.result()
        self._reward = result["reward"].values.swapaxes(1, 2)
        return result

    def result(self) -> xr.Dataset:
        """The learned `reward` and `policy`, the `accuracy` bound, and the counts behind them."""
        with jax.enable_x64(True):
            reward, policy, accuracy = map(
                np.asarray, _update(ByValue(self.strategy), self._knowledge(), np.float64(self.delta))
            )
        tables = {"reward": reward, "policy": policy, "visits": self._visits, "expert_actions": self._expert}
        variables = {
            name: xr.Variable(("step", "state", "action"), table.swapaxes(1, 2).copy())
            for name, table in tables.items()
        }
        variables["transitions"] = xr.Variable(
            ("step", "state", "action", "next_state"), np.moveaxis(self._counts, -1, 1).copy()
        )
        variables |= {"accuracy": xr.Variable((), accuracy), "samples_used": xr.Variable((), self.samples)}
        name = name_of(self.strategy)
        settings = {
            "strategy": name,
            "custom": STRATEGIES.get(name) != self.strategy,
            "delta": self.delta,
            "seed": self.seed,
            "rounds": self.rounds,
        }
        return batches.dataset("explorer", variables, {}, None, settings, Runtime())

    def run(
        self,
        env: Any,
        expert: Callable[[int, int], int] | None,
        *,
        rounds: int,
        episodes_per_round: int = 1,
        epsilon: float | None = None,
        generative: Callable[[int, int, int], int | None] | None = None,
    ) -> xr.Dataset:
        """Play more rounds in a Gymnasium environment, asking `expert(state, step)` at each visited state.

        It stops early once `accuracy` is at most `epsilon`. A generative strategy needs
        `generative(state, action, step)`, which returns a next state, or None for an ending.
        """
        require_count("rounds", rounds)
        require(
            generative is not None or not self.strategy.generative,
            f"{self.strategy.name} needs a generative model, and an environment can only be stepped; pass generative=",
        )
        require(
            self.strategy.generative or _sizes(env) == self._visits.shape[:0:-1],
            "the environment's spaces differ from the explorer's",
        )

        def ask(state: int, step: int) -> Any:
            return None if expert is None else np.asarray(expert(state, step)).tolist()

        for _ in range(rounds):
            table = self.propose(episodes_per_round)
            if generative is not None and self.strategy.generative:
                for step, state, action in np.repeat(np.argwhere(table), table[table > 0], axis=0).tolist():
                    self.observe(step, state, action, generative(state, action, step), ask(state, step))
            else:
                for _ in range(episodes_per_round):
                    self._episode(env, table, ask)
            result = self.update()
            if epsilon is not None and result["accuracy"] <= epsilon:
                break
        return result

    def _episode(self, env: Any, policy: HostArray, ask: Callable[[int, int], Any]) -> None:
        rng = np.random.default_rng([self.seed, self.samples])  # so that a resumed run goes the same way
        first_state, first_action = int(env.observation_space.start), int(env.action_space.start)
        state = int(env.reset(seed=int(rng.integers(2**31)))[0]) - first_state
        for step in range(len(policy)):
            action, answer = int(rng.choice(policy.shape[2], p=policy[step, state])), ask(state, step)
            following, _, terminated, truncated, _ = env.step(action + first_action)
            self.observe(step, state, action, None if terminated else int(following) - first_state, answer)
            if terminated or truncated:
                return
            state = int(following) - first_state

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        results.save(self.result(), path, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | Path, strategy: Strategy | str | None = None) -> Self:
        """Resume from a saved file. A strategy with options of its own must be passed again."""
        saved = results.load(path)
        require(saved.attrs["kind"] == "explorer", f"{path} holds a result of {saved.attrs['kind']}, not an explorer")
        settings = json.loads(saved.attrs["settings"])
        require(strategy or not settings["custom"], f"{path} was saved with a customised strategy; pass it to load")
        horizon, *sizes = saved["visits"].shape
        explorer = cls(
            tuple(sizes),
            strategy or settings["strategy"],
            horizon=horizon,
            delta=settings["delta"],
            seed=settings["seed"],
        )
        explorer.rounds, explorer._counts = (settings["rounds"], np.moveaxis(saved["transitions"].values, 1, -1))
        explorer._visits, explorer._expert, explorer._reward = (
            saved[name].values.swapaxes(1, 2) for name in ("visits", "expert_actions", "reward")
        )
        return explorer


def _sizes(env: Any) -> tuple[int, ...]:
    if not isinstance(env, tuple):
        spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
        discrete = all(hasattr(space, "n") and hasattr(space, "start") for space in spaces)
        require(discrete, "exploring needs a Gymnasium environment with Discrete spaces, or a pair (states, actions)")
        env = tuple(int(space.n) for space in spaces)  # type: ignore[union-attr]
    for size in env:
        require_count("a number of states or actions", size)
    return tuple(env)
