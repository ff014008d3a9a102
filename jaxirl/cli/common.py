"""The options, set-up and output that the commands share."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer


def option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


Out = Annotated[Path | None, option("The folder for the results. [default: results/COMMAND]", "DIR")]
Overwrite = Annotated[bool, option("Start afresh, moving the folder's results to DIR/previous.", None, "--overwrite")]
Device = Annotated[str | None, option("cpu, gpu or gpu:N. [default: JAX's choice]", "NAME")]
Precision = Annotated[str, option("float64 or float32.", "NAME")]
Workers = Annotated[int | None, option("Threads on the CPU. [default: one per core]", "N")]
Scheduler = Annotated[str | None, option("Run on the Dask cluster at this address.", "ADDRESS")]
Discounts = Annotated[list[str] | None, option("Discounts, such as 0.5,0.9. [default: 20 from 0.05 to 0.99]", "LIST")]
Horizons = Annotated[list[str] | None, option("Horizons, such as 4,8,16.", "LIST")]
Priors = Annotated[list[str] | None, option("MaxEnt's priors: numbers, none, or sparse(SCALE).", "LIST")]


def items(given: list[str] | None) -> list[str] | None:
    """A repeated option's values, each of which may be a list with commas."""
    return [item.strip() for text in given for item in text.split(",")] if given else None


def numbers(name: str, given: list[str] | None, kind: Callable[[str], Any] = float) -> list[Any] | None:
    from jaxirl.errors import InputError

    try:
        return [kind(item) for item in items(given) or ()] or None
    except ValueError as error:
        raise InputError(f"--{name} takes {'whole ' * (kind is int)}numbers, not {','.join(given or ())!r}") from error


def use_compilation_cache() -> None:
    """Keep compiled programs between runs. They are code, so the folder is private to the user."""
    import jax
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jaxirl") / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:  # a read-only home costs only time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextmanager
def runtime_options(
    device: str | None, precision: str, workers: int | None, scheduler: str | None
) -> Iterator[dict[str, Any]]:
    from jaxirl.errors import InputError

    use_compilation_cache()
    with ExitStack() as stack:
        client = None
        if scheduler:
            try:
                from distributed import Client
            except ImportError as error:
                raise InputError('--scheduler needs the dask extra: pip install "dask[distributed]"') from error
            client = stack.enter_context(Client(scheduler))
        yield {"device": device, "precision": precision, "workers": workers, "client": client}


def show(table: Any, title: str = "") -> None:
    typer.echo("\n".join(filter(None, [title, table.to_string(index=False, na_rep="-", float_format=_short)])) + "\n")


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def finish(out: Path, figures: Mapping[str, Callable[[], Any]]) -> None:
    """Draw the figures that the folder lacks, as PNG and PDF."""
    from jaxirl.files.atomic import replacing
    from jaxirl.runtime.folder import FIGURES

    (out / FIGURES).mkdir(exist_ok=True)
    for name, draw in figures.items():
        missing = [path for kind in ("png", "pdf") if not (path := out / FIGURES / f"{name}.{kind}").exists()]
        figure = draw() if missing else None
        for path in missing:
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:], dpi=150)  # type: ignore[union-attr]
    typer.echo(f"Results, tables and figures are in {out}")
