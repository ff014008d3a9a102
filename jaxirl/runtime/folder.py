"""The run folder: its lock, its settings, and the chunks from which a run resumes."""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock, Timeout

from jaxirl.errors import InputError, require
from jaxirl.files import results
from jaxirl.files.atomic import replacing
from jaxirl.runtime.programs import Indices, Outputs

RESULTS = "results.nc"
FIGURES = "figures"
_SETTINGS = "settings.json"
_OUTPUTS = (
    RESULTS,
    "summary.csv",
    "selection.csv",
    "curves.csv",
    "weights.csv",
    "policy.csv",
    "comparison.csv",
    "questions.csv",
)
_PREVIOUS = "previous"
_CHUNKS = "chunks"
_USE_ANOTHER = "use another folder, or --overwrite (overwrite=True) to replace it"


class RunFolder:
    """A locked folder whose contents belong to this run's settings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / RESULTS

    def load(self, job: int) -> Iterator[tuple[Indices, Outputs]]:
        for file in self.chunks(f"{job}-*.npz"):
            try:
                with file.open("rb") as stream, np.load(stream, allow_pickle=False) as chunk:
                    outputs = dict(chunk)
                yield outputs.pop("_cells"), outputs
            except (zipfile.BadZipFile, ValueError, EOFError, KeyError, NotImplementedError, OSError):
                file.unlink()  # damaged: its cells run again

    def save(self, job: int, indices: Indices, outputs: Outputs) -> None:
        (self.path / _CHUNKS).mkdir(exist_ok=True)
        with replacing(self.path / _CHUNKS / f"{job}-{indices[0]}.npz") as draft, draft.open("wb") as stream:
            np.savez(stream, _cells=indices, **outputs)

    def part(self, number: int, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """One whole result among the several of a run, computed unless an earlier attempt stored it."""
        file = self.path / _CHUNKS / f"{number}-0.nc"
        with suppress(InputError):  # missing or damaged
            return results.load(file)
        result = compute()
        file.parent.mkdir(exist_ok=True)
        results.save(result, file, overwrite=True)
        return result

    def discard_chunks(self) -> None:
        for file in [*self.chunks(), *self.chunks(".*.partial")]:
            file.unlink()
        if (self.path / _CHUNKS).is_dir() and not self.chunks("*"):
            (self.path / _CHUNKS).rmdir()

    def chunks(self, pattern: str = "[0-9]*-[0-9]*.n[pc]*") -> list[Path]:
        return sorted((self.path / _CHUNKS).glob(pattern))


@contextmanager
def open_folder(path: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Lock a folder for a run. It must hold a run with the same settings, or none of a run's files."""
    require(not path.exists() or path.is_dir(), f"{path} is a file, not a folder")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another run is writing to {path}; wait for it, or use another folder") from error
    folder = RunFolder(path)
    try:
        _claim(folder, json.loads(results.to_json(settings)), overwrite)
        yield folder
    finally:
        lock.release()


def _claim(folder: RunFolder, settings: dict[str, Any], overwrite: bool) -> None:
    path = folder.path
    stored = _stored_settings(path / _SETTINGS)
    present = (
        [path / name for name in _OUTPUTS if (path / name).exists()] + folder.chunks() + [*path.glob(f"{FIGURES}/*")]
    )
    if overwrite:
        folder.discard_chunks()
        for file in present:
            if file.exists():  # set aside, not deleted: the new run may fail
                (path / _PREVIOUS).mkdir(exist_ok=True)
                file.replace(path / _PREVIOUS / file.name)
    elif stored is None:
        for file in [*present, *path.glob(_SETTINGS)]:
            raise InputError(f"{file} exists already; {_USE_ANOTHER}")
    elif present:
        for name in settings | stored:
            was, now = stored.get(name), settings.get(name)
            require(was == now, f"{path} holds a run whose {name} is {_short(was)}, not {_short(now)}; {_USE_ANOTHER}")
    if stored != settings:
        with replacing(path / _SETTINGS) as draft:
            draft.write_text(json.dumps(settings, indent=1))


def _stored_settings(file: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(file.read_text())
    except (FileNotFoundError, ValueError):
        return None
    return stored if isinstance(stored, dict) and "kind" in stored else None


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) < 200 else f"{text[:100]} ... {text[-90:]}"
