import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxirl as ji

COMMAND = [sys.executable, "-m", "jaxirl"]


def test_help_and_import_do_not_load_jax():
    script = (
        "import sys, jaxirl.cli\ntry: jaxirl.cli.app(['sweep', '--help'])\nfinally: assert 'jax' not in sys.modules"
    )
    assert (
        "--dry-run" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


def test_every_public_name_loads():
    assert all(getattr(ji, name) is not None for name in ji.__all__)


def test_a_sweep_from_a_toml_file_over_the_users_model(jaxirl, tmp_path):
    mdp = ji.envs.make("gridworld-simple", size=5)
    np.savez(tmp_path / "mine.npz", transitions=mdp.dynamics.to_dense(), reward=mdp.reward)
    (tmp_path / "sweep.toml").write_text(
        'model = "mine.npz"\ncoverage = [0.3, 0.6]\ndiscount = [0.2, 0.9]\nout = "run"\n'
    )
    assert "8 cells" in jaxirl("sweep --config sweep.toml --environments 2 --dry-run")[1]
    status, printed = jaxirl("sweep --config sweep.toml --environments 2")
    assert status == 0
    assert "mine, lp-paper" in printed
    grid = xr.load_dataset(tmp_path / "run" / "results.nc")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "run" / "summary.csv")["error_count"],
        grid.error_count.mean("environment").values.ravel(),
    )
    assert {path.stem for path in (tmp_path / "run" / "figures").iterdir()} == {
        "error_curves",
        "best_discount",
        "validation_gap",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sweep --task maze", "unknown task 'maze'"),
        ("sweep --discount 1.5", "between 0 and 1"),
        ("sweep --discount high", "takes numbers"),
        ("sweep --environments 0", "environments"),
        ("sweep --config missing.toml", "missing.toml"),
        ("fit missing.csv", "not a file"),
        ("explore --delta 2", "delta"),
        ("reproduce other", "unknown paper"),
    ],
)
def test_bad_input_gets_one_line(jaxirl, line, cause):
    message, _ = jaxirl(line)
    assert cause in message
    assert "\n" not in message


def test_fit_keeps_awkward_labels_as_text(jaxirl, tmp_path):
    mdp = ji.envs.make("machine")
    log = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.8, temperature=1.0).policy, episodes=30, length=20).to_table()
    log.replace({"wear 01": "=1+1", "wear 02": r"$\nonsense$", "run": "$x$"}).to_csv(tmp_path / "log.csv", index=False)
    status, printed = jaxirl("fit log.csv --discount 0.5,0.8 --prior 3 --bootstrap 5 --out fit")
    assert status == 0
    assert "do not identify: a constant shift of" in printed
    assert "wear 07 and 3 more; the weight of wear 11." in printed  # no logged decision can depend on that state
    assert "'=1+1" in pd.read_csv(tmp_path / "fit" / "policy.csv")["state"].tolist()
    assert "=1+1" in ji.load(tmp_path / "fit").state.values
    assert "whose discount is" in jaxirl("fit log.csv --discount 0.9 --prior 3 --bootstrap 5 --out fit")[0]


def test_explore_compares_strategies(jaxirl, tmp_path):
    assert (
        jaxirl("explore --env obstacle-grid --strategy random --strategy follow-expert --seeds 3 --max-samples 200")[0]
        == 0
    )
    runs = ji.load(tmp_path / "results" / "explore")
    assert runs.regret.dims == ("env", "strategy", "seed", "samples")
    alone = ji.explore("obstacle-grid", "random", seeds=3, max_samples=200, progress=False)
    np.testing.assert_allclose(runs.regret.sel(env="obstacle-grid", strategy="random"), alone.regret)


def test_benchmark_checks_agreement(jaxirl, tmp_path, monkeypatch):
    from jaxirl import baseline

    assert jaxirl("benchmark --only soft")[0] == 0
    assert pd.read_csv(tmp_path / "results" / "benchmark" / "summary.csv")["agrees"].tolist() == [True]
    monkeypatch.setattr(baseline, "soft_values", lambda transitions, reward, discount: (reward, None))
    assert jaxirl("benchmark --only soft --overwrite")[0] == 1


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_nothing_is_lost_to_kills(tmp_path, kills):
    environments, rng = 12 * kills, np.random.default_rng(0)
    command = [
        *COMMAND,
        "sweep",
        "--size",
        "5",
        "--environments",
        str(environments),
        "--workers",
        "1",
        "--out",
        str(tmp_path),
    ]
    stored = set()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on ignoring it
    for kill in range(kills):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None and set(tmp_path.glob("chunks/*.npz")) <= stored:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.5))
            run.send_signal(signal.SIGINT if kill == 1 else signal.SIGKILL)
        assert run.returncode != 0
        assert stored < set(tmp_path.glob("chunks/*.npz"))
        stored = set(tmp_path.glob("chunks/*.npz"))
    subprocess.run(command, check=True, capture_output=True)
    expected = ji.sweep(["gridworld-simple"], ["lp-paper"], size=5, environments=environments, progress=False)
    xr.testing.assert_allclose(ji.load(tmp_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("paper", "figure"), [("horizon", "figure6"), ("aceirl", "figureE3")])
def test_the_quick_reproductions(jaxirl, tmp_path, paper, figure):
    status, printed = jaxirl(f"reproduce {paper} --quick --out run")
    assert status == 0
    assert "published cells" in printed
    assert (tmp_path / "run" / "figures" / f"{figure}.pdf").exists()
