"""A logarithm that vectorises. On a CPU, XLA calls the C library for each float64, which takes six times as long."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_MANTISSA_BITS = 52
_TERMS = 11  # the first that is left out is below 1e-18 of the sum


def _by_series(x: Array) -> Array:
    """Write x as 2^k m with m near 1. Then log m = 2 atanh(s), where s = (m - 1) / (m + 1) is under 0.172."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (power << _MANTISSA_BITS), x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(s)
    for term in range(_TERMS - 1, 0, -1):
        series = (series + 2 / (2 * term + 1)) * (s * s)
    return jnp.where(x < jnp.inf, power.astype(jnp.int32).astype(x.dtype) * math.log(2) + (2 * s + s * series), x)


@jax.custom_jvp
def log_from_one(x: Array) -> Array:
    """`log(x)` for x of at least 1, to two units in the last place. Infinity and NaN pass through."""
    return lax.platform_dependent(x, cpu=_by_series, default=jnp.log) if x.dtype == jnp.float64 else jnp.log(x)


log_from_one.defjvps(lambda tangent, _, x: tangent / x)
