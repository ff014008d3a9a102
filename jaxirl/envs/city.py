"""A small city, for route choice."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxirl.errors import require
from jaxirl.inputs.mdp import MDP
from jaxirl.inputs.networks import read_network
from jaxirl.limits import require_memory

WEIGHTS = {"minutes": -2.0, "lights": -0.8, "block": -0.5}


def city_tables(rng: np.random.Generator, size: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two-way streets on a grid, where every fourth is a quick avenue; and where the junctions are."""
    require(size >= 2, f"a city's size must be at least 2, not {size}")
    require_memory(f"a {size} x {size} city", 2_000 * size**2)
    junction = np.arange(size**2).reshape(size, size)
    one, other = np.append(junction[:, :-1], junction[:-1]), np.append(junction[:, 1:], junction[1:])
    places = np.stack(np.divmod(junction.ravel(), size)[::-1], 1) + rng.uniform(-0.25, 0.25, (size**2, 2))
    avenue = np.where(other - one == 1, one // size, one % size) % 4 == 1
    minutes = np.linalg.norm(places[one] - places[other], axis=1) * np.where(avenue, 0.6, 1)
    start, end, lights = np.append(one, other), np.append(other, one), rng.random(size**2) < 0.3
    streets = {"from": start, "to": end, "minutes": np.tile(minutes, 2).round(3), "lights": lights[end] * 1, "block": 1}
    return pd.DataFrame(streets), pd.DataFrame({"place": junction.ravel(), "x": places[:, 0], "y": places[:, 1]}).round(
        3
    )


def city(rng: np.random.Generator, *, size: int = 10) -> MDP:
    streets, places = city_tables(rng, size)
    network = read_network(streets, coordinates=places)
    return replace(network, reward=network.features @ list(WEIGHTS.values()))
