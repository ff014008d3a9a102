"""`jaxirl sweep`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option

_KEYS = (
    "task",
    "model",
    "method",
    "environments",
    "seed",
    "coverage",
    "discount",
    "horizon",
    "prior",
    "size",
    "validate",
    "metrics",
    "keep",
    "out",
)


def sweep(
    task: Annotated[
        list[str] | None,
        option("gridworld-simple (default), gridworld-hard, objectworld-linear or objectworld-nonlinear.", "NAME"),
    ] = None,
    model: Annotated[list[Path] | None, option("Your own MDP with its true reward, as a task.", "FILE")] = None,
    model_column: common.ModelColumns = None,
    order: common.Order = None,
    reward_order: common.RewardOrder = None,
    terminal: common.Terminal = None,
    check_labels: common.CheckLabels = True,
    method: Annotated[
        list[str] | None, option("lp-paper (default), lp, maxent-paper, maxent or cloning.", "NAME")
    ] = None,
    environments: Annotated[int | None, option("Environments of each task. [default: 10]", "N")] = None,
    seed: Annotated[list[str] | None, option("One seed, or a list. [default: 0]", "N")] = None,
    coverage: Annotated[list[str] | None, option("Shares of the states demonstrated, such as 0.1,0.5.", "LIST")] = None,
    discount: common.Discounts = None,
    horizon: common.Horizons = None,
    prior: common.Priors = None,
    size: Annotated[int | None, option("The side of a built-in task's grid.", "N")] = None,
    validate: Annotated[bool | None, option("Run the paper's cross-validation too. [default: validate]")] = None,
    metrics: Annotated[list[str] | None, option("More measures: evd, epic or starc.", "LIST")] = None,
    keep: Annotated[list[str] | None, option("Keep each cell's reward, policy or both.", "LIST")] = None,
    config: Annotated[Path | None, option("A TOML file with these options as keys. Flags override it.", "FILE")] = None,
    dry_run: Annotated[bool, option("Only report the cells, memory and time.", None, "--dry-run")] = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Sweep IRL over discounts or horizons, environments and amounts of data. Run it again to resume."""
    from jaxirl.drivers.sweeping import sweep as sweeping
    from jaxirl.files.models import read_model

    seeds = common.numbers("seed", seed, int)
    flags: dict[str, Any] = {
        "task": common.items(task),
        "model": model or None,
        "method": common.items(method),
        "environments": environments,
        "seed": seeds[0] if seeds and len(seeds) == 1 else seeds,
        "coverage": common.numbers("coverage", coverage),
        "discount": common.numbers("discount", discount),
        "horizon": common.numbers("horizon", horizon, int),
        "prior": common.items(prior),
        "size": size,
        "validate": validate,
        "metrics": common.items(metrics),
        "keep": common.items(keep),
        "out": out,
    }
    settings = (_read_config(config) if config else {}) | {
        name: value for name, value in flags.items() if value is not None
    }
    models = _as_list(settings.pop("model", []))
    tasks = {name: name for name in _as_list(settings.pop("task", [] if models else "gridworld-simple"))}
    reading = common.model_keywords(model_column, order, reward_order, terminal, check_labels)
    for path in models:  # files of one name in different folders are the environments of one task
        if not isinstance(tasks.get(name := Path(path).stem), list):
            tasks[name] = []
        tasks[name].append(read_model(path, **reading))
    methods, folder = _as_list(settings.pop("method", "lp-paper")), Path(settings.pop("out", "results/sweep"))
    with common.runtime_options(device, precision, workers, scheduler) as options:
        grid = sweeping.sweep(tasks, methods, out=folder, overwrite=overwrite, dry_run=dry_run, **settings, **options)
    if dry_run:
        typer.echo(
            f"{int(grid['cells']):,} cells ({int(grid['fits']):,} fits):"
            f" about {float(grid['memory']) / 1e9:.1f} GB and {float(grid['seconds']):,.0f} s"
        )
        return
    report(grid)
    common.finish(folder, figures(grid))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_config(path: Path) -> dict[str, Any]:
    import tomllib

    from jaxirl.errors import InputError, require, require_choice

    try:
        settings = {key.lower(): value for key, value in tomllib.loads(path.read_text(encoding="utf-8-sig")).items()}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    for key, value in settings.items():
        require_choice(f"key in {path.name}:", key, _KEYS)
        if key in ("task", "model", "method", "out"):
            require(all(isinstance(item, str) for item in _as_list(value)), f"{key} in {path.name} must be text")
    require(isinstance(settings.get("validate", True), bool), f"validate in {path.name} must be true or false")
    require(not isinstance(settings.get("out"), list), f"out in {path.name} must be one folder")
    if "model" in settings:
        settings["model"] = [path.parent / name for name in _as_list(settings["model"])]
    if "out" in settings:
        settings["out"] = path.parent / settings["out"]
    return settings


def report(grid: Any) -> None:
    """Each amount of data's chosen timescale and errors, and every status that is not plain success."""
    import numpy as np

    from jaxirl.drivers.sweeping import results as sweep_results
    from jaxirl.numerics.status import Status

    tables = sweep_results.tables(grid)
    table = tables.get("selection.csv", tables["summary.csv"])
    table = table.drop(columns=[name for name in table if name.endswith("_sd") or name == "seed"])
    for (task, method), rows in table.groupby(["task", "algorithm"], sort=False):
        rows = rows.drop(columns=["task", "algorithm"]).dropna(axis=1, how="all")
        common.show(rows.head(30), f"{task}, {method}: means over {grid.sizes['environment']} environments")
    for status in set(Status) - {Status.CONVERGED, Status.FIXED_STEPS, Status.NOT_RUN}:
        if count := sum(
            int(np.sum(grid[name].values == status.label)) for name in ("status", "train_status") if name in grid
        ):
            typer.echo(f"{count:,} fits are {status.label}. {status.advice}")


def first_environments(grid: Any) -> list[Any]:
    """Each task's first MDP, or nothing if some task is the user's own."""
    import json

    from jaxirl import envs
    from jaxirl.drivers.sweeping.experts import Task

    settings = json.loads(grid.attrs["settings"])
    tasks = [Task(name, (), settings["size"]) for name in settings["task"]]
    seed = int(grid["seed"].values.flat[0])
    return [task.mdp(task.key(seed, 0)) for task in tasks] if set(settings["task"]) <= set(envs.TASKS) else []


def _rewarding(grid: Any, task: str) -> list[str]:
    from jaxirl.drivers.fitting.cases import METHODS

    names = grid["algorithm"].values.tolist()
    return [x for x in names if METHODS[x].uses_model and grid["converged"].sel(task=task, algorithm=x).any()]


def _learned(grid: Any, task: str, name: str) -> Any:
    """The first environment's fit on a modest amount of data, with the settings that were best there."""
    import json

    from jaxirl import plot
    from jaxirl.drivers.fitting.cases import METHODS
    from jaxirl.drivers.fitting.fit import fit
    from jaxirl.drivers.sweeping.results import one_method
    from jaxirl.drivers.sweeping.sweep import sweep_cell

    errors = one_method(grid.sel(task=task), name)["error_count"].isel(seed=0, missing_dims="ignore")
    if "coverage" in errors.dims:
        errors = errors.dropna("coverage", how="all")
        errors = errors.isel(coverage=(errors.sizes["coverage"] - 1) // 3)
    errors = errors.mean("environment")
    best = errors.isel(errors.fillna(float("inf")).argmin(errors.dims)) if errors.ndim else errors
    chosen = {key: best[key].item() for key in ("discount", "horizon", "prior") if key in best.coords}
    chosen = {
        key: x for key, x in chosen.items() if x != float("inf") and (key != "prior" or METHODS[name].takes_prior)
    }
    walk = int(chosen["horizon"]) if METHODS[name].on_walks else None
    where = {"coverage": best["coverage"].item(), "seed": int(grid["seed"].values.flat[0])}
    mdp, demos = sweep_cell(task, size=json.loads(grid.attrs["settings"])["size"], walk=walk, **where)
    figure = plot.grid(fit(mdp, demos, name, standard_errors=False, **chosen), mdp)
    figure.suptitle(", ".join([name, *(f"{key} {x}" for key, x in (where | chosen).items())]), fontsize=10)
    return figure


def figures(grid: Any) -> dict[str, Any]:
    from jaxirl import plot

    drawn = {"error_curves": partial(plot.error_curves, grid)}
    for task, mdp in zip(grid["task"].values, first_environments(grid), strict=False):
        if mdp.dynamics.n_states <= 2_500:  # beyond that the arrows are too small to see
            drawn[f"maps_{task}"] = partial(plot.task_maps, mdp)
            drawn |= {f"learned_{task}_{name}": partial(_learned, grid, task, name) for name in _rewarding(grid, task)}
    if (
        "oracle_error_count" in grid
        and grid["oracle_error_count"].notnull().any(set(grid["oracle_error_count"].dims) - {"algorithm"}).all()
    ):
        drawn["best_discount"] = partial(plot.best_discount, grid)
        if "cv_error_count" in grid:
            drawn["validation_gap"] = partial(plot.validation_gap, grid)
    if grid.sizes["algorithm"] > 1:
        drawn["methods"] = partial(plot.method_comparison, grid)
    return drawn
