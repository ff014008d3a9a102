"""Run the suites that were named, and print their tables."""

import argparse
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import pandas as pd

import jaxirl as ji
from benchmarks import accuracy, overheads, peers, scale
from jaxirl import benchmark
from jaxirl.benchmark import measure


def taxi() -> ji.MDP:
    return ji.MDP.from_gymnasium(gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi"))))


RATIOS: dict[str, Any] = {
    "paper": benchmark.paper,
    "peers": peers.peers,
    "large": peers.large,
    "wide": partial(benchmark.wide, families=benchmark.FAMILIES | {"Taxi": taxi}),
}
FIGURES = {"overheads": overheads.MEASURES, "scale": scale.MEASURES, "accuracy": accuracy.MEASURES}


def report(arguments: argparse.Namespace) -> bool:
    """Whether every result agreed with its rival's."""
    options, agreed = {"device": arguments.device, "precision": arguments.precision}, True
    print(measure.machine(options))
    for suite in arguments.suites:
        if suite in FIGURES:
            rows = [row for each in FIGURES[suite] if arguments.only in each.__name__ for row in each()]
            table = pd.DataFrame(rows, columns=["measure", "value", "target or reference"])
        else:
            table = measure.run(RATIOS[suite](options), arguments.only)
            table["verdict"] = (table["ratio"] >= table["target"]).map({True: "met", False: "MISSED"})
            agreed &= bool(table["agrees"].all())
        print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
        if suite == "wide" and len(ratios := table["ratio"][table["job"].str.match(r"(?!MaxEnt).*\| batch")]):
            print(f"Planning batches: geometric mean {np.exp(np.log(ratios).mean()):.2f} (target 5)")
        if arguments.csv:
            table.to_csv(arguments.csv.format(suite), index=False)
    return agreed
