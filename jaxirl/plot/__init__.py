"""Figures from results. Each function returns a Matplotlib figure, and leaves pyplot's state alone."""

from jaxirl.plot.agents import choices, policy, reward
from jaxirl.plot.exploration import regret_curves
from jaxirl.plot.fits import counterfactual, held_out
from jaxirl.plot.maps import graph, grid
from jaxirl.plot.memberships import membership
from jaxirl.plot.networks import flows
from jaxirl.plot.speed import speed_ratios
from jaxirl.plot.sweeps import (
    best_discount,
    bound_terms,
    error_curves,
    method_comparison,
    overview,
    task_maps,
    validation_gap,
)

__all__ = [
    "best_discount", "bound_terms", "choices", "counterfactual", "error_curves", "flows", "graph", "grid", "held_out",
    "membership", "method_comparison", "overview", "policy", "regret_curves", "reward", "speed_ratios", "task_maps",
    "validation_gap",
]  # fmt: skip
