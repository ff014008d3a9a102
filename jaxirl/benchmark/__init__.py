"""jaxirl against its NumPy baseline, on this machine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxirl import envs
from jaxirl.benchmark import jobs
from jaxirl.benchmark.jobs import Options
from jaxirl.benchmark.measure import Case, Suite
from jaxirl.drivers.fitting.cases import DISCOUNTS
from jaxirl.drivers.sweeping.sweep import COVERAGES
from jaxirl.inputs.mdp import MDP
from jaxirl.model.dynamics import Dynamics


def environments(task: str, count: int = 10, **options: Any) -> list[MDP]:
    return [envs.make(task, seed, **options) for seed in range(count)]


def dense(n_states: int, n_actions: int) -> MDP:
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(n_states), (n_states, n_actions))
    return MDP(Dynamics.from_dense(transitions), rng.random((n_states, n_actions)), np.full(n_states, 1 / n_states))


def _with_new_rewards(mdp: MDP, count: int) -> list[MDP]:
    """And new starts, so that no two cells of any job are the same."""
    rng, flat = np.random.default_rng(0), np.ones(len(mdp.start))
    return [mdp] + [
        replace(mdp, reward=rng.permutation(mdp.reward), start=rng.dirichlet(flat)) for _ in range(count - 1)
    ]


FAMILIES: dict[str, Callable[[], MDP]] = {
    "grid 16": partial(envs.make, "gridworld-simple", size=4),
    "grid 100": partial(envs.make, "gridworld-simple"),
    "grid 2,304": partial(envs.make, "gridworld-hard", size=48),
    "Garnet 200": partial(envs.make, "garnet", states=200),
    "Garnet 2,000": partial(envs.make, "garnet", states=2_000),
    "chain 300": partial(envs.make, "double-chain", length=300),
    "100 x 64 actions": partial(envs.make, "garnet", states=100, actions=64, successors=5),
    "dense 100": partial(dense, 100, 4),
    "dense 1,000": partial(dense, 1_000, 4),
}


def _headline(job: Callable[..., Case], options: Options) -> Case:
    case = job(environments("gridworld-hard"), DISCOUNTS, options)
    return replace(case, rivals=[replace(rival, target=10) for rival in case.rivals])


def quick(options: Options) -> Suite:
    return {
        "planning, 225 states, 10 x 20": partial(_headline, jobs.planning, options),
        "soft planning, 225 states, 10 x 20": partial(_headline, jobs.soft_planning, options),
        "LP.paper, 100 states, 60 LPs": partial(jobs.lp_sweep, "gridworld-simple", 1, [0.1, 0.5, 0.9], options),
        "MaxEnt, gridworld-simple": lambda: jobs.maxent(environments("gridworld-simple", 1), DISCOUNTS, options),
        "AceIRL.paper, double-chain, 10 seeds": partial(jobs.exploration, "double-chain", 10, 50, 4, options),
    }


def paper(options: Options) -> Suite:
    suite = dict(list(quick(options).items())[:2])
    for states, task in ((100, "gridworld-simple"), (225, "gridworld-hard")):
        suite[f"LP.paper, {states} states, whole sweep"] = partial(jobs.lp_sweep, task, 4, COVERAGES, options)
        for coverage in COVERAGES:
            suite[f"LP.paper, {states} states, coverage {coverage}"] = partial(
                jobs.lp_sweep, task, 4, [coverage], options, 2
            )
    for task in envs.TASKS:
        suite[f"MaxEnt.paper, {task}"] = partial(jobs.paper_maxent_sweep, task, [4, 8, 16, 20], options)
    for task in envs.TASKS:
        suite[f"MaxEnt, {task}"] = partial(lambda task: jobs.maxent(environments(task, 1), DISCOUNTS, options), task)
    suite["cross_validate, objectworld-linear"] = lambda: jobs.cross_validation(
        envs.make("objectworld-linear"), options
    )
    for env in ("double-chain", "four-paths"):
        suite[f"AceIRL.paper, {env}, 50 seeds"] = partial(jobs.exploration, env, 50, 50, 5, options)
    for name, own_vmap in (("fuse", False), ("the same kernels under jax.vmap", True)):
        suite[f"{name}, 100 states, 10 x 20"] = partial(jobs.fused, own_vmap, options)
    return suite


def wide(options: Options, families: dict[str, Callable[[], MDP]] = FAMILIES) -> Suite:
    """Every driver on every family, for one problem and for 4 rewards x 20 discounts; then the kernels."""
    drivers = {"solve": jobs.planning, "soft": jobs.soft_planning, "horizon": jobs.finite_planning}
    drivers |= {"evaluate": jobs.evaluation, "occupancy": jobs.visits, "MaxEnt": jobs.maxent}

    def driver(job: Any, family: str, batch: bool) -> Case:
        discounts = (DISCOUNTS[1::3] if job is jobs.maxent else DISCOUNTS) if batch else [0.9]
        return job(_with_new_rewards(replace(families[family](), horizon=None), 4 if batch else 1), discounts, options)

    suite: Suite = {
        f"{name} | {family} | {'batch' if batch else 'one'}": partial(driver, job, family, batch)
        for name, job in drivers.items()
        for family in families
        for batch in (False, True)
    }
    for name in ("optimal_values", "soft_values", "evaluate", "occupancy", "error_bound"):
        for family in families:
            suite[f"kernels.{name} | {family} | one"] = partial(
                lambda n, f: jobs.kernel(n, families[f](), options), name, family
            )
    return suite | {
        f"kernels.solve_ace | {env} | one": partial(jobs.ace, env, options) for env in ("double-chain", "four-paths")
    }


SUITES: dict[str, Callable[[Options], Suite]] = {"quick": quick, "paper": paper, "wide": wide}
