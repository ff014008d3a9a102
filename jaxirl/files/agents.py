"""The agent that a fit records, by which `transfer` and `score` know how it chooses."""

import json
from typing import NamedTuple, Self

import xarray as xr

from jaxirl.errors import require
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, LOOKAHEAD

FITS = ("fit", "cross-validation")
_FORMAT_1_TEMPERATURES = {"maxent": 1.0, "cloning": 1.0, "lp": 0.0, "lp-paper": 0.0, "maxent-paper": 0.0}


class Agent(NamedTuple):
    temperature: float | None  # 0 for an optimal agent; None if its method did not say, and its policy does not show
    timescale: str
    extra_backups: int = 0

    @classmethod
    def of(cls, fit: xr.Dataset) -> Self:
        require(
            isinstance(fit, xr.Dataset) and fit.attrs.get("kind") in FITS, "expected a result of fit or cross_validate"
        )
        return cls(**json.loads(with_agent(fit).attrs["agent"]))

    def attrs(self) -> dict[str, str]:
        return {"agent": json.dumps(self._asdict())}


def with_agent(result: xr.Dataset) -> xr.Dataset:
    """The migration from format 1, which named the method and left the rest to be inferred."""
    if result.attrs.get("kind") not in FITS or "agent" in result.attrs:
        return result
    settings = json.loads(result.attrs["settings"])
    timescale = LOOKAHEAD if {"horizon", "best_horizon"} & set(result.variables) else DISCOUNTED
    timescale = DEADLINE if "deadline=True" in settings["options"] else timescale
    extra = 2 * (settings["method"] == "maxent-paper")
    return result.assign_attrs(Agent(_FORMAT_1_TEMPERATURES.get(settings["method"]), timescale, extra).attrs())
