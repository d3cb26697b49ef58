"""What moves between stores: which entries, what an entry grows into, and how much it was."""

from collections.abc import Sequence
from typing import NamedTuple

from buildcache.store import SOURCE, Parcel, Store


class Transfer(NamedTuple):
    entries: int = 0
    kernels: int = 0
    chunks: int = 0
    """Those that moved. The receiver had the rest."""
    bytes: int = 0
    sources: int = 0
    """Kept ones, which are not counted as entries."""


def tally(parcels: Sequence[Parcel], chunk_sizes: Sequence[int]) -> Transfer:
    kinds = {entry.fingerprint: entry.kind for parcel in parcels for entry in parcel.entries}
    sources = list(kinds.values()).count(SOURCE)
    kernels = {kernel.digest for parcel in parcels for kernel in parcel.kernels}
    moved = len(chunk_sizes), sum(chunk_sizes)
    return Transfer(len(kinds) - sources, len(kernels), *moved, sources)


def chosen(store: Store, names: Sequence[str], sources: bool) -> list[str]:
    """The fingerprints of the named entries, or of all, with or without the kept sources."""
    found = filter(None, map(store.entry, store.fingerprints(names)))
    return [entry.fingerprint for entry in found if sources or entry.kind != SOURCE]


def has_more_kernels(held: Parcel, arriving: Parcel) -> bool:
    return not set(held.entries[0].kernels) <= set(arriving.entries[0].kernels)


def grown(held: Parcel, arriving: Parcel) -> Parcel:
    """The held entry, whose root model knows more shapes, with the kernels of both."""
    kernels = {kernel.digest: kernel for kernel in (*arriving.kernels, *held.kernels)}
    entry = held.entries[0]._replace(kernels=tuple(sorted(kernels)))
    return Parcel([entry], list(kernels.values()), arriving.bindings)
