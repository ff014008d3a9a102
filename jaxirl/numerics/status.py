"""How a cell's solver stopped."""

from enum import IntEnum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray


class Status(IntEnum):
    """Kernels return these codes; drivers return their labels, such as `iteration-limit`."""

    CONVERGED = 0
    MARGIN_DROPPED = 1
    FIXED_STEPS = 2
    ITERATION_LIMIT = 3
    PRECISION_LIMIT = 4
    NOT_FINITE = 5
    DEGENERATE = 6
    UNBOUNDED = 7
    TOO_LITTLE_DATA = 8
    MISSED = 9
    NOT_RUN = 10
    INFINITE = 11
    NOT_A_POLICY = 12
    POOR_DRAWS = 13
    TOO_LATE = 14
    REDUNDANT_TYPE = 15

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The solver met its tolerance.",
    Status.MARGIN_DROPPED: "No reward gives the LP's margin, so it was solved with margin 0.",
    Status.FIXED_STEPS: "The method ran its fixed number of steps; it has no convergence test.",
    Status.ITERATION_LIMIT: "Raise max_iterations.",
    Status.PRECISION_LIMIT: "Rounding error exceeds the tolerance. Use float64 or a lower discount.",
    Status.NOT_FINITE: "The solver overflowed. Rescale the reward or the features.",
    Status.DEGENERATE: "The reward is constant and explains nothing. Lower the penalty or add data.",
    Status.UNBOUNDED: "The likelihood has no maximum. Use a prior.",
    Status.TOO_LITTLE_DATA: "The cell has no demonstrations to fit or to validate on.",
    Status.MISSED: "The budget ran out before the stopping rule held. Raise max_samples.",
    Status.NOT_RUN: "The method does not use this combination of settings.",
    Status.INFINITE: "At discount 1 a loop earns reward, or entropy, without end. Give it a cost, or discount.",
    Status.NOT_A_POLICY: "The method's policy has a row that is not probabilities over the allowed actions.",
    Status.POOR_DRAWS: "The draws are too few or too far from the posterior. Use NUTS, with more draws.",
    Status.TOO_LATE: "After some logged decision, the goal is not sure to be reached in time. Use a later deadline.",
    Status.REDUNDANT_TYPE: "A type is empty, or acts as another does. Use fewer types.",
}
_LABELS = np.array([status.label for status in Status], dtype=object)


def usable(codes: Any) -> Any:
    """Whether the solver finished as its method defines: the `converged` variable of a result."""
    return codes <= int(Status.FIXED_STEPS)


def labels(codes: NDArray[np.integer]) -> NDArray[np.object_]:
    return np.asarray(_LABELS[codes], dtype=object)


def first_status(*cases: tuple[Any, Any], otherwise: Any = Status.CONVERGED) -> Array:
    """The status of the first `(condition, status)` case that holds."""
    status = jnp.int32(otherwise)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.int32(code), status)
    return status
