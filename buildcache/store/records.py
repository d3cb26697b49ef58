"""The rows that the store keeps. Ids and digests are lower-case hex; a blob is named by its id."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from buildcache.digests import Bytes

SOURCE = "source"
"""The kind of entry that holds a saved source itself, bound to that source like its others."""

Settings = Mapping[str, Any]
"""The load-time settings that a graph key remembers. They must survive a trip through JSON."""


class Entry(NamedTuple):
    """One cached result. It keeps its blobs and kernels alive."""

    fingerprint: str
    kind: str
    """Such as "model", "file", "command" or SOURCE."""
    name: str
    """A label for people, such as the name of the source's file."""
    parts: Mapping[str, str]
    """What the fingerprint is a digest of. Entries are indexed by the part "structure"."""
    blobs: Mapping[str, str]
    """Blob ids by role, such as "root" and "weights"."""
    kernels: tuple[str, ...] = ()
    build_seconds: float = 0.0
    notes: Mapping[str, str] = {}
    """Facts that are not in the key, such as the check's verdict. Release 1 wrote none."""


class Binding(NamedTuple):
    """Leads from a source and a request to an entry, so that a hit need not parse the source.

    Identified by (source, request, fingerprint). It lives as long as its entry.
    """

    source: str
    """The digest of the source, external data included. Graph keys point to this."""
    request: str
    """The digest of the options that the source was built with."""
    fingerprint: str
    main_file: str = ""
    """The digest of the source without its external data."""
    external: tuple[str, ...] = ()
    """The external data files that the main file names."""
    details: str | None = None
    """The blob with what belongs to this source and not to the entry, such as its metadata."""


class GraphKey(NamedTuple):
    """The user's name for a source."""

    key: str
    source: str
    settings: Settings


class StoredKernel(NamedTuple):
    """A compiled region. It lives as long as an entry lists it."""

    digest: str
    family: str
    """The digest of the descriptor without its shapes."""
    ranged: bool
    """Whether it serves more than one shape."""
    descriptor: str
    code: str
    data: str | None
    info: Mapping[str, Any]


class Piece(NamedTuple):
    """A tensor to store at an offset of a blob."""

    offset: int
    data: Bytes
    float_width: int = 0

    @property
    def size(self) -> int:
        return len(self.data)


class Parcel(NamedTuple):
    """Rows that are published together, or that travel together to another store."""

    entries: Sequence[Entry] = ()
    kernels: Sequence[StoredKernel] = ()
    bindings: Sequence[Binding] = ()
    """Last used first."""
    keys: Sequence[tuple[str, str]] = ()
    """Each graph key with the source that it points to."""
    pinned: Sequence[str] = ()
    key_settings: Mapping[str, Settings] = {}
    """By graph key, for those that have any."""

    def blobs(self) -> list[str]:
        """Every blob that the rows name, once each."""
        named: list[str | None] = [blob for entry in self.entries for blob in entry.blobs.values()]
        named += [blob for kernel in self.kernels for blob in (kernel.code, kernel.data)]
        named += [binding.details for binding in self.bindings]
        return [blob for blob in dict.fromkeys(named) if blob]

    def graph_keys(self) -> list[GraphKey]:
        return [GraphKey(key, to, self.key_settings.get(key, {})) for key, to in self.keys]

    def with_keys(self, keys: Sequence[GraphKey]) -> "Parcel":
        settings = {each.key: each.settings for each in keys if each.settings}
        return self._replace(keys=[each[:2] for each in keys], key_settings=settings)
