"""A folder's record of the files that jaxirl wrote there. Nothing else is ever replaced or deleted."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Self

from jaxirl.errors import InputError, require
from jaxirl.files.atomic import replacing

RECORD = ".jaxirl-files.json"


def file_digest(path: Path) -> str:
    require(path.is_file(), f"{path} is not a file")
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


class OwnFiles:
    """Each name has the digest of what was written; or None, and then the file may be moved but not deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.digests = folder, {}
        if (folder / RECORD).exists():
            try:
                self.digests = dict(json.loads((folder / RECORD).read_bytes()))
            except (ValueError, TypeError) as error:
                raise InputError(f"{folder / RECORD} is damaged; delete it, and run again") from error
        # A folder may come from someone else, so its record must not reach outside it.
        inside = folder.resolve()
        self.digests = {n: d for n, d in self.digests.items() if (folder / n).parent.resolve().is_relative_to(inside)}

    def present(self) -> list[str]:
        return [name for name in self.digests if (self.folder / name).is_file()]

    def foreign(self, name: str) -> bool:
        return name not in self.digests and (self.folder / name).exists()

    def untouched(self, name: str) -> bool:
        return (self.folder / name).is_file() and self.digests.get(name) == file_digest(self.folder / name)

    def note(self, digests: dict[str, str | None]) -> None:
        self.digests = {name: self.digests[name] for name in self.present()} | digests
        with replacing(self.folder / RECORD) as draft:
            draft.write_text(json.dumps(self.digests, indent=1))

    def add(self, name: str, write: Callable[[Path], object]) -> None:
        """Write a file unless it is there already."""
        path = self.folder / name
        if self.foreign(name):
            warnings.warn(f"{path} is not jaxirl's, so it is kept, and this run's is not written", stacklevel=2)
        elif not path.exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as draft:
                write(draft)
                self.note({name: file_digest(draft)})  # first, so that a kill leaves no file unrecorded

    def free_name(self, name: str) -> str:
        path = Path(name)
        spare = (f"{path.stem}.{number}{path.suffix}" for number in itertools.count(1))
        return next(free for free in itertools.chain([path.name], spare) if not (self.folder / free).exists())

    def move_to(self, other: Self) -> None:
        """Take the place of the other folder's own files. Any that were edited since stay, under a numbered name."""
        for name in other.present():
            if other.untouched(name):
                (other.folder / name).unlink()
            else:
                (other.folder / name).rename(other.folder / other.free_name(name))
        for name in self.present():
            other.note({(target := other.free_name(name)): self.digests[name]})
            (self.folder / name).replace(other.folder / target)
        self.note({})
