"""Turn a kernel for one cell into a compiled program for many, and run it on a device."""

import functools
import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxirl import limits
from jaxirl.errors import InputError
from jaxirl.runtime.options import Runtime
from jaxirl.shapes import HostArray

Indices = NDArray[np.int64]
Outputs = dict[str, Any]
Kernel = Callable[[Any, Any], Outputs]  # its `on_host`, if it has one, is True, or None for "if it cannot be traced"
Keep = Callable[[Outputs, Indices], Outputs]

_CALL_BYTES = 1 << 19  # a CPU call's inputs and outputs stay in cache
_CALL_CELLS = 64
_VMAP_CELLS = 1 << 14
_MOST_PROGRAMS = 100
_MOST_MAPS = 0.6  # of the system's allowance
_SPLIT_BYTES = 1 << 24  # a cell this large gains from XLA splitting its loops across cores


@dataclass(eq=False)
class Job:
    """`size` independent cells, each computed by `kernel(shared, cell)`."""

    kernel: Kernel  # hashable: equal kernels share a compiled program
    shared: Any
    size: int
    cells: Callable[[Indices], Any]  # the inputs of some cells, stacked
    io_bytes: int  # of one cell's inputs and outputs
    work_bytes: int
    cost: Callable[[Indices], HostArray] | None = None  # ranks cells by how long they run
    first_chunk: int = 2  # the cells in a chunk until their speed has been measured
    keep: Keep | None = None  # reduces some cells' stacked outputs on the host
    placed: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Dask moves jobs between workers, and a device's arrays cannot follow."""
        return vars(self) | {"placed": {}}


@dataclass
class Compilations:
    """How many programs this process has compiled, and the seconds that took."""

    count: int = 0
    seconds: float = 0.0


compilations = Compilations()


def free_memory(device: Any) -> int:
    stats = device.memory_stats()
    return int(stats["bytes_limit"] - stats["bytes_in_use"] if stats else limits.available_memory())


def call_width(job: Job, runtime: Runtime, device: Any) -> int:
    """How many cells one call of the compiled program holds."""
    if not runtime.vectorised(device):
        return int(np.clip(_CALL_BYTES // job.io_bytes, 1, _CALL_CELLS))
    fit = max(1, free_memory(device) // (4 * (job.io_bytes + job.work_bytes)))
    # Powers of two, so that a little more or less free memory does not compile again.
    return min(1 << (fit.bit_length() - 1), 1 << (job.size - 1).bit_length(), runtime.chunk_size or _VMAP_CELLS)


def compiler_options(platform: str, split: bool) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    # XLA drops optimisation barriers before it fuses, and splits even small loops across threads
    # that here already have a cell each. Its emitter for the tiniest loops rejects a barrier.
    passes = "cse_barrier_expander,small-while-loop-hoisting" + ("" if split else ",cpu-parallel-task-assigner")
    return {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": passes}


def batched(kernel: Kernel, vectorised: bool) -> Callable[[Any, Any, Array], Outputs]:
    """A function of the shared inputs, stacked cells, and how many of those are real."""
    one = jax.jit(lambda shared, cell: kernel(shared, cell))

    def program(shared: Any, cells: Any, count: Array) -> Outputs:
        width = len(jax.tree.leaves(cells)[0])

        def cell(index: Any) -> Outputs:
            return one(shared, jax.tree.map(lambda x: x[index], cells))

        def store(index: Array, outputs: Outputs) -> Outputs:
            return jax.tree.map(
                lambda kept, new: lax.dynamic_update_index_in_dim(kept, new, index, 0), outputs, cell(index)
            )

        if width == 1:
            return jax.tree.map(lambda x: x[None], cell(0))
        if vectorised:
            return jax.vmap(one, (None, 0))(shared, cells)
        empty = jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), jax.eval_shape(cell, 0))
        return lax.fori_loop(0, count, store, empty)

    return program


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: Any = None


_slots: dict[Any, _Slot] = {}
_slots_lock = threading.RLock()
_ON_HOST = object()


def make_room() -> None:
    """Call before compiling. Each program holds hundreds of memory maps, and JAX's caches keep what it traced."""
    if limits.share_of_memory_maps() > _MOST_MAPS or len(_slots) >= _MOST_PROGRAMS:
        with _slots_lock:
            for key in list(_slots)[: len(_slots) // 2]:  # the least recently used
                del _slots[key]
        jax.clear_caches()
        gc.collect()


def _compiled(job: Job, vectorised: bool, split: bool, device: Any, arguments: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    key = (job.kernel, vectorised, split, device, structure, shapes, jax.enable_x64.value)
    with _slots_lock:
        if key not in _slots:
            make_room()
        slot = _slots[key] = _slots.pop(key, _Slot())
    with slot.lock:  # the other threads wait, rather than compile the same program
        if slot.compiled is None:
            began, on_host = time.perf_counter(), getattr(job.kernel, "on_host", False)
            program = jax.jit(
                batched(job.kernel, vectorised), compiler_options=compiler_options(device.platform, split)
            )
            try:
                traced = None if on_host else program.trace(*arguments)
            except Exception:  # NumPy fails on tracers in many ways. A real fault comes up again on the host.
                if on_host is False:
                    raise
                traced = None
            slot.compiled = _ON_HOST if traced is None else traced.lower().compile()
            compilations.count += 1
            compilations.seconds += time.perf_counter() - began
    return functools.partial(_cell_by_cell, job.kernel) if slot.compiled is _ON_HOST else slot.compiled


def _cell_by_cell(kernel: Kernel, shared: Any, cells: Any, count: Any) -> Outputs:
    shared = jax.tree.map(np.asarray, shared)
    each = [kernel(shared, jax.tree.map(lambda x, at=at: np.copy(x[at])[()], cells)) for at in range(count)]
    return {name: np.stack([outputs[name] for outputs in each]) for name in each[0]}


def _padded(array: HostArray, width: int) -> HostArray:
    return array if len(array) == width else array.take(np.arange(width), axis=0, mode="clip")


def joined(parts: list[Outputs]) -> Outputs:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def run_chunk(job: Job, indices: Indices, runtime: Runtime, device: Any = None) -> tuple[Outputs, float]:
    """The outputs of some cells as NumPy arrays, and the seconds that they took, less compilation."""
    device = device or runtime.devices()[0]
    vectorised, width = runtime.vectorised(device), call_width(job, runtime, device)
    split = job.size == 1 and job.work_bytes > _SPLIT_BYTES and runtime.workers != 1
    parts, began = [], time.perf_counter()
    # The scope is per thread and safe only as the outermost layer, so NumPy goes in and comes out.
    with jax.enable_x64(runtime.precision == "float64"), jax.default_device(device):
        if device not in job.placed:
            on_host = device.platform == "cpu" and job.size <= width and job.work_bytes < _SPLIT_BYTES
            job.placed[device] = job.shared if on_host else jax.device_put(job.shared, device)
        for first in range(0, len(indices), width):
            some = indices[first : first + width]
            cells = jax.tree.map(functools.partial(_padded, width=width), job.cells(some))
            arguments = (job.placed[device], cells, np.int32(len(some)))
            paused = time.perf_counter()
            program = _compiled(job, vectorised, split, device, arguments)
            began += time.perf_counter() - paused
            try:
                outputs = {name: np.asarray(x)[: len(some)] for name, x in program(*arguments).items()}
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                    raise
                raise InputError(f"this problem needs more memory than {device} has available") from error
            parts.append(job.keep(outputs, some) if job.keep else outputs)
    return joined(parts), time.perf_counter() - began
