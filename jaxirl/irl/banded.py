"""Cholesky factors of a symmetric band matrix, by diagonal blocks and the corners that join them."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxirl.numerics.linear import Operator, cholesky, cholesky_solve, matmul
from jaxirl.shapes import Scalar

_BLOCK = 56  # smaller blocks save less arithmetic than their calls cost
_UNROLLED_BLOCKS = 4


class Blocks(NamedTuple):
    """The layout of a matrix whose entries lie within `reach` of the diagonal. One block is a dense matrix."""

    number: int
    size: int
    reach: int

    @classmethod
    def covering(cls, n_rows: int, reach: int) -> Self:
        number = max(1, min(round(n_rows / _BLOCK), n_rows // max(reach, 1)))
        return cls(number, -(-n_rows // number), max(reach, 1) if number > 1 else 0)

    @property
    def entries(self) -> int:
        return self.number * self.size**2 + (self.number - 1) * self.reach**2

    def place(self, low: Any, high: Any) -> Any:
        """Where the entry in row `low` and column `high`, on or above the diagonal, is kept."""
        block, row, column = low // self.size, low % self.size, high % self.size
        inside = (block * self.size + row) * self.size + column
        corner = self.number * self.size**2 + (block * self.reach + row - self.size + self.reach) * self.reach + column
        return inside + (high // self.size > block) * (corner - inside)

    def identity(self, n_rows: int, scale: Scalar, dtype: Any) -> Array:
        """`scale I`, with ones in the rows that fill up the last block."""
        rows = np.arange(self.number * self.size, dtype=np.int32)
        diagonal = jnp.where(rows < n_rows, scale, 1).astype(dtype)
        return jnp.zeros(self.entries, dtype).at[self.place(rows, rows)].set(diagonal)

    def solver(self, entries: Array) -> Operator:
        """Factor the matrix. Its solutions are NaN where it is not positive definite."""
        number, size, reach = self
        blocks = entries[: number * size**2].reshape(number, size, size)
        if number == 1:
            return partial(cholesky_solve, cholesky(blocks[0]))
        corners = entries[number * size**2 :].reshape(number - 1, reach, reach)
        rest, scan = size - reach, partial(lax.scan, unroll=number <= _UNROLLED_BLOCKS)

        # Each block passes the next what it owes it. Factors are kept transposed, which is LAPACK's order.
        def factor(owed: Array, parts: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            lower = cholesky(parts[0] - jnp.pad(owed, (0, rest)))
            link = lax.linalg.triangular_solve(lower[rest:, rest:], parts[1].T, lower=True, transpose_a=True).T
            return matmul(link.T, link), (lower.T, link)

        def forward(owed: Array, parts: tuple[Array, ...]) -> tuple[Array, Array]:
            upper, link, rhs = parts
            half = _substitute(upper.T, rhs - jnp.pad(owed, (0, rest)), False)
            return matmul(half[rest:], link), half

        def backward(below: Array, parts: tuple[Array, ...]) -> tuple[Array, Array]:
            upper, link, half = parts
            solution = _substitute(upper.T, half - jnp.pad(matmul(link, below), (rest, 0)), True)
            return solution[:reach], solution

        owed, factors = scan(factor, jnp.zeros_like(corners[0]), (blocks[:-1], corners))
        last = cholesky(blocks[-1] - jnp.pad(owed, (0, rest)))

        def solve(rhs: Array) -> Array:
            parts = jnp.pad(rhs, (0, number * size - len(rhs))).reshape(number, size)
            owed, halves = scan(forward, jnp.zeros(reach, rhs.dtype), (*factors, parts[:-1]))
            end = cholesky_solve(last, parts[-1] - jnp.pad(owed, (0, rest)))
            return jnp.append(scan(backward, end[:reach], (*factors, halves), reverse=True)[1], end)[: len(rhs)]

        return solve


def _substitute(lower: Array, rhs: Array, transposed: bool) -> Array:
    return lax.linalg.triangular_solve(lower, rhs[:, None], left_side=True, lower=True, transpose_a=transposed)[:, 0]
