"""The cache folder: one SQLite database, and files unpacked from it. See docs/format.md."""

from buildcache.store.faults import NewerStore
from buildcache.store.records import Binding, Entry, Piece, StoredKernel
from buildcache.store.rows import check_key
from buildcache.store.store import DEFAULT_MAX_SIZE, Store

__all__ = [
    "DEFAULT_MAX_SIZE",
    "Binding",
    "Entry",
    "NewerStore",
    "Piece",
    "Store",
    "StoredKernel",
    "check_key",
]
