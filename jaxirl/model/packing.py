"""Choose the cheapest storage for a transition matrix, and fill it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxirl.model.storage import Band, Dense, Overflow, Storage, Table
from jaxirl.numerics.loops import UNROLL_LIMIT
from jaxirl.shapes import Floats, HostArray

# Measured costs on a CPU, in multiply-adds of a stored probability.
GATHER_COST = 3
OVERFLOW_COST = 16

BLOCK_ENTRIES = 1 << 20  # bounds the temporary arrays, whatever the size of the matrix

Ints = HostArray


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float64, allocate: Any = np.empty) -> HostArray:
    """JAX shares a host array with the CPU device, with no copy, only if it is 64-byte aligned."""
    raw = allocate(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % 64)


aligned_zeros = partial(aligned_empty, allocate=np.zeros)


class _Block(NamedTuple):
    """The entries of a run of whole states."""

    entries: slice
    state: Ints
    action: Ints
    successor: Ints

    def shared_slots(self, n_states: int) -> tuple[Ints, Ints]:
        """Each entry's rank among its state's distinct successors, and each state's count of those."""
        local = self.state - self.state[0]
        distinct, inverse = np.unique(local * n_states + self.successor, return_inverse=True)
        counts = np.bincount(distinct // n_states)
        return inverse - (np.cumsum(counts) - counts)[local], counts


def _blocks(pattern: sparse.csr_array) -> Iterator[_Block]:
    n_states = pattern.shape[1]
    n_actions = pattern.shape[0] // n_states
    starts = pattern.indptr[::n_actions]
    cuts = np.searchsorted(starts, np.arange(0, pattern.nnz, BLOCK_ENTRIES))
    for first, last in pairwise(np.unique([*cuts, n_states])):
        bounds = pattern.indptr[first * n_actions : last * n_actions + 1]
        rows = np.repeat(np.arange(first * n_actions, last * n_actions), np.diff(bounds))
        entries = slice(bounds[0], bounds[-1])
        if len(rows):
            yield _Block(entries, rows // n_actions, rows % n_actions, pattern.indices[entries])


def _band_offsets(pattern: sparse.csr_array) -> Ints | None:
    n_states = pattern.shape[1]
    seen = np.zeros(2 * n_states, bool)
    seen[n_states] = True  # the LP needs each state among its own slots
    for block in _blocks(pattern):
        seen[block.successor - block.state + n_states] = True
        if seen.sum() > UNROLL_LIMIT:
            return None
    return np.flatnonzero(seen) - n_states


def _best_width(per_slot: Ints, slot_cost: float, overflow: bool) -> tuple[float, int]:
    """The cost and width of the best table, given how many entries fall in each slot."""
    spilled = per_slot.sum() - np.cumsum(per_slot)
    cost = np.arange(1, len(per_slot) + 1) * slot_cost + OVERFLOW_COST * spilled
    width = int(np.argmin(np.where(overflow | (spilled == 0), cost, np.inf))) + 1
    return float(cost[width - 1]), width


def _choose(pattern: sparse.csr_array, regular: bool) -> tuple[str, Any]:
    n_pairs, n_states = pattern.shape
    options: dict[str, tuple[float, Any]] = {"dense": (n_pairs * n_states, n_states)}
    lengths = np.bincount(np.diff(pattern.indptr), minlength=2)
    if not regular:
        per_slot = np.cumsum(lengths[::-1])[::-1][1:]
        options["own"] = _best_width(per_slot, n_pairs * (1 + GATHER_COST), True)
    if (offsets := _band_offsets(pattern)) is not None:
        options["band"] = (n_pairs * len(offsets), offsets)
    if min(cost for cost, _ in options.values()) > 1.5 * pattern.nnz:  # else sorting cannot pay
        per_slot = np.zeros(n_states, np.int64)
        for block in _blocks(pattern):
            per_slot += np.bincount(block.shared_slots(n_states)[0], minlength=n_states)
        options["shared"] = _best_width(per_slot, n_pairs + GATHER_COST * n_states, not regular)
    kind = min(options, key=lambda name: options[name][0])
    return kind, options[kind][1]


def pack(
    pattern: sparse.csr_array, data: NDArray[np.floating], row_scale: Any, *, regular: bool = False, width: int = 0
) -> tuple[Storage, tuple[Overflow, ...]]:
    """Store `data[..., entry] * row_scale[..., row]` at the entries of an `[S * A, S]` pattern.

    With `regular`, all actions of a state share their slots and nothing overflows. With a `width`, which no row may
    exceed, the layout depends on that alone.
    """
    n_states = pattern.shape[1]
    n_actions = pattern.shape[0] // n_states
    layout: Any
    kind, layout = _choose(pattern, regular) if not width else ("own", width)
    if width * (1 + GATHER_COST) > n_states:
        kind, layout = "dense", n_states
    width = len(layout) if kind == "band" else layout
    probs = aligned_zeros((*data.shape[:-1], n_actions, width, n_states))
    storage: Storage = Band(probs, tuple(layout.tolist())) if kind == "band" else Dense(probs)
    if kind in ("own", "shared"):
        index = aligned_zeros((n_actions if kind == "own" else 1, width, n_states), np.int32)
        index[:] = np.arange(n_states)
        storage = Table(probs, index)
    spills = []
    for block in _blocks(pattern):
        rows = block.state * n_actions + block.action
        values = data[..., block.entries] * row_scale[..., rows]
        if kind == "band":
            slot = np.searchsorted(layout, block.successor - block.state)
        elif kind == "shared":
            slot = block.shared_slots(n_states)[0]
        elif kind == "own":
            slot = np.arange(block.entries.start, block.entries.stop) - pattern.indptr[rows]
        else:
            slot = block.successor
        columns = (values, block.action, block.state, block.successor, slot)
        if not (fits := slot < width).all():
            spills.append([column[..., ~fits] for column in columns[:4]])
            columns = tuple(column[..., fits] for column in columns)  # type: ignore[assignment]
        values, action, state, successor, slot = columns
        probs[..., action, slot, state] = values
        if isinstance(storage, Table):
            storage.index[action if kind == "own" else 0, slot, state] = successor
    return storage, (_overflow(spills),) if spills else ()


def _overflow(spills: list[list[HostArray]]) -> Overflow:
    columns = [np.concatenate(parts, axis=-1) for parts in zip(*spills, strict=True)]
    # Padding to a power of two lets similar models share one compiled program.
    padding = (1 << (len(columns[1]) - 1).bit_length()) - len(columns[1])
    probs, *indices = (np.pad(c, [(0, 0)] * (c.ndim - 1) + [(0, padding)]) for c in columns)
    return Overflow(probs, *(index.astype(np.int32) for index in indices))


def union_pattern(matrices: list[sparse.csr_array]) -> tuple[sparse.csr_array, Floats]:
    """One pattern that covers every matrix, and each matrix's values on it."""
    pattern = sparse.csr_array(sum(abs(matrix) for matrix in matrices))
    pattern.sum_duplicates()
    entries = pattern.tocoo()
    if not pattern.nnz:
        return pattern, np.zeros((len(matrices), 0))
    return pattern, np.stack([matrix[entries.row, entries.col] for matrix in matrices])


def unpack(storage: Storage, overflow: Overflow | None) -> sparse.csr_array:
    """The `[S * A, S]` matrix of stationary storage."""
    n_actions, width, n_states = storage.probs.shape
    successors = np.broadcast_to(np.asarray(storage.successors(), np.int32), storage.probs.shape)
    data, indices = (np.moveaxis(np.asarray(array), -1, 0).flatten() for array in (storage.probs, successors))
    bounds = np.arange(0, len(data) + 1, width, dtype=np.int32 if len(data) < 2**31 else np.int64)
    matrix = sparse.csr_array((data, indices, bounds), shape=(n_states * n_actions, n_states))
    matrix.eliminate_zeros()
    if overflow is not None:
        rows = overflow.state * n_actions + overflow.action
        matrix = matrix + sparse.csr_array((overflow.probs, (rows, overflow.successor)), matrix.shape)
    matrix.sum_duplicates()
    return matrix
