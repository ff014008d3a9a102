"""Results that each released format stored. `expected.json` holds what that release itself made of them."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxirl as ji

STORED = Path(__file__).parent / "data" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
SECOND = STORED.with_name("format-2")
RESULTS = {
    folder / name: expected
    for folder in (STORED, SECOND)
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
}
SWEEP = {"size": 4, "environments": 2, "coverage": [0.3, 0.6], "discount": [0.2, 0.9], "progress": False}
FIGURES = {
    "fit": [ji.plot.policy],
    "counterfactual": [ji.plot.counterfactual],
    "flows": [ji.plot.flows],
    "cross-validation": [ji.plot.held_out, ji.plot.policy, ji.plot.reward],
    "sweep": [ji.plot.error_curves, ji.plot.best_discount, ji.plot.validation_gap],
    "explore": [ji.plot.regret_curves],
    "benchmark": [lambda result: ji.plot.speed_ratios(result.to_dataframe())],
}


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_result_opens_whole_and_is_saved_again(path, tmp_path):
    result, raw = ji.load(path), xr.load_dataset(path, engine="h5netcdf")
    assert set(result.variables) >= set(RESULTS[path]["variables"])
    for variable in raw.variables:
        xr.testing.assert_equal(result[variable], raw[variable])
    ji.save(result, tmp_path / "again.nc")
    xr.testing.assert_identical(ji.load(tmp_path / "again.nc"), result)
    single = result.isel(discount=0, missing_dims="ignore") if result.attrs["kind"] == "fit" else result
    if "log_likelihood" in RESULTS[path]:
        log = SECOND / "trips.csv" if "offered" in result else STORED / "log.csv"
        assert ji.score(result, log).log_likelihood == pytest.approx(RESULTS[path]["log_likelihood"])
    for draw in FIGURES.get(result.attrs["kind"], []) if "offered" not in result else [ji.plot.reward]:
        assert any(axis.has_data() for axis in draw(single).axes)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "accuracy" in EXPECTED[name]])
def test_a_fit_is_scored_and_transferred_as_it_was(name):
    fit, expected = ji.load(STORED / name), EXPECTED[name]
    np.testing.assert_allclose(ji.score(fit, STORED / "log.csv").accuracy, expected["accuracy"], atol=1e-8)
    if "value" in expected:
        assert ji.transfer(fit, ji.envs.make("machine")).value.mean() == pytest.approx(expected["value"], abs=1e-6)


@pytest.mark.parametrize("folder", [STORED, SECOND], ids=lambda folder: folder.name)
def test_an_explorer_resumes(folder):
    explorer = ji.Explorer.load(folder / "explorer.nc")
    before = ji.load(folder / "explorer.nc").visits
    after = explorer.run(gymnasium.make("FrozenLake-v1", is_slippery=False), lambda state, step: 1, rounds=1).visits
    assert (after >= before).all()
    assert (after - before).sel(step=0).sum() == 1


def test_a_finished_sweep_is_read_back_and_an_unfinished_one_is_completed(tmp_path):
    stored = ji.load(STORED / "sweep-folder")
    assert ji.sweep(**SWEEP, out=shutil.copytree(STORED / "sweep-folder", tmp_path / "done")).identical(stored)
    resumed = ji.sweep(**SWEEP, out=shutil.copytree(STORED / "sweep-unfinished", tmp_path / "half"))
    xr.testing.assert_allclose(resumed.objective, stored.objective, rtol=1e-6)


def test_a_fit_folder_is_read_back_and_can_be_set_aside(jaxirl, tmp_path):
    shutil.copytree(STORED / "fit-folder", tmp_path / "run")
    shutil.copy(STORED / "log.csv", tmp_path)
    assert jaxirl("fit log.csv --discount 0.5,0.8 --bootstrap 5 --out run")[0] == 0
    assert ji.load(tmp_path / "run").identical(ji.load(STORED / "fit-folder"))
    assert (tmp_path / "run" / "figures" / "held_out.png").exists()
    assert jaxirl("fit log.csv --discount 0.5 --bootstrap 0 --out run --overwrite")[0] == 0
    assert ji.load(tmp_path / "run" / "previous").identical(ji.load(STORED / "fit-folder"))
    assert len(pd.read_csv(tmp_path / "run" / "summary.csv")) == 1


def test_a_newer_format_is_refused(tmp_path):
    ji.save(ji.load(STORED / "solve.nc").assign_attrs(format_version=99), tmp_path / "newer.nc")
    with pytest.raises(ji.InputError, match="newer jaxirl"):
        ji.load(tmp_path / "newer.nc")
