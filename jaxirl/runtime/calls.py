"""Run some of a job's cells on one device, in calls as wide as suits it."""

import collections
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxirl import limits
from jaxirl.errors import InputError
from jaxirl.model.packing import aligned_empty
from jaxirl.runtime.jobs import Indices, Job, Part
from jaxirl.runtime.options import Runtime
from jaxirl.runtime.programs import program_for
from jaxirl.shapes import HostArray

_CALL_BYTES = 1 << 19  # a CPU call's inputs and outputs stay in cache
_CALL_CELLS = 64
_VMAP_CELLS = 1 << 14
_FREE_CELLS = 1 << 9  # the most padding that is taken to cost nothing
FREE_BYTES = {"cpu": 1 << 23, "gpu": 1 << 28}  # the same, in memory touched
_CHUNKS_PER_DEVICE = 8  # so that a run shows progress and keeps checkpoints
_DEVICE_SHARE = 0.8
_HOST_COPIES = 8  # two chunks are in flight for each device, each built in pieces, and half of the memory stays free
_SPLIT_BYTES = 1 << 24  # a cell this large gains from XLA splitting its loops across cores

# One wide call at a time: two would need twice the memory, and on a CPU their batched LAPACK calls can deadlock.
_turns: dict[Any, threading.RLock] = collections.defaultdict(threading.RLock)
_callers_lock = threading.Lock()


def free_memory(device: Any) -> float:
    """Infinite where a GPU's allocator gives no statistics: running out then finds the width."""
    if device.platform == "cpu":
        return limits.available_memory()
    stats = device.memory_stats() or {}
    return float(stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0))


def _power_of_two(most: float) -> int:
    """Powers of two, so that a little more or less memory, or a few more cells, do not compile again."""
    return 1 << (max(int(most), 1).bit_length() - 1)


class Chunking(NamedTuple):
    width: int
    spans_environments: bool


class Caller:
    """A job on a device. `n_devices` share the job."""

    def __init__(self, job: Job, runtime: Runtime, device: Any, n_devices: int) -> None:
        self.runtime, self.device, self.vectorised = runtime, device, runtime.vectorised(device)
        free_bytes = FREE_BYTES.get(device.platform, FREE_BYTES["gpu"])
        job = job if self.vectorised else job.together or job
        self.job = job = job.fused(FREE_BYTES["gpu"] if self.vectorised else _CALL_BYTES // 2)
        self.split = job.size == 1 and job.work_bytes > _SPLIT_BYTES and runtime.workers != 1
        self.n_devices, self.fits = n_devices, False
        self.placed: tuple[int, Any] = (-1, None)
        self.width = job.columns or min(max(_CALL_BYTES // job.io_bytes, 1), _CALL_CELLS)
        if self.vectorised:
            cell_bytes = job.io_bytes + job.work_bytes
            share = max(job.size, job.like_size) / len(job.shared) / n_devices
            in_one_call = 2 * min(math.ceil(share), _FREE_CELLS) - 1
            wanted = max(share / _CHUNKS_PER_DEVICE, in_one_call, min(free_bytes / cell_bytes, _FREE_CELLS))
            host = self._host_room() / job.io_bytes
            fits = _power_of_two(min(wanted, _VMAP_CELLS, host, free_memory(device) / cell_bytes))
            self.width = min(fits, runtime.chunk_size or fits)

    @classmethod
    def of(cls, job: Job, runtime: Runtime, device: Any = None, n_devices: int = 1) -> "Caller":
        device = device or runtime.devices()[0]
        with _callers_lock:
            if device not in job.callers:
                job.callers[device] = cls(job, runtime, device, n_devices)
            return job.callers[device]  # type: ignore[no-any-return]

    def _host_room(self) -> float:
        """For one call's inputs and outputs."""
        return max(limits.available_memory() / (_HOST_COPIES * self.n_devices), 1)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """It is per thread and safe only as the outermost layer, so NumPy goes in and comes out."""
        with jax.enable_x64(self.runtime.precision == "float64"), jax.default_device(self.device):
            yield

    def chunking(self) -> Chunking | None:
        """One call's cells under `vmap`, once the compiled program is known to fit. None where time sizes chunks."""
        while self.vectorised and not self.fits:
            with self._scope(), self._narrowing(self.width):
                arguments = self._arguments(np.zeros(1, np.int64), 0, self.width)
                program = program_for(self.job.kernel, True, self.split, self.device, arguments)
                with _turns[self.device]:
                    excess = program.device_bytes / max(_DEVICE_SHARE * free_memory(self.device), 1)
                excess = max(excess, program.host_bytes / self._host_room())
                self.fits = excess <= 1 or self.width == 1
                self.width = self.width if self.fits else _power_of_two(self.width / excess)
        return Chunking(self.width, len(self.job.shared) == 1) if self.vectorised else None

    @contextmanager
    def _narrowing(self, width: int) -> Iterator[None]:
        """Halve the width if memory runs out, for the caller to try again."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            if not any(sign in repr(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory", "MemoryError")):
                raise
            if width == 1 or self.job.columns:
                raise InputError(f"this problem needs more memory than {self.device} has available") from error
            self.width = min(self.width, width // 2)

    def _shared(self, owner: int) -> Any:
        job, (held, placed) = self.job, self.placed
        if self.device.platform == "cpu" and job.size <= self.width * len(job.shared):
            return job.shared[owner]  # for one call
        if held != owner:
            self.placed = owner, (placed := jax.device_put(job.shared[owner], self.device))
        return placed

    def _arguments(self, indices: Indices, owner: int, width: int) -> tuple[Any, ...]:
        def padded(array: HostArray) -> HostArray:
            if len(array) == width:
                return array
            wider = aligned_empty((width, *array.shape[1:]), array.dtype)
            wider[: len(array)] = array
            # A loop stops short of the padding, but other programs run it, and float32 converts it.
            if self.vectorised or self.job.columns or self.runtime.precision != "float64":
                wider[len(array) :] = array[-1]
            return wider

        return self._shared(owner), jax.tree.map(padded, self.job.cells(indices)), np.int32(len(indices))

    def __call__(self, indices: Indices) -> tuple[list[Part], float]:
        """The outputs of each call, as views of the program's own, and the seconds taken, less compilation."""
        self.chunking()  # the chunks may have been sized for another device
        job, parts, began = self.job, [], time.perf_counter()
        if len(job.shared) > 1:
            indices = indices[np.argsort(job.owners(indices), kind="stable")]
        with self._scope():
            while len(indices):
                width, owner = self.width, 0
                some = indices[:width]
                if len(job.shared) > 1:
                    owners = job.owners(some)
                    owner, some = int(owners[0]), some[: int((owners != owners[0]).argmax()) or None]
                with self._narrowing(width):
                    arguments, paused = self._arguments(some, owner, width), time.perf_counter()
                    program = program_for(job.kernel, self.vectorised, self.split, self.device, arguments)
                    began += time.perf_counter() - paused
                    with _turns[self.device] if program.device_bytes else nullcontext():  # known only for wide calls
                        outputs = {name: np.asarray(x)[: len(some)] for name, x in program.call(*arguments).items()}
                    parts.append((some, job.keep(outputs, some) if job.keep else outputs))
                    indices = indices[len(some) :]
        return parts, time.perf_counter() - began
