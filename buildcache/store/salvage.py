"""Copies what still verifies from a database that was set aside into its replacement."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from buildcache.errors import CacheFault
from buildcache.store import folders, rows
from buildcache.store.budget import Budget
from buildcache.store.creation import PAGE_SIZE, create_database
from buildcache.store.damage import Damaged
from buildcache.store.database import Database
from buildcache.store.index import Index
from buildcache.store.leftovers import scratch_folder
from buildcache.store.records import Parcel
from buildcache.store.unpacked import UnpackedFiles
from buildcache.store.writer import open_writer

_SECONDS_FOR_UNPINNED = 10
_LARGEST_COPY = 4 << 30
_PAGE_COUNT = slice(28, 32)


def salvage(aside: Path, budget: Budget) -> None:
    """Best effort: pinned entries, then the last used for a few seconds. `aside` is only read."""
    cache = budget.database.folder
    with suppress(CacheFault, OSError), scratch_folder(cache) as scratch:
        old = Database(aside, read_only=True)
        try:
            with old.connection():
                pass
        except Damaged:
            old = _copy_with_new_first_page(old, Database(scratch, read_only=True))
        try:
            _copy_entries(Index(old), Index(budget.database))
        finally:
            old.close()
        budget.enforce()


def _copy_with_new_first_page(old: Database, copy: Database) -> Database:
    """SQLite refuses the whole of a file with a damaged header or schema, or that was cut short."""
    if folders.size_of(old.path) <= _LARGEST_COPY:
        with copy.guard():
            create_database(copy.path)
        page = bytearray(copy.path.read_bytes()[:PAGE_SIZE])
        page[_PAGE_COUNT] = bytes(4)  # Means: as long as the file is.
        shutil.copyfile(old.path, copy.path)
        with copy.path.open("r+b") as file:
            file.write(page)
        if old.wal.exists():
            shutil.copyfile(old.wal, copy.wal)
    return copy


def _copy_entries(old: Index, new: Index) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_UNPINNED
    uses = _scan(old.database, "entries", "rowid", "pinned = 1, coalesce(0 + last_used, 0)")
    uses.sort(key=lambda row: row[1:], reverse=True)
    kernels = [rows.open_kernel(row[0]) for row in _scan(old.database, "kernels", "rowid")]
    by_digest = {kernel.digest: kernel for kernel in kernels}
    bindings = rows.open_bindings([row[:1] for row in _scan(old.database, "bindings", "rowid")])
    keys = [rows.open_graph_key(row[0]) for row in _scan(old.database, "graph_keys", "digest")]
    details: dict[str, list[str]] = {}
    for binding in bindings:
        details.setdefault(binding.fingerprint, []).extend(filter(None, [binding.details]))

    saved, pins = {}, []
    unbounded = Budget(new.database, sys.maxsize)  # The cap is enforced once all is in.
    with open_writer(unbounded, UnpackedFiles(new, unbounded)) as writer:
        for sealed, pinned, _ in uses:
            if not pinned and time.monotonic() > deadline:
                break
            entry = rows.open_entry(sealed)
            with suppress(Damaged, KeyError):
                blobs = Parcel([entry], [by_digest[digest] for digest in entry.kernels]).blobs()
                writer.copy_blobs(old, blobs + details.get(entry.fingerprint, []))
                saved[entry.fingerprint] = entry
                pins += [entry.fingerprint] if pinned else []
        listed = {digest for entry in saved.values() for digest in entry.kernels}
        bindings = [binding for binding in bindings if binding.fingerprint in saved]
        sources = {binding.source for binding in bindings}
        # A key that was set while this ran is newer than the salvaged one.
        keys = [each for each in keys if each.source in sources and not new.source_of_key(each.key)]
        kernels = [by_digest[digest] for digest in listed]
        parcel = Parcel(list(saved.values()), kernels, bindings, pinned=pins)
        writer.publish_parcel(parcel.with_keys(keys))


def _scan(database: Database, table: str, order: str, more: str = "0") -> list[Any]:
    """The rows that verify, read from both ends, since a damaged page ends a scan."""
    found = {}
    for direction in ("ASC", "DESC"):
        with suppress(Damaged), database.snapshot() as connection:
            sql = f"SELECT sealed, {more} FROM {table} NOT INDEXED ORDER BY {order} {direction}"
            for row in connection.execute(sql) if connection else ():
                if rows.is_sealed(table, row[0]):
                    found[row[0]] = tuple(value or 0 for value in row)
            break
    return list(found.values())
