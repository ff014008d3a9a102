"""An MDP: dynamics with whatever else is known about them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxirl.errors import distribution, require
from jaxirl.inputs import labels as label
from jaxirl.inputs import toy_text
from jaxirl.inputs.arrays import Matcher
from jaxirl.inputs.features import arranged_features
from jaxirl.inputs.labels import Labels
from jaxirl.inputs.rewards import BY_STEP, arranged_reward, refuse_dropped
from jaxirl.model.dynamics import Dynamics
from jaxirl.shapes import ByFeature, ByPair, ByState


@dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """Dynamics with an optional reward, start distribution, features, horizon and labels.

    `reward` is `[S]`, `[S, A]` or `[steps, S, A]`, and -inf in it forbids an action. `reward_order` states the axes
    of one that depends on the next state. `final_value[S]` is what stopping is worth, in a terminal state or at the
    horizon. `features` is `[S, F]` or `[S, A, F]`. Each may be a Series, DataFrame or DataArray, which is matched by
    label. `states`, `actions` and `feature_names` are labels, which come back in results. `grid` is the (rows,
    columns) on which plots lay the states out, and `coordinates[S, 2]` where maps put them.
    Drivers that take dynamics take an MDP too; those that fit never
    read its reward or final values.
    """

    dynamics: Dynamics
    reward: ByPair = None
    start: ByState = None
    features: ByFeature = None
    horizon: int | None = None
    states: Any = None
    actions: Any = None
    feature_names: Any = None
    grid: tuple[int, int] | None = None
    final_value: ByState = None
    reward_order: str | None = None
    coordinates: Any = None
    history: Any = None  # from `with_memory`

    def __post_init__(self) -> None:
        dynamics = self.dynamics
        require(
            isinstance(dynamics, Dynamics),
            f"expected Dynamics, not {type(dynamics).__name__}; build them with Dynamics.from_dense or from_sparse",
        )
        _ = dynamics.n_steps  # refuses a stack
        states, actions = (
            _labels("states", self.states, dynamics.n_states),
            _labels("actions", self.actions, dynamics.n_actions),
        )
        matcher, checked = Matcher(dynamics, states, actions), dict[str, Any]()
        if self.reward is not None:
            reward = arranged_reward(matcher, self.reward, self.reward_order).alone("reward")
            if reward.ndim < 3 and reward.min() == -np.inf:
                allowed = (dynamics.allowed & (reward.reshape(len(reward), -1) > -np.inf)) | dynamics.terminal[:, None]
                checked["dynamics"] = matcher.dynamics = replace(dynamics, permitted=np.ascontiguousarray(allowed.T))
                reward = np.where(reward == -np.inf, 0, reward)
            checked |= {"reward": reward, "reward_order": BY_STEP if reward.ndim == 3 else None}
        if self.start is not None:
            checked["start"] = distribution("start", matcher.by_state("start", self.start).alone("start"))
        if self.final_value is not None:
            checked["final_value"] = matcher.final_value(self.final_value).alone("final_value")
        if self.features is not None:
            checked["features"], names = arranged_features(matcher, self.features, self.feature_names)
            checked["feature_names"] = _labels("feature_names", names, checked["features"].shape[-1])
        if self.coordinates is not None:
            checked["coordinates"] = matcher.arrange("coordinates", self.coordinates, ("state", "axis")).alone(
                "coordinates"
            )
            require(checked["coordinates"].shape == (len(states), 2), f"coordinates must have shape [{len(states)}, 2]")
        checked |= {"states": matcher.labels["state"], "actions": matcher.labels["action"]}
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts = ("reward", "start", "features", "horizon", "final_value")
        return f"MDP({', '.join([repr(self.dynamics), *(name for name in parts if getattr(self, name) is not None)])})"

    @classmethod
    def from_gymnasium(cls, env: Any, *, check_steps: bool = True) -> Self:
        """The MDP of a toy-text environment, from its table `P[s][a] = [(p, s', reward, done), ...]`.

        Repeated successors add up, a `done` transition ends the episode, and a time limit becomes the horizon. With
        `check_steps`, a copy of the environment takes a few thousand steps, and the table is refused if they
        contradict it.
        """
        return cls(**toy_text.mdp_fields(env, check_steps))

    def matcher(self) -> Matcher:
        return Matcher(self.dynamics, self.states, self.actions)

    def require_earned_reward(self) -> None:
        """For the drivers that plan with the MDP's own reward."""
        if self.final_value is None:
            refuse_dropped(self.dynamics, self.states, self.reward if self.reward.ndim > 1 else self.reward[:, None])


def _labels(what: str, given: Any, count: int) -> Labels:
    if given is None:
        return np.arange(count)
    labels = label.as_labels(given)
    require(labels.shape == (count,), f"{what} must hold {count} labels, not {labels.size}")
    require(label.numbered(labels) or len(np.unique(labels)) == count, f"{what} holds a label twice")
    return labels


def in_one_order(mdps: Sequence[MDP], with_features: bool = False) -> list[MDP]:
    """The environments of a batch, with states, actions and features as the first that has labels lists them."""
    shapes = {(mdp.dynamics.n_states, mdp.dynamics.n_actions) for mdp in mdps}
    require(len(shapes) == 1, "the environments of a batch need the same numbers of states and actions")
    axes = ["states", "actions"]
    if with_features and any(mdp.features is not None for mdp in mdps):
        counts = {None if mdp.features is None else len(mdp.feature_names) for mdp in mdps}
        require(len(counts) == 1, "the environments of a batch need the same features")
        axes.append("feature_names")
    if all(np.array_equal(getattr(mdp, axis), getattr(mdps[0], axis)) for mdp in mdps[1:] for axis in axes):
        return list(mdps)
    listed = {axis: [getattr(mdp, axis) for mdp in mdps] for axis in axes}
    shared = {axis: next((own for own in each if not label.numbered(own)), each[0]) for axis, each in listed.items()}
    return [_reordered(mdp, at, shared) for at, mdp in enumerate(mdps)]


def _reordered(mdp: MDP, number: int, shared: dict[str, Labels]) -> MDP:
    places: dict[str, Any] = {"feature_names": slice(None)}
    for axis, wanted in shared.items():
        own = getattr(mdp, axis)
        unlabelled = label.numbered(own) and label.plain(wanted).dtype.kind == "U"
        at = places[axis] = own if unlabelled else label.locate(wanted, own)
        require(
            at.min() >= 0,
            f"environment {number} lacks {wanted[at.argmin()].item()!r} among its {axis.replace('_', ' ')}",
        )
    states, actions = places["states"], places["actions"]
    require(mdp.history is None, "models with memory need the same labels, in the same order")

    def table(values: Any, by_action: bool) -> Any:
        return values[..., states, :][..., actions] if by_action else values[..., states]

    moved = {
        name: table(x, x.ndim > 1)
        for name in ("reward", "start", "final_value")
        if (x := getattr(mdp, name)) is not None
    }
    if mdp.coordinates is not None:
        moved["coordinates"] = mdp.coordinates[states]
    if mdp.features is not None:
        features = table(np.moveaxis(mdp.features, -1, 0)[places["feature_names"]], mdp.features.ndim == 3)
        moved["features"] = np.moveaxis(features, 0, -1)
    return replace(mdp, dynamics=mdp.dynamics.reordered(states, actions), **moved, **shared)  # type: ignore[arg-type]
