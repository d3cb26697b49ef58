"""Writes what a builder made to the store, and on to the remote."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from buildcache.engines import Binary, Engine
from buildcache.errors import CacheFault, EngineError
from buildcache.faults import Faults
from buildcache.flow.background import Background
from buildcache.flow.context import Context
from buildcache.flow.lookup import prepacked_tag
from buildcache.kernels.memory import Compiled
from buildcache.model.root_pb2 import Details
from buildcache.store import Binding, Entry, Piece, Store, StoredKernel
from buildcache.store.scratch import scratch_folder

if TYPE_CHECKING:
    from buildcache.flow.builder import Builder
    from buildcache.store.writer import Writer


def publish(
    builder: Builder,
    entry: Entry,
    source: tuple[Binding, Details] | None = None,
    *,
    key: str | None = None,
    pin: bool = False,
) -> None:
    """Complete `entry` with the builder's root model, weights and kernels."""
    store, root = builder.context.store, builder.root
    builder.context.progress("Storing")
    own = {key: one.binary for key, one in builder.kernels.items() if one.put_data is None}
    prepacking = Background(
        lambda: {
            key: _prepack(builder.engine, binary, builder.scratch.new_folder)
            for key, binary in own.items()
        }
    )
    with prepacking, store.writer() as writer:
        rows = [_put_kernel(writer, kernel) for kernel in builder.kernels.values()]
        blobs = {"root": writer.put_bytes(root.SerializeToString(deterministic=True))}
        if root.segment_size:
            pieces = (Piece(*piece) for piece in builder.segment.pieces())
            blobs["weights"] = writer.put_pieces(root.segment_size, pieces)
        prepacked = prepacking.result()
        for row in rows:
            path = own[row.digest].data if row.digest in own else None
            if row.data and path and not prepacked[row.digest]:
                writer.keep_unpacked(row.data, path)
        kernels = sorted({task.kernel for one in root.sub_models for task in one.tasks})
        entry = entry._replace(blobs=blobs, kernels=tuple(kernels))
        binding = _with_details(writer, *source) if source else None
        writer.publish(entry, kernels=rows, binding=binding, key=key, pin=pin)
    # The entry is whole without these. They make its first hit as fast as its later ones.
    with suppress(CacheFault):
        for row in rows:
            _keep_prepacked(store, row, prepacked.get(row.digest))
        if "weights" in blobs:
            store.unpacked(blobs["weights"])


def bind(
    store: Store, entry: Entry, binding: Binding, details: Details, key: str | None
) -> Binding:
    """Lead another source to an entry that is already there."""
    with store.writer() as writer:
        binding = _with_details(writer, binding, details)
        writer.publish(entry, binding=binding, key=key)
    return binding


def prepack_stored(store: Store, engine: Engine, entry: Entry) -> None:
    """Prepack the kernels of an entry that came from elsewhere, or whose files were deleted."""
    with suppress(CacheFault), ExitStack() as folders:
        for row in store.kernels(entry.kernels).values():
            if row.data is not None and store.derived(row.data, prepacked_tag(row)) is None:
                binary = Binary(store.read(row.code), store.unpacked(row.data), info=row.info)
                packed = _prepack(
                    engine, binary, lambda: folders.enter_context(scratch_folder(store.folder))
                )
                _keep_prepacked(store, row, packed)


def send(context: Context, faults: Faults, fingerprint: str) -> None:
    if context.remote is not None:
        context.progress("Sending to the remote")
        with faults.contained(recover=False):
            context.remote.send(context.store, fingerprint)


def _with_details(writer: Writer, binding: Binding, details: Details) -> Binding:
    return binding._replace(details=writer.put_bytes(details.SerializeToString(deterministic=True)))


def _put_kernel(writer: Writer, kernel: Compiled) -> StoredKernel:
    descriptor, binary = kernel.descriptor, kernel.binary
    data = None
    if kernel.put_data is not None:
        data = kernel.put_data(writer)
    elif binary.data is not None:
        data = writer.put_file(binary.data, binary.tensors)
    code = writer.put_bytes(binary.code)
    described = (descriptor.digest, descriptor.family, descriptor.ranged, descriptor.encode())
    return StoredKernel(*described, code, data, dict(binary.info))


def _prepack(engine: Engine, binary: Binary, new_folder: Callable[[], Path]) -> Binary | None:
    """Prepacking only saves time, so it may fail without a word."""
    try:
        return engine.prepack(binary, new_folder()) if binary.data else None
    except (EngineError, OSError):
        return None


def _keep_prepacked(store: Store, row: StoredKernel, packed: Binary | None) -> None:
    if packed is not None and packed.data is not None and row.data is not None:
        store.keep_derived(row.data, prepacked_tag(row), packed.code, packed.data)
