"""`jaxirl explore`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option

_ENVS = "double-chain (default), four-paths, four-paths-described, chain, obstacle-grid, random-mdp, or a model file."
_STRATEGIES = (
    "aceirl, aceirl-paper, greedy, random, follow-expert (these five by default), uniform, travel, travel-paper,"
    " reward-free-ucrl or ace-rf."
)


def explore(
    rule: Annotated[str | None, typer.Argument(hidden=True)] = None,  # the word after --stop, as a flag takes no value
    env: Annotated[list[str] | None, option(_ENVS, "NAME")] = None,
    model_column: common.ModelColumns = None,
    order: common.Order = None,
    reward_order: common.RewardOrder = None,
    terminal: common.Terminal = None,
    check_labels: common.CheckLabels = True,
    strategy: Annotated[list[str] | None, option(_STRATEGIES, "NAME")] = None,
    seeds: Annotated[int, option("How many runs of each.", "N")] = 50,
    episodes_per_round: Annotated[int | None, option("[default: the paper's, 50 or 1]", "N")] = None,
    max_samples: Annotated[int | None, option("The budget. [default: the paper's]", "N")] = None,
    horizon: Annotated[int | None, option("The length of an episode. [default: the environment's]", "N")] = None,
    threshold: Annotated[float, option("The regret that counts as success.", "X")] = 0.4,
    stop: Annotated[
        bool,
        option(
            "End each seed at the threshold; or as --stop confident, within --epsilon of the expert.", None, "--stop"
        ),
    ] = False,
    epsilon: Annotated[
        float | None, option("In units of a step's largest reward. Alone, it stops by the paper's rule.", "X")
    ] = None,
    features: Annotated[Path | None, option("A table keyed by state, for the default's reward.", "FILE")] = None,
    transfer_to: Annotated[
        list[str] | None, option("Also plan with the reward in: swapped, any-start, or a model file.", "NAME")
    ] = None,
    delta: Annotated[float, option("The chance that the bound may fail.", "X")] = 0.1,
    ties: Annotated[str, option("even, or random as published.", "NAME")] = "even",
    expert_error: Annotated[float, option("How often the expert errs.", "X")] = 0.0,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Compare strategies for exploring an unknown environment while asking an expert."""
    from jaxirl import envs, plot
    from jaxirl.drivers.exploring.explore import CONFIDENT_BUDGET
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.errors import require, require_choice
    from jaxirl.experiments import aceirl
    from jaxirl.exploration.strategies import STRATEGIES
    from jaxirl.files.models import read_features, read_model

    require(stop or not rule, f"unexpected argument {rule!r}")
    require_choice("stopping rule", rule or "regret", ("regret", "confident"))
    confident = rule == "confident"
    usual = ["aceirl"] if confident else ["aceirl", "aceirl-paper", "greedy", "random", "follow-expert"]
    names = list(dict.fromkeys(common.items(env) or ["double-chain"]))
    strategies = list(dict.fromkeys(common.items(strategy) or usual))
    reading = common.model_keywords(model_column, order, reward_order, terminal, check_labels)
    models = {name: read_model(name, **reading) for name in names if Path(name).suffix}
    for name in set(names) - set(models):
        require_choice("environment", name, (*envs.EXPLORATION, *envs.TASKS))
    for name in strategies:
        require_choice("strategy", name, STRATEGIES)

    def run(name: str, strategy: str) -> aceirl.Run:
        episodes, budget = CONFIDENT_BUDGET if confident else aceirl.PRESETS.get(name, (1, 3_000))
        return aceirl.Run(
            name,
            strategy,
            episodes if episodes_per_round is None else episodes_per_round,
            budget if max_samples is None else max_samples,
            ties,
        )

    runs = [run(name, strategy) for name in names for strategy in strategies]
    choices: dict[str, Any] = {
        "seeds": seeds,
        "horizon": horizon,
        "threshold": threshold,
        "stop": (rule or "regret") if stop else None,
    }
    choices |= {"epsilon": epsilon, "delta": delta, "expert_error": expert_error}
    changes = common.items(transfer_to) or []
    changed = {name: read_model(name, **reading) if Path(name).suffix else name for name in changes}
    settings = {"list of runs": runs, "model reading": reading or None, "changes": changes or None, **choices}
    files = {"model": [Path(name) for name in (*models, *changes) if Path(name).suffix], "features": features}
    spec = Run("explore", precision, settings, files)
    choices |= {"features": features and read_features(features), "transfer_to": changed}
    folder = out or Path("results/explore")
    with common.runtime_options(device, precision, workers, scheduler) as options:
        learned = len(names) == 1 or not models  # users' models may label their states differently
        result = recorded(
            folder,
            spec,
            overwrite,
            lambda store: aceirl.as_grid(aceirl.compare(runs, store, models, learned=learned, **choices, **options)),
            lambda result: {"summary.csv": aceirl.summary(result), "curves.csv": aceirl.curves(result)},
        )
    common.show(aceirl.summary(result), f"Samples to regret {threshold:g}, over the seeds that reached it")
    common.finish(folder, {"regret": partial(plot.regret_curves, result)})
