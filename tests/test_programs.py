"""Programs stored on disk, and calls as wide as a device allows."""

import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import jaxirl as ji
from jaxirl import identity, limits
from jaxirl.drivers.sweeping import experts
from jaxirl.numerics import loops
from jaxirl.runtime import calls, programs, stored
from jaxirl.runtime.programs import compilations

EVALUATE = """
import numpy as np, jaxirl as ji
from jaxirl.runtime.programs import compilations
value = ji.evaluate(ji.Dynamics.from_dense([[[0, 1]], [[1, 0]]]), [[1], [1]], [0, 3], discount=0.5).value.values
print(compilations.count, *value.round(9))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty folder of programs."""
    monkeypatch.setenv("JAXIRL_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_programs", {})
    return tmp_path / "programs"


def compiles(horizon):
    """How many programs a call compiles when none is in memory. No other test has these horizons."""
    programs._programs.clear()
    before = compilations.count
    assert ji.occupancy(ji.envs.make("machine"), np.eye(3)[[0] * 12], horizon=horizon).sum() == pytest.approx(horizon)
    return compilations.count - before


def test_a_new_process_loads_its_program_even_beside_jaxs_own_cache(tmp_path):
    def run(folder):
        env = os.environ | {"JAXIRL_CACHE": str(tmp_path / folder), "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
        return subprocess.run([sys.executable, "-c", EVALUATE], env=env, check=True, stdout=subprocess.PIPE).stdout

    assert [run("first"), run("first")] == [b"1 2.0 4.0\n", b"0 2.0 4.0\n"]
    assert run("second") == b"1 2.0 4.0\n"  # from JAX's cache, and so not fit to be stored
    assert not list(tmp_path.glob("second/programs/*"))


def test_the_cache_is_private_bounded_repaired_and_optional(cache, monkeypatch):
    assert [compiles(71), compiles(71)] == [1, 0]
    (entry,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    cache.chmod(0o777)
    assert compiles(71) == 1
    cache.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("JAXIRL_CACHE", "off")
        assert compiles(71) == 1
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_IMPORTED", 0)  # as if the source had been edited since
        assert compiles(71) == 1
    with monkeypatch.context() as patch:
        patch.setattr(ji.Dynamics, "push", lambda self, flow: self.storage.push(flow))
        assert compiles(71) == 1
    with monkeypatch.context() as patch:
        patch.setattr(stored, "_installation", lambda: ["another JAX, or processor"])
        assert compiles(71) == 1
    assert compiles(71) == 0
    monkeypatch.setattr(stored, "MOST_BYTES", 1.5 * entry.stat().st_size)
    (cache / "notes.txt").write_text("mine")
    assert [compiles(72), compiles(72)] == [1, 0]
    (newest,) = cache.glob("*.program")
    assert newest != entry and (cache / "notes.txt").exists()
    newest.write_bytes(newest.read_bytes()[:-100])
    assert compiles(72) == 1


def test_a_users_code_is_never_stored():
    @dataclass(frozen=True)
    class Mine(ji.Cloning):
        pass

    for method in (Mine(), ji.MaxEnt(optimiser=optax.adam(0.1)), ji.AceIRL(irl=lambda knowledge: 0)):
        assert identity.built_in_text(identity.ByValue(method)) is None
    ours = (ji.MaxEnt(), ji.MaxEnt(tolerance=1e-6), ji.LP(), ji.LP.paper(), ji.AceIRL(), ji.AceIRL.paper())
    assert len({identity.built_in_text(identity.ByValue(method)) for method in ours} - {None}) == len(ours)


@pytest.fixture
def widths(monkeypatch):
    """The width of each call that runs. One wider than `widths.most` runs out of memory."""

    class Widths(list):
        most = np.inf

    seen, program_for = Widths(), calls.program_for

    def recording(*details):
        program = program_for(*details)

        def call(shared, cells, count):
            if (width := len(jax.tree.leaves(cells)[0])) > seen.most:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
            seen.append(width)
            return program.call(shared, cells, count)

        return programs.Program(call, program.device_bytes, program.host_bytes)

    monkeypatch.setattr(calls, "program_for", recording)
    return seen


def visits(count, **options):
    mdp, discounts = ji.envs.make("machine"), np.linspace(0.1, 0.9, count)
    return ji.occupancy(mdp, np.eye(3)[[0] * 12], discount=discounts, horizon=5, batching="vmap", **options)


def test_batch_sizes_share_a_width_which_halves_when_memory_runs_out(widths):
    results = [visits(count) for count in (1, 3, 9, 17, 40)]
    assert len(widths) == 5 and len(set(widths)) == 1
    widths.most = widths[0] // 4
    xr.testing.assert_allclose(visits(40), results[-1])
    assert set(widths[5:]) == {widths.most}
    widths.most = 0
    with pytest.raises(ji.InputError, match="needs more memory than"):
        visits(2, chunk_size=2)


def test_the_width_follows_the_programs_own_memory_figure_and_the_hosts(widths, monkeypatch):
    expected = visits(40)
    with monkeypatch.context() as patch:
        figure = calls.program_for

        def greedy(*details):
            return programs.Program(figure(*details).call, 10**8 * len(jax.tree.leaves(details[-1][1])[0]))

        patch.setattr(calls, "program_for", greedy)
        patch.setattr(calls, "free_memory", lambda device: 3e9)
        xr.testing.assert_allclose(visits(40), expected)
    assert widths[1:] == [16, 16, 16]
    monkeypatch.setattr(calls, "free_memory", lambda device: np.inf)  # an allocator with no statistics
    monkeypatch.setattr(limits, "available_memory", lambda: 500_000)
    xr.testing.assert_allclose(visits(40), expected)
    assert widths[-1] < widths[0]


def test_a_wide_sweep_solves_each_expert_once_and_runs_in_several_chunks(widths, monkeypatch):
    solved, solve = [], experts.experts
    monkeypatch.setattr(experts, "experts", lambda mdps, *rest: solved.append(len(mdps)) or solve(mdps, *rest))
    axes = {"method": "cloning", "size": 4, "environments": 70, "coverage": [0.3, 0.6], "progress": False}
    wide = ji.sweep(batching="vmap", **axes)
    assert sorted(solved) == [6, 64] and len(widths) >= 2 + 8
    xr.testing.assert_allclose(wide, ji.sweep(**axes))


@pytest.mark.parametrize("limit", [3, 100])
def test_a_loop_that_tests_every_several_steps_stops_at_the_same_step(limit):
    def doubled(first):
        return loops.iterate(lambda x: 2 * x, first, lambda x: x > 100, limit, stride=4)

    with loops.sparing_tests(True):
        assert "scan" in str(jax.make_jaxpr(doubled)(1.0))
        values, counts = jax.vmap(doubled)(np.array([1.0, 30.0, 200.0]))
    assert counts.tolist() == [min(limit, 7), 2, 0] and values.tolist() == [2 ** min(limit, 7), 120, 200]
