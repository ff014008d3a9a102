"""`jaxirl fit` and `jaxirl example`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxirl.cli import common
from jaxirl.cli.common import option
from jaxirl.cli.flows import flows_of_trips, write_flows
from jaxirl.cli.reading import Reading


def fit(
    log: Annotated[Path, typer.Argument(help="A CSV, TSV, Excel or Parquet file with a row for each decision.")],
    model: Annotated[
        Path | None, option("An .npz file or a transition table. [default: count transitions from the log]", "FILE")
    ] = None,
    features: Annotated[
        Path | None, option("A table keyed by state. [default: the model's, or a weight per state]", "FILE")
    ] = None,
    network: Annotated[
        Path | None,
        option("An edge or turn table with features, or a TNTP file. The log then lists trips' places.", "FILE"),
    ] = None,
    coordinates: Annotated[
        Path | None, option("A table of the network's places with x and y, for a map.", "FILE")
    ] = None,
    context_model: Annotated[
        list[str] | None, option("A context's model, in place of --model. All share the weights.", "NAME=FILE")
    ] = None,
    state: Annotated[
        list[str] | None, option("The column of states; repeat it for a state of several.", "COLUMN")
    ] = None,
    action: Annotated[list[str] | None, option("The column of actions.", "COLUMN")] = None,
    episode: Annotated[list[str] | None, option("The column of episodes.", "COLUMN")] = None,
    next_state: Annotated[list[str] | None, option("The column of next states.", "COLUMN")] = None,
    goal: Annotated[list[str] | None, option("The column of the states that episodes are bound for.", "COLUMN")] = None,
    context: Annotated[str | None, option("The column of contexts.", "COLUMN")] = None,
    subject: Annotated[list[str] | None, option("The column of subjects, for mixture and subjects.", "COLUMN")] = None,
    ended: Annotated[
        str | None, option("The column that is true where an episode ended, not merely stopped.", "COLUMN")
    ] = None,
    step: Annotated[str | None, option("A column that orders each episode's rows.", "COLUMN")] = None,
    weight: Annotated[str | None, option("A column of how many decisions each row stands for.", "COLUMN")] = None,
    chosen: Annotated[str | None, option("A column that is true in the rows that were chosen.", "COLUMN")] = None,
    cluster: Annotated[
        list[str] | None, option("The column, such as a person, by which errors cluster. [default: episode]", "COLUMN")
    ] = None,
    ignore: Annotated[list[str] | None, option("A column of the log that means nothing here.", "COLUMN")] = None,
    feature_column: Annotated[
        list[str] | None,
        option(
            "The feature table's state or action, the network's start or end, or either's columns or ignore.",
            "ROLE=NAME",
        ),
    ] = None,
    model_column: common.ModelColumns = None,
    order: common.Order = None,
    reward_order: common.RewardOrder = None,
    terminal: common.Terminal = None,
    check_labels: common.CheckLabels = True,
    encoding: Annotated[str | None, option("Of the text files. [default: detected]", "NAME")] = None,
    separator: Annotated[str | None, option("Of the text files. [default: detected]", "MARK")] = None,
    decimal: Annotated[str | None, option("Of the tables' numbers. [default: detected]", "MARK")] = None,
    sheet: Annotated[
        str | None, option("Of the log's spreadsheet. [default: the one with the columns]", "NAME")
    ] = None,
    check_steps: Annotated[bool, option("Refuse steps that the model forbids.")] = True,
    method: Annotated[
        str, option("maxent, posterior, mixture, switching, subjects, lp, lp-paper or maxent-paper.", "NAME")
    ] = "maxent",
    types: Annotated[list[str] | None, option("Numbers of types to try. [default: 1 to 4]", "N")] = None,
    share: Annotated[list[str] | None, option("A feature whose weight all types or subjects share.", "NAME")] = None,
    own_discounts: Annotated[
        bool, option("Learn a discount for each type or subject.", None, "--own-discounts")
    ] = False,
    memory: Annotated[int, option("How many of the last actions the reward may depend on.", "N")] = 0,
    memory_states: Annotated[int, option("The same for states.", "N")] = 0,
    discount: common.Discounts = None,
    horizon: common.Horizons = None,
    deadline: Annotated[list[str] | None, option("With goals: the most decisions, as candidates.", "N")] = None,
    prior: common.Priors = None,
    folds: Annotated[int | None, option("Folds of whole episodes. [default: 5]", "N")] = None,
    held_out: Annotated[Path | None, option("A second log to score on, in place of folds.", "FILE")] = None,
    bootstrap: Annotated[
        int | None,
        option("Resamples of the episodes; 0 also skips the posterior. [default: 200 for an LP or maxent-paper]", "N"),
    ] = None,
    seed: Annotated[int, option("Draws the folds and the resamples.", "N")] = 0,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    precision: common.Precision = "float64",
    workers: common.Workers = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Find what a logged agent wants, how far ahead it looks, and how sure that is."""
    from jaxirl import plot
    from jaxirl.drivers import fit_report
    from jaxirl.drivers.fitting.cross_validation import cross_validate
    from jaxirl.drivers.fitting.summary import summary
    from jaxirl.drivers.recording import Run, recorded
    from jaxirl.drivers.remembering import with_memory
    from jaxirl.errors import require
    from jaxirl.files.ownership import OwnFiles
    from jaxirl.planning.timescale import DEADLINE, LOOKAHEAD, Timescale

    several = {"state": state, "action": action, "episode": episode, "next_state": next_state, "ignore": ignore}
    several |= {"cluster": cluster, "goal": goal, "subject": subject}
    columns = {role: common.one_or_all(names) for role, names in several.items()}
    columns |= {"ended": ended, "step": step, "weight": weight, "chosen": chosen, "context": context, "sheet": sheet}
    form: dict[str, Any] = {"encoding": encoding, "separator": separator, "decimal": decimal}
    reading = common.model_keywords(model_column, order, reward_order, terminal, check_labels)
    keys = ("start", "end") if network else ("state", "action")
    read = Reading(
        columns,
        form,
        reading,
        common.columns("feature-column", feature_column, (*keys, "columns", "ignore")),
        check_labels,
        check_steps,
    )
    contexts = common.named_files("context-model", context_model)
    require(sum(map(bool, (model, network, contexts))) < 2, "give only one of --model, --network and --context-model")
    require(network or not coordinates, "--coordinates needs --network")
    require(not (network and features), "a network holds its own features")
    if network:
        mdp, table = read.network(network, coordinates), None
        demos, tested = read.trips(log, mdp), read.trips(held_out, mdp)
    else:
        demos, tested, table = read.log(log), read.log(held_out), read.features(features)
        mdp = {name: read.model(path, [demos, tested], table) for name, path in contexts.items()}
        mdp = mdp or read.model(model, [demos, tested], table)
    if memory or memory_states:
        require(model, "memory needs --model")
        mdp, table = with_memory(mdp, actions=memory, states=memory_states, features=table), None
    agents = {"types": common.numbers("types", types, int), "shared": share, "own_discounts": own_discounts or None}
    fitter = _configured(method, {name: value for name, value in agents.items() if value})
    choices: dict[str, Any] = {
        "discount": common.numbers("discount", discount),
        "horizon": common.numbers("horizon", horizon, int),
        "prior": common.items(prior),
        "folds": folds,
        "bootstrap": 200 if bootstrap is None else bootstrap,
        "seed": seed,
    }
    files = {"log": log, "model": model, "features": features, "held-out log": held_out}
    files |= {"network": network, "coordinates": coordinates} | {f"model of {name}": x for name, x in contexts.items()}
    deadlines = common.numbers("deadline", deadline, int)
    spec = Run(
        "fit",
        precision,
        {"method": method, "deadline": deadlines, "memory": memory or None, "memory states": memory_states or None}
        | agents
        | read.settings()
        | choices,
        files,
    )
    require(demos.goal is not None or not deadlines, "--deadline is for trips with goals")
    if demos.goal is not None and (deadlines or choices["horizon"]):  # these are rivals, not a grid
        rivals = [Timescale(each) for each in choices["discount"] or [1.0]]
        for kind, horizons in ((LOOKAHEAD, choices["horizon"]), (DEADLINE, deadlines)):
            rivals += [Timescale(1.0, each, kind) for each in horizons or ()]
        choices |= {"discount": None, "horizon": None, "timescales": rivals}
    choices = choices | {"prior": choices["prior"] or "own", "held_out": tested}
    if bootstrap is None and fitter.takes_prior:  # it has intervals of its own
        choices |= {"bootstrap": 0, "intervals": True}
    folder = out or Path("results/fit")
    with common.runtime_options(device, precision, workers, scheduler) as options:
        run = partial(cross_validate, mdp, demos, fitter, features=table, progress=True, **choices, **options)
        result = recorded(folder, spec, overwrite, lambda _: run(), fit_report.tables)
    texts = {"report.txt": fit_report.describe(result)}
    typer.echo(texts["report.txt"])
    if "weights" in result and "feature" in result.coords:
        estimates = summary(result.isel(subject=slice(50), missing_dims="ignore"))
        texts |= {"weights.html": estimates.to_html(), "weights.tex": estimates.to_latex()}
    for name, text in texts.items():
        OwnFiles(folder).add(name, partial(Path.write_text, data=text + "\n", encoding="utf-8"))
    if demos.n_episodes == len(demos) and demos.weight is None:
        typer.echo(
            "Each row counts as an episode of its own. If rows belong together, name their column with --episode."
        )
    drawn = {plot.held_out: result["score"].size > 1 or demos.goal is None, plot.reward: "reward" in result}
    drawn |= {plot.policy: "policy" in result and "context" not in result.dims}
    drawn |= {plot.membership: "membership" in result}
    figures = {draw.__name__: partial(draw, result) for draw, wanted in drawn.items() if wanted}
    if network and result["fit_converged"]:
        figures |= write_flows(folder, flows_of_trips(result, demos))
    common.finish(folder, figures)


def _configured(name: str, settings: dict[str, Any]) -> Any:
    from jaxirl.drivers.fitting.cases import as_method
    from jaxirl.errors import require

    method: Any = as_method(name)
    for setting in settings:
        flag = {"shared": "share"}.get(setting, setting.replace("_", "-"))
        require(hasattr(method, setting), f"--{flag} is not for {name}; use --method mixture or switching")
    return replace(method, **settings) if settings else method


def example(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path("example"),
    kind: Annotated[str, option("machine, for a maintenance log; or city, for trips on streets.", "NAME")] = "machine",
) -> None:
    """Write a simulated log and its model, to try fit on."""
    from jaxirl.errors import require, require_choice
    from jaxirl.experiments.example import EXAMPLES
    from jaxirl.files.atomic import replacing
    from jaxirl.files.results import write_csv

    require_choice("kind", kind, EXAMPLES)
    make, command = EXAMPLES[kind]
    tables = {folder / f"{name}.csv": table for name, table in make().items()}
    for path in tables:
        require(not path.exists(), f"{path} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for path, table in tables.items():
        with replacing(path) as draft:
            write_csv(table, draft)
    typer.echo(f"Now try: jaxirl fit {command.format(*tables)}")
