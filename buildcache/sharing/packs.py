"""A read-only file of prebuilt kernels, which is searched just as a store is."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from buildcache.sharing.container import Secret
from buildcache.sharing.container_file import ContainerFile
from buildcache.store import StoredKernel

if TYPE_CHECKING:
    from buildcache.store.writer import Writer


class Pack(ContainerFile):
    def __init__(self, path: Path, *, secret: Secret = None) -> None:
        super().__init__(path, "pack", secret)
        self.made_for = list(self.catalog.made_for)
        """The parts "engine", "target" and "builder" of the entries that it was made from."""
        self._kernels = {kernel.digest: kernel for kernel in self.catalog.parcel.kernels}
        self._ranged: dict[str, list[StoredKernel]] = {}
        for kernel in self._kernels.values():
            if kernel.ranged:
                self._ranged.setdefault(kernel.family, []).append(kernel)

    def kernels(self, digests: Iterable[str]) -> dict[str, StoredKernel]:
        return {digest: self._kernels[digest] for digest in digests if digest in self._kernels}

    def ranged_kernels(self, family: str) -> list[StoredKernel]:
        return list(self._ranged.get(family, ()))

    def copy_blob(self, blob: str, writer: Writer) -> str:
        """Copy a blob's verified chunks into a store, where it has the same id."""
        writer.copy_blobs(self, [blob])
        return blob
