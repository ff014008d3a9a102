"""Deal a log's episodes into the units that are held out together, tested in pairs and resampled."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import require, require_count
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.limits import require_memory
from jaxirl.shapes import Floats, HostArray

MAX_UNITS = 1_000  # more episodes are pooled into this many random groups


@dataclass(frozen=True)
class Split:
    """The deal depends on what the episodes hold: not on their order or names, nor on whether repeats are counted."""

    members: sparse.csr_array  # [units, episodes]: how many times the log's episode counts in each unit
    fold: Codes  # of each unit
    seed: int
    episodes: int  # an episode whose weight is a whole number counts that many times

    @classmethod
    def of(cls, demos: Demonstrations, folds: int | None, seed: int) -> Self:
        starts = np.cumsum(demos.lengths) - demos.lengths
        counted = demos.weight is None or (demos.even_weights and not (demos.weight % 1).any())
        own = demos.weights[starts] if counted else np.ones(len(starts))
        first, copies = _kinds(demos, starts, own, counted)
        episodes = int(copies.sum())
        require(
            episodes > 1, "cross-validation holds out whole episodes, and the log has only one; split it, or use fit"
        )
        folds = min(5, episodes) if folds is None else folds
        require_count("folds", folds, 2)
        require_count("seed", seed, 0)
        require(folds <= episodes, f"{folds} folds need {folds} episodes, and the log has {episodes}")
        units, rng = min(episodes, max(MAX_UNITS, folds)), np.random.default_rng(seed)
        require_memory("dealing the episodes into folds", 48 * np.minimum(copies, units).sum())
        common = copies > units  # too many to deal one by one
        kind = np.repeat(first[~common], copies[~common])
        unit, count = rng.permutation(len(kind)) % units, np.ones(len(kind))
        kind = np.append(kind, np.repeat(first[common], units))
        unit = np.append(unit, np.tile(np.arange(units), common.sum()))
        count = np.append(count, rng.multinomial(copies[common], np.full(units, 1 / units)))
        members = sparse.csr_array((count / own[kind], (unit, kind)), shape=(units, len(starts)))
        return cls(members, np.arange(units, dtype=np.int32) % folds, seed, episodes)

    @property
    def n_folds(self) -> int:
        return int(self.fold.max()) + 1

    def tally(self, demos: Demonstrations, places: Codes, size: int) -> sparse.csr_array:
        """`[units, size]`: the weight of each unit's decisions in each place."""
        return sparse.csr_array(self.members @ demos.by_episode(places, size))

    def training(self) -> Floats:
        """`[folds, episodes]`: how many times each episode counts without each fold."""
        return np.asarray((self.fold != np.arange(self.n_folds)[:, None]).astype(float) @ self.members)


def _mixed(*parts: HostArray) -> NDArray[np.uint64]:
    digest = np.uint64(1)
    for part in parts:
        digest = pd.util.hash_array(digest * np.uint64(1_000_003) + part.astype(np.uint64), categorize=False)
    return np.asarray(digest)


def _kinds(demos: Demonstrations, starts: Codes, own: HostArray, counted: bool) -> tuple[Codes, Codes]:
    """One episode of each distinct kind, and how many there are of it.

    They are sorted by how common their states and actions are, which no choice of labels changes.
    """

    total = demos.n_decisions

    def rounded(weights: HostArray) -> NDArray[np.uint32]:
        return (weights / total).astype(np.float32).view(np.uint32)

    n_states, n_actions = len(demos.states), len(demos.actions)
    by_pair = demos.total(demos.pair, n_states * n_actions).reshape(n_actions, n_states)
    by_state = np.append(rounded(by_pair.sum(0)), [1, 2])  # then an ending, and a cut
    shape = _mixed(
        rounded(by_pair.sum(1))[:, None].repeat(n_states, 1).ravel(),
        np.tile(by_state[:-2], n_actions),
        rounded(by_pair).ravel(),
    )
    position = [demos.step] if counted else [demos.step, rounded(demos.weights)]
    content = np.add.reduceat(_mixed(demos.pair, demos.next_code + 2, *position), starts)
    kind, distinct = pd.factorize(content)
    first = np.zeros(len(distinct), np.int64)
    first[kind] = np.arange(len(kind))
    outline = np.add.reduceat(_mixed(shape[demos.pair], by_state[demos.next_code], *position), starts)
    order = np.lexsort((distinct, outline[first]))
    return first[order], np.bincount(kind, own).astype(np.int64)[order]
