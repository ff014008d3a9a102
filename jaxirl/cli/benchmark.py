"""`jaxirl benchmark`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option


@contextmanager
def level_field(cores: int) -> Iterator[None]:
    """Give both sides the same cores and the processor's best BLAS kernel. Enter it before NumPy is imported."""
    before, pinned = dict(os.environ), hasattr(os, "sched_setaffinity")
    allowed = sorted(os.sched_getaffinity(0)) if pinned else []

    def pin(chosen: list[int]) -> None:
        for thread in os.listdir("/proc/self/task") if pinned else ():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), chosen)

    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # With no stored programs, the first call shows what compiling costs.
    os.environ.update(JAXIRL_CACHE="off", OMP_NUM_THREADS=str(cores), OPENBLAS_NUM_THREADS=str(cores))
    pin(allowed[: max(cores, 1)])
    try:
        yield
    finally:
        pin(allowed)
        os.environ.clear()
        os.environ.update(before)


def benchmark(
    suite: Annotated[
        str, option("quick (a minute), paper (the papers' jobs) or wide (every call and size).", "NAME")
    ] = "quick",
    only: Annotated[str, option("Run only the jobs whose name holds this text.", "TEXT")] = "",
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: Annotated[int, option("How many cores each side gets.", "N")] = 1,
) -> None:
    """Check that jaxirl agrees with its NumPy baseline on this machine, then time both."""
    with level_field(workers):
        _benchmark(suite, only, out or Path("results/benchmark"), overwrite, device, precision, workers)


def _benchmark(
    suite: str, only: str, folder: Path, overwrite: bool, device: str | None, precision: str, workers: int
) -> None:
    from jaxirl import plot
    from jaxirl.benchmark import SUITES, measure
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.errors import require_choice

    require_choice("suite", suite, SUITES)
    options = {"device": device, "precision": precision, "workers": workers}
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
