"""Check that jaxirl agrees with each rival, then print every ratio. Nothing here uses a network."""

import argparse
import sys
from importlib.util import find_spec

from jaxirl.cli.benchmark import level_field

SUITES = (
    "paper",
    "peers",
    "large",
    "wide",
    "held-out",
    "routes",
    "mixtures",
    "overheads",
    "sampling",
    "scale",
    "accuracy",
    "coverage",
    "exploration",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["paper", "peers"], help=f"from {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this text")
    parser.add_argument("--cores", type=int, help="for each side; 1, or 2 for scale and the suites after it")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="float64")
    parser.add_argument("--csv", help="also write each table to this file, whose name has {} for the suite")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    if "peers" in arguments.suites and not find_spec("jaxdp"):
        parser.error("the peers need: pip install '.[benchmarks]' && pip install --no-deps jaxdp")
    cores = {arguments.cores or 1 + (suite in SUITES[-4:]) for suite in arguments.suites}
    if len(cores) > 1:
        parser.error("scale, accuracy, coverage and exploration take two cores, so run them apart from the others")
    with level_field(cores.pop()):
        from benchmarks.suites import report

        sys.exit(0 if report(arguments) else "some results differ from a rival's")


if __name__ == "__main__":
    main()
