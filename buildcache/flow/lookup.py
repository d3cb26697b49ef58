"""Finds an entry and reads it, verified. This is the hit's path: it imports no graph library."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from buildcache.engines import Binary
from buildcache.errors import CacheFault
from buildcache.keys.source import Source
from buildcache.model.root import decode_root
from buildcache.model.root_pb2 import Details, RootModel
from buildcache.store import Binding, Entry, Store, StoredKernel


class Candidate(NamedTuple):
    binding: Binding
    entry: Entry


class Contents(NamedTuple):
    """An entry, ready to link."""

    root: RootModel
    binaries: Mapping[str, Binary]
    weights: Path | None


def candidates(store: Store, source: Source, request: str) -> list[Candidate]:
    """The entries of this very source and request, for any machine, last used first."""
    main = source.main_digest()
    bindings = store.bindings(main, request)
    return with_entries(store, [b for b in bindings if source.digest(main, b.external) == b.source])


def with_entries(store: Store, bindings: list[Binding]) -> list[Candidate]:
    entries = [store.entry(binding.fingerprint) for binding in bindings]
    return [Candidate(b, entry) for b, entry in zip(bindings, entries, strict=True) if entry]


def read_root(store: Store, entry: Entry) -> RootModel:
    return decode_root(store.read(entry.blobs["root"]))


def read_weights(store: Store, entry: Entry) -> Path | None:
    return store.unpacked(entry.blobs["weights"]) if "weights" in entry.blobs else None


def read_details(store: Store, binding: Binding) -> Details:
    try:
        return Details.FromString(store.read(binding.details) if binding.details else b"")
    except DecodeError:
        raise CacheFault("a model's stored metadata is damaged") from None


def read_contents(store: Store, entry: Entry) -> Contents:
    root, rows = read_root(store, entry), store.kernels_of(entry)
    if any(task.kernel not in rows for one in root.sub_models for task in one.tasks):
        raise CacheFault(f"entry {entry.fingerprint[:12]} lacks a kernel that its tasks need")
    binaries = {key: _read_binary(store, row) for key, row in rows.items()}
    return Contents(root, binaries, read_weights(store, entry))


def prepacked_tag(row: StoredKernel) -> str:
    """Names all that a prepacked binary was made from, besides its file."""
    return f"{row.digest}.{row.code}"


def _read_binary(store: Store, row: StoredKernel) -> Binary:
    if row.data is None:
        return Binary(store.read(row.code), info=row.info)
    if prepacked := store.derived(row.data, prepacked_tag(row)):
        return Binary(*prepacked, info=row.info)
    return Binary(store.read(row.code), store.unpacked(row.data), info=row.info)
