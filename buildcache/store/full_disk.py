"""Deleting rows takes room for the WAL. This finds that room when the disk has none."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from buildcache.store import folders
from buildcache.store.damage import DiskFull

RESERVE_SIZE = 448 << 10
"""Enough for the index of the WAL and for the smallest transaction that deletes an entry."""


def keep_reserve(cache: Path, size: int) -> None:
    """Hold as much of the reserve as the disk allows."""
    with suppress(OSError):
        if not size:
            release_reserve(cache)
        elif (missing := size - reserved(cache)) > 0:
            with (cache / "reserve").open("ab", buffering=0) as file:
                file.write(os.urandom(missing))  # A file system may store zeros in no space.


def reserved(cache: Path) -> int:
    return folders.size_of(cache / "reserve")


def release_reserve(cache: Path) -> bool:
    held = reserved(cache)
    folders.remove(cache / "reserve")
    return held > 0


def in_portions(cache: Path, work: Callable[[int], bool], largest: int) -> None:
    """Repeat `work` while it has more to do, in portions as large as the disk has room for."""
    portion = largest
    while True:
        try:
            if not work(portion):
                return
            portion = min(2 * portion, largest)
        except DiskFull as fault:
            if portion > 1:
                portion = max(1, portion // 16)
            elif not _make_room(cache):
                raise DiskFull(f"{fault}; free a megabyte on that disk and try again") from fault


def _make_room(cache: Path) -> bool:
    """Give up the reserve, or else the oldest unpacked file, which can be made again."""
    with suppress(OSError):
        if release_reserve(cache):
            return True
        if unpacked := sorted((cache / "unpacked").iterdir(), key=os.path.getmtime):
            folders.remove(unpacked[0])
            return True
    return False
