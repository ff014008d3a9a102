"""The covariance of a fit's weights, from its sensitivity and from how its log's decisions cluster."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from jaxirl.inputs.demonstrations import CUT_OFF, ENDED, Codes, Demonstrations
from jaxirl.irl.descent import ridge_share
from jaxirl.runtime.jobs import Outputs
from jaxirl.shapes import Floats

KINDS = ("auto", "clustered", "scores", "information")
FEWEST_CLUSTERS = 10  # fewer say too little about how clusters differ
_BLOCK_NUMBERS = 1 << 23


@dataclass(frozen=True)
class Sample:
    """A log as its distinct steps, and how often each cluster takes each."""

    place: Codes  # in the flattened `[channels, A, S]`
    following: Codes  # known only where the model was counted from these steps
    totals: Floats
    by_cluster: sparse.csr_array
    copies: Floats  # how many clusters each row of that stands for

    @classmethod
    def of(cls, demos: Demonstrations, places: Codes, estimated: bool) -> Self:
        outcomes = len(demos.states) - ENDED
        step, distinct = pd.factorize(places * outcomes + (demos.next_code if estimated else CUT_OFF) - ENDED)
        totals, shares = demos.total(step, len(distinct)).astype(float), demos.weights
        if demos.cluster is not None:
            cluster, names = pd.factorize(demos.cluster)
            copies = np.ones(len(names))
        elif demos.n_episodes == len(demos):
            cluster = step = np.arange(len(distinct))
            copies, shares = totals, np.ones(len(distinct))
        elif demos.even_weights:
            cluster, copies, shares = demos.episode, demos.weights[demos.step == 0], np.ones(len(demos))
        else:
            cluster, copies = demos.episode, np.ones(demos.n_episodes)
        by_cluster = sparse.csr_array((shares, (cluster, step)), (len(copies), len(distinct)))
        return cls(distinct // outcomes, distinct % outcomes + ENDED, totals, by_cluster, copies)

    @property
    def clusters(self) -> float:
        return float(self.copies.sum())

    def clustered(self, influence: Floats) -> Floats:
        """The sum of the clusters' outer products, for `influence[cells, parameters, steps]`."""
        columns = np.ascontiguousarray(influence.reshape(-1, influence.shape[-1]).T)
        total, rows = np.zeros((*influence.shape[:2], influence.shape[1])), max(_BLOCK_NUMBERS // columns.shape[1], 1)
        for first in range(0, len(self.copies), rows):
            sums = (self.by_cluster[first : first + rows] @ columns).T.reshape(*influence.shape[:2], -1)
            total += _gram(sums, self.copies[first : first + rows])
        return total * self.clusters / max(self.clusters - 1, 1)

    def through_model(self, responses: Floats, ahead: Floats) -> Floats:
        """How each step moves the likelihood's gradient by moving its pair's estimated transitions."""
        pair, known = self.place % int(np.prod(responses.shape[-2:])), self.totals * (self.following != CUT_OFF)
        responses, ahead = responses.reshape(*responses.shape[:3], -1), np.pad(ahead, ((0, 0), (0, 0), (0, -ENDED)))
        moved = sum(responses[:, :, h, pair] * ahead[:, None, h, self.following] for h in range(ahead.shape[1]))
        tries = np.bincount(pair, known, responses.shape[-1])[pair]
        share = (known > 0) / np.where(tries > 0, tries, 1)
        averaging = sparse.csr_array((known * share, (pair, np.arange(len(pair)))))
        usual = (averaging @ np.reshape(moved, (-1, len(pair))).T)[pair].T.reshape(np.shape(moved))
        return np.asarray((usual - moved) * share)

    def unseen_outcomes(self, responses: Floats, ahead: Floats) -> Floats:
        """The gradient's noise from pairs with no known outcome, whose guess may be off by all the values' range."""
        size = int(np.prod(responses.shape[-2:]))
        tries = np.bincount(self.place % size, self.totals * (self.following != CUT_OFF), size)
        moved = (responses * np.ptp(ahead, axis=-1)[:, None, :, None, None]).sum(2).reshape(*responses.shape[:2], size)
        return _gram(moved, (tries == 0) / 3)  # the mean square of a uniform share of it


def _gram(rows: Floats, weights: Floats) -> Floats:
    return np.asarray((rows * weights) @ rows.mT)


def diagonal(matrices: Any) -> Any:
    return np.einsum("...ii->...i", matrices)


def with_ridge(precision: Floats, share: float) -> tuple[Floats, Floats]:
    """A diagonal just above rounding holds still what neither the data nor the prior identify."""
    sizes = diagonal(precision)
    ridge = share * (sizes + sizes.mean(-1, keepdims=True)) + 1e-30
    return precision + ridge[..., None] * np.eye(ridge.shape[-1]), ridge


def errors(sample: Sample, kind: str, parts: Outputs) -> Outputs:
    """From `irl.sensitivity`'s outputs for some cells, the variables of their results.

    "auto" is the outer product of scores, widened in each direction in which the clustered covariance is larger. So
    it stays honest where clusters are few, and where the prior alone holds a weight.
    """
    share, units = ridge_share(parts["_scores"].dtype), parts["_units"].astype(float)
    failed = ~np.isfinite(parts["_scores"]).all((1, 2, 3, 4))
    parts = {name: np.nan_to_num(values.astype(float), posinf=0, neginf=0) for name, values in parts.items()}
    policy, scores = parts["_policy"], parts["_scores"].reshape(*parts["_scores"].shape[:2], -1)
    visits = np.bincount(sample.place, sample.totals, policy[0].size).reshape(policy.shape[1:]).sum(1, keepdims=True)
    fisher = _gram(scores, (visits * policy).reshape(len(policy), 1, -1))
    prior, logged = parts["_prior_precision"][..., None] * np.eye(scores.shape[1]), scores[..., sample.place]
    moved = sample.through_model(parts["_responses"], parts["_ahead"]) if "_responses" in parts else 0 * logged
    counted = kind == "clustered" or (kind == "auto" and sample.clusters >= FEWEST_CLUSTERS)
    model_noise, products = _gram(moved, sample.totals), _gram(logged, sample.totals)
    noise = sample.clustered(logged + moved) if counted else fisher + model_noise
    if "_responses" in parts:
        unseen = sample.unseen_outcomes(parts["_responses"], parts["_ahead"])
        noise, model_noise = noise + unseen, model_noise + unseen

    free = np.s_[:, : (size := scores.shape[1] - ("_learned_discount" not in parts)), :size]
    precision, ridge = with_ridge(((fisher if kind == "information" else products) + prior)[free], share)
    root = np.linalg.cholesky(precision)
    plain = np.linalg.inv(root).mT  # its outer product is the covariance if the model is right
    bread = np.linalg.solve(with_ridge((fisher + prior)[free], share)[0], root).mT
    spread = np.eye(size) + bread @ model_noise[free] @ bread.mT  # in the coordinates of `plain`
    if kind == "clustered":
        spread = bread @ (noise + prior)[free] @ bread.mT
    elif counted:
        excess, directions = np.linalg.eigh(bread @ noise[free] @ bread.mT - spread)
        spread = spread + _gram(directions, np.maximum(excess, 0)[:, None])
    covariance, variance = plain @ spread @ plain.mT, (plain**2).sum(-1)
    error = np.where(ridge * variance < 1e-4, np.sqrt(np.abs(diagonal(covariance))), np.inf)
    gain = (policy * ((plain.mT @ scores[:, :size]) ** 2).sum(1).reshape(policy.shape)).sum(2).max(1)

    n = units.shape[1]
    results = {
        "weights_se/feature": error[:, :n] / units,
        "covariance/feature/feature_2": covariance[:, :n, :n] / units[:, None] / units[..., None],
        "prior_share/feature": (variance * parts["_prior_precision"][:, :size])[:, :n],
        "design_effect/feature": design_effects((noise + prior)[free], (fisher + prior)[free], share)[:, :n],
        "discount_design_effect": design_effects(noise + prior, fisher + prior, share)[:, -1],
        "clusters": np.full(len(policy), sample.clusters if counted else np.inf),
        "information_gain/state": np.log1p(gain) / 2,
        "_fisher": fisher[:, :n, :n],
        "_units": units,
    }
    if "_learned_discount" in parts:
        results |= {"discount_se": error[:, -1], "discount_covariance/feature": covariance[:, :n, -1] / units}
    return {name: np.where(failed.reshape(-1, *[1] * (x.ndim - 1)), np.nan, x) for name, x in results.items()}


def design_effects(noise: Floats, information: Floats, share: float) -> Floats:
    """The factor by which clusters and an estimated model inflate the likelihood ratio of each parameter."""
    information, ridge = with_ridge(information, share)
    bread: Floats = np.linalg.inv(information).astype(float)
    ratio = diagonal(bread @ noise @ bread) / diagonal(bread)
    return np.where(ridge * diagonal(bread) < 1e-4, np.maximum(ratio, 1), 1)


def unidentified(fisher: Floats, units: Floats) -> Floats:
    """A basis of the changes to the weights that leave the logged states' policy as it is.

    Each row has a 1 at a weight where the others have 0, which makes it readable.
    """
    from scipy.linalg import qr

    if not np.isfinite(fisher).all():
        return np.zeros((0, len(units)))
    sizes, directions = np.linalg.eigh(fisher.astype(float))
    floor = min(1e4 * np.finfo(fisher.dtype).eps, 1e-5) * max(sizes[-1], 1.0)
    flat = directions[:, sizes <= floor].T
    if not len(flat):
        return flat
    pivots = np.sort(qr(flat, mode="r", pivoting=True)[1][: len(flat)])
    basis = np.linalg.solve(flat[:, pivots], flat)
    return np.where(np.abs(basis) < 1e-6, 0, basis) / units * units[pivots, None]
