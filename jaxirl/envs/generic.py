"""Random sparse MDPs, a small example with labels, and logs sampled from any policy."""

import numpy as np
import pandas as pd
from scipy import sparse

from jaxirl.errors import require, require_count
from jaxirl.inputs.arrays import arranged_policy
from jaxirl.inputs.demonstrations import ENDED, Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByPair


def garnet(rng: np.random.Generator, *, states: int = 100, actions: int = 4, successors: int = 3) -> MDP:
    """Each pair has a few random successors and a random reward (Archibald et al. 1995)."""
    pairs = states * actions
    require_memory(f"a Garnet MDP of {states:,} states", 40 * pairs * successors)
    probs = rng.dirichlet(np.ones(successors), pairs).ravel()
    reached = rng.integers(states, size=pairs * successors, dtype=np.int32)
    matrix = sparse.csr_array((probs, reached, np.arange(pairs + 1) * successors), shape=(pairs, states))
    return MDP(Dynamics.from_sparse(matrix), rng.random((states, actions)), np.full(states, 1 / states))


def machine(rng: np.random.Generator) -> MDP:
    """A machine wears as it runs. Servicing undoes some wear, and replacing all of it, at a price."""
    at, wear = np.eye(12), np.arange(12)
    run = 0.35 * at + 0.45 * at[np.minimum(wear + 1, 11)] + 0.2 * at[np.minimum(wear + 2, 11)]
    transitions = np.stack([run, run[np.maximum(wear - 3, 0)], run[0 * wear]], axis=1)
    features = np.zeros((12, 3, 3))
    features[:, :, 0] = (wear[:, None] / 11) ** 2
    features[:, 1, 1] = features[:, 2, 2] = 1
    return MDP(
        Dynamics.from_dense(transitions),
        features @ [-4.0, -2.5, -5.0],
        np.full(12, 1 / 12),
        features,
        states=[f"wear {level:02}" for level in wear],
        actions=["run", "service", "replace"],
        feature_names=["wear", "service", "replace"],
    )


def simulate(mdp: MDP, policy: ByPair, *, episodes: int, length: int, seed: int = 0) -> Demonstrations:
    """Episodes of `policy[S, A]` or `policy[steps, S, A]` from the MDP's start, cut off after `length`."""
    require_count("episodes", episodes)
    require_count("length", length)
    require(mdp.start is not None, "the MDP needs a start distribution")
    dynamics, rng = mdp.dynamics, np.random.default_rng(seed)
    policy = arranged_policy(mdp.matcher(), policy).alone("policy")
    pairs = (dynamics.n_states, dynamics.n_actions)
    covered = min(len(policy) if policy.ndim == 3 else length, dynamics.n_steps or length)
    require(covered >= length, f"the policy or the dynamics cover {covered} steps, not {length}")
    matrices = [dynamics.at(step).to_sparse() for step in range(dynamics.n_steps or 1)]
    ladders = [np.append(0, np.cumsum(matrix.data)) for matrix in matrices]

    state, episode = rng.choice(pairs[0], episodes, p=mdp.start), np.arange(episodes)
    state, episode = state[~dynamics.terminal[state]], episode[~dynamics.terminal[state]]
    columns = []
    for step in range(length):
        chances = (policy[step] if policy.ndim == 3 else policy)[state].cumsum(1)
        action = (chances <= rng.random((len(state), 1)) * chances[:, -1:]).sum(1)
        matrix, ladder = matrices[step % len(matrices)], ladders[step % len(matrices)]
        first, last = (matrix.indptr[state * pairs[1] + action + side] for side in (0, 1))
        entry = np.searchsorted(ladder, ladder[first] + rng.random(len(state)), side="right") - 1
        entry = entry if dynamics.can_end else np.minimum(entry, last - 1)
        following = matrix.indices[np.minimum(entry, matrix.nnz - 1)]
        ends = (entry >= last) | dynamics.terminal[following]
        columns.append((state, action, np.where(ends, ENDED, following), episode))
        state, episode = following[~ends], episode[~ends]
    state, action, following, episode = (np.concatenate(column) for column in zip(*columns, strict=True))
    order = np.argsort(episode, kind="stable")
    episode = np.unique(episode[order], return_inverse=True)[1]
    return Demonstrations(
        state[order], action[order], following[order], episode, mdp.states, mdp.actions, pd.RangeIndex(len(order))
    )
