"""The memory tier of the node compile cache."""

from collections.abc import Callable
from typing import NamedTuple

from buildcache.engines import Binary
from buildcache.forking import between_forks
from buildcache.kernels.ageing import LruK
from buildcache.kernels.descriptor import KernelDescriptor

_ITEM_OVERHEAD = 1024


class Compiled(NamedTuple):
    """A kernel's binary and compile information, with what it was compiled for."""

    descriptor: KernelDescriptor
    binary: Binary
    put_data: Callable[..., str] | None = None
    """Puts the binary's file into a store writer, where a plain copy is not the best way."""


class MemoryTier:
    """Thread-safe, and bounded in bytes. Files are the page cache's to keep, so it holds none."""

    def __init__(self, capacity: int = 256 << 20, k: int = 2) -> None:
        self._room = self._capacity = capacity
        self._ageing = LruK(k)
        self._items: dict[str, tuple[Compiled, int]] = {}
        self._ranged: dict[str, set[KernelDescriptor]] = {}

    def exact(self, request: KernelDescriptor) -> Compiled | None:
        key = request.digest
        with between_forks:
            if key not in self._items:
                return None
            self._ageing.use(key)
            return self._items[key][0]

    def ranged(self, family: str) -> list[KernelDescriptor]:
        with between_forks:
            return list(self._ranged.get(family, ()))

    def add(self, item: Compiled) -> None:
        descriptor, binary = item.descriptor, item.binary
        size = _ITEM_OVERHEAD + len(binary.code)
        if binary.data is not None or size > self._capacity:
            return
        key = descriptor.digest
        with between_forks:
            self._forget(key)
            while self._room < size:
                self._forget(self._ageing.evict())
            self._items[key] = (item, size)
            self._room -= size
            self._ageing.use(key)
            if descriptor.ranged:
                self._ranged.setdefault(descriptor.family, set()).add(descriptor)

    def _forget(self, key: str) -> None:
        if key not in self._items:
            return
        (descriptor, *_), size = self._items.pop(key)
        self._room += size
        if descriptor.ranged:
            self._ranged[descriptor.family].remove(descriptor)
            if not self._ranged[descriptor.family]:
                del self._ranged[descriptor.family]
