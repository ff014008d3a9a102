"""A sweep's cells: their environments, experts and demonstrations, and the kernel that scores a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxirl import envs, metrics
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import FitKernel
from jaxirl.envs import Walker
from jaxirl.errors import require
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.mdp import MDP
from jaxirl.irl.method import Method
from jaxirl.model.dynamics import Dynamics
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning import finite, optimal, solving
from jaxirl.runtime.programs import Indices, Job, Outputs

TRUE_DISCOUNT = 0.99
TRAIN_SHARE = 0.8
# The published code backs up a reward earned on arrival 25 times, and once more to act.
_EXPERT_STEPS = 27
_SEED_STRIDE = 1_000_000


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

    @property
    def shares_dynamics(self) -> bool:
        """Whether all environments can be cells of one job."""
        forms = {
            (
                id(mdp.dynamics),
                mdp.reward.shape,
                np.shape(mdp.features),
                cases.is_one_hot(mdp),
                mdp.final_value is None,
            )
            for mdp in self.mdps
        }
        return len(forms) == 1 if self.mdps else self.name in envs.TASKS


class Expert(NamedTuple):
    walker: Walker
    policy: NDArray[np.float64]  # [A, S]
    value: NDArray[np.float64]  # optimal at the true discount
    reward: NDArray[np.float64]  # [S] or [A, S], with any final values


@jax.jit(static_argnames="finite_horizon")
def _plans(dynamics: Dynamics, reward: Any, final: Any, finite_horizon: bool) -> tuple[Any, Any, Any]:
    earned = solving.Task(dynamics, reward, TRUE_DISCOUNT, final).earned()
    plan = optimal.optimal_plan(dynamics, earned, TRUE_DISCOUNT)
    policy = (
        finite.finite_plan(dynamics, reward, _EXPERT_STEPS, final=final).policy[0] if finite_horizon else plan.policy
    )
    return policy, plan.value, earned


def expert(mdp: MDP, finite_horizon: bool = False) -> Expert:
    """The paper's expert: greedy at discount 0.99, or after 25 undiscounted backups."""
    with jax.enable_x64(True):  # whatever the sweep's precision, so that its data stay the same
        policy, value, reward = map(np.asarray, _plans(mdp.dynamics, mdp.reward.T, mdp.final_value, finite_horizon))
    return Expert(Walker(mdp, policy.T), policy, value, reward)


def demonstrations(
    walker: Walker, seed: int, environment: int, coverage: float, horizon: int = 0
) -> tuple[Demonstrations, Demonstrations, Demonstrations]:
    """All of a cell's demonstrations, then those that train and those that validate."""
    rng = np.random.default_rng([seed, environment, round(coverage * 1e9)])
    total = round(coverage * len(walker.live))
    training = round(TRAIN_SHARE * total)
    if not horizon:
        demos = walker.distinct_states(total, rng)
        first = np.arange(len(demos)) < training
        return demos, demos.subset(first), demos.subset(~first)
    # Drawn apart from the walks, so that every horizon is judged on the same decisions.
    validation = walker.distinct_states(total - training, rng)
    demos = walker.walks(total // horizon, horizon, rng)
    return demos, demos.subset(demos.episode < training // horizon), validation


@dataclass(frozen=True)
class SweepKernel:
    fit: FitKernel

    def __call__(self, dynamics: Dynamics, cell: Any) -> Outputs:
        fitted = self.fit((dynamics, cell["features"]), cell)
        policy = metrics.most_likely(dynamics, fitted["policy"]) if self.fit.method.soft else fitted["policy"]
        nothing_held_out = cell["validating"] & (cell["held_out"].sum() == 0)
        return {
            "error_count": metrics.wrong_states(policy, cell["expert"]),
            "value_loss": metrics.value_loss(dynamics, policy, cell["reward"], cell["value"], TRUE_DISCOUNT),
            "validation_error": metrics.wrong_decisions(policy, cell["held_out"]),
            "objective": fitted["objective"],
            "status": first_status((nothing_held_out, Status.TOO_LITTLE_DATA), otherwise=fitted["status"]),
        }


def sweep_jobs(task: Task, method: Method, batch: Batch, inputs: dict[str, Batched]) -> list[Job]:
    """The jobs whose cells, end to end, are the batch's. Seed and environment are its slowest axes."""
    groups = 1 if task.shares_dynamics else batch.sizes.get("seed", 1) * batch.sizes["environment"]
    each = batch.size // groups
    return [_job(task, method, batch, inputs, group * each, each) for group in range(groups)]


def _job(task: Task, method: Method, batch: Batch, inputs: dict[str, Batched], offset: int, size: int) -> Job:
    corner = batch.take(inputs, np.array([offset]))
    first = task.mdp(task.key(int(corner["seed"][0]), int(corner["environment"][0])))
    require(first.reward is not None and first.reward.ndim < 3, f"task {task.name} needs a stationary true reward")
    require(
        not getattr(method, "deadline", False), "a sweep compares stationary policies, so it cannot use deadline=True"
    )
    kernel = cases.fit_kernel(method, first, inputs)
    steps = kernel.steps
    features = cases.kernel_features(first, method)
    cells = _Cells(task, method, batch, inputs, offset, steps)
    dynamics = method.prepare(first.dynamics)
    tables = 3 + (steps or 1)
    io_bytes = 8 * tables * dynamics.n_states * dynamics.n_actions + (0 if features is None else features.nbytes)
    work_bytes = method.cell_bytes(dynamics, cases.count_parameters(method, dynamics, features), steps)

    def cost(indices: Indices) -> NDArray[Any]:
        taken = batch.take(inputs, indices + offset)
        return taken["horizon"] + taken["discount"] + taken["coverage"] / 100

    return Job(SweepKernel(kernel), dynamics, size, cells, io_bytes, work_bytes, cost)


@lru_cache(maxsize=4)
def _expert(task: Task, key: int, finite_horizon: bool) -> Expert:
    return expert(task.mdp(key), finite_horizon)


@dataclass(frozen=True, eq=False)
class _Cells:
    """Builds cells on demand from their coordinates, so memory does not grow with the sweep."""

    task: Task
    method: Method
    batch: Batch
    inputs: dict[str, Batched]
    offset: int
    steps: int | None

    def __call__(self, indices: Indices) -> Any:
        taken = self.batch.take(self.inputs, indices + self.offset)
        places = list(
            zip(*(taken[name].tolist() for name in ("seed", "environment", "coverage", "horizon")), strict=True)
        )
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        data, at = [self.data(*place) for place in numbers], [numbers[place] for place in places]
        cells = jax.tree.map(lambda *leaves: np.stack(leaves)[at], *data)
        cells["counts"] = cells["counts"][np.arange(len(at)), taken["validating"].astype(int)]
        return cells | {name: taken[name] for name in ("discount", "horizon", "prior", "validating")}

    def data(self, seed: int, environment: int, coverage: float, horizon: int) -> dict[str, Any]:
        walker, policy, value, reward = _expert(self.task, self.task.key(seed, environment), horizon > 0)
        every, training, validation = demonstrations(walker, seed, environment, coverage, horizon)
        return {
            "counts": np.stack([cases.count(demos, self.method, horizon, self.steps) for demos in (every, training)]),
            "held_out": np.bincount(validation.pair, minlength=policy.size).reshape(policy.shape).astype(float),
            "features": cases.kernel_features(walker.mdp, self.method),
            "expert": policy,
            "reward": reward,
            "value": value,
        }
