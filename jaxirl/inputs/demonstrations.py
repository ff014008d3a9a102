"""Logged decisions, with any labels, checked against a model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from jaxirl.errors import InputError, require
from jaxirl.inputs import labels, logs
from jaxirl.inputs.logs import CUT_OFF, ENDED
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.sheets import Format
from jaxirl.inputs.tables import Codes, Names, Table, as_list
from jaxirl.shapes import Floats, HostArray

__all__ = ["CUT_OFF", "ENDED", "Codes", "Demonstrations"]

_NAMED = ("context", "subject")  # roles that keep their labels
_NO_GOAL = ". If the goal column means something else, pass ignore='goal' (--ignore)"


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """Decisions in episodes. Build them with `from_arrays` or `from_table`, which is `read_log`.

    >>> Demonstrations.from_arrays(state=["home", "work", "home"], action=["go", "go", "stay"], episode=[1, 1, 2])
    Demonstrations(3 decisions, 2 episodes, 2 states, 2 actions)
    """

    state_code: Codes  # positions in `states`; rows are grouped by episode
    action_code: Codes
    next_code: Codes
    episode: Codes  # numbered from 0, in order
    states: HostArray
    actions: HostArray
    rows: pd.Index  # what an error message calls each row
    check_steps: bool = True
    weight: Floats | None = None
    rewards: Table | None = None  # one column, read only if someone plans with it
    episodes: HostArray | None = None  # their names, where they have any
    cluster: Codes | None = None  # of each row, where errors are clustered by something other than the episode
    goal: Any = None  # of each row, as a position in `states`
    context: Any = None  # of each row, as a position in `contexts`
    contexts: Any = None
    subject: Any = None  # the same, in `subjects`
    subjects: Any = None

    @classmethod
    def from_arrays(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        episode: ArrayLike | None = None,
        *,
        next_state: ArrayLike | None = None,
        ended: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        reward: ArrayLike | None = None,
        cluster: ArrayLike | None = None,
        goal: ArrayLike | None = None,
        context: ArrayLike | None = None,
        subject: ArrayLike | None = None,
        check_steps: bool = True,
    ) -> Self:
        """One entry per decision. Without `episode`, each decision is an episode of its own.

        `state` may have a column for each of its parts. `ended` is true where an episode ended with that decision;
        other episodes were cut off. A decision with `weight` 3 counts as three. `cluster` names the group, such as
        the person, within which decisions may be alike. `check_steps=False` accepts steps to which the model gives no
        probability. `goal` is the state that the episode is bound for, `context` names its model, and `subject`
        who acts in it; each may have one entry per episode, in their order of appearance.
        """
        given = {"state": state, "action": action, "episode": episode, "next_state": next_state, "ended": ended}
        given |= {
            "weight": weight,
            "reward": reward,
            "cluster": cluster,
            "goal": goal,
            "context": context,
            "subject": subject,
        }
        frames = {name: _columns(name, values) for name, values in given.items() if values is not None}
        for name in ("goal", "context", "subject") if episode is not None else ():
            if name in frames and len(frames[name]) != len(frames["state"]):
                numbers, names = pd.MultiIndex.from_frame(frames["episode"]).factorize()
                if len(frames[name]) == len(names):
                    frames[name], given[name] = frames[name].iloc[numbers], None
        indexed = {name: x.index for name, x in given.items() if isinstance(x, pd.Series | pd.DataFrame)}
        first = next(iter(indexed.values()), None)
        for name, frame in frames.items():
            size, expected = len(frame), len(frames["state"])
            require(size == expected, f"{name} has {size} entries and state has {expected}")
            if first is not None and name in indexed and not first.equals(indexed[name]) and first.is_unique:
                places = indexed[name].get_indexer(first) if indexed[name].is_unique else np.array([-1])
                frames[name] = frame.iloc[places] if places.min() >= 0 else frame  # the same rows, in another order
        table = Table(pd.concat([frame.reset_index(drop=True) for frame in frames.values()], axis=1))
        roles = {name: np.flatnonzero(table.frame.columns == name).tolist() for name in frames}
        return cls.of_columns(table, roles, check_steps, check_labels=False)

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        state: Names = None,
        action: Names = None,
        episode: Names = None,
        next_state: Names = None,
        ended: str | None = None,
        step: str | None = None,
        weight: str | None = None,
        chosen: str | None = None,
        reward: str | None = None,
        cluster: Names = None,
        goal: Names = None,
        context: str | None = None,
        subject: Names = None,
        ignore: Names = None,
        check_steps: bool = True,
        check_labels: bool = True,
        **form: Unpack[Format],
    ) -> Self:
        """Read a log from a DataFrame, or from a CSV, TSV, Excel or Parquet file. The keywords name columns.

        Columns called state, action, episode, next_state, ended (or terminated), step, reward, goal and context
        are found in any letter case. A state, an action or an episode may be a list of columns.

        Args:
            step: sorts each episode's rows, which otherwise count in the order given.
            weight: how many decisions each row stands for.
            chosen: true in the rows that are decisions, where the others list the alternatives.
            cluster: the group, such as the person, within which decisions may be alike. By default the episode.
            goal: the state that the episode is bound for. It ends on first reaching it, and must reach it.
            context: which of a dict of models the episode is in.
            subject: who acts, for `Mixture` and `Subjects`.
            ignore: columns that mean nothing here, whatever their names.
            check_labels: refuse two words that differ only in letter case or spacing.
            form: `encoding`, `separator`, `decimal` and `sheet`, where they are not to be detected.
        """
        named = {"state": state or "state", "action": action or "action", "episode": episode, "next_state": next_state}
        named |= {"ended": ended, "step": step, "weight": weight, "chosen": chosen, "reward": reward}
        named |= {"goal": goal, "context": context}
        header = [*as_list(named["state"]), *as_list(named["action"])]
        labelled = ["episode", "next_state", "ended", "terminated", "step", *as_list(episode), *as_list(next_state)]
        labelled += [*as_list(cluster), *as_list(subject), *as_list(goal or "goal"), context or "context"]
        read = Table.of(table, header, labelled, form)
        roles = read.roles(named, logs.USUAL | {"goal": ["goal"], "context": ["context"]}, ignore)
        if (
            not context
            and "context" in roles
            and read.cells(roles["context"][0], blank_ok=True).codes.min(initial=0) < 0
        ):
            del roles["context"]  # it matters only beside a dict of models, which then asks for it
        for role, names in (("cluster", cluster), ("subject", subject)):  # their columns may have other roles too
            roles |= {role: [read.need(name) for name in as_list(names)]} if names else {}
        return cls.of_columns(read, roles, check_steps, check_labels)

    @classmethod
    def of_columns(cls, table: Table, roles: dict[str, list[int]], check_steps: bool, check_labels: bool) -> Self:
        log = logs.decisions(table, roles, check_labels)
        rewards = replace(log.table, frame=log.table.frame.iloc[:, roles["reward"]]) if "reward" in roles else None
        codes = log.state, log.action, log.following, log.episode
        demos = cls(
            *codes, log.states, log.actions, log.table.frame.index, check_steps, log.weight, rewards, log.episodes
        )
        if "cluster" in roles:
            demos = replace(demos, cluster=log.table.encode(roles["cluster"], check=check_labels)[0][0])
        for role in set(_NAMED) & set(roles):
            (places,), names = log.table.encode(roles[role])
            demos = replace(demos, **dict[str, Any]({role: places, f"{role}s": names}))
        demos = replace(demos, goal=log.goal)
        demos = (demos if log.order is None else demos._take(log.order))._linked()
        if demos.weight is None or demos.weight.all():
            return demos
        return demos.subset((np.bincount(demos.episode, demos.weight) > 0)[demos.episode])

    def _linked(self) -> Self:
        """Fill in next states from the following rows."""
        inside, next_code = self.episode[1:] == self.episode[:-1], self.next_code[:-1]
        self.refuse(inside & (next_code == ENDED), "the episode ends here, yet more of its rows follow")
        if self.goal is not None:
            self.refuse(
                inside & (np.diff(self.goal) != 0), f"the goal changes after this row, within an episode{_NO_GOAL}"
            )
        np.copyto(next_code, self.state_code[1:], where=inside & (next_code == CUT_OFF))
        return self

    def _take(self, rows: HostArray) -> Self:
        names = ("state_code", "action_code", "next_code", "episode", "rows", "weight", "cluster", "goal", *_NAMED)
        taken = {name: values[rows] for name in names if (values := getattr(self, name)) is not None}
        return replace(self, **taken, rewards=None if self.rewards is None else self.rewards.take(rows))

    def refuse(self, faulty: NDArray[np.bool_], cause: str, always: bool = True) -> None:
        """What the model rules out does no harm in a row of no weight, unless `always`."""
        faulty = faulty if always or self.weight is None else faulty & (self.weight > 0)
        if faulty.any():
            at = int(faulty.argmax())
            named = {"state": self.states[self.state_code[at]], "action": self.actions[self.action_code[at]]}
            named["next"] = self.states[max(self.next_code[at], 0)]
            named |= {} if self.goal is None else {"goal": self.states[self.goal[at]]}
            named |= {} if self.contexts is None else {"context": self.contexts[self.context[at]]}
            raise InputError(
                f"row {self.rows[at]}: " + cause.format(**{key: repr(x.item()) for key, x in named.items()})
            )

    def __len__(self) -> int:
        return len(self.state_code)

    def __repr__(self) -> str:
        return (
            f"Demonstrations({len(self)} decisions, {self.n_episodes} episodes,"
            f" {len(self.states)} states, {len(self.actions)} actions)"
        )

    @property
    def state(self) -> HostArray:
        return self.states[self.state_code]

    @property
    def action(self) -> HostArray:
        return self.actions[self.action_code]

    @property
    def n_episodes(self) -> int:
        return int(self.episode[-1]) + 1 if len(self) else 0

    @cached_property
    def lengths(self) -> Codes:
        return np.bincount(self.episode)

    @cached_property
    def step(self) -> Codes:
        """Each decision's position in its episode."""
        return np.arange(len(self)) - (np.cumsum(self.lengths) - self.lengths)[self.episode]

    @property
    def pair(self) -> Codes:
        """Each decision's position in a flattened `[A, S]` array."""
        return self.action_code.astype(np.int64) * len(self.states) + self.state_code

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def n_decisions(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum())

    def by_episode(self, places: Codes, size: int) -> sparse.csr_array:
        """`[episodes, size]`: the weight of each episode's decisions in each place."""
        bounds = np.append(0, np.cumsum(self.lengths))
        return sparse.csr_array((self.weights, places, bounds), shape=(self.n_episodes, size), copy=True)

    def total(self, places: Codes, size: int) -> HostArray:
        """The weight of the decisions in each place."""
        return np.bincount(places, self.weight, size)

    @cached_property
    def even_weights(self) -> bool:
        """Whether all of an episode's decisions weigh the same."""
        inside = self.episode[1:] == self.episode[:-1]
        return self.weight is None or not np.diff(self.weight)[inside].any()

    def subset(self, keep: NDArray[np.bool_]) -> Self:
        """The decisions where `keep` is true, with the same labels."""
        part = self._take(keep)
        kept, episode = np.unique(part.episode, return_inverse=True)
        return replace(part, episode=episode, episodes=None if self.episodes is None else self.episodes[kept])

    def followed_by(self, other: Self) -> Self:
        """The decisions of two logs, on their joint labels."""
        require((self.goal is None) == (other.goal is None), "give goals in both logs, or in neither")
        states, actions = (
            labels.joint([getattr(self, axis), getattr(other, axis)])[0] for axis in ("states", "actions")
        )
        self, other = self.relabelled(states, actions), other.relabelled(states, actions)
        names = ("state_code", "action_code", "next_code", *["goal"] * (self.goal is not None))
        parts = {name: [getattr(self, name), getattr(other, name)] for name in names}
        parts["episode"], joined = [self.episode, other.episode + self.n_episodes], dict[str, Any]()
        for role in _NAMED:
            joined |= {role: None, f"{role}s": None}
            if all(getattr(log, role) is not None for log in (self, other)):
                joined[f"{role}s"], places = labels.joint([getattr(log, f"{role}s") for log in (self, other)])
                parts[role] = [at[getattr(log, role)] for at, log in zip(places, (self, other), strict=True)]
        if self.weight is not None or other.weight is not None:
            parts["weight"] = [self.weights, other.weights]
        joined |= {name: np.concatenate(pair) for name, pair in parts.items()}
        return replace(self, **joined, rows=self.rows.append(other.rows), rewards=None, episodes=None, cluster=None)

    def to_table(self) -> pd.DataFrame:
        """A table that `from_table` reads back, given the names of any `weight`, `cluster` and `subject` columns."""
        following = pd.Series(self.states[np.maximum(self.next_code, 0)]).convert_dtypes()
        columns = {"episode": self.episode, "state": self.state, "action": self.action}
        table = pd.DataFrame(columns).assign(
            next_state=following.where(self.next_code >= 0), ended=self.next_code == ENDED
        )
        table = table if self.rewards is None else table.assign(reward=self.rewards.frame.iloc[:, 0].array)
        table = table if self.goal is None else table.assign(goal=self.states[self.goal])
        table = table if self.contexts is None else table.assign(context=self.contexts[self.context])
        table = table if self.subjects is None else table.assign(subject=self.subjects[self.subject])
        table = table if self.cluster is None else table.assign(cluster=self.cluster)
        return table if self.weight is None else table.assign(weight=self.weight)

    def relabelled(self, states: HostArray, actions: HostArray) -> Self:
        """These decisions, numbered by their labels' positions in `states` and `actions`."""
        places = labels.locate(self.states, states)
        state, action = places[self.state_code], labels.locate(self.actions, actions)[self.action_code]
        following = np.append(places, np.array([ENDED, CUT_OFF], np.int32))[self.next_code]
        self.refuse(state < 0, f"state {{state}} {_outside('states', self.states, states)}")
        self.refuse(action < 0, f"action {{action}} {_outside('actions', self.actions, actions)}")
        self.refuse(
            (following < 0) & (self.next_code >= 0), f"next state {{next}} {_outside('states', self.states, states)}"
        )
        if (goal := None if self.goal is None else places[self.goal]) is not None:
            self.refuse(goal < 0, f"goal {{goal}} {_outside('states', self.states, states)}{_NO_GOAL}")
        codes = {"state_code": state, "action_code": action, "next_code": following, "goal": goal}
        return replace(self, **codes, states=states, actions=actions)  # type: ignore[arg-type]

    def on(self, mdp: MDP) -> Self:
        """These decisions in the model's numbering. Refuses any that the model rules out."""
        names = mdp.states, mdp.actions
        demos: Any = self.relabelled(*names) if mdp.history is None else mdp.history.expanded(self, *names)
        state, action = demos.state_code, demos.action_code
        dynamics = mdp.dynamics
        if dynamics.ended is not None:
            demos.refuse(dynamics.terminal[state], "state {state} is terminal, so no action is taken there", False)
        if dynamics.permitted is not None:
            demos.refuse(
                ~dynamics.allowed[state, action], "the model does not allow action {action} in state {state}", False
            )
        if self.check_steps and dynamics.n_steps is None:
            demos._check_steps(mdp)
        return demos

    def _check_steps(self, mdp: MDP) -> None:
        """Memory follows the distinct pairs and steps, not the rows."""
        n_states = len(self.states)
        inverse, distinct = pd.factorize(self.pair * (n_states + 2) + self.next_code + 2)
        pair, following = np.divmod(distinct, n_states + 2)
        following -= 2
        place, pairs = pd.factorize(pair)
        row, successor, probs = mdp.dynamics.entries(*np.divmod(pairs, n_states))
        possible = (row.astype(np.int64) * n_states + successor)[probs > 0]
        if (forbidden := (following >= 0) & ~pd.Index(place * n_states + following).isin(possible)).any():
            cause = "the model forbids the step from state {state} to {next} by action {action}"
            self.refuse(forbidden[inverse], cause, False)
        goes_on = np.bincount(row, probs * ~mdp.dynamics.terminal[successor], len(pairs))[place]
        if (forbidden := (following == ENDED) & (goes_on > 1 - 1e-12)).any():
            self.refuse(forbidden[inverse], "the model forbids an ending after action {action} in state {state}", False)


def _columns(name: str, values: Any) -> pd.DataFrame:
    """One column, or one for each part of a state or an action, all called `name`."""
    if isinstance(values, list | tuple) and any(isinstance(value, tuple) for value in values[:1]):
        values = pd.Series(values)
    several = np.ndim(values) == 2 and name in ("state", "action", "episode", "next_state", "goal")
    require(np.ndim(values) == 1 or several, f"{name} must be one-dimensional, with one entry per decision")
    frame = pd.DataFrame(values) if several else pd.Series(values).to_frame()
    return frame.set_axis([name] * frame.shape[1], axis=1)


def _outside(what: str, logged: HostArray, known: HostArray) -> str:
    if labels.numbered(known):
        hint = f"; an MDP can label its {what}" if logged.dtype.kind == "U" else ""
        return f"is out of range: the model's {what} are 0 to {len(known) - 1}{hint}"
    return f"is an unknown label: it is not among the model's {what}"
