"""A model's bytes and their digest, without parsing them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from buildcache.digests import digest, digest_bytes
from buildcache.errors import ModelError, UsageError
from buildcache.files import external_path, map_file

if TYPE_CHECKING:
    import onnx

    from buildcache import ir

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model"

# A file that changed this recently can change again within one tick of the file system's clock.
_SETTLED_NANOSECONDS = 50_000_000
_COARSE_SETTLED_NANOSECONDS = 2_000_000_000


class Memos(Protocol):
    def memo(self, name: str) -> str | None: ...
    def set_memo(self, name: str, value: str) -> None: ...


class Source:
    """One build's view of a model. With `memos`, a file's times may stand for its content."""

    def __init__(self, source: ModelSource, memos: Memos | None = None) -> None:
        self.path: Path | None = None
        self.graph: ir.Model | None = None
        self._bytes = b""
        self._memos = memos
        self._file_digests: dict[Path, str] = {}
        self._new_memos: dict[str, str] = {}
        kinds = {
            f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(source).__mro__
        }
        if isinstance(source, str | os.PathLike):
            self.path = Path(os.fsdecode(source)).expanduser()
        elif isinstance(source, bytes | bytearray | memoryview):
            self._bytes = bytes(source)
        elif "onnx_ir.Model" in kinds:
            self._take_graph(source)
        elif type(source).__name__ == "ModelProto":
            from google.protobuf.message import EncodeError

            try:
                self._bytes = source.SerializeToString(deterministic=True)  # type: ignore[union-attr]
            except (EncodeError, ValueError):  # over protobuf's 2 GB
                self._take_graph(source)
        else:
            raise UsageError(
                "a model is a path, bytes, an onnx.ModelProto or an IR model, "
                f"not {type(source).__name__}"
            )
        self.name = self.path.name if self.path else "(in memory)"
        self.label = str(self.path or "the model")

    def _take_graph(self, source: ModelSource) -> None:
        from buildcache.compiler.reading import snapshot

        self.graph, self._bytes = snapshot(source)

    def main_digest(self) -> str:
        return self._file_digest(self.path, "model") if self.path else digest_bytes(self._bytes)

    def digest(self, main: str, external: Sequence[str]) -> str:
        """The digest of the main file together with the external data that it names."""
        files = [self._file_digest(self._locate(name), "external data") for name in external]
        return digest(main, files)

    def read(self) -> bytes:
        """A private copy of the main file, so that what is hashed is what is parsed."""
        return bytes(map_file(self.path)) if self.path else self._bytes

    def map_external(self, location: str) -> memoryview:
        return map_file(self._locate(location), "external data")

    def remember_times(self) -> None:
        if self._memos is not None:
            for name, value in self._new_memos.items():
                self._memos.set_memo(name, value)

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"the model has external data ({location}), so give it as a path")
        return external_path(self.path, location)

    def _file_digest(self, path: Path, what: str) -> str:
        if path not in self._file_digests:
            stamp = _stamp(path) if self._memos else None
            known = self._memos.memo(stamp) if self._memos and stamp else None
            self._file_digests[path] = known or digest_bytes(map_file(path, what))
            if stamp and not known and stamp == _stamp(path):
                self._new_memos[stamp] = self._file_digests[path]
        return self._file_digests[path]


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    coarse = status.st_ctime_ns % 1_000_000_000 == 0
    settled = _COARSE_SETTLED_NANOSECONDS if coarse else _SETTLED_NANOSECONDS
    if time.time_ns() - status.st_ctime_ns < settled:
        return None
    return digest(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
