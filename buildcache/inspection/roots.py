"""Reads an entry's root model, and its graphs under the names that a source gave."""

from functools import cached_property

from buildcache import ir
from buildcache.formats.root import decode_details, decode_root
from buildcache.ir.toolkit import take_names
from buildcache.store import Entry, Store

ROOT = "root"


class NamedRoot:
    """Sources that differ only in names share an entry. The graph key's counts, or the latest."""

    def __init__(self, store: Store, entry: Entry, key: str) -> None:
        self._store, self._entry, self._key = store, entry, key
        self.root = decode_root(store.read(entry.blobs[ROOT]))

    def graph(self, stored: bytes) -> ir.Model:
        model = ir.load(stored)
        if self.root.source_names:
            take_names(model.graph, self.root.source_names, self._names or self.root.source_names)
        return model

    @cached_property
    def _names(self) -> bytes:
        source = self._store.source_of_key(self._key)
        bindings = self._store.bindings_of_entry(self._entry.fingerprint)
        bindings.sort(key=lambda binding: binding.source != source)
        blob = bindings[0].details if bindings else None
        return decode_details(self._store.read(blob)).source_names if blob else b""
