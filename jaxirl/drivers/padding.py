"""Pad small problems to a few sizes, so that a new size seldom compiles."""

from collections.abc import Sequence

import numpy as np

from jaxirl.irl.outputs import parse
from jaxirl.model import layouts
from jaxirl.model.dynamics import Dynamics, alike
from jaxirl.runtime.jobs import Indices, Outputs
from jaxirl.shapes import HostArray

_SPARE_PRODUCTS = 1 << 21  # the multiply-adds that padding may waste: well under a millisecond's
_SPARE_SHARE = 0.7  # or else this share of the work, where the storage keeps its kind


def for_batch(members: Sequence[Dynamics], backups: int | None) -> Sequence[Dynamics]:
    """The environments' dynamics in one layout, for a call that makes about this many backups in all.

    Fits give None: they take many, and their results should not depend on how many are in the call.
    """
    members = alike(members)
    own = members[0].layout
    if own.shape[-1] > layouts.SIZES[-1] or any(each.layout != own for each in members):
        return members
    wider = own._replace(kind=layouts.Dense).rounded() if own.overflow or own.spread else own.rounded()
    wasted = wider.cost - own.cost
    costly = own.shape[-1] > layouts.SIZES[0] if backups is None else wasted * backups > _SPARE_PRODUCTS
    if costly and (wider.kind is not own.kind or wasted > _SPARE_SHARE * own.cost):
        return members
    return alike([each.rounded for each in members])


def padded(table: HostArray, n_states: int, zeros: bool = False) -> HostArray:
    """An input with the state axis last. The new states copy the last one, or hold `zeros`: nobody starts there."""
    wider = layouts.with_copies(table, n_states)
    if zeros and wider is not table:
        wider[..., table.shape[-1] :] = 0
    return wider


def trimmed(n_states: int, outputs: Outputs, _: Indices) -> Outputs:
    def cut(key: str) -> tuple[slice, ...]:
        return np.s_[:], *(np.s_[: n_states if dim == "state" else None] for dim in parse(key)[1])

    return {key: values[cut(key)] if "/" in key else values for key, values in outputs.items()}
