"""Locks between threads and processes, which the operating system drops when a holder dies."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from buildcache.errors import CacheFault


class LockTimeout(CacheFault):
    """Someone else held a lock for the whole wait."""


class _Handle:
    """A descriptor that a forked child closes, since its copy would keep the lock alive."""

    def __init__(self, path: Path, flags: int) -> None:
        with _registry:
            self.descriptor = os.open(path, flags, 0o666)
            _handles.add(self)

    def lock(self, mode: int, deadline: float) -> bool:
        pause = 0.0002
        while True:
            try:
                fcntl.flock(self.descriptor, mode | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
            time.sleep(pause)
            pause = min(2 * pause, 0.01)

    def is_at(self, path: Path) -> bool:
        try:
            return self in _handles and os.path.samestat(os.fstat(self.descriptor), path.stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        with _registry:
            if self in _handles:
                _handles.remove(self)
                os.close(self.descriptor)


_handles: set[_Handle] = set()
_registry = threading.RLock()


def _close_inherited() -> None:
    for handle in list(_handles):
        handle.close()
    _registry.release()


os.register_at_fork(
    before=_registry.acquire, after_in_parent=_registry.release, after_in_child=_close_inherited
)


@contextmanager
def file_lock(path: Path, timeout: float) -> Iterator[None]:
    """Be the only holder of a lock whose file exists only while it is held."""
    deadline = time.monotonic() + timeout
    path.parent.mkdir(exist_ok=True)
    while True:
        handle = _Handle(path, os.O_RDWR | os.O_CREAT)
        try:
            if not handle.lock(fcntl.LOCK_EX, deadline):
                raise LockTimeout(f"waited {timeout:g} s for another holder of the lock {path}")
            if not handle.is_at(path):  # The last holder removed the file that we waited on.
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    if handle.is_at(path):
                        path.unlink()
            return
        finally:
            handle.close()


@contextmanager
def folder_lock(folder: Path, timeout: float, *, exclusive: bool) -> Iterator[int]:
    """Lock a folder itself, which needs no right to write in it."""
    handle = _Handle(folder, os.O_RDONLY)
    try:
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            if not handle.lock(mode, time.monotonic() + timeout):
                raise LockTimeout(f"waited {timeout:g} s for another process to release {folder}")
        except OSError as error:
            # Network file systems cannot lock folders, and their users have been warned.
            if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield handle.descriptor
    finally:
        handle.close()
