"""Where and how cells run. None of this changes a result beyond rounding, except `precision`."""

from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

import jax

from jaxirl.errors import InputError, require_choice, require_count
from jaxirl.limits import cores


class Options(TypedDict, total=False):
    """The keywords that every driver takes. `Runtime` describes them."""

    device: str | None
    precision: str
    workers: int | None
    chunk_size: int | None
    batching: str | None
    client: Any
    progress: bool


@dataclass(frozen=True)
class Runtime:
    """The keywords that every driver takes.

    Args:
        device: "cpu", "gpu" or "gpu:1"; by default every device of JAX's default platform.
        precision: "float64" or "float32".
        workers: how many threads share a CPU; by default one per core.
        chunk_size: the most cells in a chunk; by default sized to the device.
        batching: "map" runs a chunk's cells in turn, "vmap" runs them at once. By default map on a CPU.
        client: a Dask `Client`, whose workers then run the chunks.
        progress: show a progress bar. `sweep` and `explore` do by default.
    """

    device: str | None = None
    precision: str = "float64"
    workers: int | None = None
    chunk_size: int | None = None
    batching: str | None = None
    client: Any = None
    progress: bool = False

    @classmethod
    def of(cls, options: Options, *, progress: bool = False) -> Self:
        for name in options:
            require_choice("keyword", name, [field.name for field in fields(cls)])
        runtime = cls(**(Options(progress=progress) | options))
        require_choice("precision", runtime.precision, ("float64", "float32"))
        require_choice("batching", runtime.batching or "map", ("map", "vmap"))
        for name in ("workers", "chunk_size"):
            if getattr(runtime, name) is not None:
                require_count(name, getattr(runtime, name))
        return runtime

    def __getstate__(self) -> dict[str, Any]:
        """What travels to a Dask worker, which has no use for the client and could not unpickle it."""
        return vars(self) | {"client": None}

    def devices(self) -> list[Any]:
        platform, _, number = (self.device or "").lower().partition(":")
        try:
            found = jax.local_devices(backend=platform or None)
            return [found[int(number)]] if number else found
        except (RuntimeError, IndexError, ValueError) as error:
            present = ", ".join(str(device) for device in jax.local_devices())
            raise InputError(f"no device {self.device!r}; JAX sees {present}. A GPU needs the cuda extra") from error

    def vectorised(self, device: Any) -> bool:
        """A `vmap` of a loop waits for its slowest member, which only a GPU's width pays for."""
        return (self.batching or ("map" if device.platform == "cpu" else "vmap")) == "vmap"

    def lanes(self) -> list[Any]:
        """A device for each thread. Under `vmap`, one thread builds a chunk while the other's has the device."""
        devices = self.devices()
        if devices[0].platform != "cpu":
            return devices * 2
        threads = self.workers or cores()
        return devices[:1] * min(threads, 2) if self.vectorised(devices[0]) else (devices * threads)[:threads]
