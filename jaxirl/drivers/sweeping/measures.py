"""What a sweep measures on request, on the host, beside its own errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxirl import distances
from jaxirl.errors import require, require_choice
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.shapes import Floats

TRUE_DISCOUNT = 0.99
_TAKEN = ("error_count", "value_loss", "objective", "validation_error", "status", "converged", "reward", "policy")


@dataclass(frozen=True)
class Outcome:
    """One cell of a sweep, as a metric sees it. Tables are NumPy arrays `[S, A]`.

    `reward` and `policy` are the fit's; the reward is None if the method learns none. `true_reward` includes any
    final values.
    """

    mdp: MDP
    demos: Demonstrations
    expert: Floats
    true_reward: Floats
    reward: Floats | None
    policy: Floats
    discount: float
    horizon: int | None


Metric = Callable[[Outcome], float]


def _distance(between: Callable[..., float]) -> Metric:
    def measure(cell: Outcome) -> float:
        return (
            np.nan if cell.reward is None else between(cell.mdp.dynamics, cell.reward, cell.true_reward, TRUE_DISCOUNT)
        )

    return measure


def _evd(cell: Outcome) -> float:
    mdp = cell.mdp
    return distances.expected_value_difference(mdp.dynamics, cell.policy, cell.true_reward, TRUE_DISCOUNT, mdp.start)


METRICS: dict[str, Metric] = {"evd": _evd, "epic": _distance(distances.epic), "starc": _distance(distances.starc)}


def as_metrics(metrics: Any) -> dict[str, Metric]:
    """From a name, a function, a list of them, or a dict that names them."""
    if not isinstance(metrics, Mapping):
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
        metrics = {item if isinstance(item, str) else getattr(item, "__name__", ""): item for item in listed}
        require(len(metrics) == len(listed), "two metrics have one name; pass a dict that names them")
    for name, item in metrics.items():
        if not callable(item):
            require_choice("metric", item, METRICS)
        free = name.isidentifier() and name not in _TAKEN and not name.startswith(("cv_", "oracle_", "train_"))
        require(free and not name.endswith("status"), f"a metric cannot be called {name!r}; pass a dict that names it")
    return {name: item if callable(item) else METRICS[item] for name, item in metrics.items()}
