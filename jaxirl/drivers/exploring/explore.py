"""`explore`: an exploration strategy against a simulated environment and expert, over many seeds."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxirl import envs
from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch
from jaxirl.drivers.gathering import as_model, as_models
from jaxirl.errors import require, require_choice, require_count
from jaxirl.exploration.simulation import ROUNDS, Rounds
from jaxirl.exploration.strategies import Strategy, as_strategy, name_of
from jaxirl.identity import ByValue
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.inputs.rewards import BY_STEP, arranged_reward
from jaxirl.limits import require_memory
from jaxirl.model.dynamics import one_layout
from jaxirl.numerics.status import Status
from jaxirl.runtime.jobs import Indices, Job
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.running import progress_bar, run
from jaxirl.shapes import HostArray
from jaxirl.theory.bounds import require_delta

THRESHOLD = 0.4
_CARRIED = ("counts", "visits", "expert", "reward", "rounds")


def explore(
    env: Any,
    strategy: Strategy | str = "aceirl",
    *,
    episodes_per_round: int = 1,
    max_samples: int = 10_000,
    seeds: Any = 50,
    horizon: int | None = None,
    threshold: float = THRESHOLD,
    stop: str | None = None,
    epsilon: float | None = None,
    delta: float = 0.1,
    ties: str = "even",
    expert_error: float = 0.0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Explore, and after each round report the normalised `regret` and the `accuracy` bound.

    Args:
        env: an environment's name, drawn anew for each seed, or an `MDP` with a reward and a start. A list of
            MDPs becomes the `environment` dimension.
        strategy: a strategy or its name.
        max_samples: the budget. A round counts as `episodes_per_round * horizon` samples.
        seeds: how many, or a list.
        threshold: `samples_to_threshold` is when regret first falls below it: NaN for a seed that misses.
        stop: "regret" ends a seed at the threshold. Its curves are NaN from there on.
        epsilon: end a seed by the paper's rule, when `accuracy` is at most this.
        ties: the evaluated policy splits its ties "even"ly, or picks at "random" as published.
        expert_error: how often the expert names a random other action.
    """
    runtime, chosen = Runtime.of(options, progress=True), as_strategy(strategy)
    require_count("episodes_per_round", episodes_per_round)
    require_count("max_samples", max_samples)
    require_delta(delta)
    require_choice("ties", ties, ("even", "random"))
    require(stop in (None, "regret"), f"stop must be 'regret' or None, not {stop!r}; epsilon stops by the paper's rule")
    require(0 <= expert_error < 1, f"expert_error must be at least 0 and below 1, not {expert_error}")
    require(threshold > 0 and (epsilon is None or epsilon > 0), "threshold and epsilon must be positive")
    labels, batch, listed = _seeds(seeds), Batch(), isinstance(env, list | tuple)
    if listed:
        batch.add_axis("environment", len(env))
    batch.add_axis("seed", len(labels), labels)
    given = [_environment(each, int(labels[0]), horizon) for each in (as_models(env) if listed else [env])]
    first, *_ = given = in_one_order(given)
    require(len({mdp.horizon for mdp in given}) == 1, "the environments differ in horizon; give one for all")
    require(len({mdp.dynamics.n_steps for mdp in given}) == 1, "the environments' dynamics cover different steps")
    layout = max((mdp.dynamics.regular for mdp in given), key=lambda each: each.table.shape[-2])
    steps = first.horizon or 0
    per_round = episodes_per_round * steps
    rounds = max_samples // per_round
    require(rounds, f"max_samples is {max_samples:,}, less than the {per_round:,} samples of one round")
    count_bytes = 8 * steps * int(np.prod(layout.table.shape[-3:]))
    runs = batch.size
    require_memory(f"exploring {runs:,} seeds for {rounds:,} rounds", runs * (4 * count_bytes + 64 * rounds))
    mdps = [_environment(env, seed, horizon) for seed in labels.tolist()] if isinstance(env, str) else given
    dynamics = one_layout([mdp.dynamics.regular for mdp in mdps])
    owner = np.arange(runs) // (runs // len(mdps))

    table = (steps, layout.n_actions, layout.n_states)
    state: dict[str, HostArray] = {name: np.zeros((runs, *table)) for name in ("visits", "expert", "reward", "policy")}
    state |= {"counts": np.zeros((runs, steps, *dynamics[0].table.shape[-3:]))}
    state |= {"rounds": np.zeros(runs, np.int32), "stopped": np.zeros(runs, bool)}
    curves = np.full((runs, -(-rounds // ROUNDS) * ROUNDS, 3), np.nan)
    settings = {
        "episodes": np.int32(episodes_per_round),
        "rounds": np.int32(rounds),
        "delta": np.float64(delta),
        "threshold": np.float64(threshold if stop else -1),
        "epsilon": np.float64(epsilon or -1),
        "random_ties": np.bool_(ties == "random"),
        "expert_error": np.float64(expert_error),
    }

    kernel, shared = Rounds(ByValue(chosen)), [(each, settings) for each in dynamics]

    def job(active: Indices) -> Job:
        def cells(indices: Indices) -> Any:
            at = active[indices]
            truths = [_truth(mdps[number], table) for number in owner[at]]
            stacked = {name: np.stack([truth[name] for truth in truths]) for name in truths[0]}
            seed = labels[at % len(labels)].astype(np.uint32)
            return stacked | {name: state[name][at] for name in _CARRIED} | {"seed": seed}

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

    samples = per_round * np.arange(1, rounds + 1)
    regret, accuracy, gap = np.moveaxis(curves[:, :rounds], -1, 0)
    reached = (regret < threshold).any(1)
    succeeded = state["stopped"] if epsilon else reached
    codes = np.where(
        np.isfinite(state["reward"]).all((1, 2, 3)),
        np.where(succeeded, Status.CONVERGED, Status.MISSED),
        Status.NOT_FINITE,
    )
    outputs = {
        "regret/samples": regret,
        "accuracy/samples": accuracy,
        "samples_to_threshold": np.where(reached, samples[(regret < threshold).argmax(1)], np.nan),
        "samples_used": state["rounds"].astype(np.int64) * per_round,
        "ace_gap": np.nan_to_num(gap).max(1),
        "status": codes,
    } | {f"{name}/step/action/state": state[name] for name in ("policy", "visits", "reward")[: 3 if chosen.irl else 2]}
    record = {
        "env": env if isinstance(env, str) else "custom",
        "strategy": name_of(chosen),
        "horizon": steps,
        "max_samples": int(max_samples),
    }
    record |= {
        "episodes_per_round": int(episodes_per_round),
        "threshold": threshold,
        "stop": stop,
        "epsilon": epsilon,
        "delta": delta,
        "ties": ties,
        "expert_error": expert_error,
    }
    return batches.dataset(
        "explore", batch.variables(outputs), batch.coords | {"samples": samples}, first, record, runtime
    )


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


def _environment(env: Any, seed: int, horizon: int | None) -> MDP:
    if isinstance(env, str):
        require_choice("environment", env, (*envs.EXPLORATION, *envs.TASKS))
        mdp = envs.make(env, seed, **({"horizon": horizon} if horizon and env in envs.EXPLORATION else {}))
    else:
        mdp = as_model(env)
    mdp = mdp if horizon is None else replace(mdp, horizon=horizon)
    require(mdp.horizon is not None, "exploring needs a horizon: the environment has none, so give one")
    require_count("horizon", mdp.horizon)
    require(
        mdp.reward is not None and mdp.start is not None,
        "exploring needs an MDP with a true reward and a start distribution",
    )
    covered = min(mdp.dynamics.n_steps or np.inf, len(mdp.reward) if mdp.reward.ndim == 3 else np.inf)
    require(covered >= (mdp.horizon or 0), f"the environment covers {covered} steps, not {mdp.horizon}")
    require(
        np.isfinite(mdp.reward).all(), "exploring needs the same actions at every step, so no -inf in a reward by step"
    )
    mdp.require_earned_reward()
    return mdp if mdp.final_value is None else _with_final_values(mdp, mdp.horizon or 0)


def _with_final_values(mdp: MDP, horizon: int) -> MDP:
    """Each is earned on the step that leads to it."""
    arrival = np.tile(mdp.final_value * mdp.dynamics.terminal, (horizon, 1))
    arrival[-1] = mdp.final_value
    earned = arranged_reward(mdp.matcher(), xr.DataArray(arrival, dims=("step", "next_state"))).values[:horizon]
    own = mdp.reward[:horizon] if mdp.reward.ndim == 3 else mdp.reward.reshape(len(mdp.reward), -1)
    return replace(mdp, reward=own + earned, reward_order=BY_STEP, final_value=None)


def _truth(mdp: MDP, table: tuple[int, int, int]) -> dict[str, Any]:
    reward = mdp.reward[: table[0]].swapaxes(1, 2) if mdp.reward.ndim == 3 else mdp.reward.T
    return {
        "true_reward": np.broadcast_to(reward, table),
        "start": mdp.start,
    }
