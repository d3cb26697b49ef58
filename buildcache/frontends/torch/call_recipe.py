"""The recipe for a recorded call: its own kernel, or an open one that serves its shapes."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from buildcache.cache import Alias, Call, Made, Origin, Stored
from buildcache.digests import digest
from buildcache.frontends.torch import membership
from buildcache.frontends.torch.kernel import Kernel, Labelled, Order, fit
from buildcache.frontends.torch.opening import Axes, open_up
from buildcache.frontends.torch.recipe import KernelRecipe, read_kernel
from buildcache.frontends.torch.refusals import BrokenToolchain, Refusal, Refused
from buildcache.frontends.torch.vouching import Voucher
from buildcache.store import Binding, Entry

_RETRY_SECONDS = 3600
_OPEN = ("open",)


class CallRecipe(KernelRecipe):
    """Its alias is the same at all shapes, so that one lookup finds open kernels too.

    Args:
        axes: The dimensions to leave open, should a kernel have to be compiled.
        declared: Whether the user chose them, so that only kernels made for that choice will do.
        veto: Why nothing more is to be compiled, if so.
    """

    def __init__(
        self,
        use: Call,
        name: str,
        voucher: Voucher,
        options: Mapping[str, Any],
        axes: Axes,
        declared: bool,
        veto: Exception | None,
    ) -> None:
        recording = voucher.recording
        exact = voucher.labelled(Order(recording.program, {}, options))
        super().__init__(use.cache.store, name, exact)
        self._use, self._voucher, self._axes, self._veto = use, voucher, axes, veto
        ranges = sorted((place, axis.low, axis.high or 0) for place, axis in axes.items())
        self._main = digest(name, membership.family(recording.program), declared and ranges)
        self._request = digest(options)
        self._traced_here = False
        self.remarks: list[str] = []

    @functools.cached_property
    def wanted(self) -> Labelled:
        call, recording, exact = self._voucher.call, self._voucher.recording, self._wanted
        if not self._axes or self._veto:
            return exact
        try:
            program, examples, _, sources = open_up(call, recording.weights, self._axes)
        except Refusal as refusal:
            self.remarks.append(f"its sizes cannot be left open: {refusal}")
            return exact
        sizes = fit(program, program.guards, call.shapes())
        self._traced_here = sizes == examples and sources == recording.sources
        if self._traced_here or (sizes and membership.belongs(call, recording, program)):
            return exact._replace(order=Order(program, examples, exact.order.options))
        return exact

    @property
    def chose_open(self) -> bool:
        return "wanted" in vars(self) and bool(self.wanted.order.examples)

    def alias(self) -> Alias:
        def matches(binding: Binding) -> bool:
            return binding.external == _OPEN or binding.source == self._voucher.recording.digest

        return Alias(self._main, [self._request], matches)

    def origin(self) -> Origin:
        source = self.key().parts["structure"]
        return Origin(source, self._request, self._main, _OPEN if self.chose_open else ())

    def rank(self, entry: Entry) -> tuple[bool]:
        """The recording's own kernel comes before open ones."""
        return (entry.parts.get("structure") == self._voucher.recording.digest,)

    def load(self, stored: Stored) -> Kernel | None:
        entry, voucher = stored.entry, self._voucher
        if all(self.rank(entry)):
            kernel = read_kernel(stored, self._wanted.order)
        else:
            kernel = read_kernel(stored, Order.decode(stored.read("recording")))
            ours = self._traced_here and entry.fingerprint == self.key().fingerprint
            if not voucher.serves(kernel, entry.fingerprint, traced_here=ours):
                if self.chose_open and entry.fingerprint == self.key().fingerprint:
                    raise Refusal("its open kernel does not serve these shapes")
                return None
        voucher.require_checked(kernel, entry.fingerprint, entry.notes.get("check", ""))
        return kernel

    def shortcut(self) -> Made[Kernel] | None:
        if self._use.compile != "background" or self._veto:
            return None
        self._voucher.compare_with_plain()
        return Made(None, job=self.job(), compiled=0)  # type: ignore[arg-type]

    def make(self, scratch: Callable[[], Path]) -> Made[Kernel]:
        if self._veto:
            raise self._veto
        self._voucher.examine()
        # Finding out takes as long as a compile, which every start would pay.
        memo = f"toolchain:{digest(self.key().fingerprint, sys.prefix, os.environ.get('CXX'))}"
        until, cause = json.loads(self.store.recall(memo) or '[0, ""]')
        if time.time() < until and self._use.compile != "always":
            raise BrokenToolchain(f'{cause} (tried again within an hour, or by compile="always")')
        try:
            return super().make(scratch)
        except BrokenToolchain as error:
            self.store.remember(memo, json.dumps([time.time() + _RETRY_SECONDS, str(error)]))
            raise

    def check(self, kernel: Kernel) -> dict[str, str]:
        if fit(kernel.program, kernel.guards, self._voucher.call.shapes()) is None:
            raise Refused("its open kernel does not serve these shapes")
        if found := self._voucher.kernel_difference(kernel):
            raise Refused(found)
        return {"check": f"matches plain eager calls of code {self._voucher.subject}"}
