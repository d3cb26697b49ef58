"""Removes entries on request: by name, by size and by age."""

import time
from sqlite3 import Connection

from sqlalchemy import delete

from buildcache.errors import UsageError
from buildcache.store import budget as budgets
from buildcache.store import inspection, rows
from buildcache.store.budget import Budget, Candidate
from buildcache.store.index import Index, stored_entry
from buildcache.store.links import Links
from buildcache.store.records import Entry
from buildcache.store.reports import Pruned
from buildcache.store.schema import ID, graph_keys, run
from buildcache.store.scratch import collect_leftovers

_DELETE_KEY = delete(graph_keys).where(graph_keys.c.digest == ID)


class _Rehearsal(Links):
    """Leaves files alone, for a transaction that will be rolled back."""

    def delete_folder(self, name: str) -> None:
        pass


def remove(index: Index, budget: Budget, name: str) -> list[Entry]:
    named = inspection.resolve(index, name)
    is_key = bool(index.bindings_of_key(name))
    sources = [[each.source for each in index.bindings_of_entry(e.fingerprint)] for e in named]
    removed = []
    with index.database.transaction() as connection:
        run(connection, _DELETE_KEY, id=rows.text_digest(name))
        for entry, its_sources in zip(named, sources, strict=True):
            if not (is_key and inspection.keys_of(connection, its_sources)):
                Links(connection, index.database.folder).remove_entry(entry.fingerprint)
                removed.append(entry)
    budget.shrink()
    return removed


def prune(budget: Budget, max_size: int | None, older_than: float | None, dry_run: bool) -> Pruned:
    if (max_size or 0) < 0 or not 0 <= (older_than or 0) < float("inf"):
        raise UsageError("a size or age to prune to must be zero or more")
    database = budget.database
    with database.snapshot() as connection:
        if connection is None:
            return Pruned()
    pruning = _Pruning(
        budget.max_size if max_size is None else max_size,
        used_since=0 if older_than is None else time.time_ns() - int(older_than * 1e9),
    )
    if dry_run:
        with database.transaction() as connection:
            links = _Rehearsal(connection, database.folder)
            links.reconcile_files()
            while pruning.step(connection, links):
                pass
            connection.rollback()
    else:
        collect_leftovers(database)
        unfinished = True
        while unfinished:
            with database.transaction() as connection:
                Links(connection, database.folder).reconcile_files()
                unfinished = pruning.step(connection, Links(connection, database.folder))
        budget.shrink()
    return Pruned(tuple(pruning.entries), pruning.files, pruning.freed_bytes)


class _Pruning:
    def __init__(self, max_size: int, used_since: int) -> None:
        self.entries: list[Entry] = []
        self.files = 0
        self.freed_bytes = 0
        self._max_size = max_size
        self._used_since = used_since

    def step(self, connection: Connection, links: Links) -> bool:
        """Evict a few of the oldest. Returns whether there is more to do."""
        changes = connection.total_changes
        for victim in budgets.oldest(connection):
            used = budgets.used_bytes(connection)
            if used <= self._max_size and victim.last_used >= self._used_since:
                return False
            self._evict(connection, links, victim)
            self.freed_bytes += used - budgets.used_bytes(connection)
        return connection.total_changes > changes

    def _evict(self, connection: Connection, links: Links, victim: Candidate) -> None:
        if not victim.is_entry:
            self.files += links.remove_file(victim.name)
        elif entry := stored_entry(connection, victim.name):
            self.entries.append(entry)
            links.remove_entry(victim.name)
