"""The memory of one variable."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buildcache.errors import UsageError
from buildcache.forking import ForkSafeLock, between_forks
from buildcache.formats.root import static_shape, tensor_type
from buildcache.formats.root_pb2 import Type
from buildcache.runtime.inputs import in_dtype
from buildcache.runtime.segments import aligned_copy


class State:
    """It keeps its address for as long as the variable keeps its type."""

    def __init__(self, name: str, value: NDArray[Any], layout: str) -> None:
        self.name = name
        self.value = aligned_copy(value)
        self.type = tensor_type(self.value.dtype.name, value.shape, layout)
        self.lock = ForkSafeLock()
        self.replaced = False


def initial_state(name: str, wanted: Type, initial: bytes) -> State:
    value = np.frombuffer(initial, wanted.dtype).reshape(static_shape(wanted))
    return State(name, value, wanted.format)


def written(name: str, old: State | None, value: ArrayLike) -> State:
    """The old state with this value, or a new one if the value has another shape or dtype."""
    array = numeric_array(name, value)
    if old is None:
        return State(name, array, "ND")
    if not hasattr(value, "dtype"):
        array = in_dtype(array, old.value.dtype)
    if (old.value.dtype, old.value.shape) != (array.dtype, array.shape):
        return State(name, array, old.type.format)
    with old.lock, between_forks:
        old.value[...] = array
    return old


def numeric_array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"the value of variable {name!r} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"variable {name!r} must hold numbers or booleans, not {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
