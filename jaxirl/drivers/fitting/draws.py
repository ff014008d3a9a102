"""Draws of what a fit leaves uncertain: its weights, its timescale and an estimated model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtri

from jaxirl.drivers.fitting import profile, reuse
from jaxirl.drivers.fitting.choosing import RANGE
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.estimation import estimate_dynamics
from jaxirl.inputs.mdp import MDP
from jaxirl.shapes import Floats


class Draws(NamedTuple):
    weights: Floats | None  # [draws, F]; None where the reward is not linear in any
    discount: Floats  # [draws]
    horizon: int | None
    state_weights: Floats | None = None


def draws_of(fit: xr.Dataset, count: int, seed: int) -> list[Draws]:
    """The estimate, and then sets of draws. A 95% interval spans the central 95% of every set."""
    discount, horizon = reuse.timescale_of(fit)
    discount, horizon = discount.values.reshape(1), None if horizon is None else int(horizon)
    if "weights" not in fit or "feature" not in fit.coords:
        return [Draws(None, discount, horizon)]
    point = Draws(
        fit["weights"].values[None], discount, horizon, fit["state_weights"].values if "state_weights" in fit else None
    )
    if not count:
        return [point]
    if "weights_draws" in fit:
        some = fit.isel(draw=np.unique(np.linspace(0, fit.sizes["draw"] - 1, 4 * count).astype(int)))
        weights, discounts, by_state = (some[name].values if name in some else None for name in _DRAWN)
        discounts = np.full(some.sizes["draw"], discount) if discounts is None else discounts
        return [point, Draws(weights, discounts, horizon, by_state)]
    if "covariance" not in fit or "state_weights" in fit:
        return [point]
    from scipy.stats import qmc  # evenly spread draws give steady quantiles

    size = fit.sizes["feature"]
    normal = ndtri(qmc.Sobol(size + 1, rng=seed).random_base2((count - 1).bit_length())[:count].clip(1e-9))

    def spread(covariance: Floats, reach: float) -> Floats:
        scale = np.sqrt(np.diagonal(covariance))
        sizes, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
        root = scale[:, None] * (directions * np.sqrt(sizes.clip(0)))[:, ::-1]
        return reach / profile.Z * normal[:, : len(root)] @ root.T

    if "profile_weights" in fit:
        nodes = [fit.isel(profile=at) for at in range(fit.sizes["profile"])]
        return [point] + [
            Draws(
                node["profile_weights"].values
                + spread(node["profile_covariance"].values, float(node["profile_reach"])),
                np.full(count, node["profile_discount"]),
                None if horizon is None else int(node["profile_horizon"]),
            )
            for node in nodes
        ]
    covariance, reach = fit["covariance"].values, float(profile.critical(fit))
    if "discount_covariance" not in fit or not np.isfinite(fit["discount_se"]):
        return [point, Draws(fit["weights"].values + spread(covariance, reach), np.full(count, discount), horizon)]
    across = fit["discount_covariance"].values[None]
    joint = spread(np.block([[covariance, across.T], [across, fit["discount_se"].values ** 2]]), reach)
    discounts = np.clip(discount + joint[:, -1], *RANGE)
    # A discount that was held within its range takes the weights back with it.
    held = (discounts - discount - joint[:, -1])[:, None] * across / fit["discount_se"].values ** 2
    return [point, Draws(fit["weights"].values + joint[:, :-1] + held, discounts, horizon)]


_DRAWN = ("weights_draws", "discount_draws", "state_weights_draws")


def drawn_models(mdp: MDP, log: Demonstrations, count: int, seed: int) -> list[MDP]:
    """Each pair's transitions from the Dirichlet distribution of its counts."""
    _, first, step = np.unique(log.pair * (len(log.states) + 2) + log.next_code, return_index=True, return_inverse=True)
    totals = log.total(step, len(first))
    codes = {name: getattr(log, name)[first] for name in ("state_code", "action_code", "next_code", "rows")}
    steps = replace(
        log,
        **codes,
        episode=np.arange(len(first)),
        weight=None,
        rewards=None,
        cluster=None,
        context=None,
        subject=None,
    )
    copies = np.random.default_rng([seed, 1]).gamma(totals, size=(count, len(totals)))
    labels = {"states": mdp.states, "actions": mdp.actions}
    return [MDP(dynamics, **labels) for dynamics in estimate_dynamics(steps, mdp.dynamics.allowed, copies)]
