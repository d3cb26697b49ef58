"""Measures how far one run's outputs are from another's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# Another order of summation moves a float32 by far less, even through a deep network.
_RELATIVE, _ABSOLUTE = 2e-4, 1e-6


def distance(got: Any, wanted: Any) -> float:
    """0 if all is equal but for rounding. Else the worst tensor's error, as a share of its norm.

    It is infinite for another shape or type, or where only one side has a number.
    """
    if isinstance(wanted, Mapping):
        same_keys = isinstance(got, Mapping) and got.keys() == wanted.keys()
        return distance([got[key] for key in wanted], [*wanted.values()]) if same_keys else math.inf
    if isinstance(wanted, list | tuple):
        if not isinstance(got, list | tuple) or len(got) != len(wanted):
            return math.inf
        return max(map(distance, got, wanted), default=0.0)
    got, wanted = np.asarray(got), np.asarray(wanted)
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf
    if np.array_equal(got, wanted):
        return 0.0
    if wanted.dtype.kind in "OUS":
        return math.inf
    with np.errstate(all="ignore"):
        return _between_numbers(got, wanted)


def _between_numbers(got: Any, wanted: Any) -> float:
    is_exact = wanted.dtype.kind in "biu"
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    got, wanted = got.astype(wide), wanted.astype(wide)
    numbers = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(got[~numbers], wanted[~numbers], equal_nan=True):
        return math.inf
    error, size = np.abs(got[numbers] - wanted[numbers]), np.abs(wanted[numbers])
    # The median, since a mask's huge values would hide any error from a mean.
    typical = np.median(size[size > 0]) if size.any() else 0.0
    if not is_exact and (error <= _RELATIVE * (size + typical) + _ABSOLUTE).all():
        return 0.0
    size = np.minimum(size, np.maximum(100 * typical, 100 * error))
    share = np.linalg.norm(error) / np.linalg.norm(size)
    return float(share) if 0 < share < math.inf else math.inf
