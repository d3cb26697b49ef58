"""The remote tier: entries and graph keys that a fleet shares through an object store."""

import re
from collections.abc import Iterable, Sequence

from buildcache.errors import CacheMiss, UsageError
from buildcache.sharing.bucket import Bucket
from buildcache.sharing.bundles import Transfer
from buildcache.sharing.container import Secret
from buildcache.sharing.contents import Contents, is_id
from buildcache.sharing.objects import Objects, RemoteBlobs
from buildcache.store import Binding, Store, check_key
from buildcache.store.blobs import distinct_chunks
from buildcache.store.faults import Damaged
from buildcache.store.records import Parcel
from buildcache.store.rows import FINGERPRINT_PREFIX, text_digest


class Remote:
    """Making one contacts nothing. Whatever goes wrong later is a CacheFault."""

    def __init__(self, url: str, *, secret: Secret = None) -> None:
        self._bucket = Bucket(url)
        self._objects = Objects(self._bucket, secret)
        self.url = self._bucket.url
        self.read_only = self._bucket.read_only

    def fetch(self, store: Store, fingerprint: str) -> bool:
        """Copy an entry and its bindings into the store, if the remote has it."""
        return bool(self._receive(store, [fingerprint]).entries)

    def fetch_key(self, store: Store, key: str) -> bool:
        """Copy the entries of the source that the remote's key points to, and the key."""
        pointer = self._objects.read(_key_name(key))
        return bool(pointer and self._receive(store, [], [pointer.parcel]).entries)

    def send(self, store: Store, fingerprint: str) -> Transfer:
        """Copy an entry, its bindings and the keys that point to it, unless this is read-only."""
        return Transfer() if self.read_only else self._send(store, [fingerprint])

    def push(self, store: Store, names: Sequence[str] = ()) -> Transfer:
        """Send the entries with these keys or fingerprint prefixes, or all."""
        if self.read_only:
            raise UsageError(f"cannot push to {self.url}, which was given as read-only")
        return self._send(store, store.fingerprints(names))

    def pull(self, store: Store, names: Sequence[str] = ()) -> Transfer:
        """Fetch the remote's entries with these keys or fingerprint prefixes, or all."""
        fingerprints, pointers = [], []
        for name in names:
            if pointer := self._objects.read(_key_name(name)):
                pointers.append(pointer.parcel)
            else:
                fingerprints.append(self._resolve(name))
        if not names:
            fingerprints = self._fingerprints()
            found = map(self._objects.read, self._bucket.names("keys"))
            pointers = [pointer.parcel for pointer in found if pointer]
        return self._receive(store, fingerprints, pointers)

    def _fingerprints(self) -> list[str]:
        names = (name.removeprefix("entries/") for name in self._bucket.names("entries"))
        return list(filter(is_id, names))

    def _resolve(self, name: str) -> str:
        known = self._fingerprints() if re.fullmatch(FINGERPRINT_PREFIX, name) else []
        matches = [each for each in known if each.startswith(name.lower())]
        if len(matches) > 1:
            raise UsageError(f"{name} starts {len(matches)} fingerprints; give more digits")
        if not matches:
            raise CacheMiss(f"no graph key or fingerprint '{name}' in {self.url}")
        return matches[0]

    def _receive(
        self, store: Store, fingerprints: Sequence[str], pointers: Sequence[Parcel] = ()
    ) -> Transfer:
        """Each entry is published as it arrives, and the keys last, with their order of use."""
        order = [binding for pointer in pointers for binding in pointer.bindings]
        wanted = dict.fromkeys([*(binding.fingerprint for binding in order), *fingerprints])
        arrived, moved = [], []
        for fingerprint in reversed(wanted):
            if contents := self._read_entry(fingerprint):
                parcel = contents.parcel
                bindings = _in_order_of(order, parcel.bindings)
                with store.writer() as writer:
                    moved += writer.copy_blobs(RemoteBlobs(self._objects, contents), parcel.blobs())
                    writer.publish_parcel(Parcel(parcel.entries, parcel.kernels, bindings))
                arrived.append(parcel)
        sources = {binding.source for parcel in arrived for binding in parcel.bindings}
        keys = [(key, to) for pointer in pointers for key, to in pointer.keys if to in sources]
        if keys:
            with store.writer() as writer:
                writer.publish_parcel(Parcel(keys=keys))
        kernels = {kernel.digest for parcel in arrived for kernel in parcel.kernels}
        return Transfer(len(arrived), len(kernels), len(moved), sum(moved))

    def _read_entry(self, fingerprint: str) -> Contents | None:
        if contents := self._objects.read(f"entries/{fingerprint}"):
            try:
                contents.check_complete()
                if [entry.fingerprint for entry in contents.parcel.entries] != [fingerprint]:
                    raise Damaged("it holds another entry")
            except Damaged as damage:
                raise self._objects.refusal(contents.name, damage) from None
        return contents

    def _send(self, store: Store, fingerprints: Sequence[str]) -> Transfer:
        moved = []
        for fingerprint in fingerprints:
            moved += self._send_entry(store, store.gather([fingerprint]))
        sent = store.gather(fingerprints)
        for key, source in sent.keys:  # After the entries, so that a key never leads nowhere.
            self._send_key(key, source, [each for each in sent.bindings if each.source == source])
        return Transfer(len(sent.entries), len(sent.kernels), len(moved), sum(moved))

    def _send_entry(self, store: Store, parcel: Parcel) -> list[int]:
        """Returns the size of each chunk that was sent."""
        [entry] = parcel.entries
        name = f"entries/{entry.fingerprint}"
        group = text_digest(entry.parts.get("structure", entry.name))[:16]
        previous = self._objects.read_to_update(name) or Contents(name)
        likely = {place.container for place in previous.places.values()}
        places = self._objects.known_places(group, likely)

        manifests = {blob: store.manifest(blob) for blob in parcel.blobs()}
        missing = [c for c in distinct_chunks(manifests.values()) if c.digest not in places]
        fresh = self._objects.write_chunks(group, missing, store)
        places |= fresh

        # Other machines' sources lead to this entry too, and their keys rely on that.
        bindings = {binding[:3]: binding for binding in parcel.bindings}
        for binding in previous.parcel.bindings:
            details = previous.manifests.get(binding.details or "")
            if details and all(chunk.digest in places for chunk in details.chunks):
                manifests[binding.details or ""] = details
            if binding.details is None or binding.details in manifests:
                bindings.setdefault(binding[:3], binding)
        merged = Parcel(parcel.entries, parcel.kernels, list(bindings.values()))
        manifests = {blob: manifests[blob] for blob in merged.blobs()}
        used = {c.digest: places[c.digest] for c in distinct_chunks(manifests.values())}
        self._objects.write(Contents(name, merged, manifests, used))
        return [place.length for place in fresh.values()]

    def _send_key(self, key: str, source: str, bindings: list[Binding]) -> None:
        previous = self._objects.read_to_update(_key_name(key))
        theirs = previous.parcel.bindings if previous else ()
        # Entries of the same source for other engines and targets stay listed.
        merged = {each[:3]: each for each in (*bindings, *theirs) if each.source == source}
        pointer = Parcel(bindings=list(merged.values()), keys=[(key, source)])
        self._objects.write(Contents(_key_name(key), pointer))


def _key_name(key: str) -> str:
    check_key(key)
    return f"keys/{text_digest(key)}"


def _in_order_of(order: Iterable[Binding], bindings: Iterable[Binding]) -> list[Binding]:
    ranks = {binding[:3]: rank for rank, binding in enumerate(order)}
    return sorted(bindings, key=lambda binding: ranks.get(binding[:3], len(ranks)))
