"""Types that say an array's shape. Users' tables are `[S, A]`; inside the solvers the state axis comes last."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Shaped
from numpy.typing import NDArray

# A number that may be traced. Type checkers have no one type for JAX's, NumPy's and Python's.
Scalar = Shaped[Any, ""]

States = Float[Array, " state"]
Table = Float[Array, "*step state action"]
Reward = Float[Array, "state *action"]
Features = Float[Array, "state *action feature"]
Weights = Float[Array, " feature"]

# What users may hand in: an array of any library, or a labelled container. Again a type checker sees only the shape.
Numbers = Float[Any, "*batch"]  # one number, or a list or DataArray that becomes a dimension
ByState = Float[Any, "*batch state"]
ByPair = Float[Any, "*batch state action"]  # for a reward, the action axis may be missing
ByFeature = Float[Any, "state *action feature"]
Transitions = Float[Any, "*step state action next_state"]  # or a sparse matrix [state * action, next_state]
Mask = Shaped[Any, "state *action"]

Slots = Shaped[Any, "*step action slot state"]  # as dynamics are stored
Cell = dict[str, Shaped[Any, "..."]]  # one cell's inputs by name, or several cells' stacked

HostArray = NDArray[Any]  # on the host, of any kind: numbers, flags or labels
Floats = NDArray[np.float64]


def flip(table: Any) -> Any:
    """From one layout to the other. XLA cancels two of these."""
    return table if table.ndim < 2 else table.swapaxes(-1, -2)
