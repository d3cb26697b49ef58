"""Room for unfinished work, and the collection of what a dead process left behind."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from buildcache.store import folders
from buildcache.store.database import Database
from buildcache.store.links import Links
from buildcache.store.locks import LockTimeout, file_lock


@contextmanager
def scratch_folder(cache: Path) -> Iterator[Path]:
    """A folder inside the cache. A lock of the same name shows that its owner is alive."""
    name = os.urandom(16).hex()
    folder, owner = cache / "tmp" / name, os.getpid()
    with file_lock(cache / "locks" / name, timeout=60):
        folder.parent.mkdir(exist_ok=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            if os.getpid() == owner:
                with suppress(OSError):
                    folders.remove(folder)


def collect_leftovers(database: Database, allowance: int = sys.maxsize) -> bool:
    """Remove the locks, scratch folders and unpublished chunks of processes that have died.

    Returns whether the allowance of links to delete ran out first.
    """
    cache = database.folder
    with database.snapshot() as connection:
        workers = set(Links(connection, cache).writers() if connection else ())
    with database.guard():
        workers.update(folders.names_in(cache / "tmp"))
        for name in filter(str.isalnum, workers.union(folders.names_in(cache / "locks"))):
            with suppress(LockTimeout), file_lock(cache / "locks" / name, timeout=0):
                if name in workers:
                    folders.remove(cache / "tmp" / name)
                    with database.transaction(removing=True) as connection:
                        links = Links(connection, cache, allowance)
                        links.replace(f"writer:{name}", ())
                        links.reconcile_files()
                    if links.allowance <= 0:
                        return True
    return False
