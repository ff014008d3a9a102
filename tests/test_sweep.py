import errno
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from filelock import FileLock

import jaxirl as ji
from jaxirl import baseline
from jaxirl.benchmark.jobs import sweep_data
from jaxirl.drivers.sweeping import cells as sweep_cells
from jaxirl.drivers.sweeping import results as sweep_results
from jaxirl.experiments import horizon, published
from jaxirl.numerics.status import Status

SMALL = {"size": 5, "environments": 3, "coverage": [0.3, 0.6], "discount": [0.2, 0.6, 0.9], "progress": False}


@pytest.fixture(scope="module")
def reference():
    return ji.sweep(**SMALL)


def assert_same(result, reference):
    xr.testing.assert_allclose(result, reference, rtol=1e-6, atol=1e-6)


def test_cells_match_separate_fits_and_one_trace_serves_them_all(monkeypatch):
    traces, call = [], sweep_cells.SweepKernel.__call__
    monkeypatch.setattr(sweep_cells.SweepKernel, "__call__", lambda *arguments: traces.append(1) or call(*arguments))
    method = ji.LP.paper(margin=0.0011)  # which no other test has compiled
    grid = ji.sweep(method=method, environments=2, coverage=[0.2, 0.7], discount=[0.3, 0.9], progress=False)
    ji.sweep("objectworld-linear", method, environments=1, coverage=0.5, seed=4, progress=False)
    assert len(traces) == 1
    mdp, demos = sweep_data("gridworld-simple", 2, [0.7])[1]
    policy = ji.fit(mdp, demos, method, discount=0.9).policy.values
    matrix, cell = mdp.dynamics.to_sparse(), grid.sel(environment=1, coverage=0.7, discount=0.9)
    assert len(set(demos.state)) == len(demos) == 70
    assert cell.error_count == pytest.approx(
        baseline.wrong_states(policy, baseline.policy_iteration(matrix, mdp.reward, 0.99)[1])
    )
    assert cell.value_loss == pytest.approx(baseline.value_loss(matrix, policy, mdp.reward, 0.99))


def test_the_published_lp_table():
    axes = {"coverage": [0.1, 0.3, 0.5, 0.8], "discount": published.LP_DISCOUNTS}
    table = horizon.comparison(ji.sweep(list(ji.envs.TASKS), ["lp-paper"], validate=False, progress=False, **axes))
    assert len(table) == 70
    assert (table["z"].abs() <= 3).mean() >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks", "cells"), [(ji.envs.TASKS, 24), (ji.envs.TASKS[::2], 16)], ids=["whole", "quick_form"]
)
def test_the_published_maxent_table(tasks, cells):
    axes = {"coverage": [0.4, 1.6], "horizon": published.MAXENT_HORIZONS}
    table = horizon.comparison(ji.sweep(list(tasks), ["maxent-paper"], validate=False, progress=False, **axes))
    assert len(table) == cells
    assert (table["z"].abs() <= 3).mean() >= 0.9


def test_selection_follows_validation_and_skips_failed_cells(reference):
    chosen = reference.validation_error.idxmin("discount")
    np.testing.assert_array_equal(reference.cv_discount, chosen)
    np.testing.assert_array_equal(reference.cv_error_count, reference.error_count.sel(discount=chosen))
    np.testing.assert_array_equal(reference.oracle_error_count, reference.error_count.min("discount"))
    errors = xr.DataArray([[0.0, 5], [0, 5]], {"discount": [0.1, 0.9]}, ("environment", "discount"))
    codes = errors.copy(data=[[Status.ITERATION_LIMIT, Status.CONVERGED], [Status.NOT_FINITE] * 2])
    np.testing.assert_array_equal(
        sweep_results.select("cv", errors.values, codes.values, errors.variable, "discount", errors.discount.values)[
            "cv_discount"
        ],
        [0.9, np.nan],
    )


def test_mixed_methods_share_a_grid_and_too_little_data_is_flagged():
    methods = [ji.LP.paper(), ji.MaxEnt.paper(restarts=1, steps=5), ji.Cloning()]
    grid = ji.sweep(method=methods, horizon=[4, 12], **SMALL)
    walks = sweep_results.one_method(grid, "maxent-paper")
    assert walks.status.sel(environment=0).values.tolist() == [["fixed-steps", "too-little-data"], ["fixed-steps"] * 2]
    assert (walks.error_count.notnull() == walks.converged).all()
    assert (grid.status.sel(algorithm="cloning", horizon=4) == "not-run").all()
    assert len(ji.plot.error_curves(grid).axes) == 3


def test_own_mdps_and_seeds_are_axes(reference):
    mdps = [ji.envs.make("gridworld-simple", seed, size=5) for seed in range(3)]
    copies = [ji.MDP(ji.Dynamics.from_sparse(mdp.dynamics.to_sparse()), mdp.reward) for mdp in mdps]
    grid = ji.sweep(copies, seed=[7, 0], **(SMALL | {"size": None}))
    np.testing.assert_allclose(grid.objective.sel(seed=0, task="custom"), reference.objective, rtol=1e-6)
    assert not np.allclose(grid.objective.sel(seed=7), reference.objective)


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 3, "chunk_size": 1}, {"batching": "vmap", "chunk_size": 16}]
)
def test_results_do_not_depend_on_chunks_or_workers(reference, options):
    assert_same(ji.sweep(**SMALL, **options), reference)


def test_several_devices_at_full_size_do_not_deadlock():
    script = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import jaxirl as ji
axes = dict(size=8, environments=2, coverage=[0.5], validate=False, progress=False)
runtimes = dict(device="cpu:0"), dict(workers=2), dict(batching="vmap")
first, *others = (ji.sweep(**axes, **runtime).objective for runtime in runtimes)
assert all(np.allclose(first, other, rtol=1e-6) for other in others)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_run_resumes_past_a_damaged_chunk(reference, tmp_path, monkeypatch, fault):
    savez, saves = np.savez, []

    def failing(stream, **arrays):
        saves.append(len(arrays["_cells"]))
        if len(saves) == 5:
            stream.write(b"half a file")
            raise fault
        savez(stream, **arrays)

    monkeypatch.setattr(np, "savez", failing)
    with pytest.raises(type(fault)):
        ji.sweep(**SMALL, out=tmp_path, chunk_size=2)
    chunks = sorted(tmp_path.glob("chunks/*"))
    assert len(chunks) == 4
    chunks[0].write_bytes(chunks[0].read_bytes()[:200])
    assert_same(ji.sweep(**SMALL, out=tmp_path, chunk_size=5), reference)
    assert sum(saves[5:]) == 36 - 6
    assert_same(ji.load(tmp_path), reference)
    assert not (tmp_path / "chunks").exists()


def test_a_folder_is_never_overwritten_unasked(tmp_path):
    ji.sweep(**SMALL, out=tmp_path)
    written = (tmp_path / "results.nc").stat().st_mtime_ns
    ji.sweep(**SMALL, out=tmp_path)
    with pytest.raises(ji.InputError, match="whose seed is 0, not 1"):
        ji.sweep(**SMALL, out=tmp_path, seed=1)
    with FileLock(tmp_path / ".lock"), pytest.raises(ji.InputError, match="another run"):
        ji.sweep(**SMALL, out=tmp_path)
    (tmp_path / "settings.json").unlink()
    with pytest.raises(ji.InputError, match="exists already"):
        ji.sweep(**SMALL, out=tmp_path)
    assert (tmp_path / "results.nc").stat().st_mtime_ns == written
    assert ji.sweep(**SMALL, out=tmp_path, seed=1, overwrite=True).seed == 1
    assert ji.load(tmp_path / "previous").seed == 0


def test_a_dry_run_counts_and_an_impossible_sweep_is_refused(tmp_path):
    estimate = ji.sweep(**SMALL, out=tmp_path / "new", dry_run=True)
    assert (estimate.cells, estimate.fits) == (18, 36)
    assert not (tmp_path / "new").exists()
    with pytest.raises(ji.InputError, match="GB of memory"):
        ji.sweep(size=100_000)
