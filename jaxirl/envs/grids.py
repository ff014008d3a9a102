"""The four tasks of the effective-horizon paper (Appendix C)."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from jaxirl.errors import require
from jaxirl.inputs.mdp import MDP
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.packing import aligned_zeros
from jaxirl.model.storage import Band
from jaxirl.shapes import Floats

MOVES = np.array([(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)])
SLIP = 0.1

_ONE_HOT_STATES = 2_500  # past this, features=None stands for one-hot and saves S x S numbers
_FEATURE_RADII = np.arange(1, 11)


@lru_cache(maxsize=2)
def grid_dynamics(size: int) -> Dynamics:
    """Nine moves on a square grid. Every environment of one size shares these."""
    require(size >= 3, f"a grid's size must be at least 3, not {size}")
    require_memory(f"a {size} x {size} grid", 8 * 100 * size**2)
    row, column = np.divmod(np.arange(size**2), size)
    on_grid = np.stack([(row + i >= 0) & (row + i < size) & (column + j >= 0) & (column + j < size) for i, j in MOVES])
    neighbours = on_grid.sum(0)
    probs = aligned_zeros((len(MOVES), len(MOVES), size**2))
    for action, possible in enumerate(on_grid):
        np.multiply(on_grid, np.where(possible, SLIP / (neighbours - 1), 1 / neighbours), out=probs[action])
        probs[action, action] = possible * (1 - SLIP)
    probs.flags.writeable = False
    return Dynamics(Band(probs, tuple((MOVES @ (size, 1)).tolist())))


def _grid_mdp(size: int, reward: Floats, features: Floats | None) -> MDP:
    return MDP(grid_dynamics(size), reward, np.full(size**2, size**-2.0), features, grid=(size, size))


def _cells(rng: np.random.Generator, size: int, count: int) -> NDArray[np.int64]:
    grid_dynamics(size)  # refuses impossible sizes before anything is allocated
    require(1 <= count <= size**2, f"a {size} x {size} grid cannot hold {count} goals or objects")
    return rng.choice(size**2, count, replace=False)


def gridworld(rng: np.random.Generator, *, size: int, goals: int) -> MDP:
    cells = _cells(rng, size, goals)
    reward = np.zeros(size**2)
    reward[cells] = 1
    return _grid_mdp(size, reward, np.eye(size**2) if size**2 <= _ONE_HOT_STATES else None)


def objectworld(rng: np.random.Generator, *, linear: bool, size: int = 10, objects: int | None = None) -> MDP:
    """Objects with an inner and an outer colour; by default one for every ten cells."""
    cells = _cells(rng, size, max(2, size**2 // 10) if objects is None else objects)
    inner, outer = rng.integers(2, size=(2, len(cells)))

    def distance(to: NDArray[np.bool_], norm: int) -> Floats:
        from scipy.spatial import KDTree  # slow to import, and gridworlds do without it

        positions = np.stack(np.divmod(np.arange(size**2), size), axis=1)
        return np.asarray(KDTree(positions[cells[to]]).query(positions, p=norm)[0])

    reward = np.zeros(size**2)
    if linear:
        reward[cells] = np.where(outer == 0, 3, 1)
    else:
        reward[:] = (distance(outer == 0, 1) <= 3) * np.where(distance(outer == 1, 1) <= 2, 1, -1)
    nearest = np.stack([distance(colours == c, 2) for colours in (inner, outer) for c in (0, 1)], axis=1)
    features = (nearest[:, :, None] < _FEATURE_RADII).reshape(size**2, -1).astype(float)
    return _grid_mdp(size, reward, features)
