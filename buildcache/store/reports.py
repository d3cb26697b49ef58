"""What inspection and upkeep return. Times are seconds since the epoch, and sizes are bytes."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from buildcache.store.records import Entry


class Listed(NamedTuple):
    entry: Entry
    keys: tuple[str, ...]
    pinned: bool
    created: float
    last_used: float
    hits: int
    raw_bytes: int
    stored_bytes: int
    """Compressed. Chunks that entries share count for each of them."""


class KindCounts(TypedDict):
    entries: int
    hits: int
    misses: int


class FailedJob(TypedDict):
    name: str
    error: str


class Stats(NamedTuple):
    entries: int = 0
    kernels: int = 0
    hits: int = 0
    misses: int = 0
    faults: int = 0
    seconds_saved: float = 0.0
    raw_bytes: int = 0
    stored_bytes: int = 0
    unpacked_bytes: int = 0
    disk_bytes: int = 0
    set_aside_bytes: int = 0
    """Damaged databases: part of disk_bytes, but outside the cap, since only people delete them."""
    max_size: int = 0
    seconds_spent: float = 0.0
    """What caching has cost, to set against seconds_saved."""
    kinds: Mapping[str, KindCounts] = {}
    failed_jobs: tuple[FailedJob, ...] = ()


class Pruned(NamedTuple):
    entries: tuple[Entry, ...] = ()
    files: int = 0
    """Unpacked files that were evicted in their own right, not with their entries."""
    freed_bytes: int = 0


class Problem(NamedTuple):
    cause: str
    fingerprints: tuple[str, ...] = ()
    """The entries that it affects, where that is known."""


class Verified(NamedTuple):
    entries: int = 0
    checked_bytes: int = 0
    problems: tuple[Problem, ...] = ()
    repaired: bool = False
    removed: tuple[str, ...] = ()
    """The entries that repair could not save."""
    faulty: tuple[Problem, ...] = ()
    """Entries that are intact, but that a known fault of the release that built them can affect."""
