"""An occupancy measure, in place of a log."""

from dataclasses import dataclass

import numpy as np

from jaxirl.errors import distribution, require
from jaxirl.inputs.mdp import MDP
from jaxirl.shapes import ByPair, ByState, Floats


@dataclass(frozen=True, eq=False)
class Occupancy:
    """An agent's expected discounted visits in one episode, for `fit` to match.

    Args:
        visits: `[S, A]`, or `[S]` if the features do not depend on the action. A horizon of H covers H states.
        start: by default the MDP's.
        episodes: how many the visits are the mean of, which weighs them against the prior.
    """

    visits: ByPair
    start: ByState = None
    episodes: float = 1e6

    def _table(self, mdp: MDP) -> Floats:
        return mdp.matcher().arrange("visits", self.visits, ("state", "action"), fill=0).alone("visits")

    def by_action(self, mdp: MDP) -> bool:
        return self._table(mdp).ndim == 2

    def on(self, mdp: MDP) -> tuple[Floats, Floats]:
        """The visits `[S, A]` and the start `[S]` of all the episodes together."""
        matcher, allowed = mdp.matcher(), mdp.dynamics.allowed
        visits = self._table(mdp)
        shapes = list(allowed.shape[:1]), list(allowed.shape)
        require(
            list(visits.shape) in shapes, f"visits must have shape {shapes[0]} or {shapes[1]}, not {list(visits.shape)}"
        )
        require(
            np.isfinite(visits).all() and visits.min() >= 0 < self.episodes, "visits must be finite and not negative"
        )
        require(visits.ndim == 2 or np.ndim(mdp.features) < 3, "features by action need visits by action")
        require(self.start is not None or mdp.start is not None, "an occupancy measure needs a start distribution")
        start = (
            mdp.start
            if self.start is None
            else distribution("start", matcher.by_state("start", self.start).alone("start"))
        )
        visits = visits if visits.ndim == 2 else visits[:, None] * allowed / allowed.sum(1, keepdims=True)
        return self.episodes * visits * ~mdp.dynamics.terminal[:, None], self.episodes * start
