"""Locks that a forked child can use, though the threads that held them are gone."""

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar
from weakref import WeakSet

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

between_forks = threading.RLock()
"""A fork waits for it, so no child sees a change half made. Take no other lock while holding it."""


class ForkSafeLock:
    """For work too long for a fork to wait for. A child finds it free."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with between_forks:
            _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._lock.locked():  # not so in a child that its holder forked
            self._lock.release()


_locks: WeakSet[ForkSafeLock] = WeakSet()


def once(make: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """As `functools.cache`, but threads that come together wait for one call."""
    lock, cached = ForkSafeLock(), functools.cache(make)

    @functools.wraps(make)
    def made(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with lock:
            return cached(*args, **kwargs)  # type: ignore[arg-type]

    return made


def _free_all() -> None:
    for one in _locks:
        one._lock = threading.Lock()
    between_forks.release()


os.register_at_fork(
    before=between_forks.acquire, after_in_parent=between_forks.release, after_in_child=_free_all
)
