"""How far ahead an agent looks."""

from dataclasses import dataclass, field, replace
from typing import Self

from jax.tree_util import register_dataclass

from jaxirl.shapes import Cell, Scalar

DISCOUNTED, LOOKAHEAD, DEADLINE = "discounted", "lookahead", "deadline"
_STATIC = {"static": True}


@register_dataclass
@dataclass(frozen=True)
class Timescale:
    """The numbers are traced, so new ones compile nothing. The rest is static.

    Args:
        discount: 1 where only a horizon was given.
        horizon: None if the `kind` is "discounted".
        kind: "discounted"; "lookahead", for `horizon` steps ahead of every decision; or "deadline", for `horizon`
            decisions in all, so that the policy changes by step.
        steps: a static number, at least the horizon, that sizes arrays.
        undiscounted: whether the discount may be 1 with no horizon, which takes other solvers.
    """

    discount: Scalar = None
    horizon: Scalar = None
    kind: str = field(default=DISCOUNTED, metadata=_STATIC)
    steps: int | None = field(default=None, metadata=_STATIC)
    undiscounted: bool = field(default=False, metadata=_STATIC)

    def __str__(self) -> str:
        discount = f"discount {self.discount}".removesuffix(".0")
        if self.horizon is None:
            return discount
        steps = f"deadline {self.horizon}" if self.kind == DEADLINE else f"horizon {self.horizon}"
        return steps if self.discount is None or discount == "discount 1" else f"{steps}, {discount}"

    def of(self, cell: Cell) -> Self:
        return replace(self, discount=cell["discount"], horizon=cell.get("horizon"))
