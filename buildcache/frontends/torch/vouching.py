"""Decides whether a kernel may stand for a recorded call, and remembers what it found."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from buildcache.digests import digest
from buildcache.frontends.torch import check, internals, membership, trees
from buildcache.frontends.torch.kernel import Kernel, Labelled, Order, conform, fit
from buildcache.frontends.torch.program import replayer
from buildcache.frontends.torch.recording import Invocation, Recording, record
from buildcache.frontends.torch.refusals import Refusal, Unreplayable
from buildcache.frontends.torch.watching import Watch, function_of
from buildcache.store import Store

_PASSED = "passed"
_DELEGATED = "delegated: "


class Voucher:
    def __init__(self, store: Store, call: Invocation, recording: Recording) -> None:
        self._store, self.call, self.recording = store, call, recording
        self._allowed = check.tolerance(recording.program)
        self._compared = self._examined = self.refused = False
        self.result = recording.result
        """The call's result: a plain call's once one has been made, and can be trusted."""

    @functools.cached_property
    def subject(self) -> str:
        """Names the Python, as far as it is cheap to: what passed for one need not for another."""
        code = getattr(inspect.unwrap(function_of(self.call.model)), "__code__", None)
        named = code and (code.co_qualname, code.co_code, code.co_names)
        return digest(named, sorted(self.recording.askers))[:16]

    def recall_refusal(self) -> None:
        if reason := self._store.recall(self._verdict(self.recording.digest)):
            if reason.startswith(_DELEGATED):
                raise Unreplayable(reason.removeprefix(_DELEGATED))
            self.result = self.call.run()
            raise Refusal(reason)

    def compare_with_plain(self) -> None:
        """The recorder, and `is_compiling`, can themselves change a result."""
        if not self._compared:
            self._compared = True
            plain = self.call.run()
            found = check.difference(self.result, plain, self._allowed, sharing=False)
            if found:
                self._require_repeatable()
            self.result = plain
            if found:
                self._refuse(Refusal(f"a recorded call differs from a plain one {found}"))

    def examine(self) -> None:
        """All that can be told with no kernel."""
        if self._examined:
            return
        self._examined = True
        self._require_repeatable()
        self.compare_with_plain()

        def replay(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            with torch.no_grad(), internals.no_autocast():
                return replayer(self.recording.program)(*inputs)

        if found := check.difference_on_other_inputs(
            self.call, self._as_call(replay), self._allowed
        ):
            reason = f"its recording differs from a plain call {found}"
            # With nobody asking whether it is recorded, values went where the recorder is blind.
            self._refuse(Refusal(reason) if self.recording.askers else Unreplayable(reason))

    def kernel_difference(self, kernel: Kernel) -> str | None:
        self.examine()
        found = self._difference_here(kernel) or check.difference_on_other_inputs(
            self.call, self.launcher(kernel), self._allowed
        )
        return found and f"its compiled kernel differs from eager {found}"

    def require_checked(self, kernel: Kernel, fingerprint: str, note: str) -> None:
        verdict = self._verdict(fingerprint)
        if self.subject not in note and (found := self._store.recall(verdict)) != _PASSED:
            if not found:
                found = self.kernel_difference(kernel)
                self._store.remember(verdict, found or _PASSED)
            if found:
                raise Refusal(found)

    def serves(self, kernel: Kernel, fingerprint: str, *, traced_here: bool = False) -> bool:
        """Whether an open kernel does what the recording does."""
        program, recorded = kernel.program, self.recording.program
        if fit(program, kernel.guards, self.call.shapes()) is None:
            return False
        if membership.family(program) != membership.family(recorded):
            return False
        verdict = f"shape:{digest(fingerprint, self.recording.digest)}"
        if self._store.recall(verdict) == _PASSED:
            return True
        belongs = traced_here or membership.belongs(self.call, self.recording, program)
        if not belongs or self._difference_here(kernel):
            return False
        self._store.remember(verdict, _PASSED)
        return True

    def launcher(self, kernel: Kernel) -> Callable[[list[torch.Tensor]], Any]:
        """A function from the arguments' tensors to the result. It holds on to no result."""
        sizes = kernel.program.sizes_of(self.call.shapes())
        specs = [spec.at(sizes) for spec in kernel.program.inputs[: len(self.call.tensors)]]
        if specs == self.recording.program.inputs[: len(specs)]:
            return self._as_call(kernel.run)
        return self._as_call(
            lambda inputs: kernel.run([*map(conform, inputs, specs), *inputs[len(specs) :]])
        )

    def labelled(self, order: Order) -> Labelled:
        call, recording = self.call, self.recording
        parameters, _ = trees.parameters_of(function_of(call.model))
        inputs = trees.tensor_names(trees.argument_paths(call.form, parameters))
        inputs += [
            call.watch.names.get(id(one)) or f"tensor{n}" for n, one in enumerate(recording.weights)
        ]
        outputs = trees.tensor_names(trees.paths(recording.form, "output"))
        made = zip(outputs, recording.sources, strict=True)
        return Labelled(order, inputs, [name for name, source in made if source >= len(inputs)])

    def unwatched(self) -> Watch | None:
        """Of the weights that no module leads to, such as a helper function's globals."""
        others = [one for one in self.recording.weights if id(one) not in self.call.watch.names]
        return Watch([("", others)]) if others else None

    def _as_call(
        self, run: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    ) -> Callable[[list[torch.Tensor]], Any]:
        weights, form, sources = self.recording.weights, self.recording.form, self.recording.sources
        specs = self.recording.program.specs()
        dense = [specs[number].is_contiguous() for number in self.recording.program.outputs]

        def launch(tensors: list[torch.Tensor]) -> Any:
            inputs = tensors + weights
            # Callers may count on eager's contiguous results, as `view` does.
            inputs += [y.contiguous() if d else y for y, d in zip(run(inputs), dense, strict=True)]
            return trees.rebuild(form, [inputs[source] for source in sources])

        return launch

    def _difference_here(self, kernel: Kernel) -> str | None:
        try:
            ours = self.launcher(kernel)(self.call.tensors)
        except (RuntimeError, IndexError) as error:
            return f"in failing ({error})".splitlines()[0]
        return check.difference(ours, self.result, self._allowed)

    def require_same_weights(self) -> None:
        """A tensor that no module leads to may be a global, or what another thread just made."""
        if (others := self.unwatched()) is not None:
            writes = others.write_counts()
            self._require_repeatable()
            if others.write_counts() != writes:
                raise Unreplayable("a tensor is changed in place on another thread")

    def _require_repeatable(self) -> None:
        if not self.recording.repeats(record(self.call)):
            reason = "two calls with the same arguments differ, as by a counter or another thread"
            self._refuse(Unreplayable(reason))

    def _refuse(self, refusal: Refusal) -> None:
        self.refused = True
        prefix = _DELEGATED if isinstance(refusal, Unreplayable) else ""
        self._store.remember(self._verdict(self.recording.digest), f"{prefix}{refusal}")
        raise refusal

    def _verdict(self, about: str) -> str:
        return f"verdict:{digest(about, self.subject)}"
