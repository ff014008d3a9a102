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

HostArray = NDArray[Any]  # on the host, of any kind: numbers, flags or labels
Floats = NDArray[np.float64]


def flip(table: Any) -> Any:
    """From one layout to the other. XLA cancels two of these."""
    return table if table.ndim < 2 else table.swapaxes(-1, -2)
