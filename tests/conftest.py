import os
import sys

import jax
import pytest
from hypothesis import settings

import jaxirl as ji
from benchmarks.peers import BUS_LOG, bus_model
from jaxirl.cli import main
from jaxirl.experiments.example import example_tables

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Unoptimised programs compile in a third of the time. The slow tests, and the notebooks, run optimised ones."""
    if config.option.markexpr == "not slow":
        # Later versions lack this flag, and XLA aborts on one that it does not know.
        emitters = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + emitters)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compiling takes most of the time, so this run's processes share their programs, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    os.environ["JAXIRL_CACHE"] = str(folder.with_name("stored"))
    for name, value in (("jax_compilation_cache_dir", str(folder)), ("jax_persistent_cache_min_compile_time_secs", 0)):
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def switch():
    """Two states: action 0 stays and action 1 switches."""
    return ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])


@pytest.fixture(scope="session")
def example():
    """The log, transitions and features that `jaxirl example` writes."""
    tables = example_tables()
    return tables["log"], tables["transitions"], tables["features"]


@pytest.fixture(scope="session")
def bus():
    """Rust's (1987) bus log, and his model with the features of the replacement cost and of running."""
    if not BUS_LOG.exists():
        pytest.skip("the bus log is not distributed with jaxirl, and ../shared/data/bus does not hold it")
    mdp, log = bus_model()
    return mdp, ji.Demonstrations.from_table(log, episode="bus_id")


@pytest.fixture
def jaxirl(tmp_path, monkeypatch, capsys):
    """Run a command in this process, and return its exit status or message, and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["jaxirl", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run
