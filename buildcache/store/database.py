"""The database file: pooled connections, transactions, and noticing when it is replaced."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from buildcache import migrations
from buildcache.errors import CacheFault
from buildcache.store import folders
from buildcache.store.connections import BUSY_SECONDS, connect, gate
from buildcache.store.faults import FAILURES, Damaged, NewerStore, as_fault
from buildcache.store.locks import folder_lock

DATABASE_NAME = "cache.db"
_MAX_IDLE = 4
_Identity = tuple[int, ...]
_Pooled = tuple[sqlite3.Connection, _Identity]


class Database:
    def __init__(self, folder: Path, *, read_only: bool) -> None:
        self.folder = folder
        self.path = folder / DATABASE_NAME
        self.wal = folder / f"{DATABASE_NAME}-wal"
        self.shared_memory = folder / f"{DATABASE_NAME}-shm"
        self.suspect = False
        """Whether damage has been met, so that the price of a full check is worth paying."""
        self._read_only = read_only
        self._idle: list[_Pooled] = []
        self._location_checked = False
        gate.on_fork(self, partial(_close_all, folder, self._idle))

    @cached_property
    def writable(self) -> bool:
        return (
            not self._read_only
            and os.access(folders.nearest_folder(self.folder), os.W_OK | os.X_OK)
            # In this order, since another process may be creating it.
            and (not os.path.exists(self.path) or os.access(self.path, os.W_OK))
        )

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Let every failure inside out as a CacheFault."""
        try:
            yield
        except (*FAILURES, Damaged) as error:
            fault = as_fault(error, self.folder)
            self.suspect |= isinstance(fault, Damaged)
            if fault is error:
                raise
            raise fault from error

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """The rows of one statement. A store that does not exist has none."""
        with self.snapshot() as connection:
            return connection.execute(sql, parameters).fetchall() if connection else []

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection | None]:
        """A read transaction, or None if the store does not exist."""
        with self.connection() as connection:
            if connection:
                connection.execute("BEGIN")
            yield connection

    @contextmanager
    def transaction(
        self, *, wait: float = BUSY_SECONDS, flush: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """A write transaction. With `flush`, it is then moved from the WAL into the database."""
        self.create()
        with self.connection() as connection:
            if connection is None:
                raise CacheFault(f"the cache database in {self.folder} was removed while in use")
            with _waiting(connection, wait):
                connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()
            if flush:
                checkpoint(connection)

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection | None]:
        """Borrow a connection, briefly: a fork in another thread waits for its return."""
        with self.guard(), gate:
            pooled = self._borrow()
            if pooled is None:
                yield None
                return
            try:
                yield pooled[0]
                pooled[0].rollback()
            except BaseException:
                with suppress(sqlite3.Error):
                    pooled[0].rollback()
                _close_all(self.folder, [pooled])
                raise
            if len(self._idle) < _MAX_IDLE:
                self._idle.append(pooled)
            else:
                _close_all(self.folder, [pooled])

    def create_folder(self) -> None:
        if not self.writable:
            raise CacheFault(f"the cache in {self.folder} is read-only")
        self._check_location()
        with self.guard():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def create(self) -> None:
        """Make sure that there is a database to write to."""
        if self.writable and os.path.exists(self.path):
            return
        self.create_folder()
        from buildcache.store.schema import create_database

        with self.guard(), self.exclusively():
            if not self.path.exists():
                self.set_aside()
                folders.remove(self.folder / "unpacked")  # Nothing accounts for these any more.
                create_database(self.path)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keep others from opening or closing the database, so that its files can be swapped."""
        with gate, folder_lock(self.folder, BUSY_SECONDS, exclusive=True):
            yield

    def set_aside(self) -> Path:
        """Move the database and its WAL to a folder of their own. Needs `exclusively`."""
        aside = self.folder / "damaged" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        for path in (self.path, self.wal):
            if folders.size_of(path):
                aside.mkdir(parents=True, exist_ok=True)
                path.rename(aside / path.name)
            path.unlink(missing_ok=True)
        self.shared_memory.unlink(missing_ok=True)
        return aside

    def identity(self) -> _Identity | None:
        """What changes when open connections no longer see the database, if there is one."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        if self.writable:
            return status.st_dev, status.st_ino
        # A reader may have opened it as immutable, which holds only until someone writes.
        return status.st_dev, status.st_ino, status.st_mtime_ns, folders.size_of(self.wal)

    def close(self) -> None:
        with gate:
            _close_all(self.folder, self._idle)

    def _borrow(self) -> _Pooled | None:
        identity = self.identity()
        with suppress(IndexError):
            while (pooled := self._idle.pop())[1] != identity:
                _close_all(self.folder, [pooled])
            return pooled
        if identity is None:
            return None
        self._check_location()
        with folder_lock(self.folder, BUSY_SECONDS, exclusive=False):
            identity = self.identity()
            return (self._open(), identity) if identity else None

    def _open(self) -> sqlite3.Connection:
        if not folders.size_of(self.path):  # SQLite would take it for new, and delete its WAL.
            raise Damaged(f"the cache database in {self.folder} is damaged: it is empty")
        if self.writable and folders.size_of(self.wal):
            # Closing a writable connection would move a newer release's WAL into its database.
            with closing(connect(self.path, "mode=ro")) as reader:
                self._revision(reader)
        connection = connect(self.path) if self.writable else self._connect_read_only()
        try:
            revision = self._revision(connection)
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;"
                "PRAGMA cell_size_check = ON; PRAGMA journal_size_limit = 0"
            )
            if revision != migrations.REVISIONS[-1]:
                if not self.writable:
                    raise CacheFault(f"the cache in {self.folder} is read-only and needs upgrading")
                migrations.upgrade(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _connect_read_only(self) -> sqlite3.Connection:
        """Connect without creating a file, which mode=ro alone would do or fail to do."""
        if not folders.size_of(self.wal):
            return connect(self.path, "immutable=1")
        if self.shared_memory.exists():
            return connect(self.path, "mode=ro")
        connection = connect(self.path, "mode=ro&vfs=unix-none")
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # Indexes the WAL in memory.
        return connection

    def _revision(self, connection: sqlite3.Connection) -> str:
        found = connection.execute("SELECT version_num FROM alembic_version").fetchall()
        if len(found) == 1 and found[0][0] in migrations.REVISIONS:
            return str(found[0][0])
        # The table and its index each hold the revision, so damage makes them disagree.
        checked = connection.execute("PRAGMA integrity_check(alembic_version)").fetchall()
        if not found or checked != [("ok",)]:
            raise Damaged(f"the cache database in {self.folder} is damaged: it has no revision")
        raise NewerStore(
            f"the cache in {self.folder} is from a newer release of buildcache (schema "
            f"{found[0][0]!r}); upgrade buildcache or use another cache folder"
        )

    def _check_location(self) -> None:
        if not self._location_checked:
            self._location_checked = True
            if self.writable:
                folders.warn_if_networked(self.folder)


def checkpoint(connection: sqlite3.Connection) -> None:
    """Empty the WAL. If readers or a full disk prevent it, what is committed is still safe."""
    with suppress(sqlite3.OperationalError), _waiting(connection, 0.25):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


@contextmanager
def _waiting(connection: sqlite3.Connection, seconds: float) -> Iterator[None]:
    connection.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
    try:
        yield
    finally:
        connection.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")


def _close_all(folder: Path, pool: list[_Pooled]) -> None:
    """The last to close deletes the WAL by name, so the files must not be swapped meanwhile."""

    def close() -> None:
        with suppress(IndexError):
            while True:
                pool.pop()[0].close()

    if pool:
        try:
            with folder_lock(folder, BUSY_SECONDS, exclusive=False):
                close()
        except (OSError, CacheFault):
            close()
