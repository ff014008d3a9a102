"""How good the default methods' answers are, on seeds that played no part in choosing the defaults."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import jaxirl as ji
from benchmarks.processes import Row
from jaxirl import baseline
from jaxirl.drivers.fitting.cases import DISCOUNTS
from jaxirl.drivers.sweeping import cells as sweep_cells
from jaxirl.drivers.sweeping.experts import Task, experts
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT
from jaxirl.irl.maxent import AUTO_PRIORS

SEED = 1


def estimator() -> Iterator[Row]:
    """`cross_validate` with its defaults, against the paper's LP at the discount best for each task and coverage."""
    coverages, environments = [0.1, 0.3, 0.5], 5
    grid = ji.sweep(
        list(ji.envs.TASKS), seed=SEED, environments=environments, coverage=coverages, validate=False, progress=False
    )
    theirs = grid[["error_count", "value_loss"]].mean("environment").min("discount").mean("coverage")
    ours = []
    for name in ji.envs.TASKS:
        task, cells = Task(name), []
        for environment in range(environments):
            mdp = task.mdp(task.key(SEED, environment))
            walker, expert, *_ = experts([mdp])[0]
            for coverage in coverages:
                demos = sweep_cells.demonstrations(walker, SEED, environment, coverage)[0]
                best = ji.cross_validate(mdp.dynamics, demos, features=mdp.features)
                policy = baseline.greedy(best["policy"].values, 1e-10)
                loss = baseline.value_loss(mdp.dynamics.to_sparse(), policy, mdp.reward, TRUE_DISCOUNT)
                cells.append((baseline.wrong_states(policy, expert.T), loss, float(best["best_discount"])))
        ours.append(np.mean(cells, axis=0))
        for at, variable in enumerate(("error_count", "value_loss")):
            yield f"{name}, {variable}", ours[-1][at], f"LP.paper: {float(theirs[variable].sel(task=name)):.1f}"
        yield f"{name}, share", ours[-1][0] / float(theirs["error_count"].sel(task=name)), "at most 0.45"
        yield f"{name}, median chosen discount", float(np.median(cells, axis=0)[2]), ""
    yield (
        "pooled wrong states, as a share of LP.paper's",
        np.mean(ours, axis=0)[0] / float(theirs["error_count"].mean()),
        "at most 0.35",
    )


def elsewhere() -> Iterator[Row]:
    """The defaults on families that played no part in choosing them, against the highest held-out score."""

    def garnet(seed: int, reward: str) -> ji.MDP:
        mdp, rng = ji.envs.make("garnet", seed), np.random.default_rng(seed)
        features = rng.standard_normal((100, 4, 20)) if reward == "20 features" else None
        return replace(
            mdp, reward=rng.random(100) if features is None else features @ rng.standard_normal(20), features=features
        )

    def chain(seed: int) -> ji.MDP:
        mdp = ji.envs.make("double-chain", length=100)
        return replace(mdp, reward=np.random.default_rng(seed).random(100) ** 8, horizon=None)

    families = {f"Garnet, {reward}": partial(garnet, reward=reward) for reward in ("state rewards", "20 features")}
    plain = {"discount": DISCOUNTS, "prior": AUTO_PRIORS}
    for name, make in (families | {"chain": chain}).items():
        errors = []
        for environment, coverage in product(range(4), (0.1, 0.3, 0.5)):
            walker, expert, *_ = experts([mdp := make(environment)])[0]
            demos = sweep_cells.demonstrations(walker, SEED, environment, coverage)[0]
            if demos.n_episodes < 2:  # one long walk, which cannot be split
                continue
            fits = [ji.cross_validate(mdp, demos, intervals=False, **options) for options in ({}, plain)]
            errors.append(
                [baseline.wrong_states(baseline.greedy(fit["policy"].values, 1e-10), expert.T) for fit in fits]
            )
        ours, theirs = np.mean(errors, 0)
        yield f"{name}, wrong states", ours, f"highest score: {theirs:.1f}"


def linear_program() -> Iterator[Row]:
    coverages = [0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
    grid = ji.sweep(
        list(ji.envs.TASKS),
        ["lp", "lp-paper"],
        seed=SEED,
        environments=5,
        coverage=coverages,
        validate=False,
        progress=False,
    )
    loss = grid["value_loss"].mean("environment")
    theirs = float(loss.sel(algorithm="lp-paper").min("discount").mean())
    yield (
        "LP() value loss at its worst discount",
        float(loss.sel(algorithm="lp").max("discount").mean()),
        f"LP.paper at its best: {theirs:.1f}",
    )
    yield "LP() value loss at discount 0.9", float(loss.sel(algorithm="lp", discount=0.9).mean()), ""


def single_precision() -> Iterator[Row]:
    mdp, discounts = ji.envs.make("gridworld-hard"), [0.9, 0.99]
    for name, options in (("optimal", {}), ("soft", {"temperature": 1.0})):
        single, double = (
            ji.solve(mdp, discount=discounts, precision=p, **options)["value"] for p in ("float32", "float64")
        )
        for discount, error in zip(
            discounts, (abs(single - double).max("state") / double.max("state")).values, strict=True
        ):
            yield f"float32 {name} values at {discount}, relative error", error, ""
    for method in ("lp-paper", "maxent"):
        single, double = (
            ji.sweep(method=method, environments=2, coverage=[0.2, 0.8], precision=p, progress=False)
            for p in ("float32", "float64")
        )
        error = abs(single["objective"] / double["objective"] - 1).where(single["converged"])
        yield (
            f"float32 {method} objective, relative error",
            float(error.max()),
            f"{float(single['converged'].mean()):.0%} converge",
        )


MEASURES = (estimator, elsewhere, linear_program, single_precision)
