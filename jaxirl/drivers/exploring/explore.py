"""`explore`: an exploration strategy against a simulated environment and expert, over many seeds."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

import jax
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.exploring import worlds
from jaxirl.drivers.exploring.reporting import CONFIDENT, named_weights, require_stop
from jaxirl.drivers.gathering import as_models
from jaxirl.errors import require, require_choice, require_count
from jaxirl.exploration.confidence import Record
from jaxirl.exploration.simulation import CURVES, ROUNDS, Rounds
from jaxirl.exploration.strategies import Strategy, as_strategy, has_weights, name_of
from jaxirl.identity import ByValue
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import one_layout
from jaxirl.numerics.status import Status
from jaxirl.runtime.jobs import Indices, Job
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.running import progress_bar, run
from jaxirl.shapes import ByFeature, Floats, HostArray
from jaxirl.theory.bounds import require_delta

THRESHOLD = 0.4
CONFIDENT_BUDGET = (100, 2_000_000)  # episodes a round, and samples


def explore(
    env: Any,
    strategy: Strategy | str = "aceirl",
    *,
    episodes_per_round: int | None = None,
    max_samples: int | None = None,
    seeds: Any = 50,
    horizon: int | None = None,
    features: ByFeature = None,
    transfer_to: Any = None,
    threshold: float = THRESHOLD,
    stop: str | None = None,
    epsilon: float | None = None,
    delta: float = 0.1,
    ties: str = "even",
    expert_error: float = 0.0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Explore, and after each round report the normalised `regret`, the `value_gap` and two bounds on that.

    Args:
        env: an environment's name, drawn anew for each seed; a function from the seed to an `MDP`; or an `MDP` with a
            reward and a start. A list of MDPs becomes the `environment` dimension.
        strategy: a strategy or its name.
        episodes_per_round, max_samples: by default 1 and 10,000, or for the confident stop 100 and 2,000,000. A round
            counts as `episodes_per_round * horizon` samples.
        seeds: how many, or a list.
        features: for the default strategy's reward. By default the MDP's own, or else a weight for each state.
        transfer_to: changes in which the reward is planned again for `transfer_regret`: "swapped" actions, "any-start",
            other dynamics, or a function from the MDP to another; or a list or a dict of those.
        threshold: `samples_to_threshold` is when regret first falls below it: NaN for a seed that misses.
        stop: "regret" ends a seed at the threshold, and "confident" once `value_bound` is at most `epsilon`. Its curves
            are NaN from there on.
        epsilon: without the confident stop, end a seed by the paper's rule, when `accuracy` is at most this.
        delta: the chance that a bound may fail.
        ties: the evaluated policy splits its ties "even"ly, or picks at "random" as published.
        expert_error: how often the expert names a random other action.
    """
    runtime, chosen, confident = Runtime.of(options, progress=True), as_strategy(strategy), stop == CONFIDENT
    usual = CONFIDENT_BUDGET if confident else (1, 10_000)
    episodes = usual[0] if episodes_per_round is None else episodes_per_round
    budget = usual[1] if max_samples is None else max_samples
    require_count("episodes_per_round", episodes)
    require_count("max_samples", budget)
    require_delta(delta)
    require_choice("ties", ties, ("even", "random"))
    require_stop(chosen, stop, epsilon, ("regret", CONFIDENT))
    require(epsilon or not confident, "the confident stop needs epsilon, in units of the largest reward of a step")
    most_error = 0.5 if confident else 1
    require(
        0 <= expert_error < most_error, f"expert_error must be at least 0 and below {most_error}, not {expert_error}"
    )
    require(threshold > 0, "threshold must be positive")
    changes = worlds.named_changes(transfer_to)
    require(chosen.irl or not changes, f"{chosen.name} learns no reward, so it has nothing to transfer")
    labels, batch, listed = _seeds(seeds), Batch(), isinstance(env, list | tuple)
    if listed:
        batch.add_axis("environment", len(env))
    batch.add_axis("seed", len(labels), labels)

    given = as_models(env) if listed else [env]
    mdps = [worlds.environment(each, int(labels[0]), horizon, features) for each in given]
    steps = mdps[0].horizon or 0
    rounds = budget // (per_round := episodes * steps)
    require(rounds, f"max_samples is {budget:,}, less than the {per_round:,} samples of one round")
    count_bytes = 8 * steps * max(int(np.prod(mdp.dynamics.regular.table.shape[-3:])) for mdp in mdps)
    needed = batch.size * (4 * count_bytes + 16 * rounds * (len(CURVES) + len(changes)))
    require_memory(f"exploring {batch.size:,} seeds for {rounds:,} rounds", needed)
    if isinstance(env, str) or callable(env):
        mdps += [worlds.environment(env, seed, horizon, features) for seed in labels[1:].tolist()]
    first, *_ = mdps = in_one_order(mdps, with_features=True)
    require(len({mdp.horizon for mdp in mdps}) == 1, "the environments differ in horizon; give one for all")
    require(len({mdp.dynamics.n_steps for mdp in mdps}) == 1, "the environments' dynamics cover different steps")
    settings = {
        "episodes": np.int32(episodes),
        "rounds": np.int32(rounds),
        "delta": np.float64(delta),
        "threshold": np.float64(threshold if stop == "regret" else -1),
        "epsilon": np.float64(epsilon or -1),
        "confident": np.bool_(confident),
        "random_ties": np.bool_(ties == "random"),
        "expert_error": np.float64(expert_error),
    }
    versions = [[mdp, *(worlds.changed(mdp, change) for change in changes.values())] for mdp in mdps]
    state, curves = _played(chosen, versions, np.resize(labels, batch.size), settings, runtime)

    samples = per_round * np.arange(1, rounds + 1)
    outputs = {f"{name}/samples": curves[..., at] for at, name in enumerate(CURVES)}
    below = outputs["regret/samples"] < threshold
    codes = np.where(state["stopped"] if epsilon else below.any(1), Status.CONVERGED, Status.MISSED)
    outputs |= {
        "samples_to_threshold": np.where(below.any(1), samples[below.argmax(1)], np.nan),
        "samples_used": state["rounds"].astype(np.int64) * per_round,
        "ace_gap": np.nan_to_num(outputs.pop("ace_gap/samples")).max(1),
        "status": np.where(np.isfinite(state["reward"]).all((1, 2, 3)), codes, Status.NOT_FINITE),
    }
    tables = ["policy", "visits"] + ["reward"] * bool(chosen.irl) + ["correction"] * bool(state["correction"].any())
    outputs |= {f"{name}/step/action/state": state[name] for name in tables}
    coords = batch.coords | {"samples": samples}
    if "weights" in state:
        outputs |= named_weights(state["weights"], first.features is not None)
        coords |= {} if first.features is None else {"feature": first.feature_names}
    if changes:
        outputs["transfer_regret/samples/change"], coords["change"] = curves[..., len(CURVES) :], np.array([*changes])
    record = {"env": env if isinstance(env, str) else "custom", "strategy": name_of(chosen), "horizon": steps}
    record |= {"max_samples": int(budget), "episodes_per_round": int(episodes), "threshold": threshold, "stop": stop}
    record |= {"epsilon": epsilon, "delta": delta, "ties": ties, "expert_error": expert_error}
    if features is not None and worlds.environment(given[0], 0, horizon, None).features is not None:
        record["features"] = "replaced"  # so `transfer` leaves a model's own aside too
    return batches.dataset("explore", batch.variables(outputs), coords, first, record, runtime)


def _played(
    strategy: Strategy, versions: list[list[MDP]], seeds: Indices, settings: dict[str, Any], runtime: Runtime
) -> tuple[dict[str, HostArray], Floats]:
    """Each run's last state and its curves. Each environment, with its changed versions, has an equal share of runs."""
    first, runs, rounds = versions[0][0], len(seeds), int(settings["rounds"])
    laid = [one_layout([mdp.dynamics.regular for mdp in each]) for each in zip(*versions, strict=True)]
    shared = [(each, settings) for each in zip(*laid, strict=True)]
    truths = [[worlds.truth(mdp) for mdp in each] for each in versions]
    owner, table = np.arange(runs) // (runs // len(versions)), truths[0][0]["reward"].shape
    blank = {name: np.zeros(table) for name in ("visits", "expert", "reward", "correction", "policy")}
    blank |= {"counts": np.zeros((table[0], *laid[0][0].table.shape[-3:])), "rounds": np.zeros((), np.int32)}
    blank |= Record.blank(table[0], table[2])._asdict() | {"stopped": np.zeros((), bool)}
    if has_weights(strategy):
        blank["weights"] = np.zeros((2, table[2]) if first.features is None else first.features.shape[-1])
    state = {name: np.repeat(np.asarray(x)[None], runs, 0) for name, x in blank.items()}
    curves = np.full((runs, -(-rounds // ROUNDS) * ROUNDS, len(CURVES) + len(laid) - 1), np.nan)
    kernel, count_bytes = Rounds(ByValue(strategy)), blank["counts"].nbytes

    def job(active: Indices) -> Job:
        def cells(indices: Indices) -> Any:
            at = active[indices]
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(truths[number] for number in owner[at]))
            return {
                "truths": stacked,
                "state": {name: x[at] for name, x in state.items()},
                "seed": seeds[at].astype(np.uint32),
            }

        job = Job(kernel, shared, len(active), cells, 4 * count_bytes, 12 * count_bytes, like_size=runs)
        return replace(job, first_chunk=1 + 2**20 // count_bytes // 4, environment=owner[active].take)

    with ExitStack() as stack:
        advance = progress_bar(runtime, runs * rounds, runs * rounds, stack, "round")
        for played in range(0, rounds, ROUNDS):
            if len(active := np.flatnonzero(~state["stopped"])):
                (outputs,) = run([job(active)], replace(runtime, progress=False))
                curves[active, played : played + ROUNDS] = outputs.pop("curves")
                for name, values in outputs.items():
                    state[name][active] = values
            advance(runs * min(ROUNDS, rounds - played))
    return state, curves[:, :rounds]


def _seeds(seeds: Any) -> NDArray[np.int64]:
    if np.ndim(seeds) == 0:
        require_count("seeds", seeds)
        require(seeds <= 10**6, f"at most 1,000,000 seeds, not {seeds:,}")
        return np.arange(seeds)
    labels = np.asarray(seeds)
    require(
        labels.size and labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < 2**32,
        "seeds must be whole numbers from 0 to 2^32 - 1",
    )
    return labels.astype(np.int64).ravel()
