"""A sweep's environments, and their experts, which are solved in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxirl import envs
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT
from jaxirl.envs import Walker
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import alike
from jaxirl.planning import finite, optimal, solving
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.jobs import Indices, Job, Outputs
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.running import run
from jaxirl.shapes import Cell, Floats

# The published code backs up a reward earned on arrival 25 times, and once more to act.
_EXPERT_STEPS = 27
_SEED_STRIDE = 1_000_000
_BLOCK_BYTES = 1 << 22
_BLOCK_EXPERTS = 64


@dataclass(frozen=True, eq=False)
class Task:
    """A family of environments: a built-in one, or the user's own MDPs."""

    name: str
    mdps: Sequence[MDP] = ()
    size: int | None = None

    def key(self, seed: int, environment: int) -> int:
        return environment % len(self.mdps) if self.mdps else seed * _SEED_STRIDE + environment

    def mdp(self, key: int) -> MDP:
        return self.mdps[key] if self.mdps else envs.make(self.name, key, **({"size": self.size} if self.size else {}))

    @cached_property
    def first(self) -> MDP:
        return self.mdp(0)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether the tables of all environments have the same shapes, so that they can be cells of one job."""
        forms = {
            (mdp.dynamics.allowed.shape, mdp.reward.shape, np.shape(mdp.features), cases.is_one_hot(mdp))
            for mdp in self.mdps
        }
        return len(forms) <= 1


class Expert(NamedTuple):
    walker: Walker
    policy: Floats  # [A, S]
    value: Floats  # optimal at the true discount
    reward: Floats  # [S] or [A, S], with any final values


@dataclass(frozen=True)
class _Plans:
    finite_horizon: bool

    def __call__(self, shared: Any, cell: Cell) -> Outputs:
        dynamics, reward, final = shared[0], cell["reward"], cell["final"]
        earned = solving.Task(dynamics, reward, Timescale(TRUE_DISCOUNT), final).earned()
        plan = optimal.optimal_plan(dynamics, earned, TRUE_DISCOUNT)
        policy = plan.policy
        if self.finite_horizon:
            policy = finite.finite_plan(dynamics, reward, _EXPERT_STEPS, final=final).policy[0]
        return {"policy": policy, "value": plan.value, "reward": earned}


def experts(mdps: Sequence[MDP], finite_horizon: bool = False) -> list[Expert]:
    """The paper's experts: greedy at discount 0.99, or after 25 undiscounted backups. The MDPs have one shape."""
    finals = [mdp.final_value for mdp in mdps]
    if some := any(final is not None for final in finals):
        finals = [np.zeros(len(mdps[0].reward)) if final is None else final for final in finals]

    def cells(indices: Indices) -> Cell:
        final = np.array([finals[at] for at in indices]) if some else None
        return {"reward": np.array([mdps[at].reward.T for at in indices]), "final": final}

    shared, first = [(each,) for each in alike([mdp.dynamics for mdp in mdps])], mdps[0].dynamics
    table_bytes = 8 * first.allowed.size
    job = Job(_Plans(finite_horizon), shared, len(mdps), cells, 3 * table_bytes, first.nbytes, first_chunk=len(mdps))
    # On the host and in float64 whatever the sweep's options, so that its data stay the same and no card is held up.
    device = "cpu" if "cpu" in (jax.config.values["jax_platforms"] or "cpu") else None
    (plans,) = run([job], Runtime(device, workers=1, batching="map"))
    each = zip(mdps, plans["policy"], plans["value"], plans["reward"], strict=True)
    return [Expert(Walker(mdp, policy.T), policy, value, reward) for mdp, policy, value, reward in each]


@lru_cache(maxsize=8)
def _block(task: Task, keys: range, finite_horizon: bool) -> list[Expert]:
    return experts([task.mdp(key) for key in keys], finite_horizon)


def expert_of(task: Task, seed: int, environment: int, environments: int, finite_horizon: bool) -> Expert:
    """One of a sweep's `environments`. Its neighbours are solved with it, and kept for a while."""
    mdp, key, first = task.first, task.key(seed, environment), task.key(seed, 0)
    held = 32 * mdp.dynamics.allowed.size + (0 if task.mdps or mdp.features is None else mdp.features.nbytes)
    size = min(1 + _BLOCK_BYTES // held, _BLOCK_EXPERTS) if task.is_uniform else 1
    start, stop = key - (key - first) % size, first + min(environments, len(task.mdps) or environments)
    return _block(task, range(start, min(start + size, stop)), finite_horizon)[key - start]
