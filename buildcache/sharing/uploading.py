"""Gets an entry's chunks to a remote, without those that it already has.

The bucket is never listed. Hints say where like entries put their chunks.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from io import BytesIO
from itertools import islice

from buildcache.digests import digest
from buildcache.sharing import layout
from buildcache.sharing.catalog import Catalog, Place
from buildcache.sharing.container import ContainerWriter
from buildcache.sharing.objects import Objects
from buildcache.store import Entry
from buildcache.store.blobs import BlobSource, Chunk, batches
from buildcache.store.rows import text_digest
from buildcache.threads import map_on_threads

_SMALLEST_OBJECT, _LARGEST_OBJECT = 1 << 20, 32 << 20
_SECONDS_PER_OBJECT = 5.0
_WORTH_HINTS = 256 << 10
_SAMPLES = 4


class Uploader:
    def __init__(self, objects: Objects, source: BlobSource) -> None:
        self.chunk_sizes: list[int] = []
        self._objects = objects
        self._source = source
        self._sent: dict[str, Place] = {}
        self._object_size = _SMALLEST_OBJECT

    def upload(self, entry: Entry, chunks: Sequence[Chunk], previous: Catalog) -> dict[str, Place]:
        """Returns the place of every chunk."""
        places: dict[str, Place] = {}

        def take(known: Iterable[Mapping[str, Place]]) -> list[Chunk]:
            for offered in known:
                lacking = (chunk.digest for chunk in chunks if chunk.digest not in places)
                places.update(self.present({d: offered[d] for d in lacking if d in offered}))
            return [chunk for chunk in chunks if chunk.digest not in places]

        if take([previous.places, self._sent]):
            hints = map_on_threads(self._objects.read_or_skip, _hint_names(entry, chunks))
            missing = take([{d: p for hint in hints if hint for d, p in hint.places.items()}])
            places |= self._write(_group(entry), missing)
        return places

    def present(self, places: Mapping[str, Place]) -> dict[str, Place]:
        """Those that lie in objects which are there, long enough, and not known to be damaged."""
        names = list({place.container for place in places.values()} - self._objects.distrusted)
        found = map_on_threads(self._objects.bucket.stat, names)
        sizes = {name: stat.size for name, stat in zip(names, found, strict=True) if stat}
        return {
            d: place for d, place in places.items() if place.end <= sizes.get(place.container, 0)
        }

    def leave_hints(
        self, entry: Entry, chunks: Sequence[Chunk], places: Mapping[str, Place]
    ) -> None:
        def merge(previous: Catalog) -> Catalog | None:
            if places.items() <= previous.places.items():
                return None
            earlier = (pair for pair in previous.places.items() if pair[0] not in places)
            kept = dict(islice(earlier, 3 * len(places) + 256))
            return Catalog(previous.name, places={**places, **kept})

        map_on_threads(partial(self._objects.update, merge=merge), _hint_names(entry, chunks))

    def _write(self, group: str, chunks: list[Chunk]) -> dict[str, Place]:
        places: dict[str, Place] = {}
        while batch := next(batches(chunks, self._object_size), None):
            chunks = chunks[len(batch) :]
            file = BytesIO()
            writer = ContainerWriter(file, self._objects.secret)
            writer.add(batch, self._source.verified(batch))
            # Named by its layout, so that whoever overwrites it leaves every place valid.
            name = f"{layout.CHUNKS}/{group}-{digest(writer.places)}"
            writer.finish(Catalog(name))
            self._put(name, file.getvalue())
            places |= {d: place._replace(container=name) for d, place in writer.places.items()}
        self._sent |= places
        self.chunk_sizes += [place.length for place in places.values()]
        return places

    def _put(self, name: str, data: bytes) -> None:
        """A server is silent during an upload, so a slow link gets objects that it can finish."""
        started = time.perf_counter()
        self._objects.bucket.put(name, data)
        self._objects.distrusted.discard(name)
        fitting = int(len(data) * _SECONDS_PER_OBJECT / (time.perf_counter() - started))
        self._object_size = max(
            min(fitting, 4 * self._object_size, _LARGEST_OBJECT), _SMALLEST_OBJECT
        )


def _group(entry: Entry) -> str:
    return text_digest(entry.parts.get("structure", entry.name))[:16]


def _hint_names(entry: Entry, chunks: Sequence[Chunk]) -> list[str]:
    """Its structure, and its lowest digests, which entries with much in common tend to share."""
    if sum(chunk.size for chunk in chunks) < _WORTH_HINTS:
        return []
    # Dividing by the size samples bytes, not chunks.
    samples = sorted(chunks, key=lambda chunk: int(chunk.digest[:12], 16) / chunk.size)[:_SAMPLES]
    return [f"{layout.HINTS}/{name}" for name in (_group(entry), *(c.digest[:32] for c in samples))]
