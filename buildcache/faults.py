"""The one boundary at which cache faults stop."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from buildcache.errors import BuildCacheWarning, CacheFault
from buildcache.store import NewerStore, Store


class KernelRefused(CacheFault):
    """An engine would not load a stored kernel, though its bytes are what was stored."""


class Faults:
    """Gathers the faults of one call, so that it goes on and warns once. If strict, it raises."""

    def __init__(self, store: Store, *, strict: bool, bypass: bool = False) -> None:
        self._store, self._strict = store, strict
        self._bypass = bypass
        self.causes: list[str] = []
        self.kernel_refused = False

    @property
    def may_read(self) -> bool:
        return not self._bypass

    @property
    def may_write(self) -> bool:
        return self.may_read and self._store.writable

    def note(self, cause: str) -> None:
        if self._strict:
            raise CacheFault(cause)
        if cause not in self.causes:
            self.causes.append(cause)

    @contextlib.contextmanager
    def contained(self, *, recover: bool = True) -> Iterator[None]:
        """Skip the rest of a block at a fault, and leave the store ready for what follows."""
        try:
            yield
        except CacheFault as fault:
            if self._strict:
                raise
            self.note(str(fault))
            self.kernel_refused |= isinstance(fault, KernelRefused)
            self._bypass |= isinstance(fault, NewerStore)
            if recover and self.may_write:
                with contextlib.suppress(CacheFault):
                    self._store.recover()

    def warn(self) -> None:
        for repair in self._store.take_repairs():
            self.note(repair)
        if self.causes:
            if self.may_write:
                self._store.count("faults")
            warn("; ".join(self.causes[:2]))


def warn(message: str) -> None:
    """Warn, naming the first caller outside buildcache."""
    package, frame, level = os.path.dirname(__file__) + os.sep, sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BuildCacheWarning, stacklevel=level)
