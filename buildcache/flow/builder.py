"""Compiles sub-models, taking each kernel from the cache if it is there."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from buildcache import ir
from buildcache.compiler.plan import Plan
from buildcache.compiler.tasks import emit
from buildcache.compiler.weights import WeightDigests, WeightSegment
from buildcache.digests import Bytes
from buildcache.engines import Binary, Engine
from buildcache.errors import CacheFault, CacheMiss, EngineError
from buildcache.faults import Faults
from buildcache.flow.context import Context
from buildcache.flow.packs import usable_packs
from buildcache.kernels.cache import KernelCache
from buildcache.kernels.descriptor import Descriptor
from buildcache.kernels.memory import Compiled
from buildcache.model.root_pb2 import RootModel, SubModel, Type
from buildcache.store.scratch import scratch_folder

_PARALLEL_COMPILES = 4


class Scratch(ExitStack):
    """Folders for one build: in the cache if possible, so that keeping a file is a rename."""

    def __init__(self, context: Context, faults: Faults) -> None:
        super().__init__()
        self._cache, self._faults = context.store.folder, faults
        self._root: Path | None = None

    def new_folder(self) -> Path:
        if self._root is None and self._faults.may_write and self._cache.is_dir():
            with suppress(OSError, CacheFault):
                self._root = self.enter_context(scratch_folder(self._cache))
        if self._root is None:
            self._root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="buildcache-")))
        return Path(tempfile.mkdtemp(dir=self._root))


class Builder:
    """Adds sub-models to a root model. Its binaries' files last until it is closed."""

    def __init__(
        self,
        context: Context,
        engine: Engine,
        faults: Faults,
        root: RootModel,
        *,
        compile: str,
        digests: WeightDigests,
        placed: Bytes = b"",
    ) -> None:
        self.context, self.engine, self.faults, self.root = context, engine, faults, root
        self._mode, self._digests = compile, digests
        self.scratch = Scratch(context, faults)
        self.segment = WeightSegment(root, digests, placed)
        packs, self.skipped_packs = usable_packs(context.packs, engine)
        self._cache = KernelCache(
            context.kernels, context.store, packs, faults, self.scratch.new_folder
        )
        self.kernels: dict[str, Compiled] = {}
        self.compiled = self.reused = 0
        self.storable = True
        self._fresh: dict[str, Plan] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scratch.close()

    @property
    def binaries(self) -> dict[str, Binary]:
        return {key: kernel.binary for key, kernel in self.kernels.items()}

    def sub_model(self, model: ir.Model, accepts: Sequence[Type], *, gear: bool) -> SubModel:
        self.context.progress("Planning")
        plan = self._plan(model, accepts, self.root.partition)
        found = self._find(plan, specialised=gear and self._mode != "never")
        if self._mode == "never" and None in found.values():
            plan, found = self._unfused(model, plan, found)
        missing = [descriptor for descriptor, kernel in found.items() if kernel is None]
        made = dict(zip(missing, self._compile_all(plan, missing), strict=True))
        chosen = []
        for unit in plan.units:
            new = made.pop(unit.descriptor, None)
            kernel = found[unit.descriptor] = new or found[unit.descriptor]
            assert kernel is not None
            key = kernel.descriptor.digest
            self.kernels[key] = kernel
            if new:
                self._fresh[key] = plan
            chosen.append((key, new is None))
        self.reused += len(plan.units) - len(missing)
        return emit(plan, chosen, self.root, self.segment)

    def compile_unsaved(self, error: EngineError) -> None:
        """The engine cannot load what it saved, so have it compile again without saving."""
        if not self.storable or self._mode == "never":
            raise error
        self._give_up_saving(f"the compiled model does not load again: {error}")
        for key, plan in self._fresh.items():
            self.kernels[key] = self._compile(plan, self.kernels[key].descriptor, None)
            self.compiled += 1

    def remember_kernels(self) -> None:
        for kernel in self.kernels.values() if self.storable else ():
            self.context.kernels.add(kernel)

    def _plan(self, model: ir.Model, accepts: Sequence[Type], partition: str) -> Plan:
        bind = self.root.weights_mode == "bound"
        return Plan(model, accepts, self.engine, self._digests, bind=bind, partition=partition)

    def _find(self, plan: Plan, *, specialised: bool) -> dict[Descriptor, Compiled | None]:
        def find(wanted: Descriptor) -> Compiled | None:
            if wanted.digest in self.kernels or self._mode == "always":
                return self.kernels.get(wanted.digest)
            prebuilt = self.context.may_use_packs(wanted)
            return self._cache.find(wanted, specialised=specialised, prebuilt=prebuilt)

        return {one: find(one) for one in dict.fromkeys(unit.descriptor for unit in plan.units)}

    def _unfused(
        self, model: ir.Model, plan: Plan, found: dict[Descriptor, Compiled | None]
    ) -> tuple[Plan, dict[Descriptor, Compiled | None]]:
        """With compiling forbidden, kernels for a region's nodes stand in for the region's own."""
        labels = {u.descriptor: u.label for u in plan.units if found[u.descriptor] is None}
        if plan.whole:
            plan = self._plan(model, plan.accepts, "nodes")
        else:
            plan.split(lambda unit: unit.descriptor in labels)
        unfused = self._find(plan, specialised=False)
        if None not in unfused.values():
            return plan, unfused
        named = [f"{label} ({one.digest[:12]})" for one, label in labels.items()]
        more = f" and {len(named) - 3} more" if len(named) > 3 else ""
        raise CacheMiss(
            f"compiling is forbidden, and {self.engine.name} has no kernel for "
            f"{', '.join(named[:3])}{more}"
        )

    def _compile_all(self, plan: Plan, missing: Sequence[Descriptor]) -> list[Compiled]:
        def compile_one(index: int, folder: Path | None) -> Compiled:
            self.context.progress(f"Compiling kernel {index + 1} of {len(missing)}")
            return self._compile(plan, missing[index], folder)

        self.compiled += len(missing)
        folders = [self._folder() for _ in missing]
        if len(missing) < 2 or not self.engine.parallel_compiles:
            return list(map(compile_one, range(len(missing)), folders))
        pool = ThreadPoolExecutor(_PARALLEL_COMPILES)
        try:
            return list(pool.map(compile_one, range(len(missing)), folders))
        finally:
            pool.shutdown(cancel_futures=True)

    def _folder(self) -> Path | None:
        try:
            return self.scratch.new_folder() if self.storable else None
        except OSError as error:
            self._give_up_saving(f"there is no room to compile in: {error}")
            return None

    def _compile(self, plan: Plan, descriptor: Descriptor, folder: Path | None) -> Compiled:
        prefer_file = self.engine.maps_external_data and folder is not None
        region = plan.maker.for_engine(descriptor, self.scratch.new_folder, prefer_file=prefer_file)
        try:
            return Compiled(descriptor, self.engine.compile(region, folder))
        except OSError as error:
            if folder is None:
                raise EngineError(f"{self.engine.name} cannot compile: {error}") from error
            self._give_up_saving(f"the compiled model cannot be saved: {error}")
        return self._compile(plan, descriptor, None)

    def _give_up_saving(self, cause: str) -> None:
        self.storable = False
        self.faults.note(cause)
