"""The lookups and bookkeeping of a hit, on the standard sqlite3."""

import time
from collections.abc import Iterable
from contextlib import suppress
from sqlite3 import Connection

from buildcache.errors import CacheFault
from buildcache.store import rows
from buildcache.store.blobs import BlobSource, Chunk, Manifest
from buildcache.store.database import Database
from buildcache.store.faults import Damaged
from buildcache.store.records import Binding, Entry, StoredKernel

MAX_MEMOS = 4096
_BRIEF_WAIT = 0.05

_ENTRY = "SELECT sealed FROM entries WHERE fingerprint = ?"
_SAME_STRUCTURE = "SELECT sealed FROM entries WHERE structure = ? ORDER BY last_used DESC LIMIT ?"
_SAME_NAME = "SELECT sealed FROM entries WHERE name = ? ORDER BY last_used DESC LIMIT ?"
_BINDINGS = "SELECT sealed FROM bindings WHERE main_file = ? AND request = ?"
_BINDINGS_OF_ENTRY = "SELECT sealed FROM bindings WHERE fingerprint = ?"
_BINDINGS_OF_SOURCE = "SELECT sealed FROM bindings INDEXED BY bindings_by_source WHERE source = ?"
_COUNT_BINDINGS = "SELECT count(*) FROM bindings INDEXED BY bindings_by_use WHERE source = ?"
_BINDING = "SELECT sealed FROM bindings WHERE source = ? AND request = ? AND fingerprint = ?"
_LAST_USE = "SELECT max(last_used) FROM bindings WHERE source = ?"
_KEY = "SELECT sealed FROM graph_keys WHERE digest = ?"
_KEY_POINTS_TO = """
    SELECT 1 FROM graph_keys INDEXED BY graph_keys_by_source WHERE source = ? AND digest = ?"""
_KERNEL = "SELECT sealed FROM kernels WHERE digest = ?"
_RANGED_KERNELS = "SELECT sealed FROM kernels WHERE family = ? AND ranged = 1"
_MANIFEST = "SELECT manifest FROM blobs WHERE id = ?"
_CHUNK_ROW = "SELECT rowid FROM chunks WHERE digest = ? AND typeof(data) = 'blob'"
_MEMO = "SELECT sealed FROM memos WHERE digest = ?"

_STAMP_BINDING = """
    UPDATE bindings SET last_used = ?, sealed = ?
    WHERE source = ? AND request = ? AND fingerprint = ?"""
_STAMP_ENTRY = "UPDATE entries SET last_used = ?, hits = hits + 1 WHERE fingerprint = ?"
_STAMP_FILES = """
    UPDATE files SET last_used = ?1 WHERE blob IN (
        SELECT substr(child, 6) FROM links WHERE parent = ?2
        UNION ALL
        SELECT substr(below.child, 6) FROM links JOIN links AS below ON below.parent = links.child
        WHERE links.parent = ?2 AND links.child GLOB 'kernel:*')"""
_POINT_KEY = "INSERT OR REPLACE INTO graph_keys (digest, source, sealed) VALUES (?, ?, ?)"
_FORGET_KEY = "DELETE FROM graph_keys WHERE digest = ?"
_COUNT = """
    INSERT INTO counters (name, value) VALUES (?, ?)
    ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"""
_SET_MEMO = "INSERT OR REPLACE INTO memos (digest, sealed) VALUES (?, ?)"
_TRIM_MEMOS = "DELETE FROM memos WHERE rowid <= (SELECT max(rowid) FROM memos) - ?"


class Index(BlobSource):
    """Every answer is checked against its seal and against the question."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def bindings(self, main_file: str, request: str) -> list[Binding]:
        """Last used first."""
        with self.database.guard():
            found = rows.open_bindings(self.database.query(_BINDINGS, (main_file, request)))
            asked = (main_file, request)
            rows.expect(all((each.main_file, each.request) == asked for each in found), "bindings")
            return found

    def bindings_of_key(self, key: str) -> list[Binding]:
        """The bindings of the source that the key points to, last used first."""
        rows.check_key(key)
        with self.database.snapshot() as connection:
            if not connection or (source := _source_of(connection, key)) is None:
                return []
            return _bindings_of_source(connection, source)

    def bindings_of_entry(self, fingerprint: str) -> list[Binding]:
        """Last used first."""
        with self.database.guard():
            found = rows.open_bindings(self.database.query(_BINDINGS_OF_ENTRY, (fingerprint,)))
            rows.expect(all(each.fingerprint == fingerprint for each in found), "bindings")
            return found

    def entry(self, fingerprint: str) -> Entry | None:
        with self.database.snapshot() as connection:
            return stored_entry(connection, fingerprint) if connection else None

    def similar(self, structure: str, name: str, limit: int = 20) -> list[Entry]:
        """Entries with this "structure" part, then those with this name, each last used first."""
        with self.database.guard():
            found = self.database.query(_SAME_STRUCTURE, (rows.text_digest(structure), limit))
            found += self.database.query(_SAME_NAME, (rows.text_digest(name), limit))
            entries = [rows.open_entry(sealed) for (sealed,) in dict.fromkeys(found)][:limit]
            for entry in entries:
                matches = entry.parts.get("structure", "") == structure or entry.name == name
                rows.expect(matches, "entries")
            return entries

    def kernels(self, digests: Iterable[str]) -> dict[str, StoredKernel]:
        """Those of the kernels that are stored."""
        wanted, found = list(digests), {}
        with self.database.snapshot() as connection:
            if connection is None:
                return {}
            for digest in wanted:
                for (sealed,) in connection.execute(_KERNEL, (digest,)).fetchall():
                    found[digest] = rows.open_kernel(sealed)
                    rows.expect(found[digest].digest == digest, "kernels")
        return found

    def kernels_of(self, entry: Entry) -> dict[str, StoredKernel]:
        """All of an entry's kernels. It keeps them alive, so a missing one points to damage."""
        with self.database.guard():
            found = self.kernels(entry.kernels)
            if missing := set(entry.kernels) - found.keys():
                raise Damaged(f"kernel {min(missing)[:12]} is no longer in the cache")
            return found

    def ranged_kernels(self, family: str) -> list[StoredKernel]:
        with self.database.guard():
            sealed_rows = self.database.query(_RANGED_KERNELS, (family,))
            found = [rows.open_kernel(sealed) for (sealed,) in sealed_rows]
            rows.expect(all(each.family == family and each.ranged for each in found), "kernels")
            return found

    def manifest(self, blob: str) -> Manifest:
        with self.database.guard():
            for (encoded,) in self.database.query(_MANIFEST, (blob,)):
                return Manifest.decode(blob, encoded)
            raise Damaged(f"blob {blob[:12]} is no longer in the cache")

    def encoded(self, chunks: Iterable[Chunk]) -> list[bytes]:
        with self.database.snapshot() as connection:
            found = []
            for chunk in chunks:
                data = stored_chunk(connection, chunk.digest) if connection else None
                if data is None:
                    raise Damaged(f"chunk {chunk.digest[:12]} is no longer in the cache")
                found.append(data)
            return found

    def blame(self, damage: Damaged) -> Exception:
        self.database.suspect = True
        return damage

    def record_hit(
        self, binding: Binding, *, key: str | None = None, seconds_saved: float = 0.0
    ) -> None:
        """Count a hit, mark what it used as last used, and point `key` to its source."""
        if key is not None:
            rows.check_key(key)
        if not self.database.writable:
            return
        with self.database.snapshot() as connection:
            if connection is None:
                return
            moves_key = key is not None and _source_of(connection, key) != binding.source
            latest = _bindings_of_source(connection, binding.source)[:1]
        if moves_key or (key is not None and [each[:3] for each in latest] != [binding[:3]]):
            # What the key loads is changing, and that must be neither skipped nor lost.
            with self.database.transaction(flush=True) as connection:
                _record_hit(connection, binding, key, seconds_saved)
            return
        try:
            with self.database.transaction(wait=_BRIEF_WAIT) as connection:
                _record_hit(connection, binding, None, seconds_saved)
        except Damaged:  # Unlike a busy or full cache, this would stop every later record too.
            raise
        except CacheFault:
            pass

    def forget_key(self, key: str) -> None:
        """Make a graph key point nowhere. Its entries stay, with their pins."""
        rows.check_key(key)
        digest = rows.text_digest(key)
        if self.database.query(_KEY, (digest,)):
            with self.database.transaction(flush=True) as connection:
                connection.execute(_FORGET_KEY, (digest,))

    def count(self, name: str) -> None:
        """Add one to a counter, if that can be done now. It creates a store that is missing."""
        with suppress(CacheFault), self.database.transaction(wait=1) as connection:
            connection.execute(_COUNT, (name, 1))

    def memo(self, name: str) -> str | None:
        with suppress(CacheFault):
            for (sealed,) in self.database.query(_MEMO, (rows.text_digest(name),)):
                stored_name, value = rows.unseal("memos", sealed)
                return str(value) if stored_name == name else None
        return None

    def set_memo(self, name: str, value: str) -> None:
        """Remember a value, if that can be done now, until MAX_MEMOS later ones push it out."""
        with suppress(CacheFault), self.database.transaction(wait=_BRIEF_WAIT) as connection:
            connection.execute(_SET_MEMO, (rows.text_digest(name), rows.seal("memos", name, value)))
            connection.execute(_TRIM_MEMOS, (MAX_MEMOS,))


def stored_entry(connection: Connection, fingerprint: str) -> Entry | None:
    for (sealed,) in connection.execute(_ENTRY, (fingerprint,)).fetchall():
        entry = rows.open_entry(sealed)
        rows.expect(entry.fingerprint == fingerprint, "entries")
        return entry
    return None


def stored_chunk(connection: Connection, digest: str) -> bytes | None:
    """Read as a blob, which spares the copy that a selected column costs under the GIL."""
    found = connection.execute(_CHUNK_ROW, (digest,)).fetchall()
    if not found:
        return None
    with connection.blobopen("chunks", "data", found[0][0], readonly=True) as blob:
        return blob.read()


def point_key(connection: Connection, key: str, source: str) -> None:
    sealed = rows.seal("graph_keys", key, source)
    connection.execute(_POINT_KEY, (rows.text_digest(key), source, sealed))


def next_use(connection: Connection, source: str) -> int:
    """Now, in nanoseconds, but after every use of the source even if the clock has gone back."""
    [(latest,)] = connection.execute(_LAST_USE, (source,)).fetchall()
    return max(time.time_ns(), int(latest or 0) + 1)


def stamp_files(connection: Connection, fingerprint: str, now: int) -> None:
    connection.execute(_STAMP_FILES, (now, f"entry:{fingerprint}"))


def _source_of(connection: Connection, key: str) -> str | None:
    digest = rows.text_digest(key)
    for (sealed,) in connection.execute(_KEY, (digest,)).fetchall():
        stored_key, source = rows.open_key(sealed)
        # Damage could expose an earlier, validly sealed row, but not in the second index too.
        current = connection.execute(_KEY_POINTS_TO, (source, digest)).fetchall()
        rows.expect(stored_key == key and bool(current), "graph keys")
        return source
    return None


def _bindings_of_source(connection: Connection, source: str) -> list[Binding]:
    found = rows.open_bindings(connection.execute(_BINDINGS_OF_SOURCE, (source,)).fetchall())
    # A row that one index had lost would let the next best stand in, so ask a second index.
    [(count,)] = connection.execute(_COUNT_BINDINGS, (source,)).fetchall()
    complete = len(found) == len(set(found)) == count
    rows.expect(complete and all(each.source == source for each in found), "bindings")
    return found


def _record_hit(connection: Connection, binding: Binding, key: str | None, saved: float) -> None:
    identity = binding[:3]
    for (sealed,) in connection.execute(_BINDING, identity).fetchall():
        _, stored = rows.open_binding(sealed)  # It may have been replaced since it was read.
        rows.expect(stored[:3] == identity, "bindings")
        use = next_use(connection, binding.source)
        connection.execute(_STAMP_BINDING, (use, rows.seal("bindings", use, *stored), *identity))
    now = time.time_ns()
    connection.execute(_STAMP_ENTRY, (now, binding.fingerprint))
    stamp_files(connection, binding.fingerprint, now)
    if key is not None:
        point_key(connection, key, binding.source)
    connection.executemany(_COUNT, [("hits", 1), ("seconds_saved", saved)])
