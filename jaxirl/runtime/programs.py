"""Turn a kernel for one cell into a compiled program for many."""

import functools
import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxirl import limits
from jaxirl.numerics.loops import sparing_tests
from jaxirl.runtime import stored
from jaxirl.runtime.jobs import Kernel, Outputs

_MOST_PROGRAMS = 100
_MOST_MAPS = 0.6  # of the system's allowance


@dataclass
class Compilations:
    """How many programs this process has compiled, and the seconds that took."""

    count: int = 0
    seconds: float = 0.0


compilations = Compilations()


@dataclass
class Program:
    call: Any = None  # of the shared inputs, stacked cells, and how many of those are real
    device_bytes: int = 0  # that one call needs, by the compiler's count
    host_bytes: int = 0  # the same for its inputs and outputs alone
    lock: threading.Lock = field(default_factory=threading.Lock)


def compiler_options(platform: str, split: bool) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    # XLA drops optimisation barriers before it fuses, and splits even small loops across threads
    # that here already have a cell each. Its emitter for the tiniest loops rejects a barrier.
    passes = "cse_barrier_expander,small-while-loop-hoisting" + ("" if split else ",cpu-parallel-task-assigner")
    return {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": passes}


def batched(kernel: Kernel, vectorised: bool) -> Callable[[Any, Any, Array], Outputs]:
    if hasattr(kernel, "width"):  # it takes stacked cells itself
        return lambda shared, cells, _: kernel(shared, cells)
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
        empty = jax.tree.map(lambda x: lax.empty((width, *x.shape), x.dtype), jax.eval_shape(cell, 0))
        return lax.fori_loop(0, count, store, empty)

    return program


def lowered(kernel: Kernel, vectorised: bool, split: bool, platform: str, arguments: Any) -> tuple[Any, bool]:
    """The lowered program, or None if the kernel runs on the host; and whether it calls back to Python."""
    if on_host := getattr(kernel, "on_host", False):
        return None, True
    try:
        with sparing_tests(platform != "cpu"):
            program = jax.jit(batched(kernel, vectorised), compiler_options=compiler_options(platform, split))
            traced = program.trace(*arguments)
    except Exception:  # NumPy fails on tracers in many ways. A real fault comes up again on the host.
        if on_host is False:
            raise
        return None, True
    result = traced.lower()
    calls_back = "_python_" in result.as_text()
    if calls_back and vectorised:  # the host serves cells in turn, and under `vmap` padded and finished ones too
        return lowered(kernel, False, split, platform, arguments)
    return result, calls_back


def memory_needs(compiled: Any) -> tuple[int, int]:
    """On the device, and on the host."""
    figures = compiled.memory_analysis()
    inputs, outputs, work = (getattr(figures, f"{part}_size_in_bytes", 0) for part in ("argument", "output", "temp"))
    return inputs + outputs + work, inputs + outputs


_programs: dict[Any, Program] = {}
_programs_lock = threading.RLock()


def make_room() -> None:
    """Call before compiling. Each program holds hundreds of memory maps, and JAX's caches keep what it traced."""
    if limits.share_of_memory_maps() > _MOST_MAPS or len(_programs) >= _MOST_PROGRAMS:
        with _programs_lock:
            for key in list(_programs)[: len(_programs) // 2]:  # the least recently used
                del _programs[key]
        jax.clear_caches()
        gc.collect()


def program_for(kernel: Kernel, vectorised: bool, split: bool, device: Any, arguments: tuple[Any, ...]) -> Program:
    """From memory, from disk or newly compiled."""
    leaves, structure = jax.tree.flatten(arguments)
    details = (vectorised, split, structure, jax.enable_x64.value, *[(leaf.shape, leaf.dtype) for leaf in leaves])
    key = (kernel, device, details)
    with _programs_lock:
        if (program := _programs.pop(key, None)) is None:
            make_room()
        program = _programs[key] = program or Program()
    with program.lock:  # the other threads wait, rather than compile the same program
        if program.call is None:
            path = stored.entry(kernel, device, details)
            compiled = path and stored.load(path, device)
            if not compiled:
                began = time.perf_counter()
                source, calls_back = lowered(kernel, vectorised, split, device.platform, arguments)
                compiled = source and stored.compile_and_save(source, None if calls_back else path)
                compilations.count += 1
                compilations.seconds += time.perf_counter() - began
            if compiled and vectorised:
                program.device_bytes, program.host_bytes = memory_needs(compiled)
            program.call = compiled or functools.partial(_cell_by_cell, kernel)
    return program


def _cell_by_cell(kernel: Kernel, shared: Any, cells: Any, count: Any) -> Outputs:
    shared = jax.tree.map(np.asarray, shared)
    each = [kernel(shared, jax.tree.map(lambda x, at=at: np.copy(x[at])[()], cells)) for at in range(count)]
    return {name: np.stack([outputs[name] for outputs in each]) for name in each[0]}
