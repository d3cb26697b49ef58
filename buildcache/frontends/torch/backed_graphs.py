"""torch.compile's graph and autograd caches. torch keeps several entries under one key, each with
its own guards, so ours are numbered. Its own folder is not read: it verifies nothing."""

import base64
import functools
import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch

from buildcache.cache import Call
from buildcache.disk import replacing
from buildcache.engines.requirements import Requirements
from buildcache.errors import CacheMiss, ModelError
from buildcache.frontends.hosted import Opaque, Plainly, Use, opaque, tally

KIND = "torch.compile"
_NAMES = {"FxGraphCache": "graph", "AOTAutogradCache": "autograd graph"}


class _Missed(NamedTuple):
    use: Use
    recipe: Opaque[bytes]
    call: Call | None
    """Still open, and holding the lease, for as long as the graph is being compiled."""
    started: float


class _Fetched(NamedTuple):
    """A remote cache, to torch, which then opens the bytes itself."""

    content: bytes

    def get(self, key: str) -> dict[str, bytes]:
        return {"data": base64.b64encode(self.content)}


_missed: dict[tuple[type, str], _Missed] = {}
_compiling: ContextVar[ExitStack | None] = ContextVar("compiling", default=None)


@functools.cache
def machine_parts() -> dict[str, str]:
    """torch's key leaves out the CPU, though its code is for this one's very instructions."""
    needs = Requirements.native(vectors=torch.backends.cpu.get_cpu_capability())
    return {"engine": f"torch {torch.__version__}", "target": str(needs)}


@contextmanager
def compiling() -> Iterator[None]:
    """Around one graph's compile. However that ends, its lease does."""
    with ExitStack() as leases:
        token = _compiling.set(leases)
        leases.callback(_compiling.reset, token)
        yield


def candidates(
    use: Use, original: Any, owner: type, local: bool, remote_cache: Any, key: str
) -> Iterator[Any]:
    if not local or owner.__name__ not in _NAMES:
        yield from original(owner, local, remote_cache, key)
        return
    for variant in itertools.count():
        get = functools.partial(_get, use, owner, key, variant)
        if (content := use.attempt(KIND, get, Plainly[bytes | None](lambda: None))) is None:
            break
        yield from original(owner, False, _Fetched(content), key)
    yield from original(owner, not stores(use), remote_cache, key)
    if use.compile == "never" and _compiling.get() is not None:
        raise CacheMiss(f"compiling is forbidden: torch.compile's graph {key} is not in the cache")


def stores(use: Use) -> bool:
    """If not, torch's own folder is better than nothing."""
    return use.call().stores


def _get(use: Use, owner: type, key: str, variant: int) -> bytes | None:
    parts = {**machine_parts(), "structure": key, "variant": str(variant)}
    recipe = Opaque(KIND, _NAMES[owner.__name__], parts, bytes)
    leases = _compiling.get()
    # An autograd entry is stored only after a backward pass, if ever. And a rank that waited for
    # another could keep that one waiting in a collective.
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    with ExitStack() as held:
        call = held.enter_context(use.call())
        if (content := call.look(recipe) or call.get(recipe)) is not None:
            tally("hit")
            return content
        keeps = leases is not None and not distributed
        _missed[owner, key] = _Missed(use, recipe, call if keeps else None, time.perf_counter())
        if leases is not None:
            leases.callback(_missed.pop, (owner, key), None)
            if keeps:
                leases.enter_context(held.pop_all())
    return None


def store(owner: type, key: str, content: bytes) -> None:
    """Only what this process compiled: torch also writes what it unpacks from others' archives."""
    if (missed := _missed.pop((owner, key), None)) is None:
        return

    def put() -> None:
        # An autograd entry's time is that of its graphs, which have entries of their own.
        seconds = time.perf_counter() - missed.started if missed.call else None
        with ExitStack() as held:
            call = missed.call or held.enter_context(missed.use.call())
            call.put(missed.recipe, opaque(content, lambda: content, seconds))
        tally(call.report.outcome)

    missed.use.attempt(KIND, put, Plainly(lambda: None))


def write_source(
    _use: Use, original: Any, owner: type, source_code: str, *rest: Any, **named: Any
) -> Any:
    key, path = original(owner, source_code, *rest, **named)
    _make_sure(Path(path), source_code)
    return key, path


def restore_source(_use: Use, original: Any, graph: Any) -> Any:
    _make_sure(Path(path := original(graph)), graph.source_code)
    return path


def _make_sure(path: Path, source: str) -> None:
    """torch runs a graph's Python from its own folder, and keeps whatever file it finds there."""
    with suppress(OSError, ModelError):
        if path.read_bytes() != source.encode():
            with replacing(path) as file:
                file.write(source.encode())
