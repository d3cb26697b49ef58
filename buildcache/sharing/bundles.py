"""Exports entries as a bundle, or their kernels as a pack, and imports bundles."""

from collections.abc import Sequence
from pathlib import Path

from buildcache.errors import UsageError
from buildcache.sharing.catalog import Catalog
from buildcache.sharing.container import Secret
from buildcache.sharing.container_file import ContainerFile, write_file
from buildcache.sharing.transfer import Transfer, chosen, tally
from buildcache.store import Parcel, Store
from buildcache.store.blobs import batches, distinct_chunks

_MADE_FOR = ("engine", "target", "builder")


def export_bundle(
    store: Store, names: Sequence[str], path: Path, *, secret: Secret = None, sources: bool = True
) -> Transfer:
    """Write the named entries, or all, with their bindings, keys, pins, kernels and blobs."""
    parcel = store.gather(chosen(store, names, sources), sources=False)
    written = write_file(Path(path), Catalog("bundle", parcel), store, secret)
    return tally([parcel], ())._replace(chunks=len(written.places), bytes=written.size)


def export_pack(
    store: Store, names: Sequence[str], path: Path, *, secret: Secret = None
) -> Transfer:
    """Write the kernels of the named entries, or of all, without the entries' own blobs."""
    parcel = store.gather(store.fingerprints(names))
    if not parcel.kernels:
        raise UsageError("there are no kernels to export")
    entries = [entry for entry in parcel.entries if entry.kernels]
    builds = sorted({tuple(entry.parts.get(part, "") for part in _MADE_FOR) for entry in entries})
    made_for = [dict(zip(_MADE_FOR, build, strict=True)) for build in builds]
    catalog = Catalog("pack", Parcel(kernels=parcel.kernels), made_for=made_for)
    written = write_file(Path(path), catalog, store, secret)
    return Transfer(len(entries), len(parcel.kernels), len(written.places), written.size)


def import_bundle(store: Store, path: Path, *, secret: Secret = None) -> Transfer:
    """Add all of a bundle or none of it. Its keys replace the store's keys of the same text."""
    with ContainerFile(path, "bundle", secret) as bundle:
        parcel = bundle.catalog.parcel
        # Checked before the first write, so that a bad bundle leaves the store untouched.
        for batch in batches(distinct_chunks(bundle.catalog.manifests.values())):
            bundle.verified(batch)
        with store.writer() as writer:
            moved = writer.copy_blobs(bundle, parcel.blobs())
            writer.publish_parcel(parcel)
    return tally([parcel], moved)
