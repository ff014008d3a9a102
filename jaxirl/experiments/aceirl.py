"""The AceIRL paper: many exploration runs side by side, and Table A.1."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxirl.drivers.exploring.explore import explore
from jaxirl.experiments import published
from jaxirl.runtime.folder import RunFolder

# The paper's episodes a round and budget. Other environments get the last.
PRESETS = {
    "four-paths": (50, 100_000),
    "four-paths-described": (50, 100_000),
    "double-chain": (50, 100_000),
    "chain": (1, 10_000),
    "random-mdp": (1, 3_000),
    "obstacle-grid": (1, 3_000),
}
# On the small environments every seed has long passed the threshold by here, and the rest would double the time.
_SHORTER = {"chain": 2_000, "random-mdp": 1_000, "obstacle-grid": 1_000}
REWARD_FREE = ("reward-free-ucrl", "ace-rf")
_RUN = ("env", "strategy", "episodes_per_round")


class Run(NamedTuple):
    env: str
    strategy: str
    episodes_per_round: int
    max_samples: int
    ties: str = "even"


def paper_runs(quick: bool = False) -> list[Run]:
    """Table A.1 and Figure E.3, with our own strategies and the faithful TRAVEL beside them."""
    runs = []
    for (env, episodes), cells in published.TABLE_A1.items():
        budget = _SHORTER.get(env, PRESETS[env][1]) // (4 if quick else 1)
        if not quick or episodes <= 50:
            theirs = [name for name, cell in zip(published.TABLE_STRATEGIES, cells, strict=True) if cell]
            runs += [Run(env, name, episodes, budget, "random") for name in (*theirs, "travel")]
            runs += [Run(env, name, episodes, budget) for name in ("aceirl", "follow-expert")]
    sizes = (1_000,) if quick else (1_000, 3_000, 5_000)
    return runs + [Run("double-chain", name, episodes, 1_000_000) for episodes in sizes for name in REWARD_FREE]


def compare(
    runs: Sequence[Run],
    folder: RunFolder | None,
    models: dict[str, Any] | None = None,
    *,
    learned: bool = False,
    curve_seeds: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """Explore each run, along a `run` dimension. With `learned`, keep the rewards and policies too.

    Only the first `curve_seeds` go on past the threshold, and only they are marked `in_curves`.
    """

    def one(run: Run) -> xr.Dataset:
        env = (models or {}).get(run.env, run.env)
        budget: dict[str, Any] = {"max_samples": run.max_samples, "ties": run.ties}
        play = partial(explore, env, run.strategy, episodes_per_round=run.episodes_per_round, **budget, **options)
        if curve_seeds is None or curve_seeds >= options["seeds"]:
            result = play()
        else:
            parts = [play(seeds=curve_seeds), play(seeds=range(curve_seeds, options["seeds"]), stop="regret")]
            parts = [part.drop_dims(["step", "state", "action"]) for part in parts]
            result = xr.concat(parts, "seed")
            return result.assign_coords(in_curves=result["seed"] < curve_seeds)
        if not learned:
            return result.drop_dims(["step", "state", "action"])
        return result.assign_coords(step=np.arange(result.sizes["step"]))

    results = [folder.part(at, partial(one, run)) if folder else one(run) for at, run in enumerate(runs)]
    merged = xr.concat(results, "run", data_vars="all", coords="minimal", compat="override", join="outer")
    coords = {
        name: ("run", np.array(values)) for name, values in zip(Run._fields, zip(*runs, strict=True), strict=True)
    }
    shared = {
        name: value
        for name, value in json.loads(merged.attrs["settings"]).items()
        if name not in (*Run._fields, "horizon")
    }
    return merged.assign_coords(coords).assign_attrs(settings=json.dumps(shared))


def as_grid(runs: xr.Dataset) -> xr.Dataset:
    """Every environment with every strategy, in that order, as two dimensions."""
    count = len(set(runs["strategy"].values))
    grid = runs.coarsen(run=count).construct(run=("env_", "strategy_"))
    names = {"env_": grid["env"].values[:, 0], "strategy_": grid["strategy"].values[0]}
    return grid.drop_vars(["env", "strategy"]).assign_coords(names).rename(env_="env", strategy_="strategy")


def as_runs(result: xr.Dataset) -> xr.Dataset:
    """Any result of exploring, along a `run` dimension."""
    if "run" in result.dims:
        return result
    if "env" in result.dims:
        return result.stack(run=("env", "strategy"), create_index=False).transpose("run", ...)
    settings = json.loads(result.attrs["settings"])
    return result.expand_dims("run").assign_coords({name: ("run", [settings[name]]) for name in _RUN})


def for_curves(result: xr.Dataset) -> xr.Dataset:
    runs = as_runs(result)
    return runs.isel(seed=runs["in_curves"].values) if "in_curves" in runs.coords else runs


def summary(result: xr.Dataset) -> pd.DataFrame:
    """Samples to the threshold: the mean and standard error over the seeds that reached it, and the misses.

    Then the means of the seeds' last rounds.
    """
    runs = as_runs(result)
    needed = pd.DataFrame(runs["samples_to_threshold"].values)
    table = pd.DataFrame({name: runs[name].values for name in _RUN})
    last = runs.isel(samples=runs["regret"].notnull().cumsum("samples").argmax("samples"))
    final = {name: last[name].mean("seed").values for name in ("value_gap", "value_bound") if name in runs}
    for change in runs["change"].values if "change" in runs.dims else ():
        final[f"regret, {change}"] = last["transfer_regret"].sel(change=change).mean("seed").values
    if json.loads(runs.attrs["settings"]).get("epsilon"):
        final |= {
            "stopped": runs["converged"].sum("seed").values,
            "samples_used": runs["samples_used"].mean("seed").values,
        }
    return table.assign(
        samples=needed.mean(axis=1),
        samples_se=needed.sem(axis=1),
        misses=needed.isna().sum(axis=1),
        seeds=runs.sizes["seed"],
        **final,
    )


def table_a1(runs: xr.Dataset) -> pd.DataFrame:
    """The summary beside the published table, which counts a seed that misses at its first round."""
    first_round = runs["regret"].notnull().idxmax("samples")
    counted = pd.DataFrame(runs["samples_to_threshold"].fillna(first_round).values)
    table = summary(runs.drop_vars(["value_gap", "value_bound"], errors="ignore")).assign(
        as_counted=counted.mean(axis=1), as_counted_se=counted.sem(axis=1)
    )
    cells = [
        (*key, strategy, *cell)
        for key, row in published.TABLE_A1.items()
        for strategy, cell in zip(published.TABLE_STRATEGIES, row, strict=True)
        if cell
    ]
    table = table.merge(
        pd.DataFrame(cells, columns=["env", "episodes_per_round", "strategy", "published", "published_se"]), how="left"
    )
    distance = table["as_counted"] - table["published"]
    return table.assign(z=(distance / np.hypot(table["as_counted_se"], table["published_se"])).mask(distance == 0, 0.0))


def curves(result: xr.Dataset) -> pd.DataFrame:
    """Mean regret, gap and bounds over the seeds that are still running."""
    names = [name for name in ("regret", "accuracy", "value_gap", "value_bound") if name in result]
    table = for_curves(result)[names].to_dataframe().dropna(subset="regret").reset_index()
    return table.groupby([*_RUN, "samples"], sort=False)[names].mean().reset_index()
