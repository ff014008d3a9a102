"""`Explorer`: an exploration strategy driven by hand, in an environment that only the user can step."""

import json
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.drivers import batches
from jaxirl.drivers.exploring.reporting import CONFIDENT, named_weights, require_stop
from jaxirl.drivers.exploring.tally import Tally
from jaxirl.errors import InputError, require, require_count
from jaxirl.exploration import confidence
from jaxirl.exploration import knowledge as know
from jaxirl.exploration.confidence import Record
from jaxirl.exploration.knowledge import Knowledge
from jaxirl.exploration.simulation import cells_to_sample
from jaxirl.exploration.strategies import STRATEGIES, Strategy, as_strategy, name_of, proposed, updated
from jaxirl.files import results
from jaxirl.files.models import with_feature_table
from jaxirl.identity import ByValue
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.outputs import parse
from jaxirl.model.dynamics import Dynamics
from jaxirl.planning import finite
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import make_room
from jaxirl.shapes import ByFeature, HostArray
from jaxirl.theory.bounds import require_delta

_RECORD_DIMS = Record(("step", "state"), ("window",), ("window",), ())


@jax.jit(static_argnums=0)
def _propose(keyed: ByValue[Strategy], record: Record, checking: Any, *arguments: Any) -> Any:
    return confidence.following(record, proposed(keyed.value, *arguments).table, checking)


@jax.jit(static_argnums=0)
def _update(keyed: ByValue[Strategy], knowledge: Knowledge, record: Record, confident: Any, delta: Any) -> Any:
    strategy = keyed.value
    knowledge, weights = updated(strategy, knowledge)
    policy = finite.finite_plan(strategy.model(knowledge), knowledge.planned_t, len(knowledge.reward_t)).policy
    policy = confidence.following(record, policy, confident)
    bounds = {"accuracy": know.accuracy(knowledge, delta, strategy.generative)}
    bounds["value_bound"] = confidence.value_bound(record, policy, delta)
    return {"reward": knowledge.reward_t, "correction": knowledge.correction_t, "policy": policy}, bounds, weights


_advanced = jax.jit(confidence.advanced)


class Explorer:
    """A strategy's state. Call `propose`, `observe` and `update` in turn, or let `run` do so.

    `env` is a Gymnasium environment with `Discrete` spaces, or a pair (states, actions). States, actions
    and steps are numbered from 0. `features` is `[S, F]` or `[S, A, F]`. With `stop="confident"`, every second round
    checks the policy, so that `value_bound` falls; report each episode's samples in order, and one episode at a time.
    """

    def __init__(
        self,
        env: Any,
        strategy: Strategy | str = "aceirl",
        *,
        horizon: int,
        features: ByFeature = None,
        stop: str | None = None,
        delta: float = 0.1,
        seed: int = 0,
    ) -> None:
        require_count("horizon", horizon)
        require_count("seed", seed, 0)
        make_room()
        require_delta(delta)
        self.strategy, self.delta, self.seed, self.rounds = as_strategy(strategy), delta, seed, 0
        require_stop(self.strategy, stop, None, (CONFIDENT,))
        n_states, n_actions = sizes = _sizes(env)
        self.stop, self._features = stop, None if features is None else _labelled_features(features, sizes)
        self._tally, self._record = Tally.blank(horizon, n_states, n_actions), Record.blank(horizon, n_states)
        self._visits, self._expert, self._reward, self._correction = np.zeros((4, horizon, n_actions, n_states))
        self._round = np.zeros(2)  # its episodes, and their loss so far: a step's worth comes off once it is seen
        self._awaited: tuple[int, Any] | None = None  # the step and state with which a settled episode would go on

    @property
    def samples(self) -> int:
        return int(self._visits.sum())

    def _knowledge(self) -> Knowledge:
        starts = self._visits[0].sum(0)
        start = starts / starts.sum() if starts.any() else np.full_like(starts, 1 / len(starts))
        features = None if self._features is None else self._features.values
        parts = (self._tally.dynamics(), self._visits, self._expert, start, self._reward, self._correction, features)
        return Knowledge(*jax.tree.map(np.array, parts))  # JAX may share a host array's memory

    def _checking(self) -> Any:
        return confidence.is_check(np.bool_(self.stop == CONFIDENT), self.rounds)

    def propose(self, episodes: int = 1) -> HostArray:
        """The policy `[step, state, action]` to run next; or, for a generative strategy, how often to sample each."""
        require_count("episodes", episodes)
        with jax.enable_x64(True):
            key, cell_key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.rounds))
            arguments = self._knowledge(), np.float64(episodes), np.float64(self.delta), key
            table = _propose(ByValue(self.strategy), self._record, self._checking(), *arguments)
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
            self._tally.add(step, state, action, next_state)
        if expert_action is not None:
            self._expert[step, expert_action, state] += 1
        if not self.strategy.generative and (self._checking() or self.stop != CONFIDENT):
            self._measure(step, state, action, next_state)

    def _measure(self, step: int, state: int, action: int, next_state: int | None) -> None:
        """`confidence.loss`, a step at a time. An episode that is cut short keeps the loss of the steps it lacks."""
        horizon = len(self._visits)
        if step == 0:
            self._round, self._awaited = self._round + 1, (step, state)
        on_course = self._awaited == (step, state) and self._record.settled[step, state] == action
        self._round[1] -= on_course * (horizon - step if next_state is None else 1) / horizon
        self._awaited = (step + 1, next_state) if on_course else None

    def update(self) -> xr.Dataset:
        """End a round: fit the reward to everything observed, and return the `result`."""
        with jax.enable_x64(True):
            record = _advanced(self._record, *self._round, self._expert.copy(), self.delta)
        self._record, self._round, self._awaited = jax.tree.map(np.array, record), np.zeros(2), None
        self.rounds += 1
        result = self.result()
        self._reward, self._correction = (result[name].values.swapaxes(1, 2) for name in ("reward", "correction"))
        return result

    def result(self) -> xr.Dataset:
        """The learned `reward` and `policy`, the bounds `value_bound` and `accuracy`, and the counts behind them."""
        with jax.enable_x64(True):
            arguments = self._knowledge(), self._record, np.bool_(self.stop == CONFIDENT), np.float64(self.delta)
            tables, bounds, weights = jax.tree.map(np.asarray, _update(ByValue(self.strategy), *arguments))
        tables |= {"visits": self._visits, "expert_actions": self._expert}
        variables = {
            name: xr.Variable(("step", "state", "action"), x.swapaxes(1, 2).copy()) for name, x in tables.items()
        }
        variables |= {name: xr.Variable((), x) for name, x in (bounds | {"samples_used": self.samples}).items()}
        variables |= self._tally.variables() | {"open_round": xr.Variable("total", self._round.copy())}
        for name, dims, values in zip(Record._fields, _RECORD_DIMS, self._record, strict=True):
            variables[name] = xr.Variable(dims, np.array(values))
        for key, values in named_weights(weights, self._features is not None).items() if weights is not None else ():
            variables[parse(key)[0]] = xr.Variable(parse(key)[1], values)
        coords = {}
        if self._features is not None:
            variables["features"], coords["feature"] = self._features.variable, self._features["feature"].values
        name = name_of(self.strategy)
        settings = {"strategy": name, "custom": STRATEGIES.get(name) != self.strategy, "stop": self.stop}
        settings |= {"delta": self.delta, "seed": self.seed, "rounds": self.rounds}
        return batches.dataset("explorer", variables, coords, None, settings, Runtime())

    def run(
        self,
        env: Any,
        expert: Callable[[int, int], int] | None,
        *,
        rounds: int,
        episodes_per_round: int = 1,
        stop: str | None = None,
        epsilon: float | None = None,
        generative: Callable[[int, int, int], int | None] | None = None,
    ) -> xr.Dataset:
        """Play more rounds in a Gymnasium environment, asking `expert(state, step)` at each visited state.

        It stops early once `accuracy` is at most `epsilon`; or `value_bound`, with `stop="confident"`. A generative
        strategy needs `generative(state, action, step)`, which returns a next state, or None for an ending.
        """
        require_stop(self.strategy, stop, epsilon, (CONFIDENT,))
        self.stop = stop or self.stop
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
            if epsilon is not None and result["value_bound" if self.stop else "accuracy"] <= epsilon:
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
            features=saved.get("features"),
            stop=settings.get("stop"),
            delta=settings["delta"],
            seed=settings["seed"],
        )
        explorer.rounds, explorer._tally = settings["rounds"], Tally.of(saved)
        explorer._visits, explorer._expert, explorer._reward = (
            saved[name].values.swapaxes(1, 2) for name in ("visits", "expert_actions", "reward")
        )
        if "settled" in saved:  # format 1 kept no record
            explorer._record = Record(*(saved[name].values for name in Record._fields))
            explorer._round, explorer._correction = (
                saved["open_round"].values,
                saved["correction"].values.swapaxes(1, 2),
            )
        return explorer


def _labelled_features(features: ByFeature, sizes: tuple[int, ...]) -> xr.DataArray:
    """Checked and matched as an MDP's are."""
    staying = sparse.kron(sparse.eye_array(sizes[0]), np.ones((sizes[1], 1)), "csr")
    mdp = with_feature_table(MDP(Dynamics.from_sparse(staying)), features)
    dims = (*("state", "action")[: mdp.features.ndim - 1], "feature")
    return xr.DataArray(mdp.features, {"feature": mdp.feature_names}, dims)


def _sizes(env: Any) -> tuple[int, ...]:
    if not isinstance(env, tuple):
        spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
        discrete = all(hasattr(space, "n") and hasattr(space, "start") for space in spaces)
        require(discrete, "exploring needs a Gymnasium environment with Discrete spaces, or a pair (states, actions)")
        env = tuple(int(space.n) for space in spaces)  # type: ignore[union-attr]
    for size in env:
        require_count("a number of states or actions", size)
    return tuple(env)
