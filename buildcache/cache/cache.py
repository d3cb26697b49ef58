"""A store, a remote, and how they may be used."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from buildcache import settings
from buildcache.errors import warn
from buildcache.store import DEFAULT_MAX_SIZE, Store

if TYPE_CHECKING:
    from buildcache.sharing import Remote


@dataclass
class Cache:
    store: Store
    remote: Remote | None = None
    strict: bool = False
    """Whether faults are raised, and not worked around."""
    read_only: bool = False
    """Whether the user wants nothing stored, which then deserves no warning."""
    enabled: bool = True
    progress: Callable[[str], None] = lambda _stage: None
    warn: Callable[[str], None] = warn
    """Told of a call's faults, once it is over."""
    remote_url: str = ""
    """As it was given, for background jobs."""
    trust_file_times: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()


def open_cache(
    folder: str | os.PathLike[str] | None = None,
    *,
    max_size: int | str | None = None,
    remote: str | None = None,
    read_only: bool | None = None,
    strict: bool | None = None,
    trust_file_times: bool | None = None,
) -> Cache:
    """What is left as None comes from the environment. Nothing is created or contacted yet."""
    read_only = settings.switch("READ_ONLY", read_only)
    cap = settings.size_cap(max_size, DEFAULT_MAX_SIZE)
    cache = Cache(
        Store(settings.cache_folder(folder), max_size=cap, read_only=read_only),
        strict=settings.switch("STRICT", strict),
        read_only=read_only,
        enabled=not settings.switch("DISABLE"),
        trust_file_times=trust_file_times,
    )
    if url := settings.from_environment("REMOTE") if remote is None else remote:
        from buildcache.sharing import Remote

        cache.remote, cache.remote_url = Remote(url, secret=settings.secret()), url
    return cache
