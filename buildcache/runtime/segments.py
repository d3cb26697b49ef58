"""Allocates and maps the memory that tasks launch on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.disk import map_for_engine
from buildcache.errors import CacheFault, EngineError
from buildcache.formats.root import ALIGNMENT
from buildcache.runtime.relocation import Memory


def allocate(size: int) -> Memory:
    try:
        room = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise EngineError(f"the model needs {size:,} bytes of memory, more than there is") from None
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size]


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy: NDArray[Any] = np.ndarray(
        array.shape, array.dtype.newbyteorder("="), allocate(array.nbytes)
    )
    copy[...] = array
    return copy


def assemble(size: int, pieces: Iterable[tuple[int, Any, int]]) -> Memory:
    memory = allocate(size)
    for offset, data, _ in pieces:
        content = np.frombuffer(data, np.uint8)
        memory[offset : offset + content.size] = content
    return memory


def map_weights(path: Path) -> Memory:
    try:
        return np.frombuffer(map_for_engine(path), np.uint8)
    except (OSError, ValueError) as error:
        raise CacheFault(f"cannot map the weights: {error}") from error
