"""Deal a log's episodes into the units that are held out together, tested in pairs and resampled."""

from dataclasses import dataclass, replace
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
        """Into `folds`, for cross-validation."""
        if folds is not None:
            require_count("folds", folds, 2)
        split = cls.dealt(demos, seed, max(MAX_UNITS, folds or 0))
        units, what = len(split.fold), "episodes" if _cluster_of_episodes(demos) is None else "clusters"
        require(units > 1, f"cross-validation holds out whole {what}, and the log has only one; split it, or use fit")
        folds = min(5, units) if folds is None else folds
        require(folds <= units, f"{folds} folds need {folds} {what}, and the log has {units}")
        return replace(split, fold=np.arange(units, dtype=np.int32) % folds)

    @classmethod
    def dealt(cls, demos: Demonstrations, seed: int, most: int = MAX_UNITS) -> Self:
        """Units that are all in one fold. Where clusters are made of whole episodes, they stay together."""
        require_count("seed", seed, 0)
        starts = np.cumsum(demos.lengths) - demos.lengths
        counted = demos.weight is None or (demos.even_weights and not (demos.weight % 1).any())
        own = demos.weights[starts] if counted else np.ones(len(starts))
        digests, episodes = _digests(demos, starts, counted), int(own.sum())
        if (cluster := _cluster_of_episodes(demos)) is None:
            members = _deal(digests, own, seed, most)
        else:
            summed = np.zeros((2, cluster.max() + 1), np.uint64)
            np.add.at(summed.T, cluster, (digests * own.astype(np.uint64)).T)
            members = _deal(summed, np.ones(summed.shape[1]), seed, most)[:, cluster]
        return cls(members, np.zeros(members.shape[0], np.int32), seed, episodes)

    def after_training(self, episodes: int) -> Self:
        """These units as the one fold of a log that starts with `episodes` more, which are never held out."""
        members = sparse.csr_array(sparse.block_diag([np.ones((1, episodes)), self.members]))
        return replace(self, members=members, fold=np.append(-1, self.fold))

    @property
    def n_folds(self) -> int:
        return int(self.fold.max()) + 1

    def tally(self, demos: Demonstrations, places: Codes, size: int) -> sparse.csr_array:
        """`[units, size]`: the weight of each unit's decisions in each place."""
        return sparse.csr_array(self.members @ demos.by_episode(places, size))

    def tested(self, by_episode: Floats) -> Floats:
        """Each held-out unit's score, in the order of the folds, from every fold's scores `[folds, episodes]`."""
        return np.concatenate([self.members[self.fold == fold] @ scores for fold, scores in enumerate(by_episode)])

    def training(self) -> Floats:
        """`[folds, episodes]`: how many times each episode counts without each fold."""
        return np.asarray((self.fold != np.arange(self.n_folds)[:, None]).astype(float) @ self.members)


def _mixed(*parts: HostArray) -> NDArray[np.uint64]:
    digest = np.uint64(1)
    for part in parts:
        digest = pd.util.hash_array(digest * np.uint64(1_000_003) + part.astype(np.uint64), categorize=False)
    return np.asarray(digest)


def _cluster_of_episodes(demos: Demonstrations) -> Codes | None:
    if demos.cluster is None or np.diff(demos.cluster)[np.diff(demos.episode) == 0].any():
        return None
    return np.unique(demos.cluster[demos.step == 0], return_inverse=True)[1]


def _deal(digests: NDArray[np.uint64], own: HostArray, seed: int, most: int) -> sparse.csr_array:
    """`[units, items]`, where each item stands for `own` copies. One item of each distinct kind stands for all."""
    kind, distinct = pd.factorize(digests[0])
    first = np.zeros(len(distinct), np.int64)
    first[kind] = np.arange(len(kind))
    order = np.lexsort((distinct, digests[1, first]))
    first, copies = first[order], np.bincount(kind, own).astype(np.int64)[order]
    units, rng = min(int(copies.sum()), most), np.random.default_rng(seed)
    require_memory("dealing the episodes into folds", 48 * np.minimum(copies, units).sum())
    common = copies > units  # too many to deal one by one
    kind = np.repeat(first[~common], copies[~common])
    unit, count = rng.permutation(len(kind)) % units, np.ones(len(kind))
    kind = np.append(kind, np.repeat(first[common], units))
    unit = np.append(unit, np.tile(np.arange(units), common.sum()))
    count = np.append(count, rng.multinomial(copies[common], np.full(units, 1 / units)))
    return sparse.csr_array((count / own[kind], (unit, kind)), shape=(units, len(own)))


def _digests(demos: Demonstrations, starts: Codes, counted: bool) -> NDArray[np.uint64]:
    """Of each episode's content; and of how common its states and actions are, which no choice of labels changes."""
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
    setting = [codes for codes in (demos.goal, demos.context, demos.subject) if codes is not None]
    content = np.add.reduceat(_mixed(demos.pair, demos.next_code + 2, *position, *setting), starts)
    outline = np.add.reduceat(_mixed(shape[demos.pair], by_state[demos.next_code], *position), starts)
    return np.stack([content, outline])
