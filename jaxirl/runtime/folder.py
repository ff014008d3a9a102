"""The run folder: its lock, its settings, and the chunks from which a run resumes."""

import errno
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from jaxirl.errors import InputError, require
from jaxirl.files import results
from jaxirl.files.atomic import replacing
from jaxirl.files.ownership import RECORD, OwnFiles, file_digest
from jaxirl.identity import code_version, fingerprint
from jaxirl.runtime.jobs import Indices, Outputs

RESULTS = "results.nc"
FIGURES = "figures"
_SETTINGS = "settings.json"
_TABLES = ("summary", "selection", "curves", "weights", "policy", "comparison", "questions")
_OUTPUTS = (RESULTS, *(f"{name}.csv" for name in _TABLES))
_PREVIOUS = "previous"
_OWN_CHUNK = re.compile(r"\.?jaxirl-[0-9a-f]{16}-[0-9-]+\.(npz|nc)(\.partial)?")
_USE_ANOTHER = "use another folder, or --overwrite (overwrite=True) to replace it"
# A setting that each kind of run has, and that nobody else's settings.json would.
_SIGNATURES = {
    "sweep": "method options",
    "fit": "next_state",
    "explore": "list of runs",
    "benchmark": "suite",
    "counterfactual": "numeraire",
}


class RunFolder:
    """A locked folder whose contents belong to this run's settings."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.results, self._chunks = path, path / RESULTS, path / "chunks"
        # Chunks from other settings or other code have other names, and so are never mixed in.
        self._stamp = f"jaxirl-{fingerprint(code_version(), json.dumps(settings, sort_keys=True))}"

    def load(self, job: int) -> Iterator[tuple[Indices, Outputs]]:
        for file in sorted(self._chunks.glob(f"{self._stamp}-{job}-*.npz")):
            content = io.BytesIO(file.read_bytes())  # a disk that fails now says nothing about the chunk
            try:
                with np.load(content, allow_pickle=False) as chunk:
                    outputs = dict(chunk)
                cells = outputs.pop("_cells")
            except (zipfile.BadZipFile, ValueError, EOFError, KeyError, NotImplementedError):
                continue  # damaged: its cells run again
            yield cells, outputs

    def save(self, job: int, indices: Indices, outputs: Outputs) -> None:
        self._chunks.mkdir(exist_ok=True)
        with replacing(self._chunks / f"{self._stamp}-{job}-{indices[0]}.npz") as draft, draft.open("wb") as stream:
            np.savez(stream, _cells=indices, **outputs)

    def part(self, number: int, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """One whole result among the several of a run, computed unless an earlier attempt stored it."""
        file = self._chunks / f"{self._stamp}-{number}.nc"
        with suppress(InputError):  # missing or damaged
            return results.load(file)
        result = compute()
        results.save(result, file, overwrite=True)
        return result

    def chunks(self) -> list[Path]:
        return [file for file in self._chunks.glob("*") if _OWN_CHUNK.fullmatch(file.name)]

    def discard_chunks(self) -> None:
        for file in (own := self.chunks()):
            file.unlink()
        if own and not any(self._chunks.iterdir()):
            self._chunks.rmdir()


@contextmanager
def open_folder(path: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Lock a folder for a run. It must hold a run with the same settings, or none of a run's files."""
    require(not path.exists() or path.is_dir(), f"{path} is a file, not a folder")
    path.mkdir(parents=True, exist_ok=True)
    settings = json.loads(results.to_json(settings))
    lock, folder = _locked(path), RunFolder(path, settings)
    try:
        _claim(folder, settings, overwrite)
        yield folder
    finally:
        lock.release()


def _locked(path: Path) -> BaseFileLock:
    taken = path / ".lock"
    # Older releases of filelock empty the file that they lock.
    require(not taken.exists() or not taken.stat().st_size, f"{taken} is another program's lock; use another folder")
    busy = f"another run is writing to {path}; wait for it, or use another folder"
    try:
        try:
            return FileLock(taken).acquire(blocking=False).lock
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Some network file systems have no flock.
        busy += f". If that run was killed, delete {path / '.jaxirl-lock'}"
        return SoftFileLock(path / ".jaxirl-lock").acquire(blocking=False).lock
    except Timeout as error:
        raise InputError(busy) from error


def _claim(folder: RunFolder, settings: dict[str, Any], overwrite: bool) -> None:
    path, own = folder.path, OwnFiles(folder.path)
    stored = _stored_settings(path / _SETTINGS)
    if stored is not None and not (path / RECORD).exists():
        _adopt(own)
    outputs = [name for name in own.present() if name != _SETTINGS]
    begun = outputs or folder.chunks()
    if begun and not overwrite:
        require(stored, f"a run exists already in {path}, without its {_SETTINGS}; {_USE_ANOTHER}")
        for name in settings | (stored or {}):
            was, now = (stored or {}).get(name), settings.get(name)
            require(was == now, f"{path} holds a run whose {name} is {_short(was)}, not {_short(now)}; {_USE_ANOTHER}")
    for name in (RESULTS,) if begun and not overwrite else (_SETTINGS, *_OUTPUTS):
        require(not own.foreign(name), f"{path / name} exists already and is not a run's; use another folder")
    if begun and not overwrite:
        return
    folder.discard_chunks()
    if not outputs and own.untouched(_SETTINGS):  # all that a refused run leaves
        (path / _SETTINGS).unlink()
    if own.present():  # set aside, not deleted: the new run may fail
        (path / _PREVIOUS).mkdir(exist_ok=True)
        own.move_to(OwnFiles(path / _PREVIOUS))
    own.add(_SETTINGS, lambda draft: draft.write_text(json.dumps(settings, indent=1)))


def _adopt(own: OwnFiles) -> None:
    """A run with no record: from 0.1.0, or copied without its hidden files. The user may have edited any of it."""
    figures = [f"{FIGURES}/{file.name}" for kind in ("png", "pdf") for file in own.folder.glob(f"{FIGURES}/*.{kind}")]
    finished = (own.folder / RESULTS).exists()
    own.note(dict.fromkeys([*_OUTPUTS, *figures] * finished) | {_SETTINGS: file_digest(own.folder / _SETTINGS)})


def _stored_settings(file: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(file.read_bytes())
        return dict(stored) if _SIGNATURES[stored["kind"]] in stored and "precision" in stored else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) < 200 else f"{text[:100]} ... {text[-90:]}"
