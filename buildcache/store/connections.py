"""Opens SQLite connections, and keeps every one of them out of forked children."""

import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

from buildcache.store import locks  # noqa: F401  (its fork hook must run after ours, so load first)

BUSY_SECONDS = 60.0


def connect(path: Path, options: str = "mode=rw") -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.as_uri()}?{options}",
        uri=True,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )


class _ForkGate:
    """Entered while SQLite is in use. A fork waits for it to empty, then closes idle connections.

    A child inherits SQLite's record of the locks held but not the locks, so even a connection
    that it opened itself would be unprotected while an inherited one existed.
    """

    def __init__(self) -> None:
        self._closers: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            if self._forks and thread not in self._inside:
                self._changed.wait_for(lambda: not self._forks)
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            self._changed.notify_all()

    def on_fork(self, owner: object, close: Callable[[], None]) -> None:
        with self._changed:
            self._closers[owner] = close

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._inside, 2 * BUSY_SECONDS)
            for close in list(self._closers.values()):
                close()

    def after_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


gate = _ForkGate()
os.register_at_fork(
    before=gate.before_fork, after_in_parent=gate.after_fork, after_in_child=gate._reset
)
