"""Reads and writes a run's values as .npz files. Nothing is pickled or unpickled."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from buildcache.disk import replacing
from buildcache.errors import InputError

_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)


def read_arrays(path: str) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            return {
                name.removesuffix(".npy"): npy.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"cannot read the inputs {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not an .npz file of plain arrays, as numpy.savez writes: {error}"
        ) from None


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    """Unlike `numpy.savez`, this takes any name, and replaces the file whole or not at all."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (one for item in values.items() for one in _arrays(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _arrays(f"{name}/{index}", item)
    elif isinstance(value, dict):
        yield name, np.array(json.dumps(value))
    elif value is not None:
        array = np.asarray(value)
        if array.dtype.hasobject:
            array = np.array(array.tolist(), str)
        elif array.dtype.name not in np.sctypeDict or array.dtype.isbuiltin == 2:
            array = array.astype(np.float32)  # The format has no name for bfloat16 and its kin.
        yield name, array
