"""Check that jaxirl agrees with each rival, then print every ratio. Nothing here uses a network."""

import argparse
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import pandas as pd

import jaxirl as ji
from benchmarks import accuracy, peers, scale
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
FIGURES = {"scale": scale.MEASURES, "accuracy": accuracy.MEASURES}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["paper", "peers"], help=f"from {', '.join([*RATIOS, *FIGURES])}")
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this text")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="float64")
    parser.add_argument("--csv", help="also write each table to this file, whose name has {} for the suite")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*RATIOS, *FIGURES}:
        parser.error(f"unknown suite {unknown.pop()}")
    if "peers" in arguments.suites and not find_spec("jaxdp"):
        parser.error("the peers need: pip install '.[benchmarks]' && pip install --no-deps jaxdp")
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
        if arguments.csv:
            table.to_csv(arguments.csv.format(suite), index=False)
    sys.exit(0 if agreed else "some results differ from a rival's")


if __name__ == "__main__":
    main()
