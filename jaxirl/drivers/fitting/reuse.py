"""Use a fit, fresh or loaded: score a new log, or plan with its reward in other dynamics."""

import json
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr
from scipy import sparse

from jaxirl.drivers.gathering import as_demonstrations, as_model
from jaxirl.drivers.planning.solvers import solve
from jaxirl.errors import require
from jaxirl.files.agents import Agent
from jaxirl.inputs.mdp import MDP
from jaxirl.planning.timescale import DEADLINE, DISCOUNTED, LOOKAHEAD
from jaxirl.runtime.options import Options


def score(fit: xr.Dataset, demos: Any, by: str | None = None) -> xr.Dataset:
    """A log's `log_likelihood` under a fit's policy, the `accuracy` of its likeliest actions, and its `decisions`.

    `by="episode"` or `"decision"` gives them for each, under the log's names for its episodes or rows.
    """
    agent, policy = Agent.of(fit), fit["policy"]
    require(by in (None, "episode", "decision"), f"by must be 'episode', 'decision' or None, not {by!r}")
    log = as_demonstrations(demos).relabelled(policy["state"].values, policy["action"].values)
    by_step = agent.timescale == DEADLINE and "step" in policy.dims
    policy = policy.transpose(..., *["step"] * by_step, "action", "state")
    batch, places = policy.isel(step=0, action=0, state=0, drop=True, missing_dims="ignore"), log.pair
    if by_step:
        longest, covered = log.lengths.max(), policy.sizes["step"]
        require(longest <= covered, f"an episode has {longest} decisions, and the policy covers {covered}")
        places = places + log.step * len(log.states) * len(log.actions)
    group = {None: np.zeros(len(log), np.int32), "episode": log.episode, "decision": np.arange(len(log))}[by]
    counts = sparse.csr_array((log.weights, (group, places)), (group[-1] + 1, policy.size // batch.size))
    counts.eliminate_zeros()
    likeliest, decisions = policy.values == policy.values.max(-2, keepdims=True), counts.sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        tables = np.log(policy.values), likeliest / likeliest.sum(-2, keepdims=True)
        likelihood, matched = (
            (counts @ table.reshape(batch.size, -1).T).T.reshape(*batch.shape, -1) for table in tables
        )
        dims, accuracy = (*batch.dims, by or "all"), matched / decisions
    decisions = decisions.astype(int) if log.weight is None else decisions
    variables = {"log_likelihood": (dims, likelihood), "accuracy": (dims, accuracy), "decisions": (dims[-1], decisions)}
    result = xr.Dataset(variables, batch.coords)
    if by == "decision":
        result = result.assign_coords(decision=log.rows.to_numpy())
        return result.sortby("decision") if log.rows.is_unique else result
    names = np.arange(log.n_episodes) if log.episodes is None else log.episodes
    return result.assign_coords(episode=names) if by else result.squeeze("all")


def transfer(fit: xr.Dataset, dynamics: Any, **options: Unpack[Options]) -> xr.Dataset:
    """What the fitted agent would do in other dynamics: its reward, solved at its timescale and temperature."""
    agent, settings = Agent.of(fit), json.loads(fit.attrs["settings"])
    require("reward" in fit, f"{settings['method']} learns no reward, so it has nothing to transfer")
    require(
        agent.temperature is not None,
        f"{settings['method']}'s policy is neither optimal for its reward nor soft at temperature 1, so its agent is"
        " unknown; set temperature in its class, and fit again",
    )
    mdp = as_model(dynamics, fit["state"].values)
    matcher = mdp.matcher()
    table = matcher.arrange("the fit", fit["reward"], ("state", "action"), extra_ok=True)
    require(
        not settings["estimated_model"]
        or all(matcher.labels[dim] is getattr(mdp, f"{dim}s") for dim in matcher.labels),
        "the fit took its states and actions from a log, so the new dynamics need labels: pass an MDP that has them",
    )
    values = matcher.complete("the fit's reward", table).values
    live = ~mdp.dynamics.terminal.reshape(-1, *[1] * (len(table.cell_shape) - 1))
    coords = {dim: labels for dim, labels in table.batch.items() if labels is not None}
    reward = xr.DataArray(values * live, coords, (*table.batch, *(table.dims or ())))
    return _plan(fit, agent, mdp, reward, **options)


def _plan(fit: xr.Dataset, agent: Agent, mdp: MDP, reward: xr.DataArray, **options: Unpack[Options]) -> xr.Dataset:
    def setting(*names: str) -> Any:
        return next(fit[name] for name in names if name in fit.variables)

    horizon = None if agent.timescale == DISCOUNTED else setting("best_horizon", "horizon") + agent.extra_backups
    discount = setting("learned_discount", "best_discount", "discount")
    mdp = replace(mdp, horizon=None, final_value=None)  # the agent's own count, not the model's
    plan = solve(mdp, reward, discount=discount, horizon=horizon, temperature=agent.temperature, **options)
    return plan.isel(step=0) if agent.timescale == LOOKAHEAD else plan


def shown_agent(fit: xr.Dataset, mdps: list[MDP], agent: Agent) -> Agent:
    """For a method that declares no temperature: 0 if its policies are greedy, or 1 if a soft plan gives them."""
    if not fit["converged"].any():
        return agent
    policy = fit["policy"].where(fit["converged"], 0).isel(state=~mdps[0].dynamics.terminal)
    if ((policy == 0) | (policy == policy.max("action"))).all() and (policy == 0).where(fit["converged"], False).any():
        return agent._replace(temperature=0.0)
    at = dict(zip(fit["converged"].dims, np.argwhere(fit["converged"].values)[-1], strict=True))
    cell, mdp, soft = fit.isel(at), mdps[at.get("environment", 0)], agent._replace(temperature=1.0)
    live = xr.DataArray(~mdp.dynamics.terminal, dims="state")
    planned = _plan(cell, soft, mdp, cell["reward"].fillna(0) * live)["policy"]
    return soft if (abs(planned - cell["policy"]) * live).max() < 1e-4 else agent
