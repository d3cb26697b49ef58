"""A remote's objects as containers: reading their indexes and chunks, and writing them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from io import BytesIO

from buildcache.digests import digest
from buildcache.errors import CacheFault
from buildcache.sharing import container
from buildcache.sharing.bucket import Bucket
from buildcache.sharing.container import ContainerWriter, Newer, Secret
from buildcache.sharing.contents import Contents, Place
from buildcache.store.blobs import BlobSource, Chunk, Manifest, batches
from buildcache.store.faults import Damaged
from buildcache.store.threads import map_on_threads

_OBJECT_SIZE = 32 << 20
_SEARCHED_OBJECTS = 128


class Refused(CacheFault):
    """An object that is damaged or not rightly signed. Sending its entry again replaces it."""


class Objects:
    def __init__(self, bucket: Bucket, secret: Secret) -> None:
        self.bucket = bucket
        self.distrusted: set[str] = set()
        """Chunk objects that failed verification, so that what they held is sent again."""
        self._secret = secret
        self._chunk_indexes: dict[str, Mapping[str, Place]] = {}

    def read(self, name: str) -> Contents | None:
        try:
            return container.read_contents(partial(self.bucket.tail, name), name, self._secret)
        except FileNotFoundError:
            return None
        except Newer as newer:
            raise CacheFault(f"cannot use {self.bucket.url}/{name}: {newer}") from None
        except Damaged as damage:
            raise self.refusal(name, damage) from None

    def read_to_update(self, name: str) -> Contents | None:
        try:
            return self.read(name)
        except Refused:
            return None

    def write(self, contents: Contents) -> None:
        file = BytesIO()
        ContainerWriter(file, self._secret).finish(contents)
        self.bucket.put(contents.name, file.getvalue())

    def refusal(self, name: str, damage: Damaged) -> Refused:
        return Refused(f"refused {self.bucket.url}/{name}: {damage}")

    def known_places(self, group: str, likely: Iterable[str]) -> dict[str, Place]:
        """Where the remote has chunks. The search is bounded: `likely`, the group, the newest."""
        first = set(likely)
        names = [name for name in self.bucket.names("chunks") if name not in self.distrusted]
        names.sort(key=lambda name: (name not in first, not name.startswith(f"chunks/{group}-")))
        indexes = map_on_threads(self._chunk_index, names[: len(first) + _SEARCHED_OBJECTS])
        return {chunk: place for index in reversed(indexes) for chunk, place in index.items()}

    def write_chunks(
        self, group: str, chunks: Sequence[Chunk], source: BlobSource
    ) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for batch in batches(chunks, _OBJECT_SIZE):
            file = BytesIO()
            writer = ContainerWriter(file, self._secret)
            writer.add(batch, source.verified(batch))
            # Named by its layout, so that whoever overwrites it leaves every place valid.
            name = f"chunks/{group}-{digest(writer.places)}"
            writer.finish(Contents(name))
            self.bucket.put(name, file.getvalue())
            self._chunk_indexes[name] = _located(name, writer.places)
            self.distrusted.discard(name)
            places.update(self._chunk_indexes[name])
        return places

    def _chunk_index(self, name: str) -> Mapping[str, Place]:
        if name not in self._chunk_indexes:
            contents = self.read_to_update(name)
            self._chunk_indexes[name] = _located(name, contents.places if contents else {})
        return self._chunk_indexes[name]


class RemoteBlobs(BlobSource):
    """The blobs of one remote entry."""

    def __init__(self, objects: Objects, contents: Contents) -> None:
        self._objects = objects
        self._contents = contents
        self._sizes: dict[str, int] = {}

    def manifest(self, blob: str) -> Manifest:
        return self._contents.manifests[blob]

    def encoded(self, chunks: Iterable[Chunk]) -> list[bytes]:
        places = [self._contents.places[chunk.digest] for chunk in chunks]
        by_object: dict[str, list[Place]] = {}
        for place in places:
            by_object.setdefault(place.container, []).append(place)
        found: dict[Place, bytes] = {}
        for name, held in by_object.items():
            found.update(zip(held, self._read(name, held), strict=True))
        return [found[place] for place in places]

    def _read(self, name: str, places: Sequence[Place]) -> list[bytes]:
        bucket = self._objects.bucket
        try:
            if name not in self._sizes:
                self._sizes[name] = bucket.size(name)
            # Asking past the end of a truncated object would look like the server's failure.
            if any(place.offset + place.length > self._sizes[name] for place in places):
                raise self.blame(Damaged(f"{name} is truncated"))
            return bucket.ranges(name, [p.offset for p in places], [p.length for p in places])
        except FileNotFoundError:
            raise self.blame(Damaged(f"{name} is missing")) from None

    def blame(self, damage: Damaged) -> Exception:
        self._objects.distrusted.update(p.container for p in self._contents.places.values())
        return self._objects.refusal(self._contents.name, damage)


def _located(name: str, places: Mapping[str, Place]) -> dict[str, Place]:
    return {chunk: place._replace(container=name) for chunk, place in places.items()}
