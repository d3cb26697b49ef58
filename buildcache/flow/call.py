"""The state of one `build` or `load`, and how it ends."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from buildcache.engines import Engine
from buildcache.errors import CacheFault
from buildcache.flow.context import Context
from buildcache.report import Report
from buildcache.store import Binding, Entry

if TYPE_CHECKING:
    from buildcache.model.root_pb2 import RootModel
    from buildcache.runtime.model import Model, Shapes
    from buildcache.runtime.program import Placement, Program
    from buildcache.sharing import Remote


class Call:
    engine: Engine
    """Set once it is imported, which the lookup does not wait for."""

    def __init__(
        self,
        context: Context,
        key: str | None,
        *,
        compile: str = "auto",
        pin: bool = False,
        graph_id: int | None = None,
    ) -> None:
        self.context, self.key, self.compile, self.pin = context, key, compile, pin
        self.graph_id = next(context.graph_ids) if graph_id is None else graph_id
        self.started = time.perf_counter()
        self.faults = context.faults()
        self.report = Report()
        self.stored = self.fetched = False
        self.damaged: str | None = None
        """The fingerprint of an entry that failed to load."""

    @contextmanager
    def only_builder_of(self, name: str) -> Iterator[None]:
        """Wait for whoever is compiling the same thing. A lock that fails costs only a compile."""
        with ExitStack() as held:
            if self.faults.may_write and self.compile != "never":
                self.context.progress("Waiting for another build")
                with self.faults.contained():
                    held.enter_context(self.context.store.lock(name))
            yield

    def fetch(self, get: Callable[[Remote], bool]) -> bool:
        if self.context.remote is not None and self.faults.may_write:
            self.context.progress("Asking the remote")
            with self.faults.contained(recover=False):
                self.fetched = get(self.context.remote)
        return self.fetched

    def finish_hit(
        self, model: Model, entry: Entry, binding: Binding, *, changed: bool = False
    ) -> Model:
        """`changed` says that the entry has a binding that the remote may lack."""
        store = self.context.store
        self.context.admit(model._root)
        self.report.fingerprint = entry.fingerprint
        self.report.kernels_reused = sum(len(one.tasks) for one in model._root.sub_models)
        saved = max(entry.build_seconds - (time.perf_counter() - self.started), 0.0)
        with self.faults.contained():
            store.record_hit(binding, key=self.key, seconds_saved=saved)
            if self.pin:
                store.pin(entry.fingerprint)
            self.stored = True
        if (changed or self.pin or self.fetched) and self.faults.may_write:
            from buildcache.flow import publishing

            if self.pin or self.fetched:
                publishing.prepack_stored(store, self.engine, entry)
            if changed or self.pin:
                publishing.send(self.context, self.faults, entry.fingerprint)
        return self.finish(model)

    def finish(self, model: Model) -> Model:
        model.report = self.report
        if model._root.generalizable_graph:
            model._compile_for = functools.partial(
                self._compile_later, model._root, model._placement
            )
        self.report.seconds = time.perf_counter() - self.started
        return model

    def close(self) -> None:
        """Warn of the faults that were worked around, or raise the one that stopped a save."""
        if self.pin and not self.stored:
            cause = self.faults.causes[-1] if self.faults.causes else "the cache is read-only"
            raise CacheFault(f"the model was not saved: {cause}")
        self.faults.warn()

    def _compile_later(self, root: RootModel, placement: Placement, shapes: Shapes) -> Program:
        from buildcache.flow.later import compile_for

        later = Call(self.context, None, compile=self.compile, graph_id=self.graph_id)
        later.engine, later.report = self.engine, self.report
        program = compile_for(later, root, placement, shapes)
        later.close()
        return program
