"""Allocates and maps the memory that tasks launch on."""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.errors import CacheFault
from buildcache.model.relocation import Memory
from buildcache.model.root import ALIGNMENT


def allocate(size: int) -> Memory:
    room = np.zeros(size + ALIGNMENT, np.uint8)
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
    """Share a file's pages between processes. Copy-on-write: engines refuse read-only maps."""
    try:
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    except (OSError, ValueError) as error:
        raise CacheFault(f"cannot map the weights: {error}") from error
