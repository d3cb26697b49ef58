"""Puts blobs into the store in short transactions, out of sight until an entry is published."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection

from sqlalchemy import select
from xxhash import xxh3_128

from buildcache.digests import Bytes, digest_bytes
from buildcache.errors import CacheFault, UsageError
from buildcache.spans import Span
from buildcache.store import chunking, codec, folders, publishing, schema
from buildcache.store.blobs import (
    BATCH_SIZE,
    MAX_BLOB,
    BlobSource,
    Chunk,
    Manifest,
    batches,
    distinct_chunks,
    zeros,
)
from buildcache.store.budget import Budget
from buildcache.store.faults import Damaged, one_line
from buildcache.store.index import stored_chunk
from buildcache.store.links import Links
from buildcache.store.records import Binding, Entry, Parcel, Piece, StoredKernel
from buildcache.store.scratch import collect_leftovers, scratch_folder
from buildcache.store.threads import map_on_threads
from buildcache.store.unpacked import UnpackedFiles

_HAS_CHUNK = select(schema.chunks.c.digest).where(schema.chunks.c.digest == schema.ID)
_FLUSH_SIZE = 1 << 20


@contextmanager
def open_writer(budget: Budget, files: UnpackedFiles) -> Iterator["Writer"]:
    database, owner = budget.database, os.getpid()
    database.create()
    collect_leftovers(database)
    with ExitStack() as stack:
        with database.guard():
            writer = Writer(budget, files, stack.enter_context(scratch_folder(database.folder)))
        try:
            yield writer
        finally:
            if os.getpid() == owner:
                with suppress(CacheFault):  # The next writer collects what this one could not.
                    writer.release()


class Writer:
    """Whatever it has put is safe from eviction until it is published or the writer ends."""

    def __init__(self, budget: Budget, files: UnpackedFiles, scratch: Path) -> None:
        self._budget = budget
        self._database = budget.database
        self._files = files
        self._scratch = scratch
        self._node = f"writer:{scratch.name}"
        self._held: set[str] = set()
        self._unpublished_bytes = 0

    def put_bytes(self, data: Bytes) -> str:
        view = chunking.as_bytes(data)
        pieces = chunking.cut_content(lambda at, length: view[at : at + length], len(view))
        return self._put(len(view), pieces)

    def put_pieces(self, size: int, pieces: Iterable[Piece]) -> str:
        """Store tensors, given in order of offset, with zeros between them."""
        return self._put(size, chunking.cut_pieces(size, pieces))

    def put_file(self, path: Path, spans: Iterable[Span] = ()) -> str:
        def read(offset: int, length: int) -> bytes:
            data = os.pread(file.fileno(), length, offset)
            if len(data) != length:
                raise CacheFault(f"cannot store {path}: it shrank while it was being read")
            return data

        try:
            with open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                return self._put(size, chunking.cut_content(read, size, spans))
        except OSError as error:
            raise CacheFault(f"cannot store {path}: {one_line(error)}") from error

    def keep_unpacked(self, blob: str, path: Path) -> None:
        """Take over the file that a blob was put from, as its unpacked file."""
        staged = self._scratch / blob
        try:
            staged.mkdir(exist_ok=True)
            folders.move(path, staged / "data")
        except OSError:  # It can be unpacked when it is needed.
            with self._database.guard():
                folders.remove(staged)

    def copy_blobs(self, source: BlobSource, blobs: Iterable[str]) -> list[int]:
        """Copy blobs under the same ids. Returns the stored size of each chunk that was missing."""
        manifests = [source.manifest(blob) for blob in blobs]
        missing = []
        for batch in batches(distinct_chunks(manifests)):
            missing += self._hold(batch)
        moved: list[int] = []
        for batch in batches(missing):
            encoded = source.verified(batch)
            self._insert({chunk.digest: data for chunk, data in zip(batch, encoded, strict=True)})
            moved += map(len, encoded)
        self._put_manifests(manifests)
        return moved

    def publish(
        self,
        entry: Entry,
        kernels: Iterable[StoredKernel] = (),
        binding: Binding | None = None,
        key: str | None = None,
        pin: bool = False,
    ) -> None:
        """Make an entry visible, whole or not at all, in place of any with its fingerprint."""
        if key is not None and binding is None:
            raise UsageError("a graph key needs a binding, whose source it points to")
        bindings = [binding] if binding else []
        keys = [(key, binding.source)] if binding and key is not None else []
        pinned = [entry.fingerprint] if pin else []
        self.publish_parcel(Parcel([entry], list(kernels), bindings, keys, pinned))

    def publish_parcel(self, parcel: Parcel) -> None:
        fingerprints = [entry.fingerprint for entry in parcel.entries]
        with self._database.transaction(flush=True) as connection:
            publishing.publish(connection, self._links(connection), parcel, self._node)
            self._budget.require_room(connection, fingerprints)
            for blob in set(parcel.blobs()).intersection(folders.names_in(self._scratch)):
                with suppress(OSError):
                    self._files.place(connection, self._scratch / blob, blob, blob, "")
                folders.remove(self._scratch / blob)
        self._unpublished_bytes = 0
        self._budget.enforce(spare=fingerprints)

    def release(self) -> None:
        """Let go of all that was put, which deletes what no entry took up."""
        with self._database.transaction(flush=True) as connection:
            self._links(connection).replace(self._node, ())
        if self._unpublished_bytes:
            self._budget.shrink()

    def _put(self, size: int, pieces: Iterable[Piece]) -> str:
        if size > MAX_BLOB:
            raise CacheFault(f"cannot store {size:,} bytes: a blob holds at most {MAX_BLOB:,}")
        checksum = xxh3_128()
        chunks: list[Chunk] = []
        batch: list[Piece] = []
        end = batch_size = 0
        for piece in pieces:
            for gap in zeros(piece.offset - end):
                checksum.update(gap)
            checksum.update(piece.data)
            end = piece.offset + len(piece.data)
            if not chunking.is_zeros(piece.data):
                batch.append(piece)
                batch_size += len(piece.data)
            if batch_size >= BATCH_SIZE:
                chunks += self._put_chunks(batch)
                batch, batch_size = [], 0
        for gap in zeros(size - end):
            checksum.update(gap)
        chunks += self._put_chunks(batch)
        return self._put_manifests([Manifest(size, checksum.digest(), chunks)])[0]

    def _put_chunks(self, pieces: Sequence[Piece]) -> list[Chunk]:
        chunks = [Chunk(at, len(data), digest_bytes(data)) for at, data, _ in pieces]
        by_digest = {chunk.digest: piece for chunk, piece in zip(chunks, pieces, strict=True)}

        def encode(digest: str) -> bytes:
            return codec.encode(by_digest[digest].data, by_digest[digest].float_width)

        missing = list({chunk.digest: None for chunk in self._hold(chunks)})
        self._insert(dict(zip(missing, map_on_threads(encode, missing), strict=True)))
        return chunks

    def _hold(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Keep the chunks that are stored from being evicted. Returns the missing and damaged."""
        fresh = [chunk for chunk in chunks if chunk.digest not in self._held]
        with self._database.snapshot() as connection:
            if not connection or not any(
                schema.run(connection, _HAS_CHUNK, id=chunk.digest) for chunk in fresh
            ):
                return fresh
        with self._database.transaction() as connection:
            stored = {chunk.digest: stored_chunk(connection, chunk.digest) for chunk in fresh}
            present = [f"chunk:{digest}" for digest, data in stored.items() if data]
            self._links(connection).add(self._node, present)

        def is_intact(chunk: Chunk) -> bool:
            with suppress(Damaged):
                return bool(chunk.decode(stored[chunk.digest] or b""))
            return False

        intact = dict(zip(fresh, map_on_threads(is_intact, fresh), strict=True))
        self._held.update(chunk.digest for chunk in fresh if intact[chunk])
        return [chunk for chunk in fresh if not intact[chunk]]

    def _insert(self, encoded: Mapping[str, bytes]) -> None:
        if not encoded:
            return
        size = sum(map(len, encoded.values()))
        self._unpublished_bytes += size
        if self._unpublished_bytes > self._budget.max_size:
            raise CacheFault(
                f"no room in the cache: this alone takes more than the cap of "
                f"{self._budget.max_size:,} bytes; raise max_size"
            )
        with self._database.transaction(flush=size >= _FLUSH_SIZE) as connection:
            rows: list[dict[str, object]] = [
                {"digest": digest, "data": data} for digest, data in encoded.items()
            ]
            schema.put(connection, schema.chunks, rows)
            self._links(connection).add(self._node, [f"chunk:{digest}" for digest in encoded])
        self._held.update(encoded)

    def _put_manifests(self, manifests: Iterable[Manifest]) -> list[str]:
        blobs = []
        with self._database.transaction() as connection:
            links = self._links(connection)
            for manifest in manifests:
                for chunk in manifest.chunks:
                    # The database may have been deleted or set aside since the chunk was put.
                    if not schema.run(connection, _HAS_CHUNK, id=chunk.digest):
                        raise Damaged(f"chunk {chunk.digest[:12]} is no longer in the cache")
                encoded = manifest.encode()
                blob = digest_bytes(encoded)
                row = {"id": blob, "size": manifest.size, "manifest": encoded}
                schema.put(connection, schema.blobs, [row])
                links.add(f"blob:{blob}", [f"chunk:{chunk.digest}" for chunk in manifest.chunks])
                links.add(self._node, [f"blob:{blob}"])
                blobs.append(blob)
        return blobs

    def _links(self, connection: Connection) -> Links:
        return Links(connection, self._database.folder)
