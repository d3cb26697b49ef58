"""Puts our store in the place of torch.compile's own caches: for a process, or for one callable."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from buildcache.patching import Patches, warn_once

if TYPE_CHECKING:
    from buildcache.cache import Cache
    from buildcache.frontends.hosted import Use

_delegating: ContextVar[Use | None] = ContextVar("delegating", default=None)


class _Backing:
    def __init__(self) -> None:
        self.patches: Patches | None = None
        self.installed: Callable[[], Use | None] | None = None
        self.last_delegated: Use | None = None

    def use(self) -> Use | None:
        return _delegating.get() or (self.installed() if self.installed else None)

    def attach(self) -> None:
        if self.patches is None:
            self.patches = Patches()
            try:
                self._patch(self.patches)
            except Exception as error:
                self.patches.undo()
                cause = f"this version lacks what buildcache needs: {error}"
                warn_once(f"torch.compile runs uncached, since {cause}")

    def uninstall(self) -> None:
        self.installed = None
        if self.patches is not None and self.last_delegated is None:
            self.patches.undo()
            self.patches = None

    def _patch(self, patches: Patches) -> None:
        from buildcache.frontends.torch.internals import cache_seams

        seams = cache_seams()
        wrappers: dict[str, Callable[..., Any]] = {
            "compile": self._compile,
            "candidates": partial(self._through, "graphs", "candidates"),
            "store_graph": partial(_write, seams["store_graph"][0]),
            "store_autograd": partial(_write, seams["store_autograd"][0]),
            "load": partial(self._through, "libraries", "load"),
            "write_source": partial(self._through, "graphs", "write_source"),
            "restore_source": partial(self._through, "graphs", "restore_source"),
        }
        for seam, (owner, name, parameters) in seams.items():
            patches.wrap(owner, name, wrappers[seam], parameters)

    def _through(self, module: str, name: str, original: Any, /, *given: Any, **named: Any) -> Any:
        if (use := self.use()) is None:
            return original(*given, **named)
        return getattr(_ours(module), name)(use, original, *given, **named)

    def _compile(self, original: Any, /, *given: Any, **named: Any) -> Any:
        """A backward graph is compiled when it is first run, which is after its callable's call."""
        use = self.use() or (self.last_delegated if named.get("is_backward") else None)
        if use is None:
            return original(*given, **named)
        token = _delegating.set(use)
        try:
            with _ours("graphs").compiling():
                return original(*given, **named)
        finally:
            _delegating.reset(token)


def _write(owner: type, original: Any, key: str, content: bytes) -> None:
    _ours("graphs").store(owner, key, content)
    original(key, content)


def _ours(name: str) -> Any:
    """Not imported before a compile."""
    return importlib.import_module(f"{__package__}.backed_{name}")


_backing = _Backing()


def serve_all(patches: Patches, current: Callable[[], Use | None]) -> None:
    _backing.installed = current
    patches.on_undo(_backing.uninstall)
    _backing.attach()


def served(compiled: Callable[..., Any], cache: Cache, mode: str) -> Callable[..., Any]:
    """What torch.compile returned, with its compiles going through a cache."""
    from buildcache.frontends.hosted import Use

    if not cache.enabled:
        return compiled
    use = Use(cache, mode)
    _backing.attach()

    def call(*arguments: Any, **keywords: Any) -> Any:
        token, _backing.last_delegated = _delegating.set(use), use
        try:
            return compiled(*arguments, **keywords)
        finally:
            _delegating.reset(token)

    return call
