"""How good the default methods' answers are, on seeds that played no part in choosing the defaults."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr

import jaxirl as ji
from benchmarks.processes import Row
from jaxirl import baseline
from jaxirl.drivers.sweeping import cells as sweep_cells
from jaxirl.drivers.sweeping.experts import Task, experts
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT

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
        yield f"{name}, median chosen discount", float(np.median(cells, axis=0)[2]), ""
    yield (
        "pooled wrong states, as a share of LP.paper's",
        np.mean(ours, axis=0)[0] / float(theirs["error_count"].mean()),
        "at most 0.5",
    )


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


def coverage_of_intervals() -> Iterator[Row]:
    mdp, truth = ji.envs.make("machine"), [-4.0, -2.5, -5.0]
    for discount in (0.5, 0.8, 0.95):
        policy = ji.solve(mdp, discount=discount, temperature=1.0)["policy"]
        for episodes in (100, 2_000):
            logs = (ji.envs.simulate(mdp, policy, episodes=episodes, length=30, seed=seed) for seed in range(100, 150))
            runs = [ji.cross_validate(mdp, log, bootstrap=200) for log in logs]
            held = np.mean([run["plausible"].sel(discount=discount) for run in runs])
            covered = np.mean(
                [(run["weights_low"] <= truth) & (run["weights_high"] >= truth) for run in runs], axis=0
            ).min()
            size = np.mean([run["plausible"].sum() for run in runs])
            yield (
                f"discount {discount}, {episodes} episodes: plausible set holds it",
                held,
                f"0.9; {size:.1f} of 20 are plausible",
            )
            yield "  the least-covered weight lies in its interval", covered, "0.9"


def _samples(env: str, strategy: str, episodes: int, error: float = 0.0) -> tuple[float, str]:
    runs = ji.explore(
        env,
        strategy,
        episodes_per_round=episodes,
        max_samples=100_000,
        stop="regret",
        expert_error=error,
        progress=False,
    )
    needed = runs["samples_to_threshold"]
    return float(
        needed.mean()
    ), f"se {float(needed.std() / np.sqrt(needed.count())):.0f}, {int(needed.isnull().sum())} missed"


def exploration() -> Iterator[Row]:
    for env in ("double-chain", "four-paths"):
        for strategy in ("aceirl", "follow-expert"):
            for episodes in (50, 1):
                for error in (0.0, 0.1):
                    yield (
                        f"{env}, {strategy}, {episodes} a round, expert errs {error:.0%}",
                        *_samples(env, strategy, episodes, error),
                    )
        yield f"{env}, aceirl-paper, 50 a round", *_samples(env, "aceirl-paper", 50)


def transfer() -> Iterator[Row]:
    """Regret after 5,000 samples, when episodes then start anywhere, or the two actions swap their effects."""
    mdp = ji.envs.make("double-chain")
    swapped = ji.Dynamics.from_dense(mdp.dynamics.to_dense()[:, ::-1])
    anywhere = np.full(mdp.dynamics.n_states, 1 / mdp.dynamics.n_states)

    def regret(world: ji.MDP, policy: xr.DataArray) -> float:
        best, worst = (sign * ji.solve(world, sign * world.reward)["value"].values[0] @ world.start for sign in (1, -1))
        return float(np.mean((best - ji.evaluate(world, policy)["value"].values[:, 0] @ world.start) / (best - worst)))

    strategies = {name: name for name in ("aceirl", "aceirl-paper", "follow-expert")}
    for strategy, chosen in (strategies | {"aceirl, state reward": ji.AceIRL(irl=ji.MaxEnt(deadline=True))}).items():
        runs = ji.explore(mdp, chosen, episodes_per_round=10, max_samples=5_000, progress=False)
        yield f"{strategy}, regret as learned", regret(mdp, runs["policy"]), ""
        yield f"{strategy}, regret from any start", regret(replace(mdp, start=anywhere), runs["policy"]), ""
        replanned = ji.solve(swapped, runs["reward"], horizon=mdp.horizon)["policy"]
        yield f"{strategy}, regret with swapped actions", regret(replace(mdp, dynamics=swapped), replanned), ""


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


MEASURES = (estimator, linear_program, coverage_of_intervals, exploration, transfer, single_precision)
