"""The outside tools, as rivals on the jobs of `jaxirl.benchmark`."""

import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxirl as ji
from jaxirl import baseline
from jaxirl.benchmark import environments, jobs
from jaxirl.benchmark.jobs import Options
from jaxirl.benchmark.measure import Case, Rival, Suite, Timed
from jaxirl.drivers.fitting.cases import DISCOUNTS

BUS_LOG = Path(__file__).parents[2] / "shared" / "data" / "bus" / "group4.csv"


def quantecon(mdps: Sequence[ji.MDP], discounts: Sequence[float], target: float) -> Rival:
    """The sparse form, by modified policy iteration and, where that can be faster, by policy iteration."""
    from quantecon.markov import DiscreteDP

    matrix, pairs = mdps[0].dynamics.to_sparse(), mdps[0].dynamics.allowed.shape
    state, action = np.divmod(np.arange(matrix.shape[0]), pairs[1])
    models = [
        DiscreteDP(np.broadcast_to(baseline.planning.pairs(m.reward), pairs).flatten(), matrix, 0.5, state, action)
        for m in mdps
    ]

    def solve(method: str, discounts: Sequence[float] = discounts) -> Any:
        values = []
        for model in models:
            for model.beta in discounts:
                values.append(model.solve(method, epsilon=2e-6, max_iter=10**6).v)  # within epsilon / 2
        return values

    solve("mpi", [0.01])  # compiles its Numba code
    return Rival("QuantEcon", [partial(solve, method) for method in ("mpi", "pi")[: 1 + (pairs[0] < 1_000)]], target)


def mdpsolver(mdps: Sequence[ji.MDP], discounts: Sequence[float], target: float) -> Rival:
    """Only its `solve` is timed, not the loading of its lists."""
    import mdpsolver

    matrix, pairs = mdps[0].dynamics.to_sparse(), mdps[0].dynamics.allowed.shape
    bounds = matrix.indptr.tolist()

    def nested(flat: list[Any]) -> list[Any]:
        return [
            [flat[bounds[row] : bounds[row + 1]] for row in range(s * pairs[1], (s + 1) * pairs[1])]
            for s in range(pairs[0])
        ]

    lists = {"tranMatProbs": nested(matrix.data.tolist()), "tranMatColumns": nested(matrix.indices.tolist())}

    def solve(update: str) -> Timed:
        values, seconds = [], 0.0
        for mdp in mdps:
            rewards = np.broadcast_to(baseline.planning.pairs(mdp.reward), pairs).tolist()
            for discount in discounts:
                model = mdpsolver.model()
                model.mdp(discount=float(discount), rewards=rewards, **lists)
                began = time.perf_counter()
                model.solve(tolerance=1e-6, update=update)
                seconds += time.perf_counter() - began
                values.append(np.array(model.getValueVector()))
        return Timed(values, seconds)

    return Rival("mdpsolver", [partial(solve, update) for update in ("standard", "gs")], target)


def jaxdp(mdps: Sequence[ji.MDP], discounts: Sequence[float]) -> Rival:
    """Its policy iteration, compiled and run to convergence, both mapped and vectorised over the cells."""
    import chex
    from jaxdp.mdp.mdp import MDP
    from jaxdp.planning import PolicyIteration

    transitions = mdps[0].dynamics.to_dense().transpose(1, 2, 0)
    n_actions, n_states, _ = transitions.shape

    def one(transitions: Any, cell: Any) -> Any:
        reward = jax.numpy.broadcast_to(cell[0][None, :, None], transitions.shape)
        model = MDP(transition=transitions, reward=reward, initial=mdps[0].start, terminal=jax.numpy.zeros(n_states))
        method = PolicyIteration(gamma=cell[1])
        first = method.init(model, jax.numpy.full((n_actions, n_states), 1 / n_actions))
        return jax.lax.while_loop(
            lambda pair: abs(pair[0].v_val - pair[1].v_val).max() > 1e-9,
            lambda pair: (pair[1], method.update(model, pair[1])),
            (first, method.update(model, first)),
        )[1].v_val

    cells = np.repeat([mdp.reward for mdp in mdps], len(discounts), 0), np.tile(discounts, len(mdps))
    programs = [jax.jit(lambda t, cells: jax.lax.map(partial(one, t), cells)), jax.jit(jax.vmap(one, (None, 0)))]
    calls = [jobs.on_device({}, program, transitions, cells) for program in programs]
    chex.disable_asserts()
    for call in calls:
        call()
    chex.enable_asserts()
    return Rival("jaxdp", calls, 2)


def planning(options: Options) -> Case:
    mdps = environments("gridworld-hard")
    rivals = [quantecon(mdps, DISCOUNTS, 20), mdpsolver(mdps, DISCOUNTS, 10), jaxdp(mdps, DISCOUNTS)]
    return replace(jobs.planning(mdps, DISCOUNTS, options), rivals=rivals)


def large_mdp(family: str, n_states: int) -> ji.MDP:
    if family == "garnet":
        return ji.envs.make("garnet", states=n_states)
    return ji.envs.make("gridworld-simple", size=round(n_states**0.5), goals=n_states // 25)


def large_planning(family: str, n_states: int, discounts: Sequence[float], options: Options) -> Case:
    mdps = [large_mdp(family, n_states)]
    rivals = [quantecon(mdps, discounts, 2)]
    # It is the slower peer, and loads 80 bytes of nested lists a transition again for each discount.
    if n_states * len(discounts) <= 200_000:
        rivals.append(mdpsolver(mdps, discounts, 2))
    return Case(lambda: ji.solve(mdps, discount=discounts, tolerance=1e-6, **options)["value"].values, rivals, 2e-6)


def ace(env: str, options: Options) -> Case:
    """Both stop at a relative gap of 1e-3. Only Clarabel's own time counts, not CVXPY's setting up of the problem."""
    from benchmarks.ace_cvxpy import ace_problem

    problem = ace_problem(*jobs.ace_instance(env), 50.0)

    def clarabel() -> Timed:
        optimum = problem.solve(
            solver="CLARABEL", warm_start=False, tol_gap_rel=1e-3, tol_gap_abs=0.0, tol_feas=1e-3, tol_ktratio=1e-3
        )
        return Timed(optimum, problem.solver_stats.solve_time)

    return replace(
        jobs.ace(env, options), rivals=[Rival("Clarabel", [clarabel], 100)], agree=partial(np.isclose, rtol=2e-3)
    )


def bus_model() -> tuple[ji.MDP, pd.DataFrame]:
    """Rust's (1987) model of bus-engine replacement, and his sample."""
    transitions, features = np.zeros((90, 2, 90)), np.zeros((90, 2, 2))
    for jump, count in enumerate((1682, 2555, 55)):
        transitions[np.arange(90), 0, np.minimum(np.arange(90) + jump, 89)] += count / 4292
    transitions[:, 1] = transitions[0, 0]
    features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * np.arange(90)
    return ji.MDP(ji.Dynamics.from_dense(transitions), features=features), pd.read_csv(BUS_LOG).query(
        "in_rust_sample == 1"
    )


def _nfxp(mdp: ji.MDP, log: pd.DataFrame) -> Any:
    from econirl.datasets import rust_bus_reward_spec
    from econirl.estimators import NFXP

    model = NFXP(n_states=90, n_actions=2, discount=0.9999, utility=rust_bus_reward_spec(90))
    with warnings.catch_warnings(action="ignore"):
        model.fit(
            log, state="state", action="action", id="bus_id", transitions=mdp.dynamics.to_dense().transpose(1, 0, 2)
        )
    return model.log_likelihood_


def bus(options: Options) -> Case:
    mdp, log = bus_model()

    def ours() -> Any:
        demos = ji.Demonstrations.from_table(log, episode="bus_id")
        return ji.fit(mdp, demos, ji.MaxEnt(prior=None), discount=0.9999, standard_errors=True, **options)[
            "log_likelihood"
        ].values

    return Case(ours, [Rival("econirl NFXP", [partial(_nfxp, mdp, log)], 100)], 2e-3)


def bus_command() -> Case:
    """The whole command with an empty cache, against econirl's one fit. Each starts a new process."""
    from benchmarks.processes import command, probe

    mdp, log = bus_model()

    def ours() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            log.to_csv(f"{folder}/log.csv", index=False)
            np.savez(f"{folder}/model.npz", transitions=mdp.dynamics.to_dense(), features=mdp.features)
            command(folder, "fit log.csv --model model.npz --episode bus_id --out fit")
            return ji.load(f"{folder}/fit")["log_likelihood"].values

    def theirs() -> Any:
        return probe("from benchmarks.peers import _nfxp, bus_model\nout['fit'] = float(_nfxp(*bus_model()))")["fit"]

    # The two end at different discounts, which span 1.9 in log-likelihood.
    return Case(ours, [Rival("econirl NFXP", [theirs], 2)], 2.0)


def mce(options: Options) -> Case:
    """jaxirl must reach at least econirl's likelihood, with the same features and no prior."""
    from econirl.estimators import MCEIRL

    mdp = ji.envs.make("objectworld-linear")
    mdp = replace(mdp, features=mdp.features[:, ::10], feature_names=None)
    demos = ji.envs.simulate(mdp, ji.solve(mdp, discount=0.9, temperature=1.0)["policy"], episodes=30, length=10)
    log = demos.to_table().astype(int)

    def theirs() -> Any:
        model = MCEIRL(n_states=100, n_actions=9, discount=0.9, feature_matrix=mdp.features, compute_se=False)
        with warnings.catch_warnings(action="ignore"):
            transitions = mdp.dynamics.to_dense().transpose(1, 0, 2)
            model.fit(
                log, state="state", action="action", id="episode", next_state="next_state", transitions=transitions
            )
        return np.log(np.asarray(model.policy_)[demos.state, demos.action]).sum()

    return Case(
        lambda: (
            ji.fit(mdp, demos, ji.MaxEnt(prior=None), discount=0.9, standard_errors=False, **options)[
                "log_likelihood"
            ].values
        ),
        [Rival("econirl MCE-IRL", [theirs], 50)],
        agree=lambda ours, theirs: ours >= theirs - 1e-3,
    )


def peers(options: Options) -> Suite:
    suite: Suite = {"planning, 225 states, 10 x 20": partial(planning, options)}
    suite |= {f"(ACE), {env}": partial(ace, env, options) for env in ("double-chain", "four-paths")}
    if BUS_LOG.exists():
        suite |= {"bus, one fit": partial(bus, options), "bus, the cold command": bus_command}
    return suite | {"MaxEnt, 100 states, 300 rows": partial(mce, options)}


def large(options: Options) -> Suite:
    return {
        f"{family}, {n_states:,} states, {name}": partial(large_planning, family, n_states, discounts, options)
        for n_states in (10**4, 10**5, 10**6)
        for family in ("garnet", "grid")
        for name, discounts in (("discount 0.95", [0.95]), ("20 discounts", DISCOUNTS))
    }
