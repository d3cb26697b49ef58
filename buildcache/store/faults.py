"""The kinds of CacheFault, and which failures of SQLite and the system become which."""

import sqlite3

from buildcache.errors import BuildCacheError, CacheFault


class NewerStore(CacheFault):
    """The cache was written by a newer release, and is left untouched."""


class Damaged(CacheFault):
    """Stored bytes are not what was written, as opposed to being out of reach for now."""


# What reading a damaged database can raise: a flipped byte can give a column any type or length.
FAILURES = (sqlite3.Error, OSError, ValueError, TypeError, OverflowError, MemoryError)

_CIRCUMSTANCES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}


def as_fault(error: Exception, folder: object) -> BuildCacheError:
    if isinstance(error, BuildCacheError):
        return error
    cause = one_line(error)
    primary_code = (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF
    if isinstance(error, OSError | MemoryError) or primary_code in _CIRCUMSTANCES:
        return CacheFault(f"cannot use the cache in {folder}: {cause}")
    return Damaged(f"the cache database in {folder} is damaged: {cause}")


def one_line(error: BaseException) -> str:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0][:300] or type(error).__name__
