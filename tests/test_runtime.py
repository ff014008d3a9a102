"""Clusters, the limits of the machine, and long-lived processes."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from test_maxent import machine_log

import jaxirl as ji
from jaxirl import limits
from jaxirl.runtime import programs, running
from jaxirl.runtime.folder import RunFolder
from jaxirl.runtime.options import Runtime

DISCOUNTS = [0.2, 0.5, 0.7, 0.9]
SWEEP = {"size": 4, "environments": 3, "coverage": [0.3, 0.6], "discount": DISCOUNTS}


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**options, scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def programs_held():
    from jaxirl.runtime import programs

    return len(programs._programs)


def drivers():
    (mdp, demos), policy = machine_log(), np.full((12, 3), 1 / 3)
    fit = ji.fit(mdp, demos, discount=DISCOUNTS)
    return [
        lambda **options: ji.solve([mdp, mdp], discount=np.linspace(0, 0.9, 40), method="value-iteration", **options),
        lambda **options: ji.evaluate(mdp, policy, discount=np.linspace(0, 0.9, 40), **options),
        lambda **options: ji.occupancy(mdp, policy, discount=DISCOUNTS, **options),
        lambda **options: ji.fit(mdp, [demos, demos], discount=DISCOUNTS, **options),
        lambda **options: ji.cross_validate(mdp, demos, discount=DISCOUNTS, bootstrap=4, **options),
        lambda **options: ji.transfer(fit, mdp, **options),
        lambda **options: ji.explore(
            "obstacle-grid", "follow-expert", seeds=3, max_samples=20, progress=False, **options
        ),
        lambda **options: ji.sweep(method="cloning", progress=False, **SWEEP, **options),
    ]


def test_every_driver_gives_the_same_through_a_cluster_that_grows_and_shrinks(client, tmp_path, monkeypatch, jaxirl):
    (first,), chunks = client.run(os.getpid).values(), []

    def grow(_):
        chunks.append(1)
        if len(chunks) == 3:
            client.cluster.scale(2)
            client.wait_for_workers(2)
            time.sleep(1)  # a run counts the workers once a second

    solve, *others = drivers()
    with monkeypatch.context() as patch:
        patch.setattr(running, "progress_bar", lambda *_: grow)
        result = solve(client=client, chunk_size=1)
    xr.testing.assert_allclose(result, solve())
    assert list(client.run(programs_held).values()) == [1, 1]  # the late worker took part
    for driver in others:
        xr.testing.assert_allclose(driver(client=client, chunk_size=2), driver())

    # A worker, which alone knows its device, sizes the chunks and times a dry run.
    chunks.clear()
    with monkeypatch.context() as patch:
        patch.setattr(running, "progress_bar", lambda *_: chunks.append)
        xr.testing.assert_allclose(others[-1](client=client, batching="vmap"), others[-1]())
        assert chunks[0] == 48
        patch.setattr(Runtime, "devices", None)
        assert ji.sweep(method="cloning", client=client, dry_run=True, **SWEEP).seconds > 0

    machine_log()[1].to_table().to_csv("log.csv", index=False)
    for flags in (f"--out far --scheduler {client.scheduler.address}", "--out near"):
        assert jaxirl(f"fit log.csv --method cloning --discount 0.5 {flags}")[0] == 0
    xr.testing.assert_allclose(ji.load("far"), ji.load("near"))

    victims, save = [first], RunFolder.save

    def kill_and_save(*arguments):
        if victims:
            psutil.Process(victims.pop()).kill()
        save(*arguments)

    monkeypatch.setattr(RunFolder, "save", kill_and_save)
    xr.testing.assert_allclose(others[-1](out=tmp_path / "run", client=client, chunk_size=2), others[-1]())
    assert not victims


def test_a_worker_with_another_version_is_refused(client, switch, monkeypatch):
    monkeypatch.setattr(ji, "__version__", "99")
    with pytest.raises(ji.InputError, match="a Dask worker has another jaxirl"):
        ji.solve(switch, [0, 1], discount=0.9, client=client)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "groups/job/step/memory.max": "max",
            "groups/job/memory.max": "900000000",
            "groups/job/memory.current": "800000000",
            "groups/job/memory.stat": "anon 1\ninactive_file 100000000\n",
            "groups/job/step/cpu.max": "max 100000",
            "groups/job/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "groups/memory/memory.limit_in_bytes": "900000000",
            "groups/memory/memory.usage_in_bytes": "700000000",
            "groups/memory/memory.stat": "total_rss 1\n",
            "groups/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "groups/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["version 2, under Slurm", "version 1, in a container"],
)
def test_a_control_groups_limits_count(files, tmp_path, monkeypatch, switch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(limits, "_cpu_quota", limits._cpu_quota.__wrapped__)
    assert limits.cores() == 1
    with pytest.raises(ji.InputError, match=r"0\.48 GB of memory, and 0\.20 GB is available"):
        ji.solve(switch, [0, 1], discount=np.full(10, 0.5), horizon=10**6)


def test_ulimit_counts():
    script = """
import resource, numpy as np, psutil, jaxirl as ji
switch = ji.Dynamics.from_dense([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
ji.solve(switch, [0, 1], discount=0.5)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, -1))
ji.solve(switch, [0, 1], discount=np.full(50, 0.5), horizon=10**6)
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "InputError: the result needs about 2.40 GB of memory, and 1.00 GB" in errors


def test_old_programs_are_dropped_while_other_threads_run(monkeypatch):
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(programs, "_MOST_PROGRAMS", 2)

    def visits(size):
        return ji.occupancy(ji.envs.make("garnet", states=size), np.full((size, 4), 0.25), horizon=3).sum().item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(visits, range(3, 8))) == pytest.approx([3] * 5)
    assert len(programs._programs) <= 2


@pytest.mark.slow
def test_three_hundred_new_shapes_level_off():
    script = """
import numpy as np, psutil, jaxirl as ji
for size in range(5, 305):
    mdp = ji.envs.make("garnet", states=size // 2, actions=2 + size % 2)
    demos = ji.envs.simulate(mdp, np.ones_like(mdp.reward) / mdp.dynamics.n_actions, episodes=5, length=5)
    assert ji.fit(mdp, demos, features=mdp.reward[..., None], discount=0.9, standard_errors=False).converged
    print(psutil.Process().memory_info().rss)
"""
    memory = np.array(
        subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout.split(), int
    )
    assert memory[200:].max() < 1.15 * memory[100:200].max()
