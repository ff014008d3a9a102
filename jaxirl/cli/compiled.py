"""The commands' cache of compiled programs."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

# JAX names the program but not the entry, compiles again, and never writes over an entry that exists.
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def use_compilation_cache() -> None:
    """Keep compiled programs between runs. They are code, so the folder is private to the user."""
    import jax
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jaxirl") / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:  # a read-only home costs only time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning

    def repair_or_show(message: Any, *details: Any, **more: Any) -> None:
        if found := _UNREADABLE.match(str(message)):
            _drop_damaged(Path(jax.config.values["jax_compilation_cache_dir"]), found[1])
        else:
            show(message, *details, **more)

    warnings.filterwarnings("always", _UNREADABLE.pattern)
    warnings.showwarning = repair_or_show


def _drop_damaged(folder: Path, program: str) -> None:
    """Make room for the program that JAX is about to compile. A kill or a full disk leaves such entries."""
    from jax._src.compilation_cache import decompress_executable  # its format depends on what is installed

    for entry in folder.glob(f"{program}-*-cache"):
        try:
            decompress_executable(entry.read_bytes())
        except OSError:
            continue
        except Exception:  # zlib's or zstd's
            entry.unlink(missing_ok=True)
