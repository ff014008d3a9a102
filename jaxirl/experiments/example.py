"""A small simulated log whose answer is known."""

import numpy as np
import pandas as pd

from jaxirl import envs
from jaxirl.drivers.planning.solvers import solve
from jaxirl.envs import city

DISCOUNT = 0.8


def example_tables(seed: int = 0) -> dict[str, pd.DataFrame]:
    """The `log`, `transitions` and `features` of a soft-optimal agent that maintains a machine.

    It discounts by 0.8, and its weights are -4 for wear, -2.5 for a service and -5 for a replacement.
    """
    mdp = envs.make("machine")
    policy = solve(mdp, discount=DISCOUNT, temperature=1.0)["policy"]
    log = envs.simulate(mdp, policy, episodes=100, length=40, seed=seed).to_table()
    probs = mdp.dynamics.to_dense()
    state, action, successor = np.nonzero(probs)
    transitions = {"state": mdp.states[state], "action": mdp.actions[action], "next_state": mdp.states[successor]}
    pairs = pd.MultiIndex.from_product([mdp.states, mdp.actions], names=["state", "action"])
    return {
        "log": log[["episode", "state", "action"]],
        "transitions": pd.DataFrame(transitions | {"probability": probs[probs > 0].round(12)}),
        "features": pd.DataFrame(mdp.features.reshape(len(pairs), -1), pairs, mdp.feature_names).reset_index(),
    }


def city_tables(seed: int = 0) -> dict[str, pd.DataFrame]:
    """500 trips between random junctions, the streets, and where the junctions are."""
    from jaxirl.drivers.pooling.prediction import routes

    rng, network = np.random.default_rng(seed), envs.make("city")
    origin = rng.integers(100, size=500)
    trips = routes(network, origin, (origin + rng.integers(1, 100, 500)) % 100, draws=1, seed=seed)
    streets, places = city.city_tables(np.random.default_rng(0), 10)
    return {"trips": trips[["trip", "place"]], "streets": streets, "places": places}


EXAMPLES = {
    "machine": (example_tables, "{} --model {} --features {}"),
    "city": (city_tables, "{} --network {} --coordinates {}"),
}
