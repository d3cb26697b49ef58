"""Hands Python's memory to native runtimes that bind it without a copy."""

import ctypes
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildcache.engines.protocol import Binary

# Below this, opening and checking a file costs more than reading the bytes from the database.
_SMALLEST_FILE = 256 * 1024


class _WritableAlias:
    def __init__(self, array: NDArray[Any]) -> None:
        self.owner = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def as_writable(array: NDArray[Any]) -> NDArray[Any]:
    """The same memory, for a runtime that refuses read-only arrays although it only reads them."""
    return array if array.flags.writeable else np.asarray(_WritableAlias(array))


def map_copy_on_write(path: Path) -> NDArray[np.uint8]:
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def place_blob(blob: bytes, folder: Path | None, info: dict[str, Any]) -> Binary:
    """Keep a compiler's output in a file if it is large and there is a folder, else in `code`."""
    if folder is None or len(blob) < _SMALLEST_FILE:
        return Binary(blob, info=info)
    data = folder / "data"
    data.write_bytes(blob)
    return Binary(b"", data, info=info)


def abandon(resource: object) -> None:
    """Never free a resource, even at exit: after a fork it would wait for threads that are gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
