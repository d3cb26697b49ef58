"""Settings come from the argument, else the environment, else the default."""

import os
import re
from pathlib import Path

from buildcache.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def from_environment(name: str) -> str | None:
    return os.environ.get(f"BUILDCACHE_{name}", "").strip() or None


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    folder = from_environment("DIR") if given is None else given
    if folder is None:
        from platformdirs import user_cache_path

        return user_cache_path("buildcache")
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise UsageError(f"the cache folder must be a path, not {folder!r}")
    return Path(folder).expanduser()


def size_cap(given: int | str | None, default: int) -> int:
    size = from_environment("MAX_SIZE") if given is None else given
    cap = default if size is None else parse_size(size)
    if cap == 0:
        raise UsageError("the cache's size limit must be above 0")
    return cap


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text. A GB is 1000**3 bytes and a GiB is 1024**3."""
    match = _SIZE.fullmatch(str(size).strip()[:64])
    if match is None:
        raise UsageError(f"{size!r} is not a size: write it like 500MB, 1.5 GB or 20 GiB")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    return int(float(number) * unit)
