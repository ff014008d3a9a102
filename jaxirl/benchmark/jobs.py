"""The benchmark's jobs, each through jaxirl and through the NumPy baseline."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

import jaxirl as ji
from jaxirl import baseline, kernels
from jaxirl.benchmark.measure import Case, Rival, numpy_rival
from jaxirl.drivers.fitting import cases
from jaxirl.drivers.fitting.cases import DISCOUNTS
from jaxirl.drivers.fusing import Environment
from jaxirl.drivers.sweeping import cells as sweep_cells
from jaxirl.drivers.sweeping.experts import experts
from jaxirl.inputs.mdp import MDP
from jaxirl.planning.timescale import Timescale
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import Numbers

Options = dict[str, Any]

_FUSED_HORIZON = 20
_DENSE_ENTRIES = 1_000_000  # past this the dense form of sparse dynamics is never the faster


def forms(mdp: MDP) -> list[Any]:
    """The dynamics as the baseline could hold them."""
    matrix = mdp.dynamics.to_sparse()
    if matrix.nnz > np.prod(matrix.shape) / 2:
        return [mdp.dynamics.to_dense()]
    return [matrix] + ([mdp.dynamics.to_dense()] if np.prod(matrix.shape) <= _DENSE_ENTRIES else [])


def _target(*axes: Sequence[Any]) -> float:
    return 2 if np.prod([len(axis) for axis in axes]) > 1 else 1


def planning(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    """Values to 1e-6. The environments share their dynamics."""
    solvers = [partial(baseline.modified_policy_iteration, tolerance=1e-6), baseline.policy_iteration]
    solvers = solvers if mdps[0].dynamics.n_states <= 1_000 else solvers[:1]

    def numpy(variant: Any) -> Any:
        return [variant[0](variant[1], mdp.reward, discount)[0] for mdp in mdps for discount in discounts]

    return Case(
        lambda: ji.solve(mdps, discount=discounts, tolerance=1e-6, **options)["value"].values,
        [numpy_rival(numpy, product(solvers, forms(mdps[0])), _target(mdps, discounts))],
        tolerance=2e-6,
    )


def soft_planning(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    def numpy(form: Any) -> Any:
        return [baseline.soft_values(form, mdp.reward, discount)[0] for mdp in mdps for discount in discounts]

    return Case(
        lambda: ji.solve(mdps, discount=discounts, temperature=1.0, **options)["value"].values,
        [numpy_rival(numpy, forms(mdps[0]), _target(mdps, discounts))],
    )


def finite_planning(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    def numpy(form: Any) -> Any:
        passes = (baseline.backward(form, mdp.reward, 20, discount) for mdp in mdps for discount in discounts)
        plans = [(value, baseline.greedy(q)) for value, q in passes]
        return [value for value, _ in plans]

    return Case(
        lambda: ji.solve(mdps, discount=discounts, horizon=20, **options)["value"].values,
        [numpy_rival(numpy, forms(mdps[0]), _target(mdps, discounts))],
    )


def _some_policy(mdp: MDP) -> Any:
    return np.random.default_rng(0).dirichlet(np.ones(mdp.dynamics.n_actions), mdp.dynamics.n_states)


def evaluation(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    policy = _some_policy(mdps[0])

    def numpy(form: Any) -> Any:
        return [baseline.evaluate(form, policy, mdp.reward, discount) for mdp in mdps for discount in discounts]

    return Case(
        lambda: ji.evaluate(mdps, policy, discount=discounts, **options)["value"].values,
        [numpy_rival(numpy, forms(mdps[0]), _target(mdps, discounts))],
    )


def visits(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    policy = _some_policy(mdps[0])

    def numpy(form: Any) -> Any:
        return [baseline.occupancy(form, policy, mdp.start, discount) for mdp in mdps for discount in discounts]

    return Case(
        lambda: ji.occupancy(mdps, policy, discount=discounts, **options).values,
        [numpy_rival(numpy, forms(mdps[0]), _target(mdps, discounts))],
    )


def _log(mdp: MDP) -> tuple[Any, Any]:
    """Three decisions a state from a soft-optimal agent, and their counts."""
    policy = ji.solve(mdp, discount=0.9, temperature=1.0)["policy"]
    demos = ji.envs.simulate(mdp, policy, episodes=max(5, 3 * mdp.dynamics.n_states // 10), length=10)
    return demos, cases.count(demos, ji.MaxEnt(), Timescale())[0].T


def _optimisers(mdp: MDP) -> list[tuple[Any, str]]:
    """L-BFGS on each form of the dynamics, and jaxirl's own second-order methods on the natural one."""
    held = forms(mdp)
    return [
        *((form, "lbfgs") for form in held),
        *((form, "newton") for form in held[: 1 + (mdp.dynamics.n_states <= 100)]),
    ]


def maxent(mdps: Sequence[MDP], discounts: Sequence[float], options: Options) -> Case:
    """Each fit must reach the baseline's log-posterior, or better."""
    mdp, (demos, counts) = mdps[0], _log(mdps[0])
    features = None if cases.kernel_features(mdp, ji.MaxEnt()) is None else mdp.features

    def numpy(variant: Any) -> Any:
        return [baseline.maxent(variant[0], counts, d, features, method=variant[1])[2] for d in discounts]

    return Case(
        lambda: ji.fit(mdp, demos, discount=discounts, standard_errors=False, **options)["objective"].values,
        [numpy_rival(numpy, _optimisers(mdp), 10 if len(discounts) > 1 else 1)],
        agree=lambda ours, theirs: np.all((ours >= np.array(theirs) - 1e-3) & np.isclose(ours, theirs, rtol=1e-3)),
    )


def cross_validation(mdp: MDP, options: Options) -> Case:
    from jaxirl.drivers.fitting.splitting import Split

    demos, discounts = _log(mdp)[0], DISCOUNTS[1::4]
    split = Split.of(demos, 5, 0)
    by_unit = split.tally(demos, demos.pair, mdp.dynamics.allowed.size)
    folds = [by_unit[split.fold == k].sum(0).reshape(mdp.dynamics.n_actions, -1).T for k in range(5)]
    return Case(
        lambda: (
            ji.cross_validate(mdp, demos, discount=discounts, prior=10.0, intervals=False, **options)["score"].values
        ),
        [
            numpy_rival(
                lambda how: baseline.cross_validate(how[0], folds, discounts, mdp.features, method=how[1]),
                _optimisers(mdp),
            )
        ],
        agree=partial(np.allclose, rtol=1e-2),
    )


def sweep_data(task: str, environments: int, coverages: Sequence[float], horizon: int = 0) -> list[tuple[MDP, Any]]:
    """The MDP and the demonstrations of each of a sweep's environments and coverages."""
    mdps = [ji.envs.make(task, seed) for seed in range(environments)]
    walkers = [expert.walker for expert in experts(mdps, horizon > 0)]
    return [
        (walker.mdp, sweep_cells.demonstrations(walker, 0, at, coverage, horizon)[0])
        for at, walker in enumerate(walkers)
        for coverage in coverages
    ]


def _sweep(task: str, method: str, variable: str, options: Options, **axes: Any) -> Any:
    return ji.sweep(task, method, validate=False, progress=False, **axes, **options)[variable].values


def lp_sweep(task: str, environments: int, coverages: Sequence[float], options: Options, target: float = 6) -> Case:
    """HiGHS is timed on prepared matrices; the sweep also draws the data, plans and scores."""
    from scipy.optimize import linprog

    from jaxirl.baseline.lp import paper_program

    data = [
        (mdp.dynamics.to_sparse(), cases.count(demos, ji.LP(), Timescale())[0].T)
        for mdp, demos in sweep_data(task, environments, coverages)
    ]
    cells = [(*pair, discount) for pair in data for discount in DISCOUNTS]
    programs = [paper_program(*cell)[0] for cell in cells]

    def highs() -> Any:
        results = (linprog(**program, method="highs") for program in programs)
        return [
            -result.fun if result.success else baseline.lp_paper(*cell)[1]
            for result, cell in zip(results, cells, strict=True)
        ]

    return Case(
        lambda: _sweep(task, "lp-paper", "objective", options, environments=environments, coverage=coverages).ravel(),
        [Rival("HiGHS", [highs], target)],
        agree=lambda ours, theirs: np.allclose(ours, theirs, rtol=1e-6 if ours.dtype == float else 1e-2, atol=0),
    )


def paper_maxent_sweep(task: str, horizons: Sequence[int], options: Options) -> Case:
    method, coverages = ji.MaxEnt.paper(), [0.4, 1.6]
    data = [(*sweep_data(task, 1, [coverage], horizon)[0], horizon) for coverage in coverages for horizon in horizons]
    mdp = data[0][0]
    expert = experts([mdp], True)[0].policy.T
    features = None if cases.kernel_features(mdp, method) is None else mdp.features

    def numpy(form: Any) -> Any:
        first = method.first_weights(mdp.features.shape[1])
        policies = [
            baseline.maxent_paper(form, demos.state.reshape(-1, horizon), first, features)[1]
            for _, demos, horizon in data
        ]
        return [baseline.wrong_states(policy, expert) for policy in policies]

    return Case(
        lambda: _sweep(
            task, method.name, "error_count", options, environments=1, coverage=coverages, horizon=horizons
        ).ravel(),
        [numpy_rival(numpy, forms(mdp))],
        # Ascent at a fixed rate can oscillate, and then amplifies rounding: compare the mean.
        agree=lambda ours, theirs: abs(np.mean(ours) - np.mean(theirs)) <= 0.03 * mdp.dynamics.n_states,
    )


def exploration(env: str, seeds: int, episodes: int, rounds: int, options: Options) -> Case:
    """The two draw different random numbers, so their mean regrets must agree within four standard errors."""
    mdps = [ji.envs.make(env, seed) for seed in range(seeds)]
    horizon = mdps[0].horizon or 0
    worlds = [(mdp.dynamics.to_dense(), mdp.reward, mdp.start, horizon) for mdp in mdps]
    budget: Options = {"episodes_per_round": episodes, "max_samples": episodes * rounds * horizon, "seeds": seeds}

    def numpy() -> Any:
        return np.array(
            [baseline.explore(*world, "aceirl-paper", episodes, rounds, seed)[0] for seed, world in enumerate(worlds)]
        )

    def agree(ours: Any, theirs: Any) -> Any:
        gap = ours.mean(1) - theirs.mean(1)
        return abs(gap.mean()) <= 4 * gap.std() / np.sqrt(seeds) + 1e-3

    return Case(
        lambda: ji.explore(env, ji.AceIRL.paper(), progress=False, **budget, **options)["regret"].values,
        [Rival("NumPy", [numpy], 10)],
        agree=agree,
    )


def on_device(options: Options, function: Any, *arguments: Any) -> Any:
    """A call of a compiled function whose arguments are already on the device, as in a user's own loop."""
    device = Runtime(device=options.get("device")).devices()[0]
    double = options.get("precision", "float64") == "float64"
    with jax.enable_x64(double):
        placed = jax.device_put(arguments, device)

    def call() -> Any:
        with jax.enable_x64(double):
            return jax.tree.map(np.asarray, function(*placed))

    return call


def ace_instance(env: str, seed: int = 0, episodes: int = 50) -> tuple[Any, Any, Any]:
    """A hard (ACE): the start, the visits of random episodes, and dynamics pooled under a weak prior."""
    mdp = ji.envs.make(env, seed)
    horizon, (n_states, n_actions) = mdp.horizon or 0, mdp.dynamics.allowed.shape
    demos = ji.envs.simulate(
        mdp, np.full((n_states, n_actions), 1 / n_actions), episodes=episodes, length=horizon, seed=seed
    )
    counts = np.full((n_states, n_actions, n_states), 0.1 / n_states)
    np.add.at(counts, (demos.state, demos.action, demos.next_code), 1)
    pooled = np.broadcast_to(np.floor(counts.sum(-1)), (horizon, n_states, n_actions))
    return counts / counts.sum(-1, keepdims=True), mdp.start, pooled


def ace(env: str, options: Options) -> Case:
    transitions, start, counts = ace_instance(env)
    solve = on_device(options, kernels.solve_ace, ji.Dynamics.from_dense(transitions), start, counts, 50.0)
    return Case(
        lambda: solve().upper,
        [Rival("NumPy", [lambda: baseline.solve_ace(transitions, start, counts, 50.0)[2]], 1)],
        agree=partial(np.isclose, rtol=1e-3),
    )


def kernel(name: str, mdp: MDP, options: Options) -> Case:
    """One call of a public kernel."""
    reward, policy = mdp.reward, _some_policy(mdp)
    counts = np.random.default_rng(0).integers(10**5, 10**6, (20, *policy.shape)).astype(float)
    calls: dict[str, tuple[Any, ...]] = {
        "optimal_values": (
            lambda *a: kernels.optimal_values(*a).value,
            (reward, 0.9),
            lambda p: baseline.modified_policy_iteration(p, reward, 0.9)[0],
        ),
        "soft_values": (
            lambda *a: kernels.soft_values(*a).value,
            (reward, 0.9),
            lambda p: baseline.soft_values(p, reward, 0.9)[0],
        ),
        "evaluate": (kernels.evaluate, (policy, reward, 0.9), lambda p: baseline.evaluate(p, policy, reward, 0.9)),
        "occupancy": (
            kernels.occupancy,
            (policy, mdp.start, 0.9),
            lambda p: baseline.occupancy(p, policy, mdp.start, 0.9),
        ),
        "error_bound": (
            lambda d, n: kernels.error_bound(d, kernels.width(n)),
            (counts,),
            lambda p: baseline.error_bound(p, baseline.width(counts)),
        ),
    }
    ours, arguments, theirs = calls[name]
    return Case(on_device(options, jax.jit(ours), mdp.dynamics, *arguments), [numpy_rival(theirs, forms(mdp), 1)])


def analyse(mdp: Any, discount: Numbers) -> dict[str, Any]:
    """Values, soft values, occupancies and AceIRL's bound."""
    soft = kernels.soft_values(mdp.dynamics, mdp.reward, discount)
    seen = kernels.occupancy(mdp.dynamics, soft.policy, mdp.start, horizon=_FUSED_HORIZON)
    return {
        "best": kernels.optimal_values(mdp.dynamics, mdp.reward, discount).value,
        "soft": soft.value,
        "seen": seen.sum((0, 2)),
        "bound": kernels.error_bound(mdp.dynamics, kernels.width(1e8 * seen))[0].max(1),
    }


def _windy(seed: int) -> MDP:
    """A gridworld in which each state has its own chance of a move at random."""
    mdp = ji.envs.make("gridworld-simple", seed)
    moves, wind = mdp.dynamics.to_dense(), np.random.default_rng(seed).uniform(0, 0.3, (len(mdp.reward), 1, 1))
    return MDP(ji.Dynamics.from_dense((1 - wind) * moves + wind * moves.mean(1, keepdims=True)), mdp.reward, mdp.start)


def fused(own_vmap: bool, options: Options) -> Case:
    """`analyse` for 10 environments with their own dynamics and 20 discounts: by `fuse`, or under `jax.vmap`."""
    mdps = [_windy(seed) for seed in range(10)]

    def one(form: Any, mdp: MDP, discount: float) -> Any:
        soft, policy = baseline.soft_values(form, mdp.reward, discount)
        seen = baseline.occupancy(form, policy, mdp.start, horizon=_FUSED_HORIZON)
        bound = baseline.error_bound(form, baseline.width(1e8 * seen))
        best = baseline.modified_policy_iteration(form, mdp.reward, discount)[0]
        return best, bound[0].max(1), seen.sum((0, 2)), soft

    def numpy(each: Sequence[Any]) -> Any:
        return [one(form, mdp, discount) for form, mdp in zip(each, mdps, strict=True) for discount in DISCOUNTS]

    call = partial(ji.fuse, analyse, mdps, discount=DISCOUNTS, **options)
    if own_vmap:
        tables = (np.stack([getattr(mdp, name) for mdp in mdps]) for name in ("reward", "start"))
        stacked = Environment(ji.Dynamics.stack([mdp.dynamics for mdp in mdps]), *tables, None, None)  # type: ignore
        call = on_device(
            options, jax.jit(jax.vmap(jax.vmap(analyse, (None, 0)), (0, None))), stacked, np.array(DISCOUNTS)
        )
    return Case(
        lambda: np.stack([np.asarray(table) for _, table in sorted(call().items())], 2),
        [numpy_rival(numpy, zip(*map(forms, mdps), strict=True))],
    )
