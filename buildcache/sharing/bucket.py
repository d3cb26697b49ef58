"""Named objects, wherever a remote keeps them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple, Self, TypeVar

from buildcache.errors import CacheFault

MAX_READ = 257 << 20
"""Room for a container with the largest index. A larger object is not read whole."""

_AT_ONCE = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Version(NamedTuple):
    """An object as it was read."""

    data: bytes
    tag: str


class Stat(NamedTuple):
    name: str
    size: int
    modified: float
    """By the server's clock."""
    tag: str
    """Changes when the content does."""


class Bucket(ABC):
    """A missing object is None. Whatever else goes wrong is a CacheFault."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.patient = False
        self.denied = False
        """Whether a read was refused, which S3 also does for an object that is missing."""

    @abstractmethod
    def read(self, name: str) -> Version | None: ...

    @abstractmethod
    def span(self, name: str, start: int, end: int) -> bytes | None:
        """Part of an object, or less if it ends before."""

    @abstractmethod
    def stat(self, name: str) -> Stat | None: ...

    @abstractmethod
    def listing(self, folder: str) -> list[Stat]: ...

    @abstractmethod
    def put(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, name: str, data: bytes, tag: str | None) -> bool:
        """Write only if the object is still the version that was read, or is still missing."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    def patiently(self) -> Self:
        twin = copy(self)
        twin.patient = True
        return twin

    def fault(self, cause: str) -> CacheFault:
        return CacheFault(f"cannot use the remote {self.url}: {cause}")


def jittered(seconds: float) -> float:
    """Half of a pause to all of it, so that those who failed together do not retry together."""
    return seconds * (0.5 + os.urandom(1)[0] / 510)


def map_at_once(request: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """For thousands of small requests. One alone needs no pool, and so works during exit too."""
    if len(items) < 2:
        return list(map(request, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(request, items))
