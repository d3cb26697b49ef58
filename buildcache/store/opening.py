"""Opens a database, or sets it aside, for a caller that holds the lock on its folder."""

import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from sqlite3 import Connection

from buildcache import migrations
from buildcache.store import folders
from buildcache.store.connections import Identity, connect
from buildcache.store.damage import Damaged, NewerStore

_COARSEST_FILE_TIME = 2

# A long write is synced every 32 MiB, and reuses its WAL until the last checkpoint empties it.
_SETTINGS = f"""
    PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST; PRAGMA cell_size_check = ON;
    PRAGMA wal_autocheckpoint = 2048; PRAGMA journal_size_limit = {40 << 20}"""


def wal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def wal_index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-shm")


def may_be_open(path: Path) -> bool:
    """Both files exist for as long as anyone has the database open, and after a kill."""
    return os.path.exists(wal_of(path)) and os.path.exists(wal_index_of(path))


def open_shared(path: Path, *, writable: bool) -> tuple[Connection, str]:
    """A connection that SQLite's own locks protect, and the revision."""
    if writable and folders.size_of(wal_of(path)):
        # Closing a writable connection would move a newer release's WAL into its database.
        _open(path, "mode=ro")[0].close()
    return _open(path, "mode=rw" if writable else "mode=ro")


def open_undisturbed(path: Path) -> tuple[Connection, str]:
    """Open for reading and create no file. Nobody may write until the connection is closed."""
    if not folders.size_of(wal_of(path)):
        return _open(path, "immutable=1")
    # With an exclusive lock, which this VFS only pretends to take, the WAL is indexed in memory.
    return _open(path, "mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE")


def settled_stamp(path: Path) -> Identity | None:
    """What any later write would change. None if there is a WAL, or the file's time is recent."""
    status = path.stat()
    if folders.size_of(wal_of(path)) or time.time() - status.st_mtime < _COARSEST_FILE_TIME:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def revision_of(connection: Connection, folder: Path) -> str:
    found = connection.execute("SELECT version_num FROM alembic_version").fetchall()
    if len(found) == 1 and found[0][0] in migrations.REVISIONS:
        return str(found[0][0])
    # The table and its index each hold the revision, so damage makes them disagree.
    checked = connection.execute("PRAGMA integrity_check(alembic_version)").fetchall()
    if not found or checked != [("ok",)]:
        raise Damaged(f"the cache database in {folder} is damaged: it has no revision")
    raise NewerStore(
        f"the cache in {folder} is from a newer release of buildcache (schema "
        f"{found[0][0]!r}); upgrade buildcache or use another cache folder"
    )


def set_aside(path: Path) -> Path:
    """Move a database and its WAL to a folder of their own. Needs the exclusive lock."""
    aside = path.parent / "damaged" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    for file in (path, wal_of(path)):
        if folders.size_of(file):
            aside.mkdir(parents=True, exist_ok=True)
            file.rename(aside / file.name)
        file.unlink(missing_ok=True)
    wal_index_of(path).unlink(missing_ok=True)
    return aside


def _open(path: Path, options: str, first: str = "") -> tuple[Connection, str]:
    if not folders.size_of(path):  # SQLite would take it for new, and delete its WAL.
        raise Damaged(f"the cache database in {path.parent} is damaged: it is empty")
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(connect(path, options)))
        connection.executescript(first)
        revision = revision_of(connection, path.parent)
        connection.executescript(_SETTINGS)
        on_failure.pop_all()
    return connection, revision
