"""The options, set-up and output that the commands share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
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
ModelColumns = Annotated[
    list[str] | None,
    option("The model's names for state, action, next_state, probability or reward: state=from.", "ROLE=NAME"),
]
Order = Annotated[str | None, option("The axes of an .npz model's transitions: SAS, ASS or SSA.", "AXES")]
RewardOrder = Annotated[str | None, option("The same for its reward, if that depends on the next state.", "AXES")]
Terminal = Annotated[list[str] | None, option("A terminal state. [default: those with no rows]", "LABEL")]
CheckLabels = Annotated[bool, option("Refuse labels that look like slips for others.")]


def columns(flag: str, given: list[str] | None, roles: tuple[str, ...]) -> dict[str, Any]:
    """ROLE=NAME pairs as keywords. A role that is named again is made of several columns."""
    from jaxirl.errors import require

    named: dict[str, list[str]] = {}
    for item in items(given) or ():
        role, _, name = item.partition("=")
        role = role.strip().lower().replace("-", "_")
        require(name and role in roles, f"--{flag} takes ROLE=NAME, with a role among {', '.join(roles)}; not {item!r}")
        named.setdefault(role, []).append(name.strip())
    return {role: one_or_all(names) for role, names in named.items()}


def one_or_all(names: list[Any] | None) -> Any:
    return names[0] if names and len(names) == 1 else names or None


def model_keywords(
    column: list[str] | None, order: str | None, reward_order: str | None, terminal: list[str] | None, check: bool
) -> dict[str, Any]:
    """What the flags say to `read_model`."""
    roles = ("state", "action", "next_state", "probability", "reward", "ended", "weight", "ignore")
    given = {"order": order, "reward_order": reward_order, "terminal": terminal or None, "check_labels": check and None}
    return columns("model-column", column, roles) | {name: value for name, value in given.items() if value is not None}


def items(given: list[str] | None) -> list[str] | None:
    """A repeated option's values, each of which may be a list with commas."""
    return [item.strip() for text in given for item in text.split(",")] if given else None


def named_files(flag: str, given: list[str] | None) -> dict[str, Path]:
    from jaxirl.errors import require

    pairs = [text.partition("=") for text in given or ()]
    require(all(name and path for name, _, path in pairs), f"--{flag} takes NAME=FILE")
    return {name: Path(path) for name, _, path in pairs}


def numbers(name: str, given: list[str] | None, kind: Callable[[str], Any] = float) -> list[Any] | None:
    from jaxirl.errors import InputError

    try:
        return [kind(item) for item in items(given) or ()] or None
    except ValueError as error:
        raise InputError(f"--{name} takes {'whole ' * (kind is int)}numbers, not {','.join(given or ())!r}") from error


@contextmanager
def runtime_options(
    device: str | None, precision: str, workers: int | None, scheduler: str | None
) -> Iterator[dict[str, Any]]:
    from jaxirl.errors import InputError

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
    from jaxirl.files.ownership import OwnFiles
    from jaxirl.runtime.folder import FIGURES

    def write(draw: Callable[[], Any], kind: str, path: Path) -> None:
        draw().savefig(path, format=kind, dpi=150)
        draw().set_layout_engine("none")  # the second format need not be laid out again

    own = OwnFiles(out)
    for name, draw in figures.items():
        once = cache(draw)
        for kind in ("png", "pdf"):
            own.add(f"{FIGURES}/{name}.{kind}", partial(write, once, kind))
    typer.echo(f"Results, tables and figures are in {out}")
