"""Check what a method returned, and name the axes of every output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxirl.errors import require
from jaxirl.irl.method import Fit, Method, Problem
from jaxirl.numerics.status import Status, first_status
from jaxirl.planning.backups import NEVER
from jaxirl.planning.evaluation import uniform_policy
from jaxirl.planning.timescale import DEADLINE

Dims = tuple[str, ...]

_TABLES = [("state", "action"), ("step", "state", "action")]
_DIMS: dict[str, list[Dims]] = {
    "policy": _TABLES,
    "log_policy": _TABLES,
    "reward": [("state",), ("state", "action")],
    "weights": [("feature",)],
    **{name: [()] for name in ("log_likelihood", "objective", "iterations", "learned_discount", "status")},
}
_TAKEN = ("converged", "decisions", "discount", "horizon", "prior", "environment", "state", "action", "step", "feature")


def key(name: str, dims: Dims) -> str:
    """An output's key carries its axes, wherever its chunk travels."""
    return "/".join((name, *dims))


def parse(key: str) -> tuple[str, Dims]:
    name, *dims = key.split("/")
    return name, tuple(dims)


def by_name(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {parse(key)[0]: value for key, value in outputs.items()}


def named_axes(name: str, value: Any) -> tuple[Dims, Array]:
    """From an array, or a pair of its dimensions' names and the array."""
    dims, value = value if isinstance(value, tuple) else ([f"{name}_{at}" for at in range(np.ndim(value))], value)
    return (dims,) if isinstance(dims, str) else tuple(dims), jnp.asarray(value)


def _sizes(method: Method, problem: Problem) -> dict[str, int | None]:
    dynamics, features = problem.dynamics, problem.given_features
    n_features = dynamics.n_states if features is None else features.shape[-1]
    steps = problem.timescale.steps if problem.timescale.kind == DEADLINE else 0
    return {"state": dynamics.n_states, "action": dynamics.n_actions, "step": steps} | {
        "feature": n_features if method.linear else None
    }


def _labelled(method: Method, problem: Problem, name: str, value: Any, choices: list[Dims]) -> tuple[str, Array]:
    sizes, shape = _sizes(method, problem), np.shape(value)
    choices = [dims for dims in choices if sizes["step"] or "step" not in dims]
    fitting = [
        dims
        for dims in choices
        if len(dims) == len(shape) and all(sizes.get(dim) in (None, n) for dim, n in zip(dims, shape, strict=True))
    ]
    wanted = " or ".join(f"[{', '.join(f'{dim} {sizes.get(dim) or chr(8230)}' for dim in dims)}]" for dims in choices)
    require(fitting, f"{method.name} returned {name} with shape {list(shape)}; it must be {wanted or 'without steps'}")
    return key(name, fitting[0]), jnp.asarray(value)


def extra_outputs(method: Method, problem: Problem, extras: Mapping[str, Any]) -> dict[str, Array]:
    outputs = []
    for name, value in extras.items():
        free = name.isidentifier() and name not in (*_DIMS, *_TAKEN) and not name.endswith("status")
        require(free, f"{method.name} returned an extra called {name!r}; give it a plain name that no other output has")
        dims, value = named_axes(name, value)
        outputs.append(_labelled(method, problem, name, value, [dims]))
    return dict(outputs)


def fit_outputs(method: Method, problem: Problem) -> dict[str, Array]:
    """Run the method. Whatever it returned, the outputs hold a policy over allowed actions, its log, and a status."""
    fit = method.fit(problem)
    require(isinstance(fit, Fit), f"{method.name}.fit must return a jaxirl.Fit with a policy, not {type(fit).__name__}")
    require(fit.policy is not None, f"{method.name} returned a Fit with no policy")
    for name, choices in _DIMS.items():
        if getattr(fit, name) is not None:
            _labelled(method, problem, name, getattr(fit, name), choices)
    fit = _completed(problem, fit)
    given = {name: value for name in _DIMS if (value := getattr(fit, name)) is not None}
    fields = dict(_labelled(method, problem, name, value, _DIMS[name]) for name, value in given.items())
    return fields | extra_outputs(method, problem, fit.extras)


def _completed(problem: Problem, fit: Fit) -> Fit:
    dynamics, policy = problem.dynamics, jnp.asarray(fit.policy, jnp.result_type(float))
    chosen = ~dynamics.terminal[:, None]
    if policy.ndim == 3:
        chosen = chosen & (jnp.arange(len(policy)) < problem.horizon)[:, None, None]
    if dynamics.ended is not None:  # whatever stands there, such as 0 / 0, is never used
        policy = jnp.where(dynamics.terminal[:, None] & ~jnp.isfinite(policy), uniform_policy(dynamics).T, policy)
    total = policy.sum(-1, keepdims=True)
    invalid = (policy < -1e-6) | (jnp.abs(total - 1) > 1e-3)
    if dynamics.permitted is not None:
        kept = policy * dynamics.allowed
        rest = kept.sum(-1, keepdims=True)
        invalid |= rest == 0
        policy = jnp.where((kept != policy).any(-1, keepdims=True) & (rest > 0), kept / rest, kept)
    claimed = Status.CONVERGED if fit.status is None else fit.status
    status = first_status(
        (problem.tallies.sum() == 0, Status.TOO_LITTLE_DATA),
        (claimed > Status.FIXED_STEPS, claimed),
        (~jnp.isfinite(policy).all(), Status.NOT_FINITE),
        ((invalid & chosen).any(), Status.NOT_A_POLICY),
        otherwise=claimed,
    )
    log_policy = jnp.maximum(jnp.log(jnp.maximum(policy, 0)), NEVER) if fit.log_policy is None else fit.log_policy
    return replace(fit, policy=policy, log_policy=log_policy, status=status)
