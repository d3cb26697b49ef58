"""The front end."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from buildcache import settings
from buildcache.engines import DEFAULT_ENGINE, engine_class
from buildcache.errors import UsageError
from buildcache.flow import hit
from buildcache.flow.call import Call
from buildcache.flow.context import Context
from buildcache.keys import request as options
from buildcache.keys.request import InputShapes, Request, Variable
from buildcache.keys.source import ModelSource, Source
from buildcache.report import Report
from buildcache.store import DEFAULT_MAX_SIZE, Store, check_key

if TYPE_CHECKING:
    from buildcache.artifacts.commands import CommandResult
    from buildcache.runtime.model import Model
    from buildcache.sharing import Pack, Remote

StrPath = str | os.PathLike[str]


class Session:
    """A cache folder, an engine and a set of variables. Threads may share it.

    Args:
        cache_dir: By default `BUILDCACHE_DIR`, else the user's cache folder.
        engine: By default onnxruntime builds, and `load` takes any engine that is installed.
        max_size: Bytes, or text such as "20 GiB", the default unless `BUILDCACHE_MAX_SIZE` is set.
        remote: An s3:// or file:// URL to share entries through; by default `BUILDCACHE_REMOTE`.
        packs: Prebuilt kernel packs, searched in order before anything is compiled.
        read_only: Serve hits, and write nothing to the cache.
        strict: Raise `CacheFault` where the cache fails, instead of warning and compiling.
        trust_file_times: Skip hashing a file whose device, inode, size and times are unchanged.
    """

    def __init__(
        self,
        cache_dir: StrPath | None = None,
        *,
        engine: str | None = None,
        max_size: int | str | None = None,
        remote: str | None = None,
        packs: Sequence[StrPath] = (),
        read_only: bool = False,
        strict: bool = False,
        trust_file_times: bool = False,
    ) -> None:
        self._engine_name = None if engine is None else str(engine).strip().lower()
        self._engine_class = engine_class(DEFAULT_ENGINE if engine is None else engine)
        self._trust_file_times = trust_file_times
        self._closed = False
        cap = settings.size_cap(max_size, DEFAULT_MAX_SIZE)
        self._context = Context(
            Store(settings.cache_folder(cache_dir), max_size=cap, read_only=read_only),
            remote=_open_remote(settings.from_environment("REMOTE") if remote is None else remote),
            packs=_open_packs(packs),
            read_only=read_only,
            strict=strict,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the cache's files. Models that are loaded keep running."""
        self._closed = True
        self._context.store.close()

    @property
    def cache_dir(self) -> Path:
        return self._context.store.folder

    @property
    def variables(self) -> MutableMapping[str, Any]:
        """The session's variables by name, as arrays. Reading gives a copy."""
        return self._context.variables

    def build(
        self,
        source: ModelSource,
        *,
        key: str | None = None,
        shapes: InputShapes | Sequence[InputShapes] | None = None,
        weights: str | None = None,
        partition: str = "whole",
        generalize: bool = False,
        variables: Mapping[str, Variable] | None = None,
        engine_options: Mapping[str, Any] | None = None,
        compile: str = "auto",
        pin: bool = False,
    ) -> Model:
        """Load a model from the cache, compiling and storing only what is not there.

        Args:
            source: A path, bytes, an `onnx.ModelProto` or a `buildcache.ir.Model`.
            key: A name to `load` it by. It never overrides the fingerprint.
            shapes: Input shapes to fix, by name, or a list of such dicts to make gears.
            weights: "baked" into kernels, or "bound" to them so that other weights only relink.
                By default "bound" on IREE, whose compiles are slow, and otherwise "baked".
            partition: What one kernel covers: the "whole" graph, "blocks" or single "nodes".
            generalize: Compile for a range of shapes at the first run that needs it.
            variables: Inputs and outputs that are state in the session, by name.
            engine_options: The engine's own options, all of which are in the fingerprint.
            compile: "auto", "never" (a miss raises `CacheMiss`) or "always".
            pin: Keep the entry from eviction, and raise `CacheFault` if it cannot be stored.
        """
        request = self._request(shapes, weights, partition, generalize, variables, engine_options)
        call = self._call(key, compile=options.choice("compile", compile, options.COMPILE), pin=pin)
        return self._build(call, source, request)

    def load(self, key: str) -> Model:
        """Load, without its source, the model last built under a key. Raises `CacheMiss`."""
        check_key(key)
        return hit.load(self._call(key), key, self._engine_name)

    def explain(
        self,
        source: ModelSource,
        *,
        key: str | None = None,
        shapes: InputShapes | Sequence[InputShapes] | None = None,
        weights: str | None = None,
        partition: str = "whole",
        generalize: bool = False,
        variables: Mapping[str, Variable] | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> Report:
        """Without compiling, report the outcome "hit", or "miss" and what differs."""
        from buildcache.flow.explaining import explain

        request = self._request(shapes, weights, partition, generalize, variables, engine_options)
        context = self._call(key).context
        engine = self._engine_class(request.engine_options)
        return explain(context, self._source(source), request, engine, key)

    def save_file(self, path: StrPath, *, key: str) -> Report:
        """Store and pin a file or a folder, byte for byte, whatever made it."""
        from buildcache.artifacts.files import save_file

        return save_file(self._call(key), key, path)

    def load_file(self, key: str, to: StrPath, *, force: bool = False) -> Report:
        """Restore what was saved under a key, by rename. Replacing a path needs `force`."""
        from buildcache.artifacts.files import load_file

        return load_file(self._call(key), key, to, force=force)

    def save_bytes(self, data: bytes | bytearray | memoryview, *, key: str) -> Report:
        """Store and pin bytes, as `save_file` would a file that holds them."""
        from buildcache.artifacts.files import save_bytes

        return save_bytes(self._call(key), key, data)

    def load_bytes(self, key: str) -> bytes:
        """The bytes, or the content of the file, saved under a key. Raises `CacheMiss`."""
        from buildcache.artifacts.files import load_bytes

        return load_bytes(self._call(key), key)

    def exec(
        self,
        command: Sequence[StrPath],
        *,
        inputs: Sequence[StrPath] = (),
        outputs: Sequence[StrPath] = (),
        env: Sequence[str] = (),
    ) -> CommandResult:
        """Run a command, or restore its outputs and print again what it printed.

        Args:
            command: The program and its arguments. No shell is involved.
            inputs: Files and folders that it reads, besides the files that its arguments name.
            outputs: Files and folders that it writes.
            env: The names of the environment variables that affect it.

        Returns:
            Its `returncode`, `stdout` and `stderr`, and a `report`. A failure is never stored.
        """
        from buildcache.artifacts.commands import execute

        return execute(self._call(None), command, inputs, outputs, env)

    def _build(self, call: Call, source: ModelSource, request: Request) -> Model:
        return hit.build(
            call, self._source(source), request, lambda: self._engine_class(request.engine_options)
        )

    def _call(self, key: str | None, **how: Any) -> Call:
        if self._closed:
            raise UsageError("the session is closed")
        if key is not None:
            check_key(key)
        return Call(self._context, key, **how)

    def _source(self, source: ModelSource) -> Source:
        return Source(source, self._context.store if self._trust_file_times else None)

    def _request(
        self,
        shapes: InputShapes | Sequence[InputShapes] | None = None,
        weights: str | None = None,
        partition: str = "whole",
        generalize: bool = False,
        variables: Mapping[str, Variable] | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> Request:
        mode = self._engine_class.default_weights if weights is None else weights
        return Request(
            engine=self._engine_name or DEFAULT_ENGINE,
            engine_options=options.plain_options(engine_options),
            weights=options.choice("weights", mode, options.WEIGHTS),
            partition=options.choice("partition", partition, options.PARTITIONS),
            generalize=bool(generalize),
            gears=options.gears(shapes),
            variables=options.variable_specs(variables),
        )


def _open_remote(url: str | None) -> Remote | None:
    if not url:
        return None
    from buildcache.sharing import Remote

    return Remote(url, secret=settings.from_environment("SECRET"))


def _open_packs(paths: Sequence[StrPath]) -> list[Pack]:
    if not paths:
        return []
    from buildcache.sharing import Pack

    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    secret = settings.from_environment("SECRET")
    return [Pack(Path(path).expanduser(), secret=secret) for path in listed]
