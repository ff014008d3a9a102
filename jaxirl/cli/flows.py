"""`jaxirl flows`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option


def flows(
    fit: Annotated[Path, typer.Argument(help="The folder or the results.nc of a fit to trips.")],
    demand: Annotated[Path, typer.Argument(help="A table with the columns origin, destination and trips.")],
    close: Annotated[list[str] | None, option("A place, or the move between two, to close.", "A|A,B")] = None,
    draws: Annotated[int | None, option("Of the weights, for intervals. [default: 64 with --close]", "N")] = None,
    seed: Annotated[int, option("Of the draws.", "N")] = 0,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Predict the trips on each move of a network, and what closing a road would change."""
    from jaxirl.drivers.pooling import prediction
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.files.results import load

    fitted, folder = load(fit), out or Path("results/flows")
    places = set(fitted["state"].values.astype(str))
    closed = [x if x in places or "," not in x else tuple(map(str.strip, x.split(","))) for x in close or ()]
    files = {"fit": fit / "results.nc" if fit.is_dir() else fit, "demand": demand}
    spec = Run("flows", "float64", {"close": close, "draws": draws, "seed": seed}, files)
    with common.runtime_options(None, "float64", workers, scheduler) as options:
        run = partial(prediction.flows, fitted, demand, closed=closed or None, draws=draws, seed=seed, **options)
        result = recorded(folder, spec, overwrite, lambda _: run(), lambda _: {})
    for name, total in result.data_vars.items():
        if not total.ndim:
            typer.echo(f"{str(name).replace('_', ' ')}: {float(total):,.6g}")
    common.finish(folder, write_flows(folder, result))


def flows_of_trips(fit: Any, trips: Any) -> Any:
    """For the trips' own origins and goals."""
    import pandas as pd

    from jaxirl.drivers.pooling import prediction

    first = trips.subset(trips.step == 0)
    demand = pd.DataFrame({"origin": first.state, "goal": first.states[first.goal], "trips": first.weights})
    return prediction.flows(fit, demand)


def write_flows(folder: Path, result: Any) -> dict[str, Any]:
    """Write the tables, and return the map to draw, if there can be one."""
    from jaxirl import plot
    from jaxirl.drivers.recording import write_missing

    def table(start: str) -> Any:
        return result[[name for name in result.data_vars if name.startswith(start)]].to_dataframe()

    moves = table("flow").set_index(["from", "to"]).reset_index()
    write_missing(folder, {"flows.csv": moves, "visits.csv": table("visits").rename_axis("place").reset_index()})
    return {"map": partial(plot.flows, result)} if "coordinates" in result else {}
