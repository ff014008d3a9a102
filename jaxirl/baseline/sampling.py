"""The posterior of one weight per state in NumPy, by the same NUTS on the values, with the same metric."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from jaxirl.baseline.newton import local_table, newton_on_values
from jaxirl.baseline.planning import Floats, flat, soft_values, softmax
from jaxirl.shapes import Transitions

_WINDOW, _MOST_DOUBLINGS, _ACCEPTANCE, _DIVERGENCE = 10, 8, 0.8, 1_000


class _Values:
    """The density of the values, with a local stand-in for the determinant of the change of variables."""

    def __init__(self, transitions: Transitions, counts: Floats, discount: float, precision: float) -> None:
        self.successors, table = local_table(sparse.csr_array(flat(transitions)))
        self.table, self.counts, self.totals, self.prior = discount * table, counts, counts.sum(1), precision
        self.states = states = np.arange(len(counts))[:, None]
        self.own = self.successors == states
        returns = (self.successors[self.successors] == states[..., None]) & ~self.own[..., None]
        self.way_back, self.two_way = self.successors * table.shape[2] + returns.argmax(2), returns.any(2)

    def agent(self, value: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """The action values less the weight, their soft maximum, the policy, and its discounted moves."""
        q = (self.table @ value[self.successors][..., None])[..., 0]
        top, policy = softmax(q)
        return q, top, policy, (policy[:, None] @ self.table)[:, 0]

    def stand_in(self, moves: Floats) -> tuple[float, Floats]:
        """With its derivative in the moves."""
        leaving = 1 - (moves * self.own).sum(1, keepdims=True)
        onward = moves / leaving
        back = onward.ravel()[self.way_back] * self.two_way
        escape = 1 - (onward * back).sum(1, keepdims=True)
        slope = -back * (1 / escape + 1 / escape[self.successors, 0]) / 2
        staying = (slope * onward).sum(1, keepdims=True) - 1
        return np.log(leaving**2 * escape).sum() / 2, (slope + self.own * staying) / leaving

    def __call__(self, value: Floats) -> tuple[float, Floats]:
        q, top, policy, moves = self.agent(value)
        weights, (volume, slope) = value - top, self.stand_in(moves)
        by_action = (self.table @ slope[..., None])[..., 0]
        pull = self.prior * weights - self.totals - (policy * by_action).sum(1)
        flow = ((self.counts + policy * (pull[:, None] + by_action))[:, None] @ self.table)[:, 0]
        gradient = np.bincount(self.successors.ravel(), flow.ravel(), len(value)) - self.prior * weights
        return (self.counts * q).sum() - self.totals @ top - self.prior * weights @ weights / 2 + volume, gradient

    def spelled(self, rows: Floats) -> Any:
        places = (self.states * len(rows) + self.successors).ravel()
        return np.bincount(places, rows.ravel(), len(rows) ** 2).reshape(len(rows), -1)

    def correction(self, value: Floats) -> float:
        moves = self.agent(value)[3]
        return float(np.linalg.slogdet(np.eye(len(value)) - self.spelled(moves))[1] - self.stand_in(moves)[0])

    def precision(self, value: Floats) -> Floats:
        _, _, policy, moves = self.agent(value)
        spread = (self.table - moves[:, None]) * np.sqrt(self.totals[:, None] * policy)[..., None]
        places = self.successors[:, :, None] * len(value) + self.successors[:, None]
        fisher = np.bincount(places.ravel(), (spread.mT @ spread).ravel(), len(value) ** 2).reshape(len(value), -1)
        slopes = np.eye(len(value)) - self.spelled(moves)
        return np.asarray(fisher + self.prior * slopes.T @ slopes)


class _Point(NamedTuple):
    position: Floats
    momentum: Floats
    log_density: float
    gradient: Floats


class _Tree(NamedTuple):
    near: _Point
    far: _Point
    chosen: _Point
    log_weight: Any
    momentum: Floats
    going: Any


def _transition(
    density: Callable[[Floats], tuple[float, Floats]], start: _Point, length: float, rng: np.random.Generator
) -> tuple[_Point, float]:
    """One multinomial NUTS transition, and its mean chance of acceptance."""
    start = start._replace(momentum=rng.standard_normal(len(start.position)))
    level, chances = start.log_density - start.momentum @ start.momentum / 2, []

    def merged(old: _Tree, new: _Tree, favour_new: bool) -> _Tree:
        log_weight, total = np.logaddexp(old.log_weight, new.log_weight), old.momentum + new.momentum
        take = new.going and -rng.exponential() < new.log_weight - (old.log_weight if favour_new else log_weight)
        inner = total - (old.near.momentum + new.far.momentum) / 2
        going = new.going and inner @ old.near.momentum > 0 and inner @ new.far.momentum > 0
        return _Tree(old.near, new.far, new.chosen if take else old.chosen, log_weight, total, going)

    def grown(point: _Point, step: float, depth: int) -> _Tree:
        if depth:
            first = grown(point, step, depth - 1)
            return merged(first, grown(first.far, step, depth - 1), False) if first.going else first
        momentum = point.momentum + step / 2 * point.gradient
        log_density, gradient = density(position := point.position + step * momentum)
        point = _Point(position, momentum + step / 2 * gradient, log_density, gradient)
        log_weight = float(log_density - point.momentum @ point.momentum / 2 - level)
        chances.append(np.exp(min(log_weight, 0)) if log_weight > -_DIVERGENCE else 0)
        return _Tree(point, point, point, log_weight, point.momentum, log_weight > -_DIVERGENCE)

    tree, step = _Tree(start, start, start, 0.0, start.momentum, True), length
    for depth in range(_MOST_DOUBLINGS):
        if rng.random() < 0.5:
            tree, step = tree._replace(near=tree.far, far=tree.near), -step
        if not (tree := merged(tree, grown(tree.far, step, depth), True)).going:
            break
    return tree.chosen, float(np.mean(chances))


def _chain(model: _Values, mode: Floats, warmup: int, draws: int, rng: np.random.Generator) -> list[Floats]:
    value, precision, kept = mode, np.zeros((len(mode),) * 2), []
    log_length = mean_log_length = np.log(0.1)
    shortfall, correction = 0.0, model.correction(mode)

    def density(position: Floats) -> tuple[float, Floats]:
        log_density, gradient = model(mode + root @ position)
        return log_density, gradient @ root

    for turn in range(1, warmup + draws + 1):
        if turn <= warmup and turn % _WINDOW == 1:
            precision += (model.precision(value) - precision) * 2 / (turn // _WINDOW + 2)
            inverse = linalg.cholesky(precision)
            root = linalg.solve_triangular(inverse, np.eye(len(mode)))
            position = inverse @ (value - mode)
            point = _Point(position, position, *density(position))
        moved, acceptance = _transition(density, point, np.exp(log_length if turn <= warmup else mean_log_length), rng)
        proposed = model.correction(reached := mode + root @ moved.position)
        if -rng.exponential() < proposed - correction:
            point, value, correction = moved, reached, proposed
        if turn <= warmup:  # Hoffman and Gelman's dual averaging
            shortfall += (_ACCEPTANCE - acceptance - shortfall) / (turn + 10)
            log_length = -np.sqrt(turn) / 0.05 * shortfall
            mean_log_length += (log_length - mean_log_length) * turn**-0.75
        else:
            kept.append(value - model.agent(value)[1])
    return kept


def posterior(
    transitions: Transitions,
    counts: Floats,
    discount: float,
    prior: float = 10.0,
    chains: int = 4,
    warmup: int = 200,
    draws: int = 500,
    seed: int = 0,
) -> Floats:
    """`[chains, draws, S]` weights under a Gaussian prior. `counts` is `[S, A]`."""
    weights = newton_on_values(transitions, counts, discount, prior**-2).weights
    model, mode = _Values(transitions, counts, discount, prior**-2), soft_values(transitions, weights, discount)[0]
    return np.array([_chain(model, mode, warmup, draws, rng) for rng in np.random.default_rng(seed).spawn(chains)])
