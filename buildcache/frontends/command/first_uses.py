"""Whether files are read before they are overwritten, as Linux's inotify tells it."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

READ, WRITTEN, REMOVED, UNSEEN = "read", "written", "removed", "unseen"

_USES = {0x1: READ, 0x10: READ, 0x2: WRITTEN, 0x400: REMOVED}  # A map shows only when it closes.
_OVERFLOW, _ONCE = 0x4000, 0x8000_0000
_EVENT = struct.Struct("iIII")


@contextmanager
def first_uses(paths: Iterable[str]) -> Iterator[dict[str, str]]:
    """On leaving, the dictionary has what any process did first to each file that was used."""
    uses = dict.fromkeys(paths, UNSEEN)
    libc = ctypes.CDLL(None)
    can_watch = uses and hasattr(libc, "inotify_init1")
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if can_watch else -1
    if queue < 0:
        yield uses
        return
    try:
        mask = ctypes.c_uint32(sum(_USES) | _ONCE)
        watches = {path: libc.inotify_add_watch(queue, os.fsencode(path), mask) for path in uses}
        yield uses
        events: dict[int, int] = {}
        with suppress(BlockingIOError):
            while True:
                for watch, event, _, _ in _EVENT.iter_unpack(os.read(queue, 1 << 16)):
                    events.setdefault(watch, event)
        for path, watch in watches.items():
            if watch in events:
                uses[path] = _USES.get(events[watch], UNSEEN)
            elif watch >= 0 and events.get(-1) != _OVERFLOW:
                del uses[path]
    finally:
        os.close(queue)
