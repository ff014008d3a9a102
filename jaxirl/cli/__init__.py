"""The command line. Commands import JAX only when they run, so `--help` answers at once."""

import io
import sys

import typer

from jaxirl.cli import benchmark, counterfactual, explore, fit, flows, reproduce, sweep

app = typer.Typer(
    help="Tabular inverse reinforcement learning in JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS = (
    sweep.sweep,
    fit.fit,
    counterfactual.counterfactual,
    flows.flows,
    fit.example,
    explore.explore,
    reproduce.reproduce,
    benchmark.benchmark,
)
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label that the terminal cannot show must not stop a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:
        from jaxirl.errors import InputError

        if isinstance(error, ValueError) and not isinstance(error, InputError):
            raise
        sys.exit(f"error: {error}")
