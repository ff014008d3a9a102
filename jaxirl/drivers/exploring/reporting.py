"""What `explore` and `Explorer` share: their stopping rules, and the names of what they learn."""

from typing import Any

from jaxirl.errors import require
from jaxirl.exploration.strategies import Strategy
from jaxirl.shapes import HostArray

CONFIDENT = "confident"


def require_stop(strategy: Strategy, stop: str | None, epsilon: float | None, choices: tuple[str, ...]) -> None:
    listed = " or ".join(map(repr, (*choices, None)))
    require(stop in (*choices, None), f"stop must be {listed}, not {stop!r}; epsilon alone stops by the paper's rule")
    require(epsilon is None or epsilon > 0, "epsilon must be positive")
    require(
        stop != CONFIDENT or (strategy.irl and not strategy.generative),
        f"the confident stop needs episodes and an expert, and {strategy.name} does without one of them",
    )


def named_weights(weights: HostArray, with_features: bool) -> dict[str, Any]:
    """Keyed as a kernel's outputs are."""
    if with_features:
        return {"weights/feature": weights}
    return {"state_reward/state": weights[..., 0, :], "ending_reward/state": weights[..., 1, :]}
