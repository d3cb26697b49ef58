"""Opens the files that a model is made of."""

import mmap
import os
import stat
from pathlib import Path, PurePosixPath

from buildcache.errors import ModelError


def map_file(path: Path, what: str = "model") -> memoryview:
    """Map a regular file read-only. The map lasts as long as any view of it."""
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise ModelError(f"cannot read {what} {path}: it is {kind}")
            if status.st_size == 0:
                return memoryview(b"")
            return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise ModelError(f"{what} not found: {path}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {what} {path}: {cause}") from None


def external_path(model_path: Path, location: str) -> Path:
    """Where a model's external data is. The location may not climb out of the model's folder.

    Links are followed, as the folder's owner made them and the model's author did not: Hugging
    Face's cache links every file to a blob elsewhere.
    """
    relative = PurePosixPath(os.path.normpath(location.replace("\\", "/")))
    if relative.is_absolute() or ".." in relative.parts:
        raise ModelError(
            f"external data {location!r} of {model_path} is outside the model's folder"
        )
    beside_link = model_path.parent / relative
    if model_path.is_symlink() and not os.path.lexists(beside_link):
        return model_path.resolve().parent / relative
    return beside_link
