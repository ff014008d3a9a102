"""Built-in programs on disk, so that a new process neither traces nor compiles them.

An entry is machine code. So the folder must be the user's alone, and an entry's name covers all that the code
depends on. A cache that cannot be read or written costs only time.
"""

import functools
import hashlib
import os
import pickle
import platform
import re
import threading
import uuid
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

from jaxirl import identity, limits
from jaxirl.files.atomic import replacing

MOST_BYTES = 1 << 29

_OWN_FILE = re.compile(r"\.?[0-9a-f]{64}\.program(-[0-9a-f]{32}\.partial)?")
_LIBRARIES = ("jax", "jaxlib", "optax", "numpy", "scipy")
_SETTINGS = re.compile("precision|prng|random|threefry|optimization|effort|x64")
_thread = threading.local()


def _folder() -> Path | None:
    setting = os.environ.get("JAXIRL_CACHE", "")
    if setting.lower() in ("off", "0", "false", "no"):
        return None
    folder = (Path(setting).expanduser() if setting else platformdirs.user_cache_path("jaxirl")) / "programs"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat(), 0o077) else None
    return None


def _is_private(status: os.stat_result, forbidden: int) -> bool:
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & forbidden)


@functools.cache
def _installation() -> list[str]:
    processor = platform.node()  # where the system does not describe it
    with suppress(OSError):
        first = (limits.PROC / "cpuinfo").read_text().split("\n\n")[0]
        processor = str(re.findall(r"(?m)^(?:model|cpu family|flags|Features|CPU part).*", first) or processor)
    return [identity.code_version(), *map(version, _LIBRARIES), platform.python_version(), processor]


def entry(kernel: Any, device: Any, *details: Any) -> Path | None:
    """Where this program belongs. None if it holds a user's code, which can change in ways that no digest sees."""
    if (text := identity.built_in_text(kernel)) is None or not (folder := _folder()):
        return None
    settings = {name: value for name, value in jax.config.values.items() if _SETTINGS.search(name)}
    hardware = device.id, device.device_kind, device.client.platform_version, os.environ.get("XLA_FLAGS")
    digest = hashlib.sha256(repr((_installation(), sorted(settings.items()), hardware, text, details)).encode())
    return folder / f"{digest.hexdigest()}.program" if identity.code_is_as_shipped() else None


@functools.cache
def _link_lapack() -> None:
    """JAX binds SciPy's LAPACK when it first lowers a factorisation. A loaded program would call a null pointer."""
    jax.jit(jax.lax.linalg.lu).trace(np.eye(2, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def load(path: Path, device: Any) -> Any:
    """The program, or None."""
    with suppress(OSError, zlib.error), path.open("rb") as stream:  # zlib's checksum finds damage
        if _is_private(os.fstat(stream.fileno()), 0o022):
            code, inputs, outputs = pickle.loads(zlib.decompress(stream.read()))
            _link_lapack()
            with suppress(OSError):
                os.utime(path)  # the least recently used go first
            return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])
    return None


def _note_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread.reloaded = True


jax.monitoring.register_event_listener(_note_hit)


def compile_and_save(lowered: Any, path: Path | None) -> Any:
    _thread.reloaded = False
    compiled = lowered.compile()
    if path and not _thread.reloaded:  # one that came from JAX's own cache would be written without its machine code
        _save(path, compiled)
    return compiled


def _save(path: Path, compiled: Any) -> None:
    with suppress(OSError):
        with replacing(path, f"-{uuid.uuid4().hex}") as draft:
            draft.touch(0o600)
            draft.write_bytes(zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1))
        files = {file: file.stat() for file in path.parent.iterdir() if _OWN_FILE.fullmatch(file.name)}
        newest = sorted(files, key=lambda file: -files[file].st_mtime)
        for file, total in zip(newest, np.cumsum([files[file].st_size for file in newest]), strict=True):
            if total > MOST_BYTES:
                file.unlink()
