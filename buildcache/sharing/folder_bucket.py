"""A file:// remote: objects as files, replaced by rename."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from buildcache.digests import digest, digest_bytes
from buildcache.disk import replacing
from buildcache.errors import ModelError
from buildcache.sharing.address import Address
from buildcache.sharing.bucket import MAX_READ, Bucket, Stat, Version
from buildcache.store.damage import one_line
from buildcache.store.locks import file_lock

_LOCK_SECONDS = 30.0


class FolderBucket(Bucket):
    def __init__(self, address: Address) -> None:
        super().__init__(address.url)
        # Percent escapes are decoded, as in any URL, unless the path exists just as it is typed.
        typed = address.location
        self._folder = Path(typed if os.path.exists(typed) else unquote(typed))

    def read(self, name: str) -> Version | None:
        data = self.span(name, 0, MAX_READ)
        return None if data is None else Version(data, digest_bytes(data))

    def span(self, name: str, start: int, end: int) -> bytes | None:
        with self._guard(), suppress(FileNotFoundError):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(self._folder / name, os.O_RDONLY | os.O_NONBLOCK)
            try:
                end = min(end, os.fstat(descriptor).st_size)
                return os.pread(descriptor, max(end - start, 0), start)
            finally:
                os.close(descriptor)
        return None

    def stat(self, name: str) -> Stat | None:
        with self._guard(), suppress(FileNotFoundError):
            found = (self._folder / name).stat()
            return Stat(name, found.st_size, found.st_mtime, f"{found.st_ino}-{found.st_ctime_ns}")
        return None

    def listing(self, folder: str) -> list[Stat]:
        with self._guard(), suppress(FileNotFoundError), os.scandir(self._folder / folder) as found:
            names = [f"{folder}/{each.name}" for each in found if each.is_file()]
            return list(filter(None, map(self.stat, names)))
        return []

    def put(self, name: str, data: bytes) -> None:
        path = self._folder / name
        with self._guard():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)

    def swap(self, name: str, data: bytes, tag: str | None) -> bool:
        with self._guard():
            self._folder.mkdir(parents=True, exist_ok=True)
            with file_lock(self._folder / "locks" / digest(name), _LOCK_SECONDS):
                found = self.read(name)
                if unchanged := tag == (found.tag if found else None):
                    self.put(name, data)
                return unchanged

    def delete(self, names: Sequence[str]) -> None:
        with self._guard():
            for name in names:
                (self._folder / name).unlink(missing_ok=True)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ModelError) as error:
            raise self.fault(one_line(error)) from None
