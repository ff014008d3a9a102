"""An MDP: dynamics with whatever else is known about them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.errors import distribution, finite_array, require
from jaxirl.model.dynamics import Dynamics


@dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """Dynamics with an optional reward, start distribution, features, horizon and labels.

    `reward` is `[S]`, `[S, A]` or `[steps, S, A]`, and `features` is `[S, F]` or `[S, A, F]`. `states`,
    `actions` and `feature_names` are labels, which come back in results. `grid` is the (rows,
    columns) on which plots lay the states out. Drivers that take dynamics take an MDP too; those that
    fit never read its reward.
    """

    dynamics: Dynamics
    reward: Any = None
    start: Any = None
    features: Any = None
    horizon: int | None = None
    states: Any = None
    actions: Any = None
    feature_names: Any = None
    grid: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.dynamics, Dynamics),
            f"expected Dynamics, not {type(self.dynamics).__name__}; build them with Dynamics.from_dense",
        )
        n_states, n_actions = self.dynamics.n_states, self.dynamics.n_actions
        checked: dict[str, Any] = {}
        if self.reward is not None:
            checked["reward"] = checked_reward(self.dynamics, self.reward)
        if self.start is not None:
            checked["start"] = checked_start(self.dynamics, self.start)
        if self.features is not None:
            features = checked["features"] = finite_array("features", self.features)
            require(
                features.shape[:-1] in ((n_states,), (n_states, n_actions)) and features.size,
                f"features must have shape [{n_states}, F] or [{n_states}, {n_actions}, F], not {list(features.shape)}",
            )
            checked["feature_names"] = _labels("feature_names", self.feature_names, features.shape[-1])
        checked["states"] = _labels("states", self.states, n_states)
        checked["actions"] = _labels("actions", self.actions, n_actions)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        known = [name for name in ("reward", "start", "features", "horizon") if getattr(self, name) is not None]
        return f"MDP({', '.join([repr(self.dynamics), *known])})"

    @classmethod
    def from_gymnasium(cls, env: Any) -> Self:
        """The MDP of a toy-text environment, from its table `P[s][a] = [(p, s', reward, done), ...]`.

        Repeated successors add up, and a `done` transition ends the episode.
        """
        table = getattr(env.unwrapped, "P", None)
        require(table is not None, f"{env.unwrapped} has no transition table P, as toy-text environments do")
        assert table is not None
        pairs = (len(table), len(table[0]))
        entries = [(s * pairs[1] + a, *entry) for s in table for a in table[s] for entry in table[s][a]]
        row, prob, successor, reward, done = (np.array(column) for column in zip(*entries, strict=True))
        start = getattr(env.unwrapped, "initial_state_distrib", None)
        goes_on = np.zeros(pairs[0], bool) if start is None else np.asarray(start) > 0
        goes_on[successor[~done & (prob > 0)]] = True
        # A state is terminal if `done` is the only way in. Other `done` transitions end on the spot.
        terminal = np.isin(np.arange(pairs[0]), successor[done]) & ~goes_on
        kept = ~done | terminal[successor]
        shape = (pairs[0] * pairs[1], pairs[0])
        matrix = sparse.coo_array((prob[kept], (row[kept], successor[kept])), shape=shape)
        ending = np.bincount(row, prob * ~kept, shape[0]).reshape(pairs)
        expected = np.bincount(row, prob * reward, shape[0]).reshape(pairs) * ~terminal[:, None]
        return cls(Dynamics.from_sparse(matrix, terminal=terminal, ending=ending), expected, start)


def as_mdp(model: Dynamics | MDP) -> MDP:
    return model if isinstance(model, MDP) else MDP(model)


def checked_reward(dynamics: Dynamics, reward: Any) -> NDArray[np.float64]:
    array = finite_array("reward", reward)
    pairs = (dynamics.n_states, dynamics.n_actions)
    require(
        array.shape in (pairs[:1], pairs) or array.shape[1:] == pairs,
        f"reward must have shape [{pairs[0]}], {list(pairs)} or [steps, {pairs[0]}, {pairs[1]}],"
        f" not {list(array.shape)}; name any other axis with an xarray.DataArray",
    )
    return array


def checked_start(dynamics: Dynamics, start: Any) -> NDArray[np.float64]:
    shape = list(np.shape(start))
    require(shape == [dynamics.n_states], f"start must have shape [{dynamics.n_states}], not {shape}")
    return distribution("start", start)


def _labels(what: str, labels: Any, count: int) -> NDArray[Any]:
    if labels is None:
        return np.arange(count)
    array = np.asarray(labels)
    array = array.astype(str) if array.dtype == object else array
    require(array.shape == (count,), f"{what} must hold {count} labels, not {array.size}")
    require(len(np.unique(array)) == count, f"{what} holds a label twice")
    return array
