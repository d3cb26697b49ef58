"""Reads and writes a container on the local disk. Whatever is wrong with it is a ModelError."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from buildcache.disk import replacing
from buildcache.errors import ModelError
from buildcache.sharing import container
from buildcache.sharing.catalog import HERE, Catalog
from buildcache.sharing.container import ContainerWriter, Secret
from buildcache.store.blobs import BlobSource, Chunk, Manifest, batches, distinct_chunks
from buildcache.store.damage import Damaged, one_line


class ContainerFile(BlobSource):
    """Thread-safe, since it never moves the file's position."""

    def __init__(self, path: Path, kind: str, secret: Secret) -> None:
        self.path = Path(path)
        self._kind = kind
        with self._guard():
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise Damaged("it is not a file")
            self._file = self.path.open("rb", buffering=0)
            try:
                self.file_size = os.fstat(self._file.fileno()).st_size
                container.check_header(self._read(0, container.HEADER_SIZE))
                self.catalog = container.read_catalog(self._read_tail, kind, secret)
                self.catalog.check_complete()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def manifest(self, blob: str) -> Manifest:
        if blob not in self.catalog.manifests:
            raise self.blame(Damaged(f"it has no blob {blob[:12]}"))
        return self.catalog.manifests[blob]

    def encoded(self, chunks: Iterable[Chunk]) -> list[bytes]:
        places = [self.catalog.places[chunk.digest] for chunk in chunks]
        with self._guard():
            if any(place.container != HERE for place in places):
                raise Damaged("its chunks are elsewhere")
            return [self._read(place.offset, place.length) for place in places]

    def blame(self, damage: Exception) -> Exception:
        return ModelError(f"cannot read the {self._kind} {self.path}: {one_line(damage)}")

    def _read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def _read_tail(self, length: int) -> bytes:
        return self._read(max(0, self.file_size - length), length)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, OSError, ValueError) as error:
            raise self.blame(error) from error


def write_file(path: Path, catalog: Catalog, source: BlobSource, secret: Secret) -> ContainerWriter:
    """Write the rows and all their blobs, verified, and put the file in place by rename."""
    manifests = {blob: source.manifest(blob) for blob in catalog.parcel.blobs()}
    if os.path.exists(path) and not path.is_file():
        raise ModelError(f"cannot write the {catalog.name} {path}: it is not a file")
    with replacing(path, catalog.name) as file:
        writer = ContainerWriter(file, secret)
        for batch in batches(distinct_chunks(manifests.values())):
            writer.add(batch, source.verified(batch))
        writer.finish(catalog._replace(manifests=manifests))
        file.flush()
        os.fsync(file.fileno())
    return writer
