"""`jaxirl benchmark`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option


def benchmark(
    suite: Annotated[
        str, option("quick (a minute), paper (the papers' jobs) or wide (every call and size).", "NAME")
    ] = "quick",
    only: Annotated[str, option("Run only the jobs whose name holds this text.", "TEXT")] = "",
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
) -> None:
    """Check that jaxirl agrees with its NumPy baseline on this machine, then time both."""
    from jaxirl import plot
    from jaxirl.benchmark import SUITES, measure
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.errors import require_choice

    require_choice("suite", suite, SUITES)
    folder, options = (out or Path("results/benchmark"), {"device": device, "precision": precision, "workers": workers})
    result = recorded(
        folder,
        Run("benchmark", precision, {"suite": suite, "only": only, **options}),
        overwrite,
        lambda _: measure.as_dataset(measure.run(SUITES[suite](options), only), options),
        lambda result: {"summary.csv": result.to_dataframe()},
    )
    table = result.to_dataframe()
    common.show(
        table.drop(columns=["rival", "target"]),
        f"Seconds on {result.attrs['machine']}, measured {result.attrs['date']}",
    )
    common.finish(folder, {"ratios": partial(plot.speed_ratios, table)})
    if not table["agrees"].all():
        typer.echo("error: some results differ from the baseline's", err=True)
        raise typer.Exit(1)
