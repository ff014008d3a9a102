"""The environments that `explore` simulates, and the changed ones in which it tries the learned reward."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from jaxirl import envs
from jaxirl.drivers.fitting.cases import is_one_hot
from jaxirl.drivers.gathering import as_model
from jaxirl.envs.changes import CHANGES
from jaxirl.errors import require, require_choice, require_count
from jaxirl.files.models import with_feature_table
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.inputs.rewards import arranged_reward
from jaxirl.shapes import ByFeature


def environment(env: Any, seed: int, horizon: int | None, features: ByFeature) -> MDP:
    if isinstance(env, str):
        require_choice("environment", env, (*envs.EXPLORATION, *envs.TASKS))
        mdp = envs.make(env, seed, **({"horizon": horizon} if horizon and env in envs.EXPLORATION else {}))
    else:
        mdp = as_model(env(seed) if callable(env) else env)
    mdp = mdp if features is None else with_feature_table(mdp, features)
    return _checked(mdp if horizon is None else replace(mdp, horizon=horizon))


def _checked(mdp: MDP) -> MDP:
    require(mdp.horizon is not None, "exploring needs a horizon: the environment has none, so give one")
    require_count("horizon", mdp.horizon)
    require(
        mdp.reward is not None and mdp.start is not None,
        "exploring needs an MDP with a true reward and a start distribution",
    )
    covered = min(mdp.dynamics.n_steps or np.inf, len(mdp.reward) if mdp.reward.ndim == 3 else np.inf)
    require(covered >= (mdp.horizon or 0), f"the environment covers {covered} steps, not {mdp.horizon}")
    require(
        np.isfinite(mdp.reward).all(), "exploring needs the same actions at every step, so no -inf in a reward by step"
    )
    mdp.require_earned_reward()
    return replace(mdp, features=None, feature_names=None) if is_one_hot(mdp) else mdp


def named_changes(transfer_to: Any) -> dict[str, Any]:
    if transfer_to is None or isinstance(transfer_to, Mapping):
        return dict(transfer_to or {})
    listed = transfer_to if isinstance(transfer_to, list | tuple) else [transfer_to]
    return {each if isinstance(each, str) else str(at): each for at, each in enumerate(listed)}


def changed(mdp: MDP, change: Any) -> MDP:
    """What the changed MDP lacks, it takes from the explored one."""
    if isinstance(change, str):
        require_choice("change", change, CHANGES)
        change = CHANGES[change]
    other = in_one_order([mdp, as_model(change(mdp) if callable(change) else change)])[1]
    groups = [("reward", "reward_order", "final_value"), ("start",), ("features", "feature_names")]
    lacking = {name: getattr(mdp, name) for group in groups if getattr(other, group[0]) is None for name in group}
    other = _checked(replace(other, horizon=mdp.horizon, **lacking))
    return replace(other, features=None) if mdp.features is None else in_one_order([mdp, other], True)[1]


def truth(mdp: MDP) -> dict[str, Any]:
    """Its reward `[H, A, S]`, where a final value is earned on the step that leads to it; its start and features."""
    horizon = mdp.horizon or 0
    reward = mdp.reward[:horizon] if mdp.reward.ndim == 3 else mdp.reward.reshape(len(mdp.reward), -1)
    if mdp.final_value is not None:
        arrival = np.tile(mdp.final_value * mdp.dynamics.terminal, (horizon, 1))
        arrival[-1] = mdp.final_value
        by_step = xr.DataArray(arrival, dims=("step", "next_state"))
        reward = reward + arranged_reward(mdp.matcher(), by_step).values[:horizon]
    reward = np.broadcast_to(reward, (horizon, *mdp.dynamics.allowed.shape)).swapaxes(1, 2)
    return {"reward": reward, "start": mdp.start, "features": mdp.features}
