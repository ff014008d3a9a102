"""Demonstrations as the effective-horizon paper draws them: walks along the expert's intended moves."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxirl.inputs.demonstrations import CUT_OFF, Demonstrations
from jaxirl.inputs.mdp import MDP


class Walker:
    """Follows an expert `policy[S, A]`, with ties broken once, to each step's likeliest next state."""

    def __init__(self, mdp: MDP, policy: NDArray[np.floating]) -> None:
        self.mdp = mdp
        self.action = mdp.matcher().arrange("policy", policy, ("state", "action"), fill=0).alone("policy").argmax(1)
        n_states, terminal = mdp.dynamics.n_states, mdp.dynamics.terminal
        state, successor, probs = mdp.dynamics.entries(self.action, np.arange(n_states))
        order = np.lexsort((probs, state))
        order = order[probs[order] > 0]
        self.successor = np.full(n_states, CUT_OFF)
        self.successor[state[order]] = np.where(terminal[successor], CUT_OFF, successor)[order]  # the last wins
        self.live = np.flatnonzero(~terminal)

    def distinct_states(self, count: int, rng: np.random.Generator) -> Demonstrations:
        """Walk from random states, each time until a state repeats, until `count` states are held."""
        held: dict[int, int] = {}
        successor = self.successor.tolist()
        for walk, state in enumerate(rng.permutation(self.live).tolist()):
            while state != CUT_OFF and state not in held and len(held) < count:
                held[state], state = walk, successor[state]
            if len(held) >= count:
                break
        return self._demonstrations(list(held), list(held.values()))

    def walks(self, count: int, length: int, rng: np.random.Generator) -> Demonstrations:
        """`count` walks of `length` states from random starts; shorter where episodes end."""
        states = np.empty((count, length), np.int64)
        states[:, 0] = rng.choice(self.live, count)
        successor = np.append(self.successor, CUT_OFF)
        for step in range(1, length):
            states[:, step] = successor[states[:, step - 1]]
        return self._demonstrations(states[states != CUT_OFF], np.nonzero(states != CUT_OFF)[0])

    def _demonstrations(self, states: Any, walks: Any) -> Demonstrations:
        state = np.asarray(states, np.int64)
        episode = np.unique(np.asarray(walks, np.int64), return_inverse=True)[1]
        labels = self.mdp.states, self.mdp.actions
        return Demonstrations(
            state, self.action[state], self.successor[state], episode, *labels, pd.RangeIndex(len(state))
        )
