"""`sweep`: IRL over tasks, methods, environments, amounts of data and discounts or horizons."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import psutil
import xarray as xr

from jaxirl import envs
from jaxirl.drivers import batches
from jaxirl.drivers.batches import Batch, Batched
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.gathering import as_models
from jaxirl.drivers.recording import Run, recorded
from jaxirl.drivers.sweeping import results as sweep_results
from jaxirl.drivers.sweeping.cells import Wanted, demonstrations, sweep_jobs
from jaxirl.drivers.sweeping.experts import Task, experts
from jaxirl.drivers.sweeping.measures import as_metrics
from jaxirl.errors import require, require_choice, require_count
from jaxirl.identity import ByValue, description, fingerprint
from jaxirl.inputs.demonstrations import Demonstrations
from jaxirl.inputs.mdp import MDP, in_one_order
from jaxirl.inputs.tables import as_list
from jaxirl.irl.method import Method
from jaxirl.limits import require_memory
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, LOOKAHEAD
from jaxirl.runtime.estimates import estimate
from jaxirl.runtime.jobs import Job, joined
from jaxirl.runtime.options import Options, Runtime
from jaxirl.runtime.running import Store, run
from jaxirl.shapes import Numbers

COVERAGES = tuple(step / 10 for step in range(1, 11))
WALK_COVERAGES = (*COVERAGES[1:], 1.2, 1.4, 1.6, 1.8, 2.0)
MAX_COVERAGE = 10_000
_RESULT_BYTES = 300  # for each cell, while the result is assembled and written


@dataclass(frozen=True)
class _Part:
    """One method on one task."""

    batch: Batch
    jobs: list[Job]


def sweep(
    task: Any = "gridworld-simple",
    method: Any = "lp-paper",
    *,
    environments: int | None = None,
    seed: Any = 0,
    coverage: Numbers = None,
    discount: Numbers = None,
    horizon: Numbers = None,
    prior: Any = cases.OWN,
    size: int | None = None,
    validate: bool = True,
    metrics: Any = None,
    keep: Any = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Fit an expert's demonstrations in every cell of a grid, and count the wrong states.

    Args:
        task: a task's name or an `MDP` with a reward; a list of names; or a dict from names to an MDP
            or to a list of MDPs, which are that task's environments.
        method: a method or its name; a list; or a dict from names to methods. Its dimension is called
            `algorithm`, because `.sel(method=...)` means something else in xarray.
        environments: how many; 10, or as many as the MDPs given. One MDP gets fresh demonstrations in each.
        seed: draws the environments and the demonstrations.
        coverage: demonstrated states as a share of all states. It, `discount` and `horizon` default
            to the paper's grids. A method that takes either sweeps horizons only if no discounts are given.
        size: the side of a built-in task's grid.
        validate: also run the paper's cross-validation, which doubles the fits.
        metrics: more variables: "evd", "epic", "starc", or functions from an `Outcome` to a number; or a dict.
        keep: "reward", "policy" or both, to keep each cell's as `[S, A]`.
        out: a folder for `results.nc` and the CSV tables. The same call resumes an interrupted run.
        dry_run: time a few cells, and return only `cells`, `fits`, `memory` in bytes and `seconds`.
    """
    runtime = Runtime.of(options, progress=True)
    tasks, methods = _tasks(task, size), _methods(method)
    environments = max(len(task.mdps) or 10 for task in tasks) if environments is None else environments
    require_count("environments", environments)
    require(
        environments <= batches.MAX_CELLS // 1000,
        f"at most {batches.MAX_CELLS // 1000:,} environments, not {environments:,}",
    )
    require(
        prior is None or cases.is_own(prior) or any(m.takes_prior for m in methods.values()),
        f"{' and '.join(methods)} cannot take a prior",
    )
    wanted = Wanted(as_metrics(metrics), tuple(as_list(keep)))
    for name in wanted.tables:
        require_choice("table to keep", name, ("reward", "policy"))
    if wanted.tables:
        tasks = [replace(task, mdps=in_one_order(task.mdps)) if task.mdps else task for task in tasks]
    grids = {
        name: _grid(m, environments, seed, coverage, discount, horizon, prior, validate) for name, m in methods.items()
    }
    for name, given in (("discount", discount), ("horizon", horizon)):
        used = any(("horizon" in inputs) == (name == "horizon") for _, inputs in grids.values())
        require(given is None or used, f"{' and '.join(methods)} cannot take a {name}")
    cells = len(tasks) * sum(batch.size for batch, _ in grids.values())
    require_memory(f"a sweep of {cells:,} fits", cells * _RESULT_BYTES)
    parts = {
        (task.name, name): _Part(grids[name][0], sweep_jobs(task, methods[name], wanted, *grids[name]))
        for task in tasks
        for name in methods
    }
    jobs = [job for part in parts.values() for job in part.jobs]
    if dry_run:
        seconds, memory = estimate(jobs, runtime)
        memory += psutil.Process().memory_info().rss + cells * _RESULT_BYTES
        return xr.Dataset({"cells": cells // (1 + validate), "fits": cells, "memory": memory, "seconds": seconds})

    listed = {"task": isinstance(task, list | tuple | Mapping), "algorithm": isinstance(method, list | tuple | Mapping)}
    settings = {
        "task": [task.name + (f" {fingerprint(*task.mdps)}" if task.mdps else "") for task in tasks],
        "method": list(methods),
        "method options": [description(item) for item in methods.values()],
        "environments": environments,
        "size": size,
        "validate": validate,
    } | {
        name: np.asarray(value).tolist()
        for name, value in {"seed": seed, "coverage": coverage, "discount": discount, "horizon": horizon}.items()
    }
    settings |= {
        "metrics": {name: fingerprint(item) for name, item in wanted.metrics.items()} or None,
        "keep": wanted.tables or None,
    }
    if any("horizon" in grids[name][1] and not each.on_walks for name, each in methods.items()):
        settings["data across horizons"] = "fixed"
    labelled = {task.name: task.first if wanted.tables else None for task in tasks}
    settings["prior"] = (
        None if cases.is_own(prior) else [str(item) for item in np.atleast_1d(np.asarray(prior, object))]
    )

    def compute(store: Store | None) -> xr.Dataset:
        outputs = iter(run(jobs, runtime, store))
        pieces = {
            key: sweep_results.piece(
                part.batch, joined([next(outputs) for _ in part.jobs]), grids[key[1]][1], labelled[key[0]]
            )
            for key, part in parts.items()
        }
        merged = sweep_results.merge(pieces, listed)
        return merged.assign_attrs(batches.dataset("sweep", {}, {}, None, settings, runtime).attrs)

    return recorded(out, Run("sweep", runtime.precision, settings), overwrite, compute, sweep_results.tables)


def sweep_cell(
    task: Any = "gridworld-simple",
    *,
    coverage: float,
    environment: int = 0,
    seed: int = 0,
    size: int | None = None,
    walk: int | None = None,
) -> tuple[MDP, Demonstrations]:
    """The MDP and the demonstrations behind a sweep's cells. For `MaxEnt.paper()`, give its horizon as `walk`."""
    tasks = _tasks(task, size)
    require(len(tasks) == 1, "give one task")
    mdp = tasks[0].mdp(tasks[0].key(seed, environment))
    return mdp, demonstrations(
        experts([mdp], bool(walk))[0].walker, int(seed), int(environment), float(coverage), walk
    )[0]


def _tasks(task: Any, size: int | None) -> list[Task]:
    if isinstance(task, MDP) or (isinstance(task, list | tuple) and task and all(isinstance(t, MDP) for t in task)):
        task = {"custom": task}
    named = task if isinstance(task, Mapping) else {name: name for name in ([task] if isinstance(task, str) else task)}
    require(named, "give at least one task")
    tasks = []
    for name, item in named.items():
        if isinstance(item, str) and item == name:
            require_choice("task", name, envs.TASKS)
            tasks.append(Task(name, (), size))
        else:
            mdps = as_models(item if isinstance(item, list | tuple) else [item])
            require(all(mdp.reward is not None for mdp in mdps), f"task {name} needs MDPs with a true reward")
            for mdp in mdps:
                mdp.require_earned_reward()
            tasks.append(Task(str(name), mdps))
    return tasks


def _methods(method: Any) -> dict[str, Method]:
    if isinstance(method, Mapping):
        return {str(name): cases.as_method(item) for name, item in method.items()}
    listed = [each.value for each in dict.fromkeys(ByValue(cases.as_method(item)) for item in as_list(method))]
    named = {item.name: item for item in listed}
    require(named, "give at least one method")
    require(len(named) == len(listed), "two methods have one name; pass a dict that names them")
    return named


def _grid(
    method: Method,
    environments: int,
    seed: Any,
    coverage: Numbers,
    discount: Numbers,
    horizon: Numbers,
    prior: Any,
    validate: bool,
) -> tuple[Batch, dict[str, Batched]]:
    kinds = set(method.timescales) - {DEADLINE}
    require(kinds, "a sweep compares stationary policies, so it cannot use deadline=True")
    by_horizon = DISCOUNTED not in kinds or (LOOKAHEAD in kinds and discount is None and horizon is not None)
    batch = Batch()
    for item in np.ravel(seed).tolist():
        require_count("seed", item, 0)
    seeds = batch.axis("seed", seed)
    inputs = {"seed": Batched(seeds.dims, seeds.values.astype(np.int64))}
    batch.add_axis("environment", environments, np.arange(environments))
    inputs["environment"] = Batched(("environment",), np.arange(environments))
    default = WALK_COVERAGES if method.on_walks else COVERAGES
    amounts = inputs["coverage"] = batch.axis("coverage", default if coverage is None else coverage)
    most = MAX_COVERAGE if method.on_walks else 1
    require(
        amounts.values.min() > 0 and amounts.values.max() <= most,
        f"coverage must be above 0 and at most {most} for {method.name}",
    )
    if by_horizon:
        discount, horizon = None, cases.HORIZONS if horizon is None else horizon
    else:
        discount, horizon = cases.DISCOUNTS if discount is None else discount, None
    inputs |= cases.candidates(batch, method, discount, horizon, prior if method.takes_prior else None)
    for name, labels in batch.coords.items():
        require(len(np.unique(labels)) == len(labels), f"{name} lists a value twice")
    batch.add_axis("split", 1 + validate)
    inputs["validating"] = Batched(("split",), np.array([False, True][: 1 + validate]))
    return batch, inputs
