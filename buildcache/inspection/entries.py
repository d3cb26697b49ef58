"""Describes entries as JSON values."""

from typing import Any

from buildcache.errors import CacheMiss
from buildcache.store import Entry, Store
from buildcache.store.reports import Listed


def identity(entry: Entry) -> dict[str, Any]:
    return {"fingerprint": entry.fingerprint, "kind": entry.kind, "name": entry.name}


def summary(listed: Listed) -> dict[str, Any]:
    entry, usage = listed.entry, listed._asdict()
    del usage["entry"]
    made = {"engine": entry.parts.get("engine"), "build_seconds": entry.build_seconds}
    return identity(entry) | made | usage


def describe(store: Store, name: str) -> list[dict[str, Any]]:
    """All about the entries of a graph key, last used first, or the one with a fingerprint."""
    wanted = store.fingerprints([name])
    listed = {one.entry.fingerprint: one for one in store.listing(wanted)}
    found = [listed[fingerprint] for fingerprint in wanted if fingerprint in listed]
    if not found:
        raise CacheMiss(f"'{name}' is no longer in the cache")
    return [summary(one) | _details(store, one.entry) for one in found]


def _details(store: Store, entry: Entry) -> dict[str, Any]:
    from buildcache.inspection import contents, models

    describe_kind = models.describe if entry.kind == "model" else contents.describe
    return {"parts": dict(entry.parts), **describe_kind(store, entry)}
