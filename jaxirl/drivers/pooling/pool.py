"""Models and a log with goals or contexts, matched by label, and their joint log-likelihood."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxirl.drivers import batches
from jaxirl.drivers.fitting.cases import refuse_terminal_features
from jaxirl.drivers.gathering import as_model, states_named
from jaxirl.drivers.pooling.likelihoods import ByGoal, Telescoped, Terms
from jaxirl.drivers.pooling.worlds import World
from jaxirl.drivers.remembering import varies_by_step
from jaxirl.errors import require
from jaxirl.files.models import with_feature_table
from jaxirl.inputs import labels
from jaxirl.inputs.demonstrations import CUT_OFF, ENDED, Codes, Demonstrations
from jaxirl.inputs.features import as_labelled
from jaxirl.inputs.mdp import MDP
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, Timescale
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import Floats, HostArray

MOST_WEIGHTS = 1_024  # each takes a solve of its own


def is_pooled(model: Any, demos: Any) -> bool:
    return isinstance(model, Mapping) or getattr(demos, "goal", None) is not None


def models_of(model: Any, features: Any, demos: Demonstrations) -> dict[Any, MDP]:
    """By context; a lone model's is None."""
    require(model is not None, "goals need a model. If the log's goal column means something else, pass ignore='goal'")
    require(not isinstance(model, list | tuple), "goals take one model, or a dict of them by context")
    given = dict(model) if isinstance(model, Mapping) else {None: model}
    require(given, "the dict of contexts is empty")
    mdps = {}
    for name, each in given.items():
        require(not isinstance(features, Mapping) or name in features, f"there are no features for context {name!r}")
        table = as_labelled(features[name] if isinstance(features, Mapping) else features)
        mdp = as_model(each, states_named([demos], table))
        require(mdp.dynamics.n_steps is None, "goals and contexts need dynamics that do not vary by step")
        require(
            mdp.history is None and not varies_by_step(table),
            "goals and contexts take no memory, and no features by step",
        )
        mdps[name] = mdp if table is None else with_feature_table(mdp, table, own_states=len(given) == 1)
    return mdps


def _joint_features(mdps: list[MDP]) -> tuple[HostArray, list[Floats]]:
    """A named feature that a context lacks is 0 there. With no features, states of one name share a weight."""
    require(len({mdp.features is None for mdp in mdps}) == 1, "give features for every context, or for none")
    own = [mdp.states if mdp.features is None else mdp.feature_names for mdp in mdps]
    if mdps[0].features is not None and any(map(labels.numbered, own)):
        require(len(set(map(len, own))) == 1, "the contexts have different numbers of features; name them")
        named = next((names for names in own if not labels.numbered(names)), own[0])
        own = [named if labels.numbered(names) else names for names in own]
    names = (
        labels.as_labels(pd.unique(np.concatenate(own)))
        if len({x.dtype.kind for x in own}) == 1
        else labels.joint(own)[0]
    )
    require(
        len(names) <= MOST_WEIGHTS,
        f"goals and contexts take up to {MOST_WEIGHTS:,} weights, not {len(names):,}; give features",
    )
    tables = []
    for mdp, listed in zip(mdps, own, strict=True):
        table = np.eye(len(listed)) if mdp.features is None else mdp.features
        table = table.reshape(len(table), -1, len(listed))
        tables.append(np.zeros((*table.shape[:2], len(names))))
        tables[-1][..., labels.locate(listed, names)] = table
    return names, tables


class Part(NamedTuple):
    name: Any
    world: World
    rows: HostArray  # of the whole log
    demos: Demonstrations | None  # those, in the model's numbering


class Total(NamedTuple):
    """Of the runs that count."""

    value: float
    gradient: Floats
    information: Floats
    terms: list[Terms]


class Pool:
    """Weights here are in the prior's units: times the features' `units`."""

    def __init__(self, mdps: dict[Any, MDP], demos: Demonstrations, runtime: Runtime, run: Codes | None = None) -> None:
        self.demos, self.runtime, self.with_goals = demos, runtime, demos.goal is not None
        self.names, tables = _joint_features(list(mdps.values()))
        self.units = self._units(list(mdps.values()), tables)
        context = self._contexts(list(mdps))
        self.parts = []
        for at, ((name, mdp), table) in enumerate(zip(mdps.items(), tables, strict=True)):
            if mdp.features is not None and mdp.dynamics.ended is not None:
                refuse_terminal_features(mdp)
            rows = np.flatnonzero(context == at)
            own = (
                self._on(mdp, demos if len(rows) == len(demos) else demos.subset(context == at)) if len(rows) else None
            )
            self.parts.append(Part(name, World(mdp, table / self.units, runtime), rows, own))
        self.logged = [(part.world, part.rows, part.demos) for part in self.parts if part.demos is not None]
        if run is None:
            splits = (np.diff(demos.episode) != 0) | (demos.cluster is not None and np.diff(demos.cluster) != 0)
            run = demos.episode if demos.cluster is None else np.append(0, np.cumsum(splits))
        self.run, self.firsts = run, np.flatnonzero(np.append(True, np.diff(run)))
        self._likelihoods: dict[Any, Telescoped | ByGoal] = {}

    def _units(self, mdps: list[MDP], tables: list[Floats]) -> Floats:
        """The range where nothing ends, as in any fit. A route adds up many moves, so there a move's usual size."""
        offered = [mdp.dynamics.allowed & ~mdp.dynamics.terminal[:, None] for mdp in mdps]
        rows = np.concatenate(
            [x[used.any(1), 0] if x.shape[1] == 1 else x[used] for x, used in zip(tables, offered, strict=True)]
        )
        if self.with_goals:
            sizes = np.sqrt((rows**2).sum(0) / np.maximum(np.count_nonzero(rows, 0), 1))
        else:
            sizes = np.abs(rows).max(0) if any(mdp.dynamics.can_end for mdp in mdps) else np.ptp(rows, 0)
        return np.where(sizes > 1e-14 * np.abs(rows).max(0), sizes, 1)

    def _contexts(self, names: list[Any]) -> Codes:
        demos: Any = self.demos
        if names == [None]:
            return np.zeros(len(demos), np.int8)
        require(
            demos.context is not None, "a dict of models needs each decision's context: name that column with context="
        )
        context = labels.locate(demos.contexts, labels.as_labels(names))[demos.context]
        demos.refuse(context < 0, "there is no model for the context {context}")
        changes = np.append(False, (np.diff(context) != 0) & (np.diff(demos.episode) == 0))
        demos.refuse(changes, "the context changes within an episode; give each context's episodes their own names")
        return context

    def _on(self, mdp: MDP, demos: Demonstrations) -> Demonstrations:
        if demos.goal is None:
            return demos.on(mdp)
        demos = replace(demos, next_code=np.where(demos.next_code == ENDED, CUT_OFF, demos.next_code)).on(mdp)
        demos.refuse(demos.state_code == demos.goal, "its goal {goal} is reached, so the episode ends before this row")
        return demos

    def likelihoods(self, timescale: Timescale, free_discount: bool = False) -> list[Telescoped | ByGoal]:
        found = []
        for at, (world, rows, demos) in enumerate(self.logged):
            shared = self.with_goals and world.shares_factors(timescale) and not free_discount
            key = (at, shared, timescale.kind == DEADLINE)
            if not self.with_goals and timescale.kind == DISCOUNTED and timescale.discount == 1:
                batches.require_endings(world.mdp, world.mdp.dynamics.allowed)
            if key not in self._likelihoods:
                arguments = world, demos, self.run[rows], len(self.firsts)
                self._likelihoods[key] = Telescoped(*arguments) if shared else ByGoal(*arguments, key[2])
            found.append(self._likelihoods[key])
        return found

    @cached_property
    def offered_features(self) -> Floats:
        return np.concatenate([part.world.move_features for part in self.parts])


def total(likelihoods: list[Any], weights: Floats, timescale: Timescale, times: Floats, everything: bool) -> Total:
    """`times` says how often each run counts."""
    counts = [times @ each.design for each in likelihoods]
    terms = [each.terms(weights, timescale, own, everything) for each, own in zip(likelihoods, counts, strict=True)]
    value = sum(float(own @ each.log_prob) for own, each in zip(counts, terms, strict=True))
    gradient = np.sum([own @ each.slopes for own, each in zip(counts, terms, strict=True)], 0)
    return Total(value, gradient, np.sum([each.information for each in terms], 0), terms)


def by_run(likelihoods: list[Any], terms: list[Terms]) -> tuple[Floats, Floats]:
    """Each run's log-likelihood and its slopes."""
    pairs = list(zip(likelihoods, terms, strict=True))
    return np.sum([x.design @ own.log_prob for x, own in pairs], 0), np.sum(
        [x.design @ own.slopes for x, own in pairs], 0
    )
