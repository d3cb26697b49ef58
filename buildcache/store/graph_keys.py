"""Reads and moves graph keys, within one transaction."""

from collections.abc import Iterable, Sequence
from sqlite3 import Connection

from buildcache.errors import UsageError
from buildcache.store import rows
from buildcache.store.links import Links
from buildcache.store.records import GraphKey, Settings

MAX_GRAPH_KEY_LENGTH = 1024

_KEY = "SELECT sealed FROM graph_keys WHERE digest = ?"
_SOURCE = "SELECT source FROM graph_keys WHERE digest = ?"
_OF_SOURCE = "SELECT sealed FROM graph_keys WHERE source = ?"
_POINTS_TO = """
    SELECT 1 FROM graph_keys INDEXED BY graph_keys_by_source WHERE source = ? AND digest = ?"""
_PUT = "INSERT OR REPLACE INTO graph_keys (digest, source, sealed) VALUES (?, ?, ?)"
_DELETE = "DELETE FROM graph_keys WHERE digest = ?"


def check_graph_key(key: str) -> None:
    if not isinstance(key, str):
        raise UsageError(f"a graph key is text, not {type(key).__name__}")
    if not 1 <= len(key) <= MAX_GRAPH_KEY_LENGTH:
        raise UsageError(
            f"a graph key has 1 to {MAX_GRAPH_KEY_LENGTH:,} characters, not {len(key):,}"
        )


def find(connection: Connection, key: str) -> GraphKey | None:
    digest = rows.text_digest(key)
    for (sealed,) in connection.execute(_KEY, (digest,)).fetchall():
        stored = rows.open_graph_key(sealed)
        # Damage could expose an earlier, validly sealed row, but not in the second index too.
        current = connection.execute(_POINTS_TO, (stored.source, digest)).fetchall()
        rows.expect(stored.key == key and bool(current), "graph keys")
        return stored
    return None


def of_sources(connection: Connection, sources: Iterable[str]) -> list[GraphKey]:
    found = (row for source in sources for row in connection.execute(_OF_SOURCE, (source,)))
    return sorted((rows.open_graph_key(sealed) for (sealed,) in found), key=lambda each: each.key)


def pointed(stored: GraphKey | None, key: str, source: str, settings: Settings | None) -> GraphKey:
    """Given no settings, a key keeps its own for as long as it keeps its source."""
    if settings is None:
        settings = stored.settings if stored and stored.source == source else {}
    # Through JSON and back, so that it compares equal to what is stored.
    return rows.open_graph_key(rows.seal("graph_keys", key, source, settings))


def put(connection: Connection, links: Links, keys: Sequence[GraphKey]) -> None:
    left = []
    for each in keys:
        check_graph_key(each.key)
        digest = rows.text_digest(each.key)
        left += connection.execute(_SOURCE, (digest,)).fetchall()
        connection.execute(_PUT, (digest, each.source, rows.seal("graph_keys", *each)))
    for (source,) in left:
        links.collect_source(source)


def delete(connection: Connection, links: Links, key: str) -> None:
    digest = rows.text_digest(key)
    for (source,) in connection.execute(_SOURCE, (digest,)).fetchall():
        connection.execute(_DELETE, (digest,))
        links.collect_source(source)
