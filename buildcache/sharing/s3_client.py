"""Single requests to S3, through obstore."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from buildcache.sharing.address import Address
from buildcache.sharing.bucket import MAX_READ, Stat, Version
from buildcache.sharing.s3_connection import connect
from buildcache.sharing.s3_failures import S3Failure, diagnose, status_of

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

PAGE = 1000

_Result = TypeVar("_Result")


class Client:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._stores: dict[float, S3Store] = {}
        self._connecting = threading.Lock()

    def __reduce__(self) -> tuple[type[Client], tuple[Address]]:
        return Client, (self._address,)

    def make(self, request: Callable[[S3Store], _Result], silence: float) -> _Result:
        """Try once, and give up after `silence` seconds without a byte from the server."""
        try:
            with self._connecting:
                if silence not in self._stores:
                    self._stores[silence] = connect(self._address, silence)
            return request(self._stores[silence])
        except BaseException as error:  # obstore's own errors, built-in ones, and Rust's panics.
            is_error = isinstance(error, Exception) or type(error).__name__ == "PanicException"
            if isinstance(error, S3Failure) or not is_error:
                raise
            raise diagnose(error) from None  # The original may quote credentials.


def read(store: S3Store, name: str) -> Version:
    found = store.get(name)
    tag = found.meta["e_tag"] or ""
    return Version(bytes(found.bytes()) if found.meta["size"] <= MAX_READ else b"", tag)


def span(store: S3Store, name: str, start: int, end: int) -> bytes:
    try:
        return bytes(store.get(name, options={"range": (start, end)}).bytes())
    except Exception as error:
        if status_of(error) == 416:  # It ends before the start.
            return b""
        raise


def stat(store: S3Store, name: str) -> Stat:
    return _stat(store.head(name))


def page(store: S3Store, folder: str, after: str | None) -> list[Stat]:
    return list(map(_stat, next(store.list(folder, offset=after, chunk_size=PAGE), ())))


def put(store: S3Store, name: str, data: bytes) -> None:
    store.put(name, data, use_multipart=False)


def swap(store: S3Store, name: str, data: bytes, tag: str | None) -> bool:
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    try:
        store.put(name, data, mode="create" if tag is None else {"e_tag": tag})
    except (AlreadyExistsError, PreconditionError):
        return False
    except Exception as error:
        if status_of(error) != 501 and not isinstance(error, NotImplementedError):
            raise
        put(store, name, data)  # The server has no conditional writes.
    return True


def delete(store: S3Store, name: str) -> None:
    with suppress(FileNotFoundError):
        store.delete(name)


def _stat(meta: ObjectMeta) -> Stat:
    return Stat(meta["path"], meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "")
