"""`score`: how well a fit predicts a log."""

import json
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.drivers.gathering import as_demonstrations
from jaxirl.drivers.mixing import scoring as mixed
from jaxirl.drivers.pooling import scoring as pooled
from jaxirl.drivers.pooling.results import has_goals
from jaxirl.drivers.remembering import on_states_of
from jaxirl.errors import require
from jaxirl.files.agents import Agent
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.inputs.tables import is_table
from jaxirl.planning.timescale import DEADLINE


def score(fit: xr.Dataset, demos: Any, by: str | None = None) -> xr.Dataset:
    """A log's `log_likelihood` under a fit's policy, the `accuracy` of its likeliest actions, and its `decisions`.

    `by="episode"` or `"decision"` gives them for each, under the log's names for its episodes or rows. With goals,
    `overlap` is the share of decisions that lie on their episode's likeliest route. With hidden types, each decision
    is predicted from those before it.
    """
    Agent.of(fit)
    require(by in (None, "episode", "decision"), f"by must be 'episode', 'decision' or None, not {by!r}")
    column = json.loads(fit.attrs["settings"]).get("subject") if is_table(demos) else None
    log, dim = as_demonstrations(demos, subject=column), by or "all"
    group = {None: np.zeros(len(log), np.int32), "episode": log.episode, "decision": np.arange(len(log))}[by]
    places: Codes
    if has_goals(fit) or ("context_number" in fit.coords and "context" in fit.dims):
        tables, places = pooled.by_decision(fit, log), np.arange(len(log))
    elif mixed.has_several(fit):
        tables, places = mixed.by_decision(fit, log), np.arange(len(log))
    else:
        tables, places = _by_pair(fit, log)
    batch = tables["accuracy"].isel(decision=0, drop=True)
    counts = sparse.csr_array((log.weights, (group, places)), (group[-1] + 1, tables["accuracy"].sizes["decision"]))
    counts.eliminate_zeros()
    decisions, variables = counts.sum(1), dict[str, Any]()
    for name, table in tables.items():
        total = (counts @ table.values.reshape(batch.size, -1).T).T.reshape(*batch.shape, -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            variables[name] = (*batch.dims, dim), total if name == "log_likelihood" else total / decisions
    variables["decisions"] = dim, decisions.astype(int) if log.weight is None else decisions
    result = xr.Dataset(variables, batch.coords)
    if by == "decision":
        result = result.assign_coords(decision=log.rows.to_numpy())
        return result.sortby("decision") if log.rows.is_unique else result
    names = np.arange(log.n_episodes) if log.episodes is None else log.episodes
    return result.assign_coords(episode=names) if by else result.squeeze("all")


def _by_pair(fit: xr.Dataset, log: Demonstrations) -> tuple[dict[str, xr.DataArray], Codes]:
    """The scores of every decision that the policy covers, and where the log's are among those."""
    policy = fit["policy"]
    log = on_states_of(fit, log)
    by_step = Agent.of(fit).timescale == DEADLINE and "step" in policy.dims
    policy = policy.transpose(..., *["step"] * by_step, "action", "state")
    batch, places = policy.isel(step=0, action=0, state=0, drop=True, missing_dims="ignore"), log.pair
    if by_step:
        longest, covered = log.lengths.max(), policy.sizes["step"]
        require(longest <= covered, f"an episode has {longest} decisions, and the policy covers {covered}")
        places = places + log.step * len(log.states) * len(log.actions)
    likeliest = policy.values == policy.values.max(-2, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        tables = {"log_likelihood": np.log(policy.values), "accuracy": likeliest / likeliest.sum(-2, keepdims=True)}
    dims = (*batch.dims, "decision")
    return {name: xr.DataArray(x.reshape(*batch.shape, -1), batch.coords, dims) for name, x in tables.items()}, places
