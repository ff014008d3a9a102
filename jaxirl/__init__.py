"""Tabular inverse reinforcement learning in JAX.

Names load on first use, so `import jaxirl` is instant and changes no global setting.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxirl import baseline, distances, envs, kernels, plot, theory
    from jaxirl.drivers.exploring.explore import explore
    from jaxirl.drivers.exploring.explorer import Explorer
    from jaxirl.drivers.fitting.counterfactual import counterfactual
    from jaxirl.drivers.fitting.cross_validation import cross_validate
    from jaxirl.drivers.fitting.fit import fit
    from jaxirl.drivers.fitting.summary import likelihood_ratio, summary
    from jaxirl.drivers.fusing import fuse
    from jaxirl.drivers.planning.solvers import evaluate, occupancy, solve
    from jaxirl.drivers.pooling.prediction import flows, routes
    from jaxirl.drivers.remembering import with_memory
    from jaxirl.drivers.scoring import score
    from jaxirl.drivers.sweeping.measures import Outcome
    from jaxirl.drivers.sweeping.sweep import sweep, sweep_cell
    from jaxirl.drivers.transferring import transfer
    from jaxirl.errors import InputError
    from jaxirl.exploration.knowledge import Knowledge
    from jaxirl.exploration.strategies import AceIRL, Strategy
    from jaxirl.files.models import read_features, read_log, read_model
    from jaxirl.files.results import load, save
    from jaxirl.inputs.demonstrations import Demonstrations
    from jaxirl.inputs.mdp import MDP
    from jaxirl.inputs.networks import read_network, read_trips
    from jaxirl.inputs.occupancy import Occupancy
    from jaxirl.irl.cloning import Cloning
    from jaxirl.irl.lp import LP
    from jaxirl.irl.maxent import MaxEnt
    from jaxirl.irl.method import Fit, Method, Problem
    from jaxirl.irl.posterior import Posterior
    from jaxirl.irl.priors import Prior
    from jaxirl.irl.rewards import RewardFunction
    from jaxirl.irl.types import Mixture, Subjects, Switching
    from jaxirl.model.dynamics import Dynamics
    from jaxirl.planning.timescale import Timescale

_SUBMODULES = ("baseline", "distances", "envs", "kernels", "plot", "theory")
_HOMES = {
    "AceIRL": "exploration.strategies",
    "Cloning": "irl.cloning",
    "Demonstrations": "inputs.demonstrations",
    "Dynamics": "model.dynamics",
    "Explorer": "drivers.exploring.explorer",
    "Fit": "irl.method",
    "InputError": "errors",
    "Knowledge": "exploration.knowledge",
    "LP": "irl.lp",
    "MDP": "inputs.mdp",
    "MaxEnt": "irl.maxent",
    "Method": "irl.method",
    "Mixture": "irl.types",
    "Occupancy": "inputs.occupancy",
    "Outcome": "drivers.sweeping.measures",
    "Posterior": "irl.posterior",
    "Prior": "irl.priors",
    "Problem": "irl.method",
    "RewardFunction": "irl.rewards",
    "Strategy": "exploration.strategies",
    "Subjects": "irl.types",
    "Switching": "irl.types",
    "Timescale": "planning.timescale",
    "counterfactual": "drivers.fitting.counterfactual",
    "cross_validate": "drivers.fitting.cross_validation",
    "evaluate": "drivers.planning.solvers",
    "explore": "drivers.exploring.explore",
    "fit": "drivers.fitting.fit",
    "flows": "drivers.pooling.prediction",
    "fuse": "drivers.fusing",
    "likelihood_ratio": "drivers.fitting.summary",
    "load": "files.results",
    "occupancy": "drivers.planning.solvers",
    "read_features": "files.models",
    "read_log": "files.models",
    "read_model": "files.models",
    "save": "files.results",
    "read_network": "inputs.networks",
    "read_trips": "inputs.networks",
    "routes": "drivers.pooling.prediction",
    "score": "drivers.scoring",
    "solve": "drivers.planning.solvers",
    "summary": "drivers.fitting.summary",
    "sweep": "drivers.sweeping.sweep",
    "sweep_cell": "drivers.sweeping.sweep",
    "transfer": "drivers.transferring",
    "with_memory": "drivers.remembering",
}
__all__ = [
    "LP",
    "MDP",
    "AceIRL",
    "Cloning",
    "Demonstrations",
    "Dynamics",
    "Explorer",
    "Fit",
    "InputError",
    "Knowledge",
    "MaxEnt",
    "Method",
    "Mixture",
    "Occupancy",
    "Outcome",
    "Posterior",
    "Prior",
    "Problem",
    "RewardFunction",
    "Strategy",
    "Subjects",
    "Switching",
    "Timescale",
    "baseline",
    "counterfactual",
    "cross_validate",
    "distances",
    "envs",
    "evaluate",
    "explore",
    "fit",
    "flows",
    "fuse",
    "kernels",
    "likelihood_ratio",
    "load",
    "occupancy",
    "plot",
    "read_features",
    "read_log",
    "read_model",
    "read_network",
    "read_trips",
    "routes",
    "save",
    "score",
    "solve",
    "summary",
    "sweep",
    "sweep_cell",
    "theory",
    "transfer",
    "with_memory",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"jaxirl.{name}")
    if name in _HOMES:
        return getattr(import_module(f"jaxirl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxirl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
