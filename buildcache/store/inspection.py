"""Answers questions about a store, and changes nothing."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from sqlite3 import Connection

from sqlalchemy import bindparam, func, select

from buildcache.errors import CacheFault, CacheMiss, UsageError
from buildcache.store import folders, rows
from buildcache.store.budget import Budget, stored_bytes
from buildcache.store.database import Database
from buildcache.store.faults import Damaged
from buildcache.store.index import Index
from buildcache.store.links import Links, ids
from buildcache.store.records import Entry, Parcel
from buildcache.store.reports import Listed, Stats
from buildcache.store.schema import (
    ID,
    bindings,
    blobs,
    chunks,
    counters,
    entries,
    graph_keys,
    kernels,
    run,
)

_ENTRIES = select(
    entries.c.sealed, entries.c.pinned, entries.c.created, entries.c.last_used, entries.c.hits
).order_by(entries.c.last_used.desc())
_ENTRY = select(entries.c.sealed, entries.c.pinned).where(entries.c.fingerprint == ID)
_FINGERPRINTS = select(entries.c.fingerprint).order_by(entries.c.last_used.desc())
_IN_RANGE = select(entries.c.fingerprint).where(
    entries.c.fingerprint.between(ID, bindparam("end", ""))
)
_BINDINGS = select(bindings.c.sealed).where(bindings.c.fingerprint == ID)
_KEYS_OF_SOURCE = select(graph_keys.c.sealed).where(graph_keys.c.source == ID)
_KEYS_BY_ENTRY = (
    select(bindings.c.fingerprint, graph_keys.c.sealed)
    .join_from(graph_keys, bindings, graph_keys.c.source == bindings.c.source)
    .distinct()
)
_BLOB_SIZE = select(blobs.c.size).where(blobs.c.id == ID)
_COUNTERS = select(counters.c.name, counters.c.value)
_TOTALS = select(
    select(func.count()).select_from(entries).scalar_subquery(),
    select(func.count()).select_from(kernels).scalar_subquery(),
    select(func.total(blobs.c.size)).scalar_subquery(),
    select(func.total(func.length(chunks.c.data))).scalar_subquery(),
)


def listing(database: Database, only: Container[str] | None = None) -> list[Listed]:
    with database.snapshot() as connection:
        if connection is None:
            return []
        keys = defaultdict(list)
        for fingerprint, sealed in run(connection, _KEYS_BY_ENTRY):
            keys[fingerprint].append(rows.open_key(sealed)[0])
        links = Links(connection, database.folder)
        found = []
        for sealed, pinned, created, last_used, hits in run(connection, _ENTRIES):
            entry = rows.open_entry(sealed)
            if only is not None and entry.fingerprint not in only:
                continue
            nodes = links.below([f"entry:{entry.fingerprint}"])
            sizes = [run(connection, _BLOB_SIZE, id=blob) for blob in ids("blob", nodes)]
            found.append(
                Listed(
                    entry,
                    keys=tuple(sorted(keys[entry.fingerprint])),
                    pinned=bool(pinned),
                    created=created / 1e9,
                    last_used=last_used / 1e9,
                    hits=int(hits),
                    raw_bytes=sum(size for each in sizes for (size,) in each),
                    stored_bytes=stored_bytes(connection, nodes),
                )
            )
        return found


def stats(budget: Budget) -> Stats:
    folder = budget.database.folder
    with budget.database.snapshot() as connection:
        if connection is None:
            return Stats(max_size=budget.max_size)
        counts = defaultdict(float, run(connection, _COUNTERS))
        [(entry_count, kernel_count, raw, stored)] = run(connection, _TOTALS)
        return Stats(
            entries=entry_count,
            kernels=kernel_count,
            hits=int(counts["hits"]),
            misses=int(counts["misses"]),
            faults=int(counts["faults"]),
            seconds_saved=float(counts["seconds_saved"]),
            raw_bytes=int(raw),
            stored_bytes=int(stored),
            unpacked_bytes=folders.tree_size(folder / "unpacked"),
            disk_bytes=folders.tree_size(folder),
            set_aside_bytes=folders.tree_size(folder / "damaged"),
            max_size=budget.max_size,
        )


def resolve(index: Index, name: str) -> list[Entry]:
    fingerprints = [binding.fingerprint for binding in index.bindings_of_key(name)]
    if not fingerprints and re.fullmatch(rows.FINGERPRINT_PREFIX, name):
        prefix = name.lower()
        with index.database.snapshot() as connection:
            found = run(connection, _IN_RANGE, id=prefix, end=f"{prefix}g") if connection else []
            fingerprints = [str(fingerprint) for (fingerprint,) in found]
            rows.expect(all(each.startswith(prefix) for each in fingerprints), "entries")
        if len(fingerprints) > 1:
            raise UsageError(f"{name} starts {len(fingerprints)} fingerprints; give more digits")
    if matches := [entry for entry in map(index.entry, dict.fromkeys(fingerprints)) if entry]:
        return matches
    raise CacheMiss(f"no graph key or fingerprint '{name}' in {index.database.folder}")


def fingerprints_of(index: Index, names: Sequence[str]) -> list[str]:
    """The entries with these keys or fingerprint prefixes, or every entry if there are none."""
    if names:
        named = (entry.fingerprint for name in names for entry in resolve(index, name))
        return list(dict.fromkeys(named))
    with index.database.snapshot() as connection:
        return [str(each) for (each,) in run(connection, _FINGERPRINTS)] if connection else []


def gather(index: Index, fingerprints: Iterable[str]) -> Parcel:
    """The entries with their kernels, bindings, keys and pins."""
    found, pinned, sealed_bindings = [], [], []
    with index.database.snapshot() as connection:
        for fingerprint in fingerprints:
            if not connection or not (row := run(connection, _ENTRY, id=fingerprint)):
                raise CacheFault(f"entry {fingerprint[:12]} is no longer in the cache")
            found.append(rows.open_entry(row[0][0]))
            rows.expect(found[-1].fingerprint == fingerprint, "entries")
            pinned += [fingerprint] if row[0][1] else []
            sealed_bindings += run(connection, _BINDINGS, id=fingerprint)
        bound = rows.open_bindings(sealed_bindings)
        keys = keys_of(connection, {binding.source for binding in bound}) if connection else []
    listed = dict.fromkeys(digest for entry in found for digest in entry.kernels)
    stored = index.kernels(listed)
    if missing := listed.keys() - stored.keys():
        raise Damaged(f"kernel {min(missing)[:12]} is no longer in the cache")
    return Parcel(found, list(stored.values()), bound, keys, pinned)


def keys_of(connection: Connection, sources: Iterable[str]) -> list[tuple[str, str]]:
    """Each key that points to one of the sources, with that source."""
    found = (row for source in sources for row in run(connection, _KEYS_OF_SOURCE, id=source))
    return sorted(rows.open_key(sealed) for (sealed,) in found)
