"""Store different dynamics in arrays of one shape, so that one compiled program serves them all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxirl.model.packing import GATHER_COST, OVERFLOW_COST
from jaxirl.model.storage import Band, Dense, Overflow, Spread, Storage, Table
from jaxirl.numerics.loops import UNROLL_LIMIT
from jaxirl.shapes import HostArray

# Each rung is a multiple of a vector's 8 numbers, and at most doubles the one below.
SIZES = (16, 32, 64, 104, 152, 208, 256)
_WIDTHS = (1, 2, 3, 4, 6, 9, 12, 16, 24, 32, 48, 64, SIZES[-1])

Extras = tuple[Overflow | Spread, ...]


class Layout(NamedTuple):
    """All that a compiled program fixes about a storage and its extras."""

    kind: type[Storage]
    shape: tuple[int, ...]  # of the probabilities: [..., A, K, S]
    offsets: tuple[int, ...] = ()
    own_slots: bool = False
    overflow: int = 0
    spread: bool = False

    @classmethod
    def of(cls, storage: Storage, extras: Extras) -> "Layout":
        overflow = sum(len(extra.state) for extra in extras if isinstance(extra, Overflow))
        own = isinstance(storage, Table) and len(storage.index) > 1
        spread = len(extras) > bool(overflow)
        return cls(type(storage), storage.probs.shape, getattr(storage, "offsets", ()), own, overflow, spread)

    @property
    def entries(self) -> int:
        return math.prod(self.shape) + self.overflow

    @property
    def lookups(self) -> int:
        """For one state, in one backup."""
        return (self.kind is Table) * (self.shape[-3] if self.own_slots else 1) * self.shape[-2]

    @property
    def cost(self) -> int:
        """Of one backup, in multiply-adds."""
        return math.prod(self.shape[-3:]) + GATHER_COST * self.lookups * self.shape[-1] + OVERFLOW_COST * self.overflow

    def _as_table(self, width: int, n_states: int) -> "Layout":
        """Or dense, where that is the cheaper."""
        dense = width * (1 + GATHER_COST * self.own_slots) >= n_states or n_states <= SIZES[0]
        shape = (*self.shape[:-2], n_states if dense else width, n_states)
        return self._replace(kind=Dense if dense else Table, shape=shape, offsets=(), own_slots=self.own_slots > dense)

    def rounded(self) -> "Layout":
        """The next of a few layouts, for at most `SIZES[-1]` states and no extras."""
        n_states = next(size for size in SIZES if size >= self.shape[-1])
        width = n_states if self.kind is Dense else next(width for width in _WIDTHS if width >= self.shape[-2])
        return self._as_table(width, n_states)


def common(layouts: Sequence[Layout]) -> Layout:
    """One that can hold each of these, which differ only in their slots and extras."""
    kinds, first = {layout.kind for layout in layouts}, layouts[0]
    offsets = tuple(sorted({offset for layout in layouts for offset in layout.offsets}))
    most = {name: max(getattr(layout, name) for layout in layouts) for name in ("own_slots", "overflow", "spread")}
    if kinds == {Band} and len(offsets) <= UNROLL_LIMIT:
        return first._replace(shape=(*first.shape[:-2], len(offsets), first.shape[-1]), offsets=offsets, **most)
    return first._replace(**most)._as_table(max(layout.shape[-2] for layout in layouts), first.shape[-1])


def with_copies(table: HostArray, n_states: int) -> HostArray:
    """More states, each a copy of the last. Nothing leads to them, so they change no value and no norm."""
    return table if table.shape[-1] == n_states else table.take(np.arange(n_states), -1, mode="clip")


def _zero_padded(array: Any, shape: tuple[int, ...]) -> HostArray:
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _storage(storage: Storage, layout: Layout) -> Storage:
    n_actions, width, n_states = layout.shape[-3:]
    probs = with_copies(np.asarray(storage.probs), n_states)
    if isinstance(storage, Band) and layout.kind is Band:
        wider = np.zeros(layout.shape)
        wider[..., np.searchsorted(layout.offsets, storage.offsets), :] = probs
        return Band(wider, layout.offsets)
    if isinstance(storage, Dense):
        return Dense(_zero_padded(probs, layout.shape))
    index = with_copies(np.asarray(storage.successors(), np.int32), n_states)
    if layout.kind is Dense:
        dense = np.zeros(layout.shape)
        places: Any = (..., np.arange(n_actions)[:, None, None], index, np.arange(n_states))
        np.add.at(dense, places, probs)
        return Dense(dense)
    slots = np.empty((n_actions if layout.own_slots else 1, width, n_states), np.int32)
    slots[:, : index.shape[1]], slots[:, index.shape[1] :] = index, index[:, -1:]
    return Table(_zero_padded(probs, layout.shape), slots)


def conformed(storage: Storage, extras: Extras, layout: Layout) -> tuple[Storage, Extras]:
    """The same transitions in this layout."""
    if Layout.of(storage, extras) == layout:
        return storage, extras
    *steps, n_actions, _, n_states = layout.shape
    held: dict[type, Any] = {type(extra): extra for extra in extras}
    padded: list[Overflow | Spread] = []
    if layout.overflow:
        own = held.get(Overflow) or Overflow(np.zeros((*steps, 0)), *np.zeros((3, 0), np.int32))
        padded.append(Overflow(*(_zero_padded(x, (*x.shape[:-1], layout.overflow)) for x in vars(own).values())))
    if layout.spread:
        nothing = Spread(np.zeros((*steps, n_actions, n_states)), np.zeros((n_actions, n_states)))
        padded.append(held.get(Spread, nothing))
    return _storage(storage, layout), tuple(padded)
