"""Finds a kernel in memory, then in the store, then in prebuilt packs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from buildcache.engines import Binary
from buildcache.errors import CacheFault
from buildcache.faults import Faults
from buildcache.kernels.descriptor import Descriptor, best_match
from buildcache.kernels.memory import Compiled, MemoryTier
from buildcache.store import Store, StoredKernel

if TYPE_CHECKING:
    from buildcache.sharing import Pack


class KernelCache:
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

    def find(self, request: Descriptor, *, specialised: bool, prebuilt: bool) -> Compiled | None:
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
        candidates += [Descriptor.decode(row.descriptor) for row in rows]
        match = best_match(request, candidates)
        return None if match is None or match == request else self._exact(match, packs)

    def _exact(self, wanted: Descriptor, packs: Sequence[Pack]) -> Compiled | None:
        if found := self._memory.exact(wanted):
            return found
        key = wanted.digest
        if self._faults.may_read:
            with self._faults.contained():
                if row := self._store.kernels([key]).get(key):
                    return self._from_store(wanted, row)
        for pack in packs:
            if row := pack.kernels([key]).get(key):
                with self._faults.contained(recover=False):
                    return self._from_pack(wanted, row, pack)
        return None

    def _from_store(self, descriptor: Descriptor, row: StoredKernel) -> Compiled:
        blob = row.data
        code = self._store.read(row.code)
        if blob is None:
            return Compiled(descriptor, Binary(code, info=row.info))
        binary = Binary(code, self._store.unpacked(blob), info=row.info)
        return Compiled(descriptor, binary, lambda _writer: blob)

    def _from_pack(self, descriptor: Descriptor, row: StoredKernel, pack: Pack) -> Compiled:
        blob = row.data
        code = pack.read(row.code)
        if blob is None:
            return Compiled(descriptor, Binary(code, info=row.info))
        try:
            path = self._new_folder() / "data"
            with path.open("wb") as file:
                file.writelines(pack.stream(blob))
        except OSError as error:
            raise CacheFault(f"cannot unpack a kernel of {pack.path}: {error.strerror}") from error
        binary = Binary(code, path, info=row.info)
        return Compiled(descriptor, binary, lambda writer: pack.copy_blob(blob, writer))
