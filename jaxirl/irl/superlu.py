"""Sparse normal equations on the host: SuperLU factors them in one callback, and later ones solve."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback
from scipy import sparse

from jaxirl.numerics.linear import Operator
from jaxirl.shapes import HostArray, Scalar

_NO_FACTORS = -1


@dataclass
class _Kept:
    factors: Any
    solves_left: int


_kept: dict[int, _Kept] = {}  # by ticket, since only arrays can pass through compiled code
_tickets = itertools.count()


def solver(successors: Array, probs: Array, shift: Scalar, inflation: float, solves: int, needed: Scalar) -> Operator:
    """Solves `G' G + shift I`, with its diagonal inflated. Call it `solves` times: the last call frees the factors."""
    dtype = probs.dtype

    # A callback may run in a thread where x64 is off and would round, so floats cross as their bits.
    def bits(floats: Scalar) -> Array:
        return lax.bitcast_convert_type(jnp.asarray(floats, dtype), jnp.uint16)

    def floats(bits: Any) -> HostArray:
        return np.ascontiguousarray(bits).view(dtype)[..., 0]

    def factor(needed: Any, successors: Any, probs: Any, shift: Any) -> np.int32:
        factors = _factors(np.asarray(successors), floats(probs), floats(shift), inflation) if needed else None
        if factors is None:
            return np.int32(_NO_FACTORS)
        ticket = next(_tickets) % 2**31
        _kept[ticket] = _Kept(factors, solves)
        return np.int32(ticket)

    def substitute(ticket: Any, rhs: Any) -> HostArray:
        solution = np.full(len(rhs), np.nan)  # tells the interior-point loop, as a failed Cholesky does
        if ticket != _NO_FACTORS:
            kept = _kept[int(ticket)]
            solution, kept.solves_left = kept.factors.solve(floats(rhs)), kept.solves_left - 1
            if not kept.solves_left:
                del _kept[int(ticket)]
        return solution.astype(dtype)[:, None].view(np.uint16)

    ticket = _on_host(factor, np.int32(0), needed, successors, bits(probs), bits(shift))
    return lambda rhs: lax.bitcast_convert_type(_on_host(substitute, bits(rhs), ticket, bits(rhs)), dtype)


def _on_host(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`pure_callback` queues a copy of its arguments behind the running program, which on one core can hang for ever.

    So a CPU hands over its own buffers, which `function` must not keep.
    """
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)

    def in_place(_: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = function(*map(np.asarray, buffers))

    return lax.platform_dependent(
        *map(jnp.asarray, arguments),
        cpu=buffer_callback(in_place, shape, vmap_method="sequential"),
        default=lambda *arguments: jax.pure_callback(function, shape, *arguments, vmap_method="sequential"),
    )


def _factors(successors: HostArray, probs: HostArray, shift: HostArray, inflation: float) -> Any:
    """None if the matrix is singular."""
    from scipy.sparse.linalg import splu

    n_rows, _, n_states = probs.shape
    row, slot, state = np.nonzero(probs)
    places = (row * n_states + state, successors[slot, state])
    matrix = sparse.csr_array((probs[row, slot, state], places), (n_rows * n_states, n_states))
    normal = matrix.T @ matrix
    normal += sparse.diags_array(normal.diagonal() * (inflation - 1) + shift)
    try:
        return splu(normal.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        return None
