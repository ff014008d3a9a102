"""The posterior's seconds for each effective draw, against the same sampler in NumPy."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from blackjax.diagnostics import effective_sample_size

import jaxirl as ji
from benchmarks.processes import Row
from jaxirl import baseline
from jaxirl.shapes import Floats


def sampler() -> Iterator[Row]:
    """Four chains of 200 + 500 iterations on a grid of 144 states, with 50 decisions."""
    mdp = ji.envs.make("gridworld-simple", 1, size=12)
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.9, temperature=0.3)["policy"], episodes=10, length=5)
    counts = demos.total(demos.pair, mdp.dynamics.allowed.size).reshape(9, -1).T.astype(float)

    def ours() -> Floats:
        fit = ji.fit(mdp, demos, ji.Posterior(sampler="nuts"), discount=0.9)
        return fit["weights_draws"].values.reshape(4, 500, -1)

    def cost(draw: Callable[[], Floats]) -> float:
        began, draws = time.perf_counter(), draw()
        return (time.perf_counter() - began) / float(np.min(effective_sample_size(draws)))

    ours()
    seconds = cost(ours), cost(lambda: baseline.posterior(mdp.dynamics.to_sparse(), counts, 0.9))
    yield "seconds for each effective draw of the worst weight", seconds[0], f"NumPy: {seconds[1]:.4f}"
    yield "times as fast as NumPy", seconds[1] / seconds[0], "10"


MEASURES = (sampler,)
