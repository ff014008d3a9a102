"""What every driver does first: turn its models, logs and features, one or a list, into MDPs with one set of labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.drivers.remembering import varies_by_step, with_memory
from jaxirl.errors import require
from jaxirl.files.models import read_model, with_feature_table
from jaxirl.inputs import labels
from jaxirl.inputs.demonstrations import CUT_OFF, Demonstrations
from jaxirl.inputs.estimation import estimate_dynamics, require_discrete
from jaxirl.inputs.features import as_labelled
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.inputs.occupancy import Occupancy
from jaxirl.inputs.tables import Names, is_table
from jaxirl.shapes import ByFeature


def as_demonstrations(demos: Any, cluster: Names = None, subject: Names = None) -> Demonstrations:
    require(not cluster or is_table(demos), "cluster names a table's column; give it where you build the log")
    if is_table(demos):
        demos = Demonstrations.from_table(demos, cluster=cluster, subject=subject)
    require(not subject or getattr(demos, "subject", 0) is not None, "give subject= where you build the log")
    require(isinstance(demos, Demonstrations), f"expected Demonstrations, not {type(demos).__name__}")
    require(len(demos), "there are no demonstrations: at least one decision is needed")
    return demos


def as_model(model: Any, known_states: Any = ()) -> MDP:
    if isinstance(model, MDP):
        return model
    readable = is_table(model) or sparse.issparse(model) or isinstance(model, Demonstrations | xr.DataArray)
    return read_model(model, known_states=known_states) if readable else MDP(model)


def as_models(models: Sequence[Any], known_states: Any = ()) -> list[MDP]:
    require(len(models), "the list of environments is empty")
    require(
        not all(sparse.issparse(model) and model.shape[0] == model.shape[1] for model in models) or len(models) == 1,
        "for a list with one [S, S] matrix for each action, use Dynamics.from_sparse(matrices, order='ASS')",
    )
    distinct = {id(model): model for model in models}
    read = {key: as_model(model, known_states) for key, model in distinct.items()}
    return [read[id(model)] for model in models]


def states_named(logs: Sequence[Any], features: ByFeature) -> labels.Labels:
    """The states that other inputs vouch for, so that a model's reader does not take them for slips."""
    named = [log.states for log in logs if isinstance(log, Demonstrations)]
    if isinstance(features, xr.DataArray) and "state" in features.indexes:
        named.append(labels.as_labels(features.indexes["state"]))
    return np.concatenate(named or [np.empty(0)])


def with_logs(
    models: Sequence[Any], logs: Sequence[Any], features: ByFeature, myopic: bool
) -> Sequence[tuple[MDP, Demonstrations | Occupancy]]:
    """Each environment's MDP, with the features, and its log in that MDP's numbering.

    Where the models are None, they are counted from the logs. A `myopic` agent needs no next states for that.
    """
    read = {
        key: log if isinstance(log, Occupancy) else as_demonstrations(log)
        for key, log in {id(log): log for log in logs}.items()
    }
    logs, features = [read[id(log)] for log in logs], as_labelled(features)
    require(
        all(getattr(log, "goal", None) is None for log in logs), "a log with goals is fitted on its own, not in a list"
    )
    if all(model is None for model in models):
        require(not any(isinstance(log, Occupancy) for log in logs), "an occupancy measure needs a model")
        require(not varies_by_step(features), "features that vary by step need a model")
        return _estimated(logs, features, myopic)
    require(all(model is not None for model in models), "give a model for every log, or for none")
    mdps = as_models(models, states_named(list(read.values()), features))
    if varies_by_step(features):
        mdps, features = [with_memory(mdp, features=features) for mdp in in_one_order(mdps)], None
    if features is None:
        mdps = in_one_order(mdps, with_features=True)
    else:
        mdps = [mdp if features is mdp.features else with_feature_table(mdp, features) for mdp in in_one_order(mdps)]
        mdps = in_one_order(mdps, with_features=True)
    return [(mdp, log if isinstance(log, Occupancy) else log.on(mdp)) for mdp, log in zip(mdps, logs, strict=True)]


def _estimated(logs: Sequence[Demonstrations], features: ByFeature, myopic: bool) -> list[tuple[MDP, Demonstrations]]:
    for log in logs:
        require_discrete(log)
    states, actions = (labels.joint([getattr(log, axis) for log in logs])[0] for axis in ("states", "actions"))
    allowed = None
    if isinstance(features, xr.DataArray) and "state" in features.indexes:
        own = labels.as_labels(features.indexes["state"])
        places = labels.locate(states, own)
        require(places.min() >= 0, f"the feature table has no row for state {states[places.argmin()].item()!r}")
        if "action" in features.indexes:  # it then says which actions there are, and where
            listed: Any = features.isel(state=places).transpose("state", "action", ...).notnull().values
            listed, offered = listed.reshape(*listed.shape[:2], -1).any(-1), features.indexes["action"]
            actions = labels.joint([actions, labels.as_labels(offered)[listed.any(0)]])[0]
            allowed = np.pad(listed, ((0, 0), (0, 1)))[:, labels.locate(actions, labels.as_labels(offered))]
    pairs = []
    for log in (log.relabelled(states, actions) for log in logs):
        if allowed is not None:
            cause = "the feature table has no row for state {state}, action {action}"
            log.refuse(~allowed[log.state_code, log.action_code], cause, always=False)
        if myopic and (log.next_code == CUT_OFF).all():
            log = replace(log, next_code=log.state_code)
        mdp = MDP(estimate_dynamics(log, allowed)[0], states=states, actions=actions)
        pairs.append((mdp if features is None else with_feature_table(mdp, features, own_states=False), log))
    return pairs
