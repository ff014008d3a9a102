"""`jaxirl reproduce`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option
from jaxirl.cli.sweep import first_environments


def reproduce(
    paper: Annotated[str, typer.Argument(help="horizon or aceirl.")],
    quick: Annotated[bool, option("Fewer environments, seeds and settings.", None, "--quick")] = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Regenerate a paper's figures and tables, beside the published numbers. Run it again to resume."""
    from jaxirl.errors import require_choice

    papers = {"horizon": _horizon, "aceirl": _aceirl}
    require_choice("paper", paper, papers)
    folder = out or Path("results") / (paper + "-quick" * quick)
    with common.runtime_options(device, precision, workers, scheduler) as options:
        common.finish(folder, papers[paper](folder, quick, overwrite, options))


def _agreement(table: Any) -> str:
    distance = table["z"].dropna().abs()
    return f"{(distance <= 3).sum()} of {len(distance)} published cells lie within 3 combined standard errors"


def _horizon(folder: Path, quick: bool, overwrite: bool, options: dict[str, Any]) -> dict[str, Any]:
    from jaxirl import plot
    from jaxirl.drivers.recording import write_missing
    from jaxirl.drivers.sweeping.results import one_method
    from jaxirl.drivers.sweeping.sweep import sweep
    from jaxirl.experiments import horizon

    grid = sweep(**(horizon.QUICK if quick else horizon.FULL), out=folder, overwrite=overwrite, **options)
    comparison, questions = horizon.comparison(grid), horizon.questions(grid)
    write_missing(folder, {"comparison.csv": comparison, "questions.csv": questions})
    common.show(questions, "Wrong states and best timescales, pooled over the tasks")
    for method, rows in comparison.groupby("algorithm"):
        typer.echo(f"{method}: {_agreement(rows)}")

    mdps, figures = first_environments(grid), {"methods": partial(plot.method_comparison, grid)}
    names = {"lp-paper": ("figure1", "figure2", "figure3"), "maxent-paper": ("figure4", "figure5", "figure6")}
    for method in ("lp-paper", "maxent-paper", "lp", "maxent"):
        case = one_method(grid, method)
        drawn = (
            partial(plot.overview, case, mdps),
            partial(plot.best_discount, case),
            partial(plot.validation_gap, case),
        )
        figures |= dict(
            zip(names.get(method, [f"{method}_{draw.func.__name__}" for draw in drawn]), drawn, strict=True)
        )
    simple = one_method(grid, "lp-paper").isel(task=0).sel(coverage=[0.1, 0.5, 0.8])
    return figures | {"bound": lambda: plot.bound_terms(horizon.bound_and_loss(simple, mdps[0]))}


def _aceirl(folder: Path, quick: bool, overwrite: bool, options: dict[str, Any]) -> dict[str, Any]:
    from jaxirl import plot
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.experiments import aceirl

    runs, seeds = aceirl.paper_runs(quick), 10 if quick else 50
    result = recorded(
        folder,
        Run("explore", options["precision"], {"list of runs": runs, "seeds": seeds}),
        overwrite,
        partial(aceirl.compare, runs, seeds=seeds, curve_seeds=10, **options),
        lambda result: {"summary.csv": aceirl.table_a1(result), "curves.csv": aceirl.curves(result)},
    )
    table = aceirl.table_a1(result)
    common.show(
        table.drop(columns=["seeds", "as_counted_se"]),
        "Samples to regret 0.4",
    )
    typer.echo(_agreement(table))
    reward_free = result["strategy"].isin(aceirl.REWARD_FREE)
    chosen = {"figureA1": result["episodes_per_round"] == 50, "figureD2": ~reward_free, "figureE3": reward_free}
    return {name: partial(plot.regret_curves, result.isel(run=which.values)) for name, which in chosen.items()}
