"""Keeps files, folders and bytes under graph keys."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from buildcache.artifacts import placing, trees
from buildcache.artifacts.trees import CONTENT, Member
from buildcache.digests import Bytes, digest
from buildcache.errors import CacheFault, CacheMiss, ModelError, UsageError
from buildcache.flow.call import Call
from buildcache.flow.publishing import send
from buildcache.report import Report
from buildcache.store import Binding, Entry, check_key

if TYPE_CHECKING:
    from buildcache.store.writer import Writer

_Result = TypeVar("_Result")


def save_file(call: Call, key: str, source: str | os.PathLike[str]) -> Report:
    path = _path(source)
    if placing.overlaps(path, call.context.store.folder):
        raise UsageError(f"cannot save {path}: it overlaps the cache folder")
    members = trees.scan(path)
    name = os.path.basename(os.path.abspath(path))
    return _save(call, key, name, lambda writer: trees.put(writer, CONTENT, path, members))


def save_bytes(call: Call, key: str, data: Bytes) -> Report:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"the data to save must be bytes, not {type(data).__name__}")
    file = Member("", trees.FILE)

    def put(writer: Writer) -> dict[str, str]:
        listing = trees.put_listing(writer, [file])
        return {CONTENT: listing, trees.role(CONTENT, file): writer.put_bytes(data)}

    return _save(call, key, "(in memory)", put)


def load_file(call: Call, key: str, to: str | os.PathLike[str], *, force: bool) -> Report:
    store, target = call.context.store, _path(to)

    def check_target(root: Member) -> None:
        placing.check_replaceable(target, store.folder)
        if target.is_dir() and root.has_content:
            raise ModelError(f"{target} is a folder, and the key {key!r} holds a file: name it")
        if os.path.lexists(target) and not force:
            raise ModelError(f"{target} already exists: replace it with --force (force=True)")

    def restore(entry: Entry, members: list[Member]) -> None:
        check_target(members[0])
        call.context.progress("Restoring")
        with placing.staged(store, entry, CONTENT, members, target) as new:
            check_target(members[0])  # Something may have been put there meanwhile.
            placing.replace(new, target)

    _load(call, key, restore)
    return call.report


def load_bytes(call: Call, key: str) -> bytes:
    def read(entry: Entry, members: list[Member]) -> bytes:
        if not members[0].has_content:
            raise UsageError(f"the key {key!r} holds a folder: restore it to a path")
        return call.context.store.read(entry.blobs[trees.role(CONTENT, members[0])])

    return _load(call, key, read)


def file_entry(name: str, blobs: Mapping[str, str]) -> Entry:
    parts = {"content": digest(blobs)}
    return Entry(digest(parts), "file", name, parts, blobs)


def binding_of(entry: Entry) -> Binding:
    """A file or a command is its own source."""
    return Binding(entry.fingerprint, digest(entry.kind), entry.fingerprint)


def finish(call: Call) -> Report:
    call.faults.warn()
    call.report.seconds = time.perf_counter() - call.started
    return call.report


def _path(given: str | os.PathLike[str]) -> Path:
    if not isinstance(given, str | os.PathLike) or given == "":
        raise UsageError(f"a path is needed, not {given!r}")
    return Path(given).expanduser()


def _save(call: Call, key: str, name: str, put: Callable[[Writer], dict[str, str]]) -> Report:
    store, faults, report = call.context.store, call.faults, call.report
    check_key(key)
    call.context.progress("Storing")
    for _ in range(2):  # The first try may run into damage, which is then repaired.
        if faults.may_write and not call.stored:
            with faults.contained(), store.writer() as writer:
                entry = file_entry(name, put(writer))
                report.outcome = "hit" if store.entry(entry.fingerprint) else "built"
                report.fingerprint = entry.fingerprint
                writer.publish(entry, binding=binding_of(entry), key=key, pin=True)
                call.stored = True
    if not call.stored:
        cause = faults.causes[-1] if faults.causes else "the cache is read-only"
        raise CacheFault(f"nothing was saved: {cause}")
    send(call.context, faults, report.fingerprint)
    return finish(call)


def _load(call: Call, key: str, use: Callable[[Entry, list[Member]], _Result]) -> _Result:
    store, faults = call.context.store, call.faults

    def load_stored() -> _Result:
        bindings = store.bindings_of_key(key)
        entry = store.entry(bindings[0].fingerprint) if bindings else None
        if entry is None:
            causes = "; ".join(faults.causes)
            raise CacheMiss(f"the key {key!r} is not in the cache{causes and f' ({causes})'}")
        if entry.kind != "file":
            raise UsageError(f"the key {key!r} holds a {entry.kind}, not a file: load it as one")
        result = use(entry, trees.stored_members(store, entry, CONTENT))
        call.report.fingerprint = entry.fingerprint
        with faults.contained():
            store.record_hit(bindings[0])
        finish(call)
        return result

    for _ in range(2):  # The first try may run into damage, which is then repaired.
        with suppress(CacheMiss), faults.contained():
            return load_stored()
    damaged = bool(faults.causes)
    if not call.fetch(lambda remote: remote.fetch_key(store, key)) and damaged:
        raise CacheFault(faults.causes[0])
    return load_stored()
