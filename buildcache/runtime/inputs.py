"""Checks a caller's inputs, and gives them the layout that an engine needs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.errors import InputError
from buildcache.formats.root_pb2 import Port, Type
from buildcache.runtime.segments import aligned_copy


def converter(port: Port, alignment: int) -> Callable[[Any], Any]:
    """Make the function that checks one input's dtype and copies it only if it must."""
    name, wanted = port.name, port.type.dtype
    # The narrow types that numpy lacks are known here only by name.
    dtype = np.dtype(wanted) if wanted in np.sctypeDict else None

    def tensor(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype is dtype:
            return laid_out(value, alignment)
        return laid_out(_as_array(name, value, wanted, dtype), alignment)

    def sequence(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            raise InputError(f"input {name!r} must be a list of arrays, not {type(value).__name__}")
        return [tensor(item) for item in value]

    def unchecked(value: Any) -> Any:
        return laid_out(value, alignment) if isinstance(value, np.ndarray) else value

    by_kind = {Type.TENSOR: tensor, Type.SEQUENCE: sequence}
    return by_kind.get(port.type.kind, unchecked) if wanted else unchecked


def laid_out(array: NDArray[Any], alignment: int) -> NDArray[Any]:
    flags = array.flags
    if (
        flags.c_contiguous
        and flags.aligned
        and (alignment == 1 or not array.ctypes.data % alignment)
    ):
        return array
    return array.copy() if array.dtype.hasobject else aligned_copy(array)


def in_dtype(plain: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no dtype of their own, so they take the wanted one if they fit it."""
    if plain.dtype.kind not in "biuf":
        return plain
    with np.errstate(invalid="ignore"):
        converted = plain.astype(dtype)
    return converted if dtype.kind == "f" or np.array_equal(converted, plain) else plain


def _as_array(name: str, value: Any, wanted: str, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if wanted == "string" and array.dtype.kind in "OUST":
        return array.astype(object)
    if dtype is not None and not hasattr(value, "dtype"):
        array = in_dtype(array, dtype)
    if array.dtype.name == wanted:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    raise InputError(f"input {name!r} must be {wanted}, not {array.dtype.name}")
