"""Every job again in plain NumPy and SciPy: the yardstick for speed, and an independent oracle.

The functions solve one problem each. They take `P[S, A, S']`, or a SciPy matrix `[S * A, S]`, whose
rows sum to less than 1 where episodes end.
"""

from jaxirl.baseline.exploration import error_bound, explore, solve_ace, width
from jaxirl.baseline.lp import lp, lp_paper
from jaxirl.baseline.maxent import cross_validate, maxent, maxent_paper
from jaxirl.baseline.mixtures import hidden_types
from jaxirl.baseline.planning import (
    backward,
    evaluate,
    greedy,
    modified_policy_iteration,
    occupancy,
    policy_iteration,
    soft_values,
    value_iteration,
    value_loss,
    wrong_states,
)
from jaxirl.baseline.routes import recursive_logit
from jaxirl.baseline.sampling import posterior

__all__ = [
    "backward", "cross_validate", "error_bound", "evaluate", "explore", "greedy", "hidden_types", "lp", "lp_paper",
    "maxent", "maxent_paper", "modified_policy_iteration", "occupancy", "policy_iteration", "posterior",
    "recursive_logit", "soft_values", "solve_ace", "value_iteration", "value_loss", "width", "wrong_states",
]  # fmt: skip
