"""Time a job and its rivals side by side, after checking that they agree."""

import datetime
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_info, threadpool_limits
from tqdm import tqdm

from jaxirl.errors import require
from jaxirl.files.results import provenance
from jaxirl.runtime.options import Runtime, cores

Work = Callable[[], Any]

_TURNS = 3
_TURN_SECONDS = 0.08
_LONG_SECONDS = 5.0  # such a job is timed twice, not thrice


@dataclass(frozen=True)
class Rival:
    """Another way to do a job. Of its `variants`, such as dense and sparse, the fastest counts."""

    name: str
    variants: Sequence[Work]
    target: float = np.nan


@dataclass(frozen=True)
class Case:
    """`ours` and each rival return arrays, which must agree to `tolerance` or by a test of their own."""

    ours: Work
    rivals: list[Rival] = field(default_factory=list)
    tolerance: float = 1e-6
    agree: Callable[[Any, Any], Any] | None = None

    def agrees(self, ours: Any, theirs: Any) -> bool:
        if self.agree:
            return bool(self.agree(ours, theirs))
        ours, theirs = np.ravel(ours), np.ravel(theirs)
        single = 1e4 * np.finfo(np.float32).eps * np.abs(theirs).max() if ours.dtype == np.float32 else 0
        return bool(np.abs(ours - theirs).max() <= self.tolerance + single)


class Timed(NamedTuple):
    """A result from a rival that times itself, to leave out its set-up."""

    result: Any
    seconds: float


Suite = dict[str, Callable[[], Case]]


def _once(work: Work) -> Timed:
    began = time.perf_counter()
    result = work()
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - began)


def _warm(works: Sequence[Work]) -> list[float]:
    """Each one's median seconds. They take turns, so that a busy spell of the machine slows all alike."""
    times: list[list[float]] = [[] for _ in works]
    for turn in range(_TURNS):
        for work, own in zip(works, times, strict=True):
            spent = 0.0
            while spent < _TURN_SECONDS and not (turn > 1 and own[0] > _LONG_SECONDS):
                own.append(_once(work).seconds)
                spent += own[-1]
    return [float(np.median(own)) for own in times]


def timed(work: Work) -> float:
    """The median seconds, after a call to warm up."""
    work()
    return _warm([work])[0]


def run(suite: Suite, only: str = "") -> pd.DataFrame:
    """A row for each job and rival. `compile` is what the first call costs beyond a warm one."""
    names = [name for name in suite if only.lower() in name.lower()]
    require(names, f"no job's name holds {only!r}")
    with threadpool_limits(cores()):  # a BLAS that was loaded before the cores were set would have threads to spare
        rows = [
            row for name in tqdm(names, leave=False, unit="job", disable=None) for row in _rows(name, suite[name]())
        ]
    return pd.DataFrame(rows, columns=["job", "rival", "compile", "jaxirl", "theirs", "ratio", "target", "agrees"])


def _rows(name: str, case: Case) -> Iterator[tuple[Any, ...]]:
    ours, cold = _once(case.ours)
    for rival in case.rivals:
        agrees, firsts = True, list[float]()
        for theirs, seconds in map(_once, rival.variants):
            agrees, firsts = agrees and case.agrees(ours, theirs), [*firsts, seconds]
        # A variant that took thrice another's time, and a tenth of a second more, will not overtake it warm.
        contenders = [work for work, t in zip(rival.variants, firsts, strict=True) if t < 3 * min(firsts) + 0.1]
        warm, *each = _warm([case.ours, *contenders])
        yield name, rival.name, max(cold - warm, 0), warm, min(each), min(each) / warm, rival.target, agrees


def machine(options: dict[str, Any]) -> str:
    device = Runtime(device=options.get("device")).devices()[0].device_kind
    blas = {
        f"{each['internal_api']} {each.get('architecture')}" for each in threadpool_info() if each["user_api"] == "blas"
    }
    kernels = " and ".join(sorted(blas))
    return f"{device}, {platform.machine()}, {cores()} core{'s' * (cores() > 1)}, {kernels}, JAX {jax.__version__}"


def as_dataset(table: pd.DataFrame, options: dict[str, Any]) -> xr.Dataset:
    attrs = provenance("benchmark", options, machine(options)) | {
        "machine": machine(options),
        "date": str(datetime.date.today()),
    }
    return xr.Dataset({name: ("row", np.array(column.tolist())) for name, column in table.items()}, attrs=attrs)


def numpy_rival(work: Callable[[Any], Any], forms: Iterable[Any], target: float = 10) -> Rival:
    """The baseline, on each form of the dynamics."""
    return Rival("NumPy", [lambda form=form: work(form) for form in forms], target)  # type: ignore[misc]
