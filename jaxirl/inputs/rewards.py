"""Rewards in every form, reduced to `[S]`, `[S, A]` or `[steps, S, A]`."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxirl.errors import InputError, require
from jaxirl.inputs.arrays import TABLE, Arranged, Matcher
from jaxirl.inputs.labels import Labels
from jaxirl.model.dynamics import Dynamics
from jaxirl.model.validation import axis_order
from jaxirl.shapes import Floats

BY_STEP = "TSA"
_CORE = (*TABLE, "next_state")


def arranged_reward(matcher: Matcher, value: Any, order: str | None = None) -> Arranged:
    """The reward that each pair earns on average. It is -inf where an action is not allowed."""
    if isinstance(value, list | tuple) and value and all(map(sparse.issparse, value)):
        value = np.stack([matrix.toarray() for matrix in value])
    dynamics, table = matcher.dynamics, matcher.arrange("reward", value, _CORE)
    sizes = {"state": dynamics.n_states, "action": dynamics.n_actions, "next_state": dynamics.n_states}
    values, dims, shape = table.values, table.dims, table.cell_shape
    stated = order is not None and order.upper() != BY_STEP
    if dims is None and len(shape) == 3:
        require(
            order or len({*shape, *sizes.values()}) > 1 or shape[0] == 1,
            f"a reward of shape {list(shape)} may depend on the next state or on the step. Say which with"
            " reward_order: 'SAS' for [S, A, S'], 'ASS' for [A, S, S'], or 'TSA' for [steps, S, A]",
        )
        dims = axis_order(order, "reward_order") if order and stated else TABLE
        values = values.transpose([dims.index(dim) for dim in _CORE if dim in dims])
    elif dims is None:
        require(not stated, f"reward_order is for a reward with three axes, not {len(shape)}")
        dims = TABLE[1 : 1 + len(shape)]
    dims = tuple(dim for dim in _CORE if dim in dims)
    batch, found = values.shape[: len(table.batch)], values.shape[len(table.batch) :]
    fits = 0 < len(dims) == len(found) and all(sizes.get(dim, n) == n for dim, n in zip(dims, found, strict=True))
    pair = [sizes["state"], sizes["action"]]
    require(
        fits,
        f"reward must have shape [{pair[0]}], {pair} or [steps, {pair[0]}, {pair[1]}], not {list(shape)}. If it depends"
        " on the next state, give its reward_order, such as 'SAS'; name any other axis with an xarray.DataArray",
    )
    if dims not in (TABLE, TABLE[1:], TABLE[1:2]):
        values = values.reshape(*batch, *(found[dims.index(dim)] if dim in dims else 1 for dim in _CORE))
        if "next_state" in dims:
            values = _expected(dynamics, values)
        else:
            values = np.broadcast_to(values[..., 0], (*values.shape[:-3], *pair))
        values = values if "step" in dims or values.shape[-3] > 1 else values[..., 0, :, :]
    table = matcher.complete("reward", table._replace(values=values), forbidding=True)
    if table.values.min(initial=0) == -np.inf:
        options = table.values if len(table.cell_shape) > 1 else table.values[..., None]
        stuck = ~((options > -np.inf) & dynamics.allowed).any(-1) & ~dynamics.terminal
        if stuck.any():
            state = matcher.labels["state"][np.argwhere(stuck)[0, -1]].item()
            raise InputError(f"the reward is -inf for every action in state {state!r}; mark that state terminal")
    return table


def depends_on_arrival(value: Any, order: str | None) -> bool:
    """Whether it may, so that each environment's dynamics give it another mean."""
    return order is not None or hasattr(value, "keys") or "next_state" in getattr(value, "dims", ())


def _expected(dynamics: Dynamics, values: Floats) -> Floats:
    """`[..., steps, S, A, S']`, where an axis may have one entry, to `[..., steps, S, A]`."""
    batch, given = values.shape[:-4], values.shape[-4]
    steps = min((count for count in (given, dynamics.n_steps or 1) if count > 1), default=1)
    full = np.broadcast_to(values, (*batch, given, dynamics.n_states, dynamics.n_actions, dynamics.n_states))
    means: list[Any] = []
    for step in range(steps):
        moves = dynamics.at(step).to_sparse().tocoo()
        earned = full[..., step % given, *np.divmod(moves.row, dynamics.n_actions), moves.col] * moves.data
        means.append([np.bincount(moves.row, row, moves.shape[0]) for row in earned.reshape(int(np.prod(batch)), -1)])
    return np.stack(means, axis=1).reshape(*batch, steps, dynamics.n_states, dynamics.n_actions)


def refuse_dropped(dynamics: Dynamics, states: Labels, rows: Floats) -> None:
    """No action is taken in a terminal state, so a reward there must be 0, or the cost that most states have.

    `rows` is `[..., S, A]` or `[..., S, 1]`.
    """
    if dynamics.ended is None or dynamics.terminal.all():
        return
    terminal = dynamics.terminal
    ends = np.where(rows[..., terminal, :] == -np.inf, 0, rows[..., terminal, :])
    if not ends.any():
        return
    like_first = (np.isclose(rows, ends[..., :1, :], atol=0) | (rows == -np.inf) | ~dynamics.allowed).all(-1)
    uniform = like_first[..., terminal].all(-1) & (like_first[..., ~terminal].mean(-1) >= 0.5)
    if (dropped := ends.any(-1) & ~uniform[..., None]).any():
        state = states[terminal][np.argwhere(dropped)[0, -1]].item()
        raise InputError(
            f"state {state!r} is terminal, so no action is taken there and its reward would never be earned. Give what"
            " it is worth as final_value, such as final_value=reward; or final_value=0 if it is worth nothing"
        )
