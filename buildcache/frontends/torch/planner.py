"""Finds the kernel for a call that has no plan: among those loaded, in the cache, or compiled."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from buildcache.cache import Cache, Call
from buildcache.errors import EngineError
from buildcache.frontends.torch import membership, opening
from buildcache.frontends.torch.call_recipe import CallRecipe
from buildcache.frontends.torch.kernel import Kernel, fit
from buildcache.frontends.torch.plans import Awaited, Launch
from buildcache.frontends.torch.program import Program
from buildcache.frontends.torch.refusals import Refusal, Refused, Unreplayable
from buildcache.frontends.torch.vouching import Voucher
from buildcache.report import Report

MAX_KERNELS = 8
"""A callable that has compiled this many keeps changing, and is left to torch.compile."""


class Planner:
    def __init__(
        self, cache: Cache, name: str, dynamic_shapes: Any, options: Mapping[str, Any]
    ) -> None:
        self.cache, self.name, self._declared, self._options = cache, name, dynamic_shapes, options
        self.report = Report(outcome="uncached", reasons=["it has not been called yet"])
        self.forget()

    def forget(self) -> None:
        self._exact: dict[Hashable, tuple[Kernel, str]] = {}
        self._open: dict[Hashable, list[tuple[Kernel, str]]] = {}
        self._awaited: dict[str, Program] = {}
        self._shapes: dict[str, list[Any]] = {}
        self._ordered: set[str] = set()
        self._obstacle: Exception | None = None
        """What keeps this machine from compiling."""
        self._closed: set[str] = set()
        """The families for which an open kernel failed."""

    def tell(self, outcome: str, *reasons: str, fingerprint: str = "") -> None:
        how = {"outcome": outcome, "reasons": list(reasons), "fingerprint": fingerprint}
        self.report = replace(self.report, **how)  # type: ignore[arg-type]

    def is_pending(self, job: str) -> bool:
        from buildcache.cache import jobs

        return any(folder.name == job for folder in jobs.pending(self.cache.store))

    def plan(self, voucher: Voucher, mode: str) -> Launch | Awaited:
        """Raises `Refusal`, or `EngineError` if there can be no kernel."""
        recording = voucher.recording
        voucher.recall_refusal()
        voucher.require_same_weights()
        family = membership.family(recording.program)
        seen = self._shapes.setdefault(family, [])
        seen.append(voucher.call.shapes())
        del seen[MAX_KERNELS:-1]
        if kernel := self._loaded(voucher, family):
            return self._launch(voucher, kernel)
        for job, program in self._awaited.items() if mode == "background" else ():
            fits = fit(program, program.guards, seen[-1]) and membership.family(program) == family
            if fits and self.is_pending(job):
                voucher.compare_with_plain()
                self.tell("deferred", "its kernel is being built", fingerprint=job)
                return Awaited(job)
        if self._declared is None:
            axes = opening.varying_axes(seen)
        else:
            axes = opening.declared_axes(voucher.call, self._declared)
        return self._obtain(voucher, mode, family, {} if family in self._closed else axes)

    def _loaded(self, voucher: Voucher, family: str) -> Kernel | None:
        found = self._exact.get((voucher.recording.digest, voucher.subject))
        if found and voucher.recording.askers:
            voucher.compare_with_plain()
        candidates = [] if found else self._open.get((family, voucher.subject), [])
        found = found or next((one for one in candidates if voucher.serves(*one)), None)
        if found:
            self.tell("hit", fingerprint=found[1])
        return found and found[0]

    def _obtain(
        self, voucher: Voucher, mode: str, family: str, axes: opening.Axes
    ) -> Launch | Awaited:
        recording, veto = voucher.recording, self._obstacle
        if len(self._ordered) >= MAX_KERNELS:
            veto = Unreplayable(f"it keeps changing, and has needed {MAX_KERNELS} kernels")
        use = Call(self.cache, compile=mode)
        declared = self._declared is not None
        recipe = CallRecipe(use, self.name, voucher, self._options, axes, declared, veto)
        try:
            with use:
                kernel: Kernel | None = use.obtain(recipe)
        except (Refusal, EngineError) as error:
            if isinstance(error, Refused):
                self._ordered.add(recipe.key().fingerprint)
            elif isinstance(error, EngineError):
                self._obstacle = EngineError(str(error))
            if not recipe.chose_open or voucher.refused or self._obstacle:
                raise
            self._closed.add(family)
            return self._obtain(voucher, mode, family, {})
        finally:
            compiled = self.report.kernels_compiled + recipe.compiled
            self.report = replace(self.report, kernels_compiled=compiled)
        self.report = replace(
            use.report,
            kernels_compiled=self.report.kernels_compiled,
            reasons=[*use.report.reasons, *recipe.remarks],
        )
        if recipe.remarks:
            self._closed.add(family)
        if self.report.outcome == "deferred" or recipe.compiled:
            self.report.fingerprint = recipe.key().fingerprint
            self._ordered.add(self.report.fingerprint)
        fingerprint = self.report.fingerprint
        if kernel is None:
            if self.report.outcome != "deferred":
                raise Refusal("; ".join(self.report.reasons))
            self._awaited[fingerprint] = recipe.wanted.order.program
            return Awaited(fingerprint)
        if recording.askers:
            voucher.compare_with_plain()
        if kernel.order.examples:
            self._open.setdefault((family, voucher.subject), []).append((kernel, fingerprint))
        else:
            self._exact[recording.digest, voucher.subject] = kernel, fingerprint
        return self._launch(voucher, kernel)

    def _launch(self, voucher: Voucher, kernel: Kernel) -> Launch:
        recording = voucher.recording
        return Launch(
            voucher.launcher(kernel),
            self.report.fingerprint,
            voucher.unwatched(),
            kernel,
            voucher.labelled(kernel.order),
            recording.weights,
            recording.form,
            recording.sources,
        )
