"""GE's session: graphs by id, and an option map."""

from __future__ import annotations

import copy
import os
import tempfile
import threading
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, overload

import buildcache
from buildcache.errors import InputError, UsageError
from buildcache.flow.call import Call
from buildcache.flow.context import Context
from buildcache.ge.options import GraphOptions, read_options
from buildcache.kernels.memory import MemoryTier
from buildcache.store import Store

if TYPE_CHECKING:
    from buildcache import Model, Variable
    from buildcache.keys.source import ModelSource


@dataclass
class _Graph:
    source: ModelSource
    options: Mapping[str, object]
    variables: Mapping[str, Variable] | None
    model: Model | None = None
    building: threading.Lock = field(default_factory=threading.Lock)


class Session:
    """Takes GE's options here or with each graph, where they win. Threads may share it.

    Caching needs both `ge.graph_compiler_cache_dir` and `ge.graph_key`. Unlike in GE, a graph
    that has changed under its key is compiled again.
    """

    def __init__(
        self,
        options: Mapping[str, object] | None = None,
        *,
        engine: str | None = None,
        packs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self._options = dict(options or {})
        # Each graph names its own folder or has none, so the one given here is never opened.
        unused = tempfile.gettempdir()
        self._session = buildcache.Session(unused, engine=engine, packs=packs, remote="")
        self._graphs: dict[int, _Graph] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._graphs.clear()
        self._session.close()

    @property
    def variables(self) -> MutableMapping[str, Any]:
        """The variables that the session's graphs share, by name."""
        return self._session.variables

    def add_graph(
        self,
        id: int,
        source: ModelSource,
        options: Mapping[str, object] | None = None,
        *,
        variables: Mapping[str, Variable] | None = None,
    ) -> None:
        if not isinstance(id, int) or not 0 <= id < 1 << 32:
            raise UsageError(f"a graph id is a whole number from 0 to {(1 << 32) - 1}, not {id!r}")
        graph = _Graph(source, {**self._options, **(options or {})}, variables)
        if self._graphs.setdefault(id, graph) is not graph:
            raise UsageError(f"graph {id} was already added")

    def build_graph(self, id: int) -> Model:
        """Build a graph, once. The model's `report` says whether the cache served it."""
        graph = self._graph(id)
        with graph.building:
            if graph.model is None:
                options = read_options(graph.options)
                request = self._session._request(options.shapes, variables=graph.variables)
                call = Call(self._context_for(options), options.key, graph_id=id)
                with call.context.store:
                    graph.model = self._session._build(call, graph.source, request)
            return graph.model

    @overload
    def run_graph(self, id: int, inputs: Mapping[str, Any]) -> dict[str, Any]: ...
    @overload
    def run_graph(self, id: int, inputs: Sequence[Any]) -> list[Any]: ...
    def run_graph(self, id: int, inputs: Mapping[str, Any] | Sequence[Any]) -> Any:
        """Build if need be, and run. Outputs come as the inputs did: by name, or in order."""
        model = self.build_graph(id)
        if not isinstance(inputs, list | tuple):
            return model.run(inputs)  # type: ignore[arg-type]
        names = [port.name for port in model.inputs]
        if len(inputs) != len(names):
            raise InputError(f"graph {id} takes {len(names)} inputs, not {len(inputs)}")
        return list(model.run(dict(zip(names, inputs, strict=True))).values())

    def remove_graph(self, id: int) -> None:
        """Forget a graph. What it stored stays in the cache."""
        self._graph(id)
        self._graphs.pop(id, None)

    def _context_for(self, options: GraphOptions) -> Context:
        """The session's ids, variables and kernels, with a graph's own folder and rules."""
        context = copy.copy(self._session._context)
        folder = options.folder or context.store.folder
        context.store = Store(folder, max_size=context.store.budget.max_size)
        context.caching, context.keeps_models = options.folder is not None, not options.debug
        context.may_use_packs = options.may_use_packs
        if not context.caching:
            context.kernels = MemoryTier()
        return context

    def _graph(self, id: int) -> _Graph:
        if (graph := self._graphs.get(id)) is None:
            raise UsageError(f"graph {id!r} has not been added")
        return graph
