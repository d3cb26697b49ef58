"""Finds a kernel in memory, then in the store, then in prebuilt packs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from buildcache.cache.faults import Faults, read_current
from buildcache.errors import CacheFault
from buildcache.kernels.descriptor import KernelDescriptor, best_match
from buildcache.kernels.memory_tier import Compiled, MemoryTier
from buildcache.kernels.stored import binary_of, faulty_export
from buildcache.store import Store, StoredKernel

if TYPE_CHECKING:
    from buildcache.sharing import Pack


class KernelFinder:
    """One build's view of the tiers. `new_folder` gives room for the file of a pack's kernel."""

    def __init__(
        self,
        memory: MemoryTier,
        store: Store,
        packs: Sequence[Pack],
        faults: Faults,
        new_folder: Callable[[], Path],
    ) -> None:
        self._memory, self._store, self._packs = memory, store, packs
        self._faults, self._new_folder = faults, new_folder

    def find(
        self, request: KernelDescriptor, *, specialised: bool, prebuilt: bool
    ) -> Compiled | None:
        """The equal kernel, else the most specific one that serves the request.

        A `specialised` request asks for its own shapes, so only packs may answer with wider ones.
        """
        packs = self._packs if prebuilt else ()
        if found := self._exact(request, packs):
            return found
        candidates = [] if specialised else self._memory.ranged(request.family)
        rows = [row for pack in packs for row in pack.ranged_kernels(request.family)]
        if not specialised and self._faults.may_read:
            with self._faults.contained():
                rows += self._store.ranged_kernels(request.family)
        candidates += [KernelDescriptor.decode(row.descriptor) for row in rows]
        match = best_match(request, candidates)
        return None if match is None or match == request else self._exact(match, packs)

    def _exact(self, wanted: KernelDescriptor, packs: Sequence[Pack]) -> Compiled | None:
        if found := self._memory.exact(wanted):
            return found
        key = wanted.digest
        if self._faults.may_read:
            with self._faults.contained():
                found = read_current(
                    lambda: self._store.kernels([key]).get(key),
                    lambda row: self._from_store(wanted, row) if row else None,
                )
                if found and not faulty_export(found.binary):
                    return found
        for pack in packs:
            if row := pack.kernels([key]).get(key):
                with self._faults.contained(recover=False):
                    if not faulty_export((found := self._from_pack(wanted, row, pack)).binary):
                        return found
        return None

    def _from_store(self, descriptor: KernelDescriptor, row: StoredKernel) -> Compiled:
        binary, blob = binary_of(row, self._store.read, self._store.unpacked), row.data
        return Compiled(descriptor, binary, (lambda _writer: blob) if blob else None)

    def _from_pack(self, descriptor: KernelDescriptor, row: StoredKernel, pack: Pack) -> Compiled:
        def unpacked(blob: str) -> Path:
            try:
                path = self._new_folder() / "data"
                with path.open("wb") as file:
                    file.writelines(pack.stream(blob))
            except OSError as error:
                cause = f"cannot unpack a kernel of {pack.path}: {error.strerror}"
                raise CacheFault(cause) from error
            return path

        put_data = partial(pack.copy_blob, row.data) if row.data else None
        return Compiled(descriptor, binary_of(row, pack.read, unpacked), put_data)
