"""The one exception for bad input, and the checks that many entry points share."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

from jaxirl.shapes import Floats


class InputError(ValueError):
    """Input that jaxirl cannot use. The message is one line that names the cause."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(what: str, value: Any, choices: Collection[str]) -> None:
    require(value in choices, f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def require_count(what: str, value: Any, least: int = 1) -> None:
    whole = isinstance(value, Integral) and int(value) >= least
    require(whole, f"{what} must be a whole number of at least {least}, not {value!r}")


def number_array(what: str, values: Any) -> Floats:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a rectangular array of numbers") from error


def finite_array(what: str, values: Any) -> Floats:
    """Convert to float64, naming the first entry that is NaN or infinite."""
    array = number_array(what, values)
    finite = np.isfinite(array)
    if not finite.all():
        where = np.argwhere(~finite)[0].tolist()
        found = "NaN" if np.isnan(array[tuple(where)]) else "infinite"
        raise InputError(f"{what}{where or ''} is {found}; it must be a finite number")
    return array


def distribution(what: str, values: Any) -> Floats:
    """Check that the last axis holds probabilities."""
    array = finite_array(what, values)
    require((array >= 0).all(), f"{what} holds a negative probability")
    sums = array.sum(-1)
    wrong = np.abs(sums - 1) > SUM_TOLERANCE
    if wrong.any():
        raise InputError(f"{what} sums to {sums[wrong].flat[0]:.6g}, not 1")
    return array / sums[..., None]


# Wide enough for rows stored in float32 or printed to six decimals.
SUM_TOLERANCE = 1e-5
