"""Score each decision under several agents, from only what came before it."""

import json

import numpy as np
import xarray as xr

from jaxirl.drivers.mixing import layout
from jaxirl.drivers.remembering import on_states_of
from jaxirl.errors import require
from jaxirl.inputs import labels
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.runtime.options import Runtime


def has_several(fit: xr.Dataset) -> bool:
    """Not once one of them was selected."""
    return json.loads(fit.attrs["settings"]).get("several") in fit.dims


def by_decision(fit: xr.Dataset, demos: Demonstrations) -> dict[str, xr.DataArray]:
    demos, policy = on_states_of(fit, demos), fit["policy"].values
    by_subject = "subject" in fit.dims
    require(not by_subject or demos.subject is not None, "this fit goes by subject, so the log needs that column")
    if "type" not in fit.dims:  # a new subject is taken for the population
        known = labels.locate(demos.subjects, fit["subject"].values)[demos.subject]
        chances = np.concatenate([policy, fit["population_policy"].values[None]])[known, demos.state_code]
    else:
        with np.errstate(divide="ignore"):
            log_policy, shares = np.log(policy.mT).reshape(len(policy), -1), fit["first_share"].values
        if "transition" in fit:
            before = layout.switching_chances(demos, log_policy, np.vstack([shares, fit["transition"]]), Runtime())[0]
        else:
            before = layout.mixture_chances(demos, layout.Units.of(demos, by_subject), log_policy, shares)[0]
        chances = sum(share[:, None] * own[demos.state_code] for share, own in zip(before.T, policy, strict=True))
    taken, top = chances[np.arange(len(demos)), demos.action_code], chances.max(1, keepdims=True)
    with np.errstate(divide="ignore"):
        tables = {"log_likelihood": np.log(taken), "accuracy": (taken == top[:, 0]) / (chances == top).sum(1)}
    return {name: xr.DataArray(x, dims="decision") for name, x in tables.items()}
