"""The digests of users' files, remembered by the files' times where that is safe."""

import os
import time
from pathlib import Path
from typing import BinaryIO

from buildcache.cache import file_times
from buildcache.digests import digest, digest_rest
from buildcache.disk import Stamp, opened, stamp
from buildcache.store import Store

SETTLED_SECONDS = 60.0
LEAST_SIZE = 256 << 10
"""A smaller file is hashed more quickly than its digest is remembered."""

# A file that changed this recently can change again within one tick of the file system's clock.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.05, 2.0


class FileDigests:
    """Gives each file's digest as it is now. Threads may share it.

    Args:
        trust_times: Whether equal times mean equal content: always, never, or (None) where shown.
    """

    def __init__(self, store: Store, trust_times: bool | None = None) -> None:
        self._store, self._trust_times = store, trust_times
        self._new: dict[str, str] = {}
        self._reliable: dict[int, bool] = {}

    def of(self, path: Path, what: str = "model") -> str:
        """Raises ModelError, which calls the file `what`, if it cannot be read."""
        with opened(path, what) as file:
            before = stamp(file)
            name = self._memo_name(before)
            if name is None:
                return digest_rest(file)
            if known := self._new.get(name) or self._store.memo(name):
                return known
            watched = self._store.writable and self._watch(path, file, before.device)
            content = digest_rest(file)
            if watched and stamp(file) == before:
                self._new[name] = content
            return content

    def remember(self) -> None:
        """Write down the digests that later calls may trust."""
        while self._new:
            self._store.set_memo(*self._new.popitem())

    def _memo_name(self, times: Stamp) -> str | None:
        """None if the file's times cannot stand for its content."""
        age = (time.time_ns() - times.ctime_ns) / 1e9
        coarse = times.ctime_ns % 1_000_000_000 == 0
        if self._trust_times:
            settled = age >= (_COARSE_TICK_SECONDS if coarse else _TICK_SECONDS)
            return digest("trusted", times) if settled else None
        worth_it = self._trust_times is None and times.size >= LEAST_SIZE
        # Times in whole seconds may be made up, as in a reproducible image of a file system.
        if worth_it and age >= SETTLED_SECONDS and not coarse and (boot := file_times.boot()):
            return digest("shown", boot, times)
        return None

    def _watch(self, path: Path, file: BinaryIO, device: int) -> bool:
        """Have every later write change the file's times. Returns whether to rely on that."""
        if self._trust_times:
            file_times.flush(file)
            return True
        if device not in self._reliable:
            folders = [self._store.folder, Path(os.path.realpath(path)).parent]
            self._reliable[device] = file_times.show_mapped_writes(file, folders)
        return self._reliable[device] and file_times.flush(file)
