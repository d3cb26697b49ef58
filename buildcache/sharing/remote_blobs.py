"""Reads the chunks of one remote entry."""

from collections.abc import Iterable

from buildcache.sharing.catalog import Catalog, Place
from buildcache.sharing.objects import Objects
from buildcache.store.blobs import BlobSource, Chunk, Manifest
from buildcache.store.damage import Damaged
from buildcache.threads import map_on_threads

_GAP = 64 << 10
"""Chunks that lie closer than this share a request."""


class RemoteBlobs(BlobSource):
    def __init__(self, objects: Objects, catalog: Catalog) -> None:
        self._objects = objects
        self._catalog = catalog

    def manifest(self, blob: str) -> Manifest:
        return self._catalog.manifests[blob]

    def encoded(self, chunks: Iterable[Chunk]) -> list[bytes]:
        places = [self._catalog.places[chunk.digest] for chunk in chunks]
        found: dict[Place, bytes] = {}
        for read in map_on_threads(self._read, _runs(places)):
            found |= read
        return [found[place] for place in places]

    def blame(self, damage: Damaged) -> Exception:
        self._objects.distrusted.update(p.container for p in self._catalog.places.values())
        return self._objects.refusal(self._catalog.name, damage)

    def _read(self, run: list[Place]) -> dict[Place, bytes]:
        name, start, end = run[0].container, run[0].offset, max(place.end for place in run)
        data = self._objects.bucket.span(name, start, end) if name else None
        if data is None or len(data) < end - start:
            raise self.blame(Damaged(f"{name} is {'missing' if data is None else 'truncated'}"))
        return {place: data[place.offset - start : place.end - start] for place in run}


def _runs(places: Iterable[Place]) -> list[list[Place]]:
    runs: list[list[Place]] = []
    for place in sorted(places):
        last = runs[-1][-1] if runs else None
        if last and last.container == place.container and place.offset - last.end <= _GAP:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs
