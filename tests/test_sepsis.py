"""The ICU-Sepsis MDP (Choudhary, Gupta and Thomas 2024), from the data file of its package."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import jaxirl as ji


def test_returns_and_a_fit_to_the_clinicians():
    package = find_spec("icu_sepsis")
    if package is None:
        pytest.skip("needs the data file from: pip install --no-deps icu-sepsis")
    with np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz") as data:
        transitions, clinicians, features = data["tx_mat"], data["expert_policy"], data["state_cluster_centers"]
        reward, start = (transitions * data["r_mat"]).sum(-1), data["d_0"]
    terminal = np.arange(716) >= 713
    mdp = ji.MDP(ji.Dynamics.from_dense(transitions, terminal=terminal), reward, start)
    clinicians[terminal] = 1 / 25
    results = [ji.evaluate(mdp, policy, discount=1) for policy in (np.full((716, 25), 1 / 25), clinicians)]
    results.append(ji.solve(mdp, discount=1))
    assert all(result.converged for result in results)
    assert [result.value.values @ start for result in results] == pytest.approx([0.780, 0.782, 0.875], abs=5e-4)
    demos = ji.envs.simulate(mdp, clinicians, episodes=500, length=200)
    assert ji.fit(mdp, demos, features=features, discount=0.9).converged
