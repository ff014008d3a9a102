"""Whether a fit deserves belief: against chance, against cloning, and against its own log."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.special import chdtrc

from jaxirl.drivers.fitting.held_out import exceeds, paired_error
from jaxirl.drivers.fitting.splitting import Split
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.shapes import Floats, HostArray, flip

NO_BETTER, WORSE, SAME, BETTER = (
    "no better than chance",
    "worse than cloning",
    "as good as cloning",
    "better than cloning",
)
_LONGEST_MEMORY = 6
_BACKING = 16  # pseudo-counts of the shorter history
_GROUPS = 200
_FEWEST_GROUPS = 5


def verdict(ours: Floats, cloning: Floats, uniform: Floats) -> dict[str, Any]:
    """From held-out scores by unit."""
    holds = {WORSE: exceeds(cloning, ours) & exceeds(cloning, uniform), NO_BETTER: ~exceeds(ours, uniform)}
    holds |= {BETTER: exceeds(ours, cloning), SAME: np.array(True)}
    variables: dict[str, Any] = {"verdict": next(words for words, true in holds.items() if true)}
    for name, scores in (("cloning", cloning), ("uniform", uniform)):
        variables |= {f"{name}_score": scores.sum(), f"{name}_score_se": paired_error(ours, scores)}
    return variables


def against_counts(ours: Floats, demos: Demonstrations, allowed: HostArray, split: Split) -> dict[str, Any]:
    """The verdict, and the score of counts that also remember the last actions, for as long as one more helps.

    Each longer history starts from the shorter one's frequencies.
    """
    trained, n_actions = split.training()[:, demos.episode] * demos.weights, len(demos.actions)
    chances = np.tile(1 / allowed.sum(1)[demos.state_code], (split.n_folds, 1))
    starts, place = np.cumsum(demos.lengths) - demos.lengths, demos.state_code.astype(np.int64)

    def held_out() -> Floats:
        return split.tested(np.add.reduceat(np.log(chances) * demos.weights, starts, 1))

    scores = [held_out()]
    for lag in range(_LONGEST_MEMORY + 1):
        if lag:
            place = pd.factorize(place * (n_actions + 1) + (np.roll(demos.action_code, lag) + 1) * (demos.step >= lag))[
                0
            ]
        choice, smoothing = place * n_actions + demos.action_code, _BACKING if lag else 1
        for chance, weight in zip(chances, trained, strict=True):
            chance[:] = (np.bincount(choice, weight)[choice] + smoothing * chance) / (
                np.bincount(place, weight)[place] + smoothing
            )
        if (score := held_out()).sum() <= scores[-1].sum() and lag:
            break
        scores.append(score)
    variables = {"memory_score": scores[-1].sum(), "memory_score_se": paired_error(ours, scores[-1])}
    variables |= {"memory_length": len(scores) - 2, "memory_wins": exceeds(scores[-1], ours) & (len(scores) > 2)}
    return variables | verdict(ours, scores[1], scores[0])


def misfit(demos: Demonstrations, split: Split, policy: xr.DataArray) -> dict[str, Any]:
    """Whether separate episodes depart from the fitted policy in the same way, and in which states.

    The statistic sums the products of different groups' standardised residuals, so what one episode does alone, however
    often, is no evidence. Its null distribution is a chi-square of the same variance and skew.
    """
    table = flip(policy.values).reshape(-1, len(demos.actions), len(demos.states))
    groups, units, n_actions = min(len(split.fold), _GROUPS), np.arange(len(split.fold)), len(demos.actions)
    if groups < _FEWEST_GROUPS:
        return {}
    step = demos.step if "step" in policy.dims else 0
    visited, row = np.unique(step * len(demos.states) + demos.state_code.astype(np.int64), return_inverse=True)
    step, state = np.divmod(visited, len(demos.states))
    pooling = sparse.csr_array((np.ones(len(units)), (units % groups, units)))
    taken = pooling @ split.tally(demos, row * n_actions + demos.action_code, len(visited) * n_actions)
    chances = table[step, :, state].astype(float).ravel()
    spreading = sparse.csr_array((chances, np.arange(len(chances)), np.arange(len(visited) + 1) * n_actions))
    expected = pooling @ split.tally(demos, row, len(visited)) @ spreading
    residuals = sparse.csr_array((taken - expected) * (expected.sum(0) + 1) ** -0.5)
    products = (residuals @ residuals.T).toarray() * (1 - np.eye(groups))
    shares = (residuals.sum(0) ** 2 - (residuals * residuals).sum(0)).reshape(-1, n_actions).sum(1)
    second, third = (products**2).sum() + 1e-30, np.trace(products @ products @ products)
    degrees = second**3 / max(third, 1e-3 * second**1.5) ** 2
    chance = chdtrc(degrees, max(degrees + products.sum() * np.sqrt(degrees / second), 0))
    return {"misfit_p": chance, "misfit": ("state", np.bincount(state, shares, len(demos.states)))}
