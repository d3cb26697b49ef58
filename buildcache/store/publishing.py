"""Writes the rows that make entries visible, within one transaction."""

import time
from collections.abc import Iterable
from sqlite3 import Connection

from sqlalchemy import select, update

from buildcache.errors import UsageError
from buildcache.store import index, rows
from buildcache.store.faults import Damaged
from buildcache.store.links import Links
from buildcache.store.records import Binding, Entry, Parcel, StoredKernel
from buildcache.store.schema import ID, bindings, blobs, entries, kernels, put, run

_HAS_BLOB = select(blobs.c.id).where(blobs.c.id == ID)
_HAS_KERNEL = select(kernels.c.digest).where(kernels.c.digest == ID)
_HISTORY = select(entries.c.pinned, entries.c.created, entries.c.hits).where(
    entries.c.fingerprint == ID
)
_BINDINGS = select(bindings.c.sealed).where(bindings.c.fingerprint == ID)
_SET_PINNED = update(entries).where(entries.c.fingerprint == ID).values(pinned=0)


def publish(connection: Connection, links: Links, parcel: Parcel, writer: str) -> None:
    published = {entry.fingerprint for entry in parcel.entries}
    if any(binding.fingerprint not in published for binding in parcel.bindings):
        raise UsageError("a binding must lead to the entry that it is published with")
    for blob in parcel.blobs():
        if not run(connection, _HAS_BLOB, id=blob):
            raise Damaged(f"blob {blob[:12]} is no longer in the cache")
    # Held by the writer, nothing is collected while one row lets go of what the next one needs.
    listed = {digest for entry in parcel.entries for digest in entry.kernels}
    links.add(writer, [f"blob:{blob}" for blob in parcel.blobs()])
    links.add(writer, [f"kernel:{digest}" for digest in listed])
    links.add(writer, [f"kernel:{kernel.digest}" for kernel in parcel.kernels])
    for kernel in parcel.kernels:
        _put_kernel(connection, links, kernel)
    for digest in listed:
        if not run(connection, _HAS_KERNEL, id=digest):
            raise Damaged(f"kernel {digest[:12]} is no longer in the cache")
    for binding in reversed(parcel.bindings):
        _put_binding(connection, binding)
    for entry in reversed(parcel.entries):
        _put_entry(connection, links, entry)
    for key, source in parcel.keys:
        rows.check_key(key)
        index.point_key(connection, key, source)
    for fingerprint in parcel.pinned:
        set_pinned(connection, fingerprint, True)


def set_pinned(connection: Connection, fingerprint: str, pinned: bool) -> bool:
    """Returns whether there is such an entry."""
    run(connection, _SET_PINNED, id=fingerprint, pinned=pinned)
    return bool(run(connection, _HISTORY, id=fingerprint))


def _put_kernel(connection: Connection, links: Links, kernel: StoredKernel) -> None:
    row: dict[str, object] = {
        "digest": kernel.digest,
        "family": kernel.family,
        "ranged": kernel.ranged,
        "sealed": rows.seal("kernels", *kernel),
    }
    put(connection, kernels, [row])
    links.replace(f"kernel:{kernel.digest}", _blob_nodes([kernel.code, kernel.data]))


def _put_binding(connection: Connection, binding: Binding) -> None:
    use = index.next_use(connection, binding.source)
    row = {
        "source": binding.source,
        "request": binding.request,
        "fingerprint": binding.fingerprint,
        "main_file": binding.main_file,
        "last_used": use,
        "sealed": rows.seal("bindings", use, *binding),
    }
    put(connection, bindings, [row])


def _put_entry(connection: Connection, links: Links, entry: Entry) -> None:
    now = time.time_ns()
    [(pinned, created, hits)] = run(connection, _HISTORY, id=entry.fingerprint) or [(0, now, 0)]
    row = {
        "fingerprint": entry.fingerprint,
        "structure": rows.text_digest(entry.parts.get("structure", "")),
        "name": rows.text_digest(entry.name),
        "pinned": pinned,
        "created": created,
        "last_used": now,
        "hits": hits,
        "sealed": rows.seal("entries", *entry),
    }
    put(connection, entries, [row])
    bound = rows.open_bindings(run(connection, _BINDINGS, id=entry.fingerprint))
    links.replace(f"entry:{entry.fingerprint}", children_of(entry, bound))
    index.stamp_files(connection, entry.fingerprint, now)


def children_of(entry: Entry, bound: Iterable[Binding]) -> list[str]:
    named = [*entry.blobs.values(), *(binding.details for binding in bound)]
    return _blob_nodes(named) + [f"kernel:{digest}" for digest in entry.kernels]


def _blob_nodes(named: Iterable[str | None]) -> list[str]:
    return [f"blob:{blob}" for blob in named if blob]
