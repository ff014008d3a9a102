"""`jaxirl counterfactual`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option
from jaxirl.cli.reading import Reading


def counterfactual(
    fit: Annotated[Path, typer.Argument(help="The folder that jaxirl fit wrote, or a saved fit.")],
    model: Annotated[Path | None, option("The model that was fitted.", "FILE")] = None,
    log: Annotated[Path | None, option("The log, if the fit had no model.", "FILE")] = None,
    features: Annotated[Path | None, option("The features that were fitted. [default: the model's]", "FILE")] = None,
    new_model: Annotated[
        list[Path] | None, option("Changed transitions; repeat it to compare several.", "FILE")
    ] = None,
    new_features: Annotated[list[Path] | None, option("Changed features, likewise.", "FILE")] = None,
    scale: Annotated[list[str] | None, option("Multiply a feature: price=0.5,1,2 gives a curve.", "NAME=LIST")] = None,
    weight: Annotated[list[str] | None, option("Set a weight, likewise.", "NAME=LIST")] = None,
    discount: Annotated[list[str] | None, option("Set the discount, likewise.", "LIST")] = None,
    numeraire: Annotated[str | None, option("A feature in whose units to give welfare.", "NAME")] = None,
    draws: Annotated[int, option("Of the weights at each plausible discount, for intervals.", "N")] = 256,
    seed: Annotated[int, option("Of the draws.", "N")] = 0,
    check_labels: common.CheckLabels = True,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Ask what a fitted agent would do if features, weights, dynamics or its discount changed."""
    from jaxirl import plot
    from jaxirl.drivers.fitting import counterfactual as asking
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.errors import require
    from jaxirl.files.results import load

    require((model is None) != (log is None), "give the fit's --model, or its --log if it had no model")
    fitted, read = load(fit), Reading.of_folder(fit, check_labels)
    table, demos = read.features(features), read.log(log)
    world = demos if model is None else read.model(model, [], fitted["decisions"])
    changes: dict[str, Any] = {"scale": _by_name("scale", scale), "weights": _by_name("weight", weight)}
    changes |= {"discount": common.one_or_all(common.numbers("discount", discount))}
    changes |= {"numeraire": numeraire, "draws": draws, "seed": seed}
    new = {
        "new_dynamics": common.one_or_all([read.model(path, [], fitted["decisions"]) for path in new_model or ()]),
        "new_features": common.one_or_all([read.features(path) for path in new_features or ()]),
    }
    files: dict[str, Any] = {"fit": fit / "results.nc" if fit.is_dir() else fit, "model": model, "log": log}
    files |= {"features": features, "new model": new_model, "new features": new_features}
    folder = out or Path("results/counterfactual")
    with common.runtime_options(device, precision, workers, scheduler) as options:
        ask = partial(asking.counterfactual, fitted, world, features=table, **changes, **new, **options)
        spec = Run("counterfactual", precision, changes, files)
        result = recorded(folder, spec, overwrite, lambda _: ask(), asking.tables)
    tables = asking.tables(result)
    for title, name, file in (
        ("Long-run share of each action", "action_share", "actions"),
        ("Welfare", "welfare", "summary"),
    ):
        shown = tables[f"{file}.csv"].rename(columns=lambda column, name=name: column.removeprefix(f"{name}_"))
        common.show(shown, f"{title}, and its change, with 95% intervals:")
    common.finish(folder, {"counterfactual": partial(plot.counterfactual, result)})


def _by_name(flag: str, given: list[str] | None) -> dict[str, Any]:
    from jaxirl.errors import require

    parts = [item.rpartition("=") for item in given or ()]
    for name, _, values in parts:
        require(name, f"--{flag} takes NAME=NUMBER or NAME=LIST, not {values!r}")
    require(len({name for name, _, _ in parts}) == len(parts), f"--{flag} names a feature twice; list its values")
    return {name.strip(): common.one_or_all(common.numbers(flag, [values])) for name, _, values in parts}
