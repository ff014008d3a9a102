"""A batch of independent cells, and the kernel that computes one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxirl.shapes import HostArray

Indices = NDArray[np.int64]
Outputs = dict[str, Any]
Kernel = Callable[[Any, Any], Outputs]  # its `on_host`, if it has one, is True, or None for "if it cannot be traced"
Keep = Callable[[Outputs, Indices], Outputs]
Part = tuple[Indices, Outputs]


@dataclass(eq=False)
class Job:
    """`size` cells, each computed by `kernel(shared, cell)`."""

    kernel: Kernel  # hashable: equal kernels share a compiled program
    shared: Sequence[tuple[Any, ...]]  # one for all cells, or one for each environment
    size: int
    cells: Callable[[Indices], Any]  # the inputs of some cells, stacked
    io_bytes: int  # of one cell's inputs and outputs
    work_bytes: int  # an estimate, for where the compiled program's own figure is not at hand
    cost: Callable[[Indices], HostArray] | None = None  # ranks cells by how long they run
    first_chunk: int = 2  # the cells in a chunk until their speed has been measured
    keep: Keep | None = None  # reduces some cells' stacked outputs on the host
    environment: Callable[[Indices], Indices] | None = None  # each cell's; by default they are the slowest axis
    like_size: int = 0  # of an earlier job whose program this one should use again
    together: "Job | None" = None  # a faster form for a device that would run the cells in turn
    columns: int = 0  # if not 0, the kernel itself takes this many stacked cells
    callers: dict[Any, Any] = field(default_factory=dict, repr=False, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """Dask moves jobs between workers, and a device's arrays cannot follow."""
        return vars(self) | {"callers": {}}

    def owners(self, indices: Indices) -> Indices:
        return self.environment(indices) if self.environment else indices // (self.size // len(self.shared))

    def fused(self, most_bytes: int) -> "Job":
        """The same with each cell carrying its environment's arrays, so that one call spans environments.

        Not if those differ in shape, or if one environment's copies would pass `most_bytes`. It is always a new job,
        so that one of `callers` can hold it without a cycle, which would keep large arrays alive.
        """
        first = self.shared[0]
        varies = [any(each[at] is not part for each in self.shared) for at, part in enumerate(first)]
        if self.columns or not any(varies):
            return replace(self, shared=self.shared if any(varies) else [first])

        def own(parts: tuple[Any, ...]) -> list[Any]:
            return [part if differs else None for part, differs in zip(parts, varies, strict=True)]

        flat = [jax.tree.flatten(own(parts)) for parts in self.shared]
        own_bytes = sum(leaf.nbytes for leaf in flat[0][0])
        forms = {(structure, *[leaf.shape for leaf in leaves]) for leaves, structure in flat}
        if len(forms) > 1 or own_bytes * max(self.size, self.like_size) > most_bytes * len(self.shared):
            return replace(self)

        def cells(indices: Indices) -> Any:
            columns = zip(*(flat[owner][0] for owner in self.owners(indices).tolist()), strict=True)
            return jax.tree.unflatten(flat[0][1], map(np.array, columns)), self.cells(indices)

        common = tuple(None if differs else part for part, differs in zip(first, varies, strict=True))
        return replace(
            self, kernel=_WithOwn(self.kernel), shared=[common], cells=cells, io_bytes=self.io_bytes + own_bytes
        )


@dataclass(frozen=True)
class _WithOwn:
    kernel: Kernel

    @property
    def on_host(self) -> bool | None:
        return getattr(self.kernel, "on_host", False)

    def __call__(self, shared: Any, cell: Any) -> Outputs:
        parts = zip(cell[0], shared, strict=True)
        return self.kernel(tuple(common if own is None else own for own, common in parts), cell[1])


def joined(parts: Sequence[Outputs]) -> Outputs:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
