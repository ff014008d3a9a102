"""A run folder loses nothing of the user's, and never answers with another run's result."""

import errno
import fcntl
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import xarray as xr

import jaxirl as ji
from jaxirl.identity import description
from jaxirl.runtime.folder import RunFolder

QUICK = {"method": "cloning", "environments": 2, "coverage": [0.3, 0.6], "discount": [0.2, 0.9], "progress": False}


def sweep(out, **options):
    return ji.sweep(size=4, out=out, **(QUICK | options))


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f'{{"kind": "sweep", "mine": "{name}"}}')
    return {folder / name: (folder / name).read_text() for name in names}


@pytest.mark.parametrize("name", ["settings.json", "summary.csv", "results.nc", ".lock"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_users_file_in_a_results_place_stops_the_run(tmp_path, name, overwrite):
    mine = write(tmp_path, [name, "chunks/2024-01.npy"])
    for _ in range(2):
        with pytest.raises(ji.InputError, match=name):
            sweep(tmp_path, overwrite=overwrite)
    assert {path: path.read_text() for path in mine} == mine


def test_overwriting_touches_only_what_a_run_wrote_and_nobody_edited(jaxirl, tmp_path):
    names = ["chunks/2024-01.npy", "chunks/0-0.npz", "figures/mine.png", "previous/summary.csv", "notes.txt"]
    mine = write(tmp_path, [*names, "figures/error_curves.pdf"])
    for seed in range(4):
        with pytest.warns(UserWarning, match=r"error_curves\.pdf is not jaxirl's"):
            flags = f"--size 4 --environments 2 --coverage 0.5 --discount 0.5 --seed {seed}"
            assert jaxirl(f"sweep --method cloning {flags} --out . --overwrite")[0] == 0
        if not seed:
            (tmp_path / "summary.csv").write_text("edited")
    assert {path: path.read_text() for path in mine} == mine
    assert (ji.load(tmp_path).seed, ji.load(tmp_path / "previous").seed) == (3, 2)
    assert [path.read_text() for path in tmp_path.glob("previous/summary*.csv")].count("edited") == 1
    assert len(list(tmp_path.glob("previous/*.nc"))) == 1


def test_a_moved_shortcut_is_another_task(tmp_path):
    def corridor(shortcut):
        reached = np.stack([np.maximum(np.arange(40) - 1, 0), np.minimum(np.arange(40) + 1, 39)], axis=1)
        reached[0, 0] = shortcut
        return ji.MDP(ji.Dynamics.from_dense(np.eye(40)[reached]), np.eye(40)[-1])

    for _ in range(2):
        ji.sweep(corridor(7), out=tmp_path, **QUICK)
    with pytest.raises(ji.InputError, match="whose task is"):
        ji.sweep(corridor(28), out=tmp_path, **QUICK)


SCRIPT = """
import numpy as np, optax, jaxirl as ji, helpers
from jaxirl.identity import description
SCALE = {scale}
def reward(weights, features):
    return helpers.shape(SCALE * weights)
print(description(ji.MaxEnt(reward=ji.RewardFunction(reward, np.zeros(2000)), optimiser=optax.adam({rate}))))
"""


def test_a_function_is_known_again_in_another_process_unless_it_changed(tmp_path):
    def described(scale=1, rate=0.1, shape="x", lead=""):
        (tmp_path / "helpers.py").write_text(f"{lead}def shape(x):\n    return {shape}\n")
        (tmp_path / "script.py").write_text(lead + SCRIPT.format(scale=scale, rate=rate))
        return subprocess.run([sys.executable, "-B", "script.py"], cwd=tmp_path, check=True, capture_output=True).stdout

    first = described()
    assert described(lead="# a comment\n") == first
    assert len({first, described(scale=2), described(rate=0.2), described(shape="-x")}) == 4


def test_a_sweep_with_functions_is_read_back_and_a_changed_one_is_refused(tmp_path):
    def method(scale, last=0.0):
        start = np.append(np.zeros(15), last)
        return ji.MaxEnt(
            reward=ji.RewardFunction(lambda w, _: scale * w, start), optimiser=optax.adam(0.1), max_steps=5
        )

    assert sweep(tmp_path, method=method(1.0)).identical(sweep(tmp_path, method=method(1.0)))
    with pytest.raises(ji.InputError, match="whose method options"):
        sweep(tmp_path, method=method(2.0))
    assert description(method(1.0, 1e-12)) != description(method(1.0))


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """A folder with two chunks, and a list that counts the cells saved from then on."""
    save, saved = RunFolder.save, []

    def counting(folder, job, indices, outputs):
        if saved == [2, 2]:
            saved.append(0)
            raise KeyboardInterrupt
        saved.append(len(indices))
        save(folder, job, indices, outputs)

    monkeypatch.setattr(RunFolder, "save", counting)
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, chunk_size=2)
    saved[:] = [0]
    return saved


def test_another_versions_chunks_are_computed_again(tmp_path, interrupted, monkeypatch):
    monkeypatch.setattr(ji, "__version__", "99")
    sweep(tmp_path)
    assert sum(interrupted) == 16
    assert not (tmp_path / "chunks").exists()


def test_a_chunk_that_cannot_be_read_just_now_is_kept(tmp_path, interrupted, monkeypatch):
    read = Path.read_bytes

    def failing(path):
        if path.suffix == ".npz":
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Path, "read_bytes", failing)
        sweep(tmp_path)
    sweep(tmp_path)
    assert sum(interrupted) == 12


def test_a_file_system_without_flock(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    xr.testing.assert_identical(sweep(tmp_path), sweep(tmp_path))
    monkeypatch.setattr(RunFolder, "save", lambda *_: sweep(tmp_path))
    with pytest.raises(ji.InputError, match="another run is writing"):
        sweep(tmp_path, overwrite=True)


def test_a_zeroed_tail_is_never_read_as_a_result(tmp_path):
    result, path = ji.solve(ji.envs.make("machine"), discount=[0.5, 0.9]), tmp_path / "result.nc"
    ji.save(result, path)
    whole = path.read_bytes()
    for kept in range(0, len(whole.rstrip(b"\0")), 101):
        path.write_bytes(whole[:kept].ljust(len(whole), b"\0"))
        with pytest.raises(ji.InputError, match="damaged"):
            ji.load(path)
    path.write_bytes(whole.replace(result.value.values[1].tobytes(), bytes(96)))
    with pytest.raises(ji.InputError, match="its value is not what was saved"):
        ji.load(path)
    path.write_bytes(whole)
    edited = xr.load_dataset(path)
    edited.assign(value=2 * edited.value).to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    np.testing.assert_allclose(ji.load(tmp_path / "edited.nc").value, 2 * result.value)
