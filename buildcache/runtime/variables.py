"""Named state that lives in a session and is shared by its graphs."""

import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buildcache.errors import UsageError
from buildcache.model.root import static_shape, tensor_type
from buildcache.model.root_pb2 import Type
from buildcache.runtime.memory import aligned_copy


class State:
    """The memory of one variable, which keeps its address for as long as it keeps its type."""

    def __init__(self, name: str, value: NDArray[Any], layout: str) -> None:
        self.name = name
        self.value = aligned_copy(value)
        self.type = tensor_type(self.value.dtype.name, value.shape, layout)
        self.lock = threading.Lock()
        self.replaced = False


def numeric_array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"the value of variable {name!r} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"variable {name!r} must hold numbers or booleans, not {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


class Variables(MutableMapping[str, NDArray[Any]]):
    """A session's variables by name. Reading gives a copy.

    Writing a value of another shape or dtype replaces the variable, and models that were built
    for the old one then refuse to run.
    """

    def __init__(self) -> None:
        self._states: dict[str, State] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> NDArray[Any]:
        state = self._states[name]
        with state.lock:
            return state.value.copy()

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        with self._lock:
            old = self._states.get(name)
            if old is not None and isinstance(value, int | float | list | tuple):
                value = _in_dtype(name, value, old.value.dtype)
            array = numeric_array(name, value)
            if old is None or (old.value.dtype, old.value.shape) != (array.dtype, array.shape):
                self._replace(State(name, array, old.type.format if old else "ND"))
                return
        with old.lock:
            old.value[...] = array

    def __delitem__(self, name: str) -> None:
        with self._lock:
            self._states.pop(name).replaced = True

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._states))

    def __len__(self) -> int:
        return len(self._states)

    def _type(self, name: str) -> Type | None:
        state = self._states.get(name)
        return state and state.type

    def _declare(self, name: str, wanted: Type, initial: bytes) -> State:
        """Share the variable if it has this type; otherwise start it from its initial value."""
        with self._lock:
            if name not in self._states or self._states[name].type != wanted:
                value = np.frombuffer(initial, wanted.dtype).reshape(static_shape(wanted))
                self._replace(State(name, value, wanted.format))
            return self._states[name]

    def _replace(self, state: State) -> None:
        if state.name in self._states:
            self._states[state.name].replaced = True
        self._states[state.name] = state


def _in_dtype(name: str, plain: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Plain numbers have no dtype of their own, so they take the variable's if they fit it."""
    array = numeric_array(name, plain)
    converted = array.astype(dtype)
    return converted if dtype.kind == "f" or np.array_equal(converted, array) else array
