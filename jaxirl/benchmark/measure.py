"""Time a job and its rivals side by side, after checking that they agree."""

import datetime
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxirl.errors import require
from jaxirl.files.results import provenance
from jaxirl.runtime.options import Runtime, cores

Work = Callable[[], Any]

_REPEAT_SECONDS = 0.25


@dataclass(frozen=True)
class Rival:
    """Another way to do a job. Of its `variants`, such as dense and sparse, the fastest counts."""

    name: str
    variants: Sequence[Work]
    target: float = np.nan
    uses_blas: bool = False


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


def timed(work: Work, warm_up: bool = True) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and the median seconds of later ones."""

    def once() -> tuple[Any, float]:
        began = time.perf_counter()
        result = work()
        return result if isinstance(result, Timed) else (result, time.perf_counter() - began)

    result, cold = once()
    times = [] if warm_up or cold < 2 * _REPEAT_SECONDS else [cold]
    while sum(times) < _REPEAT_SECONDS and len(times) < 200:
        times.append(once()[1])
    return result, cold, float(np.median(times))


def run(suite: Suite, only: str = "") -> pd.DataFrame:
    """A row for each job and rival. `compile` is what the first call costs beyond a warm one."""
    names = [name for name in suite if only.lower() in name.lower()]
    require(names, f"no job's name holds {only!r}")
    rows = []
    for name in tqdm(names, leave=False, unit="job", disable=None):
        case = suite[name]()
        ours, cold, warm = timed(case.ours)
        for rival in case.rivals:
            with threadpool_limits(1, "blas"):  # BLAS threads slow small problems down, so try both ways
                runs = [timed(variant, warm_up=False) for variant in rival.variants]
            if rival.uses_blas:
                runs.append(timed(rival.variants[int(np.argmin([run[2] for run in runs]))], warm_up=False))
            agrees = all(case.agrees(ours, theirs) for theirs, _, _ in runs)
            seconds = min(seconds for _, _, seconds in runs)
            rows.append((name, rival.name, max(cold - warm, 0), warm, seconds, seconds / warm, rival.target, agrees))
    return pd.DataFrame(rows, columns=["job", "rival", "compile", "jaxirl", "theirs", "ratio", "target", "agrees"])


def machine(options: dict[str, Any]) -> str:
    device = Runtime(device=options.get("device")).devices()[0].device_kind
    return f"{device}, {platform.machine()}, {cores()} cores, JAX {jax.__version__}"


def as_dataset(table: pd.DataFrame, options: dict[str, Any]) -> xr.Dataset:
    attrs = provenance("benchmark", options, machine(options)) | {
        "machine": machine(options),
        "date": str(datetime.date.today()),
    }
    return xr.Dataset({name: ("row", np.array(column.tolist())) for name, column in table.items()}, attrs=attrs)


def numpy_rival(work: Callable[[Any], Any], forms: Iterable[Any], target: float = 10) -> Rival:
    """The baseline, on each form of the dynamics."""
    return Rival("NumPy", [lambda form=form: work(form) for form in forms], target, True)  # type: ignore[misc]
