"""What the calls of one session share."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from buildcache.faults import Faults
from buildcache.kernels.descriptor import Descriptor
from buildcache.kernels.memory import MemoryTier
from buildcache.runtime.variables import Variables
from buildcache.store import Store

if TYPE_CHECKING:
    from buildcache.model.root_pb2 import RootModel
    from buildcache.sharing import Pack, Remote

_session_numbers = itertools.count(1)


class Context:
    def __init__(
        self,
        store: Store,
        *,
        remote: Remote | None,
        packs: Sequence[Pack],
        read_only: bool,
        strict: bool,
    ) -> None:
        self.store, self.remote, self.packs = store, remote, packs
        self.read_only, self.strict = read_only, strict
        self.kernels = MemoryTier()
        self.variables = Variables()
        self.session_id = os.getpid() << 32 | next(_session_numbers)
        self.graph_ids = itertools.count(1)
        self.progress: Callable[[str], None] = lambda _stage: None
        self.admit: Callable[[RootModel], None] = lambda _signature: None
        """May refuse a model by its signature, before anything is compiled or recorded."""
        self.may_use_packs: Callable[[Descriptor], bool] = lambda _request: True
        self.caching = True
        """Whether the store is used at all."""
        self.keeps_models = True
        """Whether what is built is stored."""

    def faults(self) -> Faults:
        return Faults(self.store, strict=self.strict, bypass=not self.caching)
