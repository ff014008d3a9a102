"""Write a file whole, or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a draft beside `path`, which takes its place only once it is safely on disk.

    Where no lock keeps other writers away, each names itself.
    """
    draft = path.with_name(f".{path.name}{writer}.partial")
    try:
        yield draft
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
