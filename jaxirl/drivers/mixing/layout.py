"""A log as the evidence on its types, and what that says about each decision's type."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax

from jaxirl.errors import require
from jaxirl.inputs.demonstrations import Codes, Demonstrations
from jaxirl.irl.evidence import DenseCounts, Sequences, SparseCounts
from jaxirl.runtime.jobs import Job
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Cell, Floats

_MOST_LANES = 256
_DENSE_SHARE = 0.05  # of a table's entries: from here a dense product is quicker


class Units(NamedTuple):
    """What has one type: an episode, which its weight repeats; or a subject, whose decisions their weights repeat."""

    of_row: Codes
    copies: Floats
    weight: Floats  # of each row, within one copy

    @classmethod
    def of(cls, demos: Demonstrations, by_subject: bool) -> Self:
        if by_subject:
            demos.refuse(
                (np.diff(demos.subject) != 0) & (np.diff(demos.episode) == 0), "the subject changes within an episode"
            )
            return cls(demos.subject, np.ones(np.size(demos.subjects)), demos.weights)
        if demos.even_weights:
            return cls(demos.episode, demos.weights[demos.step == 0], np.ones(len(demos)))
        return cls(demos.episode, np.ones(demos.n_episodes), demos.weights)

    def counts(self, places: Codes, size: int) -> sparse.csr_array:
        return sparse.csr_array((self.weight, (self.of_row, places)), (len(self.copies), size))


def counted(counts: sparse.csr_array, may_be_dense: bool) -> DenseCounts | SparseCounts:
    if may_be_dense and counts.nnz > _DENSE_SHARE * np.prod(counts.shape, dtype=float):
        return DenseCounts(counts.T.toarray(order="C"))
    entries = counts.tocoo()
    return SparseCounts(entries.row.astype(np.int32), entries.col.astype(np.int32), entries.data)


def in_lanes(demos: Demonstrations) -> tuple[Sequences, tuple[Codes, Codes]]:
    """With each row's step and lane."""
    require(demos.even_weights, "types that switch need one weight for all of an episode's decisions")
    lanes = min(len(demos) // int(demos.lengths.max()), _MOST_LANES)
    starts = np.cumsum(demos.lengths) - demos.lengths
    lane = (starts * lanes // len(demos)).astype(np.int32)[demos.episode]
    places = np.arange(len(demos)) - np.searchsorted(lane, np.arange(lanes))[lane], lane
    shape = (int(places[0].max()) + 1, lanes)
    laid = Sequences(np.zeros(shape, np.int32), np.ones(shape, bool), np.full(shape, demos.n_episodes, np.int32))
    laid.pair[places], laid.first[places], laid.unit[places] = demos.pair, demos.step == 0, demos.episode
    return laid, places


@dataclass(frozen=True)
class _Filter:
    def __call__(self, shared: Any, cell: Cell) -> dict[str, Any]:
        def total(emitted: Any) -> Any:
            scores, before = shared[0].filtered(emitted, cell["log_mixing"])
            return scores.sum(), before

        slope, before = jax.grad(total, has_aux=True)(emitted := shared[0].emitted(cell["log_policy"]))
        return {"before": before, "given all": slope * emitted}


def switching_chances(
    demos: Demonstrations, log_policy: Floats, mixing: Floats, runtime: Runtime
) -> tuple[Floats, Floats]:
    """`[decisions, types]`: given the decisions before each, and given the whole episode."""
    (laid, (step, lane)), size = in_lanes(demos), 32 * len(demos) * len(log_policy)
    cell = {"log_policy": log_policy[None], "log_mixing": np.log(mixing)[None]}
    (outputs,) = run([Job(_Filter(), [(laid,)], 1, lambda _: cell, size, size)], runtime)
    return outputs["before"][0][step, :, lane], outputs["given all"][0][step, :, lane]


def mixture_chances(demos: Demonstrations, units: Units, log_policy: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """`[decisions, types]` given the unit's earlier decisions, and `[units, types]` given them all."""
    scores = log_policy.T[demos.pair].clip(-1e3) * units.weight[:, None]
    earlier = pd.DataFrame(scores).groupby(units.of_row).cumsum().to_numpy() - scores
    totals = np.stack([np.bincount(units.of_row, column, len(units.copies)) for column in scores.T], 1)
    return softmax(earlier + np.log(shares), 1), softmax(totals + np.log(shares), 1)
