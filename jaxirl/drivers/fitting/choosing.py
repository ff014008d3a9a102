"""Search the discounts: past the ends of the usual list, and between its members."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxirl.drivers.fitting.held_out import SAME_SCORE, Scores, paired_error

RANGE = (0.0, 0.9999)
_BEYOND = {0: (RANGE[0],), -1: (0.995, 0.999, RANGE[1])}
_REFINEMENTS = 8
USUAL_DISCOUNT = 0.95


def search(
    score: Callable[[Sequence[float]], Scores], discounts: Sequence[float], first: Scores
) -> tuple[list[float], Scores]:
    """All the discounts tried, in order, and their scores. Each discount has an equal run of candidates."""
    tried, scores, each = list(discounts), first, len(first.codes) // len(discounts)

    def add(more: Sequence[float]) -> None:
        nonlocal tried, scores
        order = (np.argsort([*tried, *more])[:, None] * each + np.arange(each)).ravel()
        scores = Scores.joined([scores, score(more)], order)
        tried = sorted([*tried, *more])

    plausible = np.asarray(first.plausible.reshape(-1, each).any(1))
    if beyond := [discount for edge, further in _BEYOND.items() if plausible[edge] for discount in further]:
        add(beyond)
    for _ in range(_REFINEMENTS):
        if (peak := _peak(np.array(tried), scores.totals.reshape(-1, each).max(1))) is None:
            break
        add([peak])
    return tried, scores


def _peak(discounts: np.ndarray, totals: np.ndarray) -> float | None:
    """Where a parabola through the best score and its neighbours promises one that is clearly better."""
    middle = int(np.clip(totals.argmax(), 1, len(totals) - 2))
    near, heights = discounts[middle - 1 : middle + 2], totals[middle - 1 : middle + 2] - totals.max()
    if not np.isfinite(heights).all():
        return None
    bend, slope, level = np.polyfit(near - near[1], heights, 2)
    if bend >= 0 or level - slope**2 / (4 * bend) < SAME_SCORE:
        return None
    peak = round(float(near[1] - slope / (2 * bend)), 2 - int(np.log10(np.diff(near).min())))
    return peak if near[0] < peak < near[2] and peak != near[1] else None


def usual(scores: Scores, discounts: Sequence[float] | None, n_priors: int) -> int:
    """The earliest prior within a standard error of the best; then its plausible discount nearest the usual, if given.

    On a handful of decisions the highest score is mostly luck, and following it costs a quarter more errors.
    """
    error = paired_error(scores.by_unit[scores.best], scores.by_unit)
    close = scores.totals >= scores.totals.max() - np.fmax(error, SAME_SCORE)
    plausible, prior = scores.plausible.reshape(-1, n_priors), int(close.reshape(-1, n_priors).any(0).argmax())
    merit = scores.totals[prior::n_priors] if discounts is None else -np.abs(np.array(discounts) - USUAL_DISCOUNT)
    return int(np.where(plausible[:, prior], merit, -np.inf).argmax()) * n_priors + prior
