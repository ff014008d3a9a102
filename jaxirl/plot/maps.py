"""Rewards and policies where their states lie: on a grid, or on the graph of the dynamics."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.sparse.csgraph import shortest_path

from jaxirl.drivers.fitting import reuse
from jaxirl.drivers.planning.solvers import solve
from jaxirl.drivers.sweeping.measures import TRUE_DISCOUNT
from jaxirl.errors import require
from jaxirl.inputs.arrays import arranged_policy
from jaxirl.inputs.mdp import MDP
from jaxirl.plot.canvas import BLACK, GREY, RED, label, panels, text
from jaxirl.routing import moves as routing
from jaxirl.shapes import Floats, HostArray

_MOST_NODES = 2_000
_NAMED_NODES = 40


def shade(axis: Axes, mdp: MDP, values: Floats, title: str, faint: bool = False) -> None:
    image = axis.imshow(
        values.reshape(mdp.grid or ()), cmap="Oranges" if faint else "viridis", alpha=0.5 if faint else 1
    )
    axis.set(xticks=[], yticks=[])
    axis.spines[:].set_visible(True)
    label(axis, title=title)
    if not faint:
        axis.figure.colorbar(image, ax=axis, shrink=0.7, pad=0.02).ax.tick_params(labelsize=7)


def arrows(axis: Axes, mdp: MDP, successor: HostArray, colours: Any = BLACK) -> None:
    """From each state of a grid; a dot where it stays."""
    states, width = np.arange(len(successor)), (mdp.grid or (0, 0))[1]
    (row, column), (to_row, to_column) = (
        np.divmod(states, width),
        np.divmod(np.where(successor < 0, states, successor), width),
    )
    style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1.7, "pivot": "middle", "width": 0.007}
    axis.quiver(column, row, to_column - column, to_row - row, color=colours, **style)


def _tables(fit: xr.Dataset, mdp: MDP) -> tuple[MDP, Floats, Floats]:
    """The reward of each state's likeliest action, and the policy, in the MDP's order."""
    require("reward" in fit and "policy" in fit, "this figure needs a fit with a reward and a policy")
    fit = fit.isel(step=0, missing_dims="ignore")
    extra = set(fit["policy"].dims) - {"state", "action"}
    require(not extra, f"this figure needs one fit; select along {', '.join(map(str, extra))} with .sel")
    mdp = reuse.labelled(fit, mdp) if "state" in fit.coords else mdp
    policy = arranged_policy(mdp.matcher(), fit["policy"]).values
    return mdp, _when_taken(reuse.stored_reward(fit, mdp).values, policy), policy


def _when_taken(reward: Floats, policy: Floats) -> Floats:
    return reward if reward.ndim == 1 else reward[np.arange(len(reward)), policy.argmax(1)]


def _successors(mdp: MDP, policy: Floats) -> HostArray:
    rows = mdp.dynamics.at(0).to_sparse()[np.arange(len(policy)) * policy.shape[1] + policy.argmax(1)]
    return np.where(rows.sum(1) > 0, rows.argmax(1), -1)


def grid(fit: xr.Dataset, mdp: MDP, discount: float = TRUE_DISCOUNT) -> Figure:
    """A fit's reward and policy on the MDP's grid; beside the true ones at `discount`, if it has a reward.

    An arrow is red where the learned action is not optimal.
    """
    require(mdp.grid is not None, "this figure needs an MDP with a grid; draw others with graph")
    mdp, reward, policy = _tables(fit, mdp)
    shown, colours = {"learned": (reward, policy)}, np.full(len(policy), BLACK)
    if mdp.reward is not None and mdp.reward.ndim < 3:
        best = solve(mdp, discount=discount, horizon=np.inf)["policy"].values
        shown = {"true": (_when_taken(mdp.reward, best), best)} | shown
        colours[best[np.arange(len(best)), policy.argmax(1)] == 0] = RED
    figure, axes = panels(2, len(shown), width=3.0, height=3.0)
    for (top, bottom), (name, (values, chances)) in zip(axes.T, shown.items(), strict=True):
        shade(top, mdp, values, f"{name} reward")
        shade(bottom, mdp, values, f"{name} policy", faint=True)
        arrows(bottom, mdp, _successors(mdp, chances), colours.tolist() if name == "learned" else BLACK)
    return figure


def _placed(moves: routing.Moves) -> Floats:
    """So that distances follow the numbers of moves: classical scaling, and then stress majorisation."""
    size = moves.n_states
    apart = shortest_path(routing.graph(moves.source, moves.target, 1, size), directed=False, unweighted=True)
    apart[np.isinf(apart)] = apart[np.isfinite(apart)].max() + 1
    centred = apart**2 - (apart**2).mean(0)
    sizes, directions = np.linalg.eigh((centred.mean(1, keepdims=True) - centred) / 2)
    places = directions[:, [-1, -min(2, size)]] * np.sqrt(sizes[[-1, -min(2, size)]].clip(0))
    places += 0.1 * np.random.default_rng(0).standard_normal(places.shape)
    pull = (apart > 0) / np.maximum(apart, 1) ** 2
    for _ in range(100 if size < 500 else 10):
        offsets = places[:, None] - places
        wanted = places + offsets * (apart / np.linalg.norm(offsets, axis=2).clip(1e-9))[..., None]
        places = (places + (pull[..., None] * wanted).sum(1) / pull.sum(1, keepdims=True).clip(1e-9)) / 2
    return np.asarray(places)


def graph(fit: xr.Dataset, mdp: MDP) -> Figure:
    """A fit's reward as each state's colour, and its likeliest move as an arrow, on the graph of the dynamics.

    States stand at the MDP's `coordinates`, if it has any.
    """
    mdp, reward, policy = _tables(fit, mdp)
    require(mdp.coordinates is not None or len(policy) <= _MOST_NODES, f"past {_MOST_NODES:,} states, give coordinates")
    moves, successor = routing.Moves(mdp.dynamics.at(0)), _successors(mdp, policy)
    places = _placed(moves) if mdp.coordinates is None else mdp.coordinates
    figure, axes = panels(1, 1, width=5.6, height=4.8)
    axis, going = axes[0, 0], (successor >= 0) & (successor != np.arange(len(policy)))
    ends = np.unique(np.sort([moves.source, moves.target], 0), axis=1)
    axis.plot(
        *np.pad(places[ends.T], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2).T,
        color=GREY,
        linewidth=0.4,
        alpha=0.5,
    )
    steps = 0.8 * (places[successor[going]] - places[going])
    axis.quiver(*places[going].T, *steps.T, angles="xy", scale_units="xy", scale=1, width=0.004, zorder=2)
    dots = axis.scatter(*places.T, np.clip(6_000 / len(places), 4, 160), reward, zorder=3)
    for name, place in zip(mdp.states, places, strict=True) if len(places) <= _NAMED_NODES else ():
        axis.annotate(text(name), place, (0, 9), textcoords="offset points", ha="center", fontsize=8, zorder=4)
    figure.colorbar(dots, ax=axis, shrink=0.7, label="reward")
    axis.set_aspect("equal", "datalim")
    axis.set_axis_off()
    return figure
