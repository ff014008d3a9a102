"""Changes to an MDP, in which a learned reward can be tried."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import HostArray


def renamed(mdp: MDP, order: HostArray) -> MDP:
    """Action a of state s does, and earns, what action `order[s, a]` did."""
    old, states = mdp.dynamics, np.arange(len(order))[:, None]
    matrices = [old.at(step).to_sparse()[(states * old.n_actions + order).ravel()] for step in range(old.n_steps or 1)]
    ending = np.maximum(1 - matrices[0].sum(1), 0).reshape(order.shape) if old.can_end else None
    masks = {"terminal": old.terminal, "allowed": old.allowed[states, order], "ending": ending}
    dynamics = Dynamics.from_sparse(matrices if old.n_steps else matrices[0], order="SAS", **masks)
    reward = mdp.reward[..., states, order] if np.ndim(mdp.reward) > 1 else mdp.reward
    features = mdp.features[states, order] if np.ndim(mdp.features) == 3 else mdp.features
    return replace(mdp, dynamics=dynamics, reward=reward, features=features)


def swapped(mdp: MDP) -> MDP:
    """Each action takes over the next one's effect."""
    return renamed(mdp, np.tile(np.roll(np.arange(mdp.dynamics.n_actions), -1), (mdp.dynamics.n_states, 1)))


def any_start(mdp: MDP) -> MDP:
    live = ~mdp.dynamics.terminal
    return replace(mdp, start=live / live.sum())


CHANGES: dict[str, Callable[[MDP], MDP]] = {"swapped": swapped, "any-start": any_start}
