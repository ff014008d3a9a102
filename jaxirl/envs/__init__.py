"""The papers' environments by name, and demonstrations in any MDP."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxirl.envs import city, generic, grids, small
from jaxirl.envs.experts import Walker
from jaxirl.envs.generic import simulate
from jaxirl.errors import require_choice, require_count
from jaxirl.inputs.mdp import MDP

__all__ = ["EXPLORATION", "NAMES", "TASKS", "Walker", "make", "simulate"]

_TASKS: dict[str, Callable[..., MDP]] = {
    "gridworld-simple": partial(grids.gridworld, size=10, goals=4),
    "gridworld-hard": partial(grids.gridworld, size=15, goals=6),
    "objectworld-linear": partial(grids.objectworld, linear=True),
    "objectworld-nonlinear": partial(grids.objectworld, linear=False),
}
_EXPLORATION: dict[str, Callable[..., MDP]] = {
    "four-paths": partial(small.four_paths, described=False),
    "double-chain": small.double_chain,
    "random-mdp": small.random_mdp,
    "chain": small.chain,
    "obstacle-grid": small.obstacle_grid,
    "four-paths-described": partial(small.four_paths, described=True),
}
_BUILDERS: dict[str, Callable[..., MDP]] = (
    _TASKS | _EXPLORATION | {"garnet": generic.garnet, "machine": generic.machine, "city": city.city}
)

TASKS = tuple(_TASKS)
EXPLORATION = tuple(_EXPLORATION)
NAMES = tuple(_BUILDERS)


def make(name: str, seed: int = 0, **options: Any) -> MDP:
    """The environment that this seed draws.

    Gridworlds take `size` and `goals`; objectworlds `size` and `objects`; the exploration environments
    `horizon`; "city" `size`; and "garnet" `states`, `actions` and `successors`.

    >>> make("gridworld-simple", seed=0, size=4)
    MDP(Dynamics(16 states, 9 actions, band), reward, start, features)
    """
    require_choice("task", name, NAMES)
    require_count("seed", seed, 0)
    for option, value in options.items():
        require_choice(f"{name} option", option, list(inspect.signature(_BUILDERS[name]).parameters)[1:])
        require_count(option, value)
    return _BUILDERS[name](np.random.default_rng(seed), **options)
