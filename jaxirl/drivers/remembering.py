"""`with_memory`: a model whose reward may depend on the past, or on the step."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.errors import require, require_count
from jaxirl.files.models import read_model, with_feature_table
from jaxirl.inputs import labels
from jaxirl.inputs.history import History
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByFeature, Floats, HostArray

MOST_HISTORIES = 1_000_000


def varies_by_step(features: ByFeature) -> bool:
    return "step" in features.dims if isinstance(features, xr.DataArray) else getattr(features, "ndim", 0) == 4


def with_memory(model: Any, *, actions: int = 0, states: int = 0, steps: int = 1, features: ByFeature = None) -> MDP:
    """An MDP with a state for each history that can occur. Every driver takes it with the logs of the plain one.

    With no features, MaxEnt gives weights to ever longer histories, so that a rare one falls back on its shorter ones.
    Features get one more for each thing remembered: whether the action repeats it, or the chance of returning to it.

    Args:
        actions, states: how many of the last ones are remembered.
        steps: how many steps of an episode are told apart. The last stands for all later ones.
        features: in place of the model's. With a dimension called step, or as `[steps, S, A, F]`, they set `steps`.
    """
    mdp = model if isinstance(model, MDP) else MDP(model) if isinstance(model, Dynamics) else read_model(model)
    for name, count, least in (("actions", actions, 0), ("states", states, 0), ("steps", steps, 1)):
        require_count(name, count, least)
    require(mdp.history is None, "this model has memory already")
    require(mdp.dynamics.n_steps is None, "memory needs dynamics that do not vary by step")
    by_step = [mdp if features is None or varies_by_step(features) else with_feature_table(mdp, features)]
    if varies_by_step(features):
        tables = features.sortby("step").transpose("step", ...) if isinstance(features, xr.DataArray) else features
        by_step = [with_feature_table(mdp, table) for table in tables]
    rewards = mdp.reward if np.ndim(mdp.reward) == 3 else [mdp.reward]
    old, steps = mdp.dynamics, max(steps, len(by_step), len(rewards))
    matrix, history = old.to_sparse(), History(mdp.states, old.n_actions, actions, states, steps, np.zeros(0))
    matrix.eliminate_zeros()

    def onward(rows: HostArray) -> tuple[Any, HostArray]:
        moves = matrix[
            np.add.outer(rows[:, 0].astype(np.int64) * old.n_actions, np.arange(old.n_actions)).ravel()
        ].tocoo()
        return moves, history.after(rows[moves.row // old.n_actions], moves.row % old.n_actions, moves.col)

    found = [history.fresh(np.arange(old.n_states))]
    known = history.key(found[0])
    while len(found[-1]):
        reached = onward(found[-1])[1]
        keys, first = np.unique(history.key(reached), return_index=True)
        found.append(reached[first[new := ~np.isin(keys, known)]])
        known = np.append(known, keys[new])
        require(len(known) <= MOST_HISTORIES, f"this memory has over {MOST_HISTORIES:,} histories; remember less")
    history = replace(history, table=np.concatenate(found))
    (moves, reached), (state, *_, step) = onward(history.table), history.table.T
    wider = sparse.csr_array((moves.data, (moves.row, history.locate(reached))), (moves.shape[0], len(state)))
    ending = (1 - wider.sum(1)).clip(0).reshape(len(state), -1) * (old.allowed & ~old.terminal[:, None])[state]
    masks = {"terminal": old.terminal[state], "allowed": old.allowed[state], "ending": ending * (ending > 1e-12)}
    parts: dict[str, Any] = {"states": history.names(mdp.actions), "actions": mdp.actions, "horizon": mdp.horizon}
    if mdp.reward is not None:
        parts["reward"] = np.asarray(rewards)[np.minimum(step, len(rewards) - 1), state]
    if mdp.start is not None:
        parts["start"] = np.pad(mdp.start, (0, len(state) - old.n_states))
    if mdp.final_value is not None:
        parts["final_value"] = mdp.final_value[state]
    if by_step[0].features is not None:
        own = np.array([each.features for each in by_step])[np.minimum(step, len(by_step) - 1), state]
        parts["features"], parts["feature_names"] = _with_echoes(history, moves, own, by_step[0].feature_names)
    return MDP(Dynamics.from_sparse(wider, **masks), history=history, **parts)


def _with_echoes(history: History, moves: Any, features: Floats, names: HostArray) -> tuple[Floats, Any]:
    shape, echoes = (len(features), history.n_actions), {}
    for lag in range(1, history.actions + 1):
        echoes[f"repeats the action {lag} back"] = history.table[:, lag, None] == np.arange(shape[1])
    for lag in range(1, history.states + 1):
        returns = moves.col == history.table[moves.row // shape[1], history.actions + lag]
        echoes[f"returns to the state {lag} back"] = np.bincount(
            moves.row, moves.data * returns, moves.shape[0]
        ).reshape(shape)
    if not echoes:
        return features, names
    features = np.broadcast_to(features.reshape(shape[0], -1, len(names)), (*shape, len(names)))
    return np.dstack([features, *echoes.values()]), [*labels.keys(names).tolist(), *echoes]


def history_variables(history: History | None) -> dict[str, Any]:
    """What a result keeps, so that it can score a plain log."""
    if history is None:
        return {}
    sizes = xr.Variable("memory", [history.actions, history.states, history.steps])
    return {
        "history": xr.Variable(("state", "past"), history.table),
        "memory_sizes": sizes,
        "plain_states": xr.Variable("plain_state", history.base),
    }


def on_states_of(fit: xr.Dataset, demos: Any) -> Any:
    """The log in a fit's numbering."""
    states, actions = fit["state"].values, fit["action"].values
    if "history" not in fit:
        return demos.relabelled(states, actions)
    base, (did, saw, steps) = labels.as_labels(fit["plain_states"].values), fit["memory_sizes"].values.tolist()
    return History(base, len(actions), did, saw, steps, fit["history"].values).expanded(
        demos, labels.as_labels(states), actions
    )
