"""Runs one call under the recorder, and says what it amounted to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from buildcache.frontends.torch import internals, randomness, trees
from buildcache.frontends.torch.program import Program, flat, is_value
from buildcache.frontends.torch.recorder import Recorder
from buildcache.frontends.torch.refusals import Abandoned, Refusal, Restless, Unreplayable
from buildcache.frontends.torch.trees import Form, Leaves
from buildcache.frontends.torch.watching import Watch


@dataclass
class Invocation:
    """A callable with its arguments."""

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    form: Form
    tensors: list[torch.Tensor]
    watch: Watch

    def run(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self.tensors]

    def given(self, tensors: list[torch.Tensor]) -> "Invocation":
        """The same with other tensors."""
        args, kwargs = trees.rebuild(self.form, tensors)
        return Invocation(self.model, args, kwargs, self.form, tensors, self.watch)


@dataclass
class Recording:
    result: Any
    refusal: Refusal | None
    """If there is one, only the result means anything."""
    askers: frozenset[str] = frozenset()
    program: Program = field(default_factory=lambda: Program([], 0, [], []))
    offsets: Sequence[int] = ()
    """Of each value, in its storage."""
    weights: list[torch.Tensor] = field(default_factory=list)
    form: Form = 0
    """Of the result."""
    sources: Sequence[int] = ()
    """Where each tensor of the result is among the program's inputs, followed by its outputs."""

    @functools.cached_property
    def digest(self) -> str:
        return self.program.digest()

    def repeats(self, other: "Recording") -> bool:
        return (
            other.refusal is None
            and (self.digest, self.form, self.sources) == (other.digest, other.form, other.sources)
            and list(map(id, self.weights)) == list(map(id, other.weights))
        )


def record(call: Invocation, *, symbolic: bool = False) -> Recording:
    try:
        return _record(call, symbolic)
    except Abandoned as abandoned:
        refusal = Refusal(str(abandoned).splitlines()[0])
    return Recording(call.run(), refusal)  # If the fault was the model's, this raises it.


def _record(call: Invocation, symbolic: bool) -> Recording:
    recorder = Recorder(symbolic=symbolic)
    try:
        for tensor in call.tensors:
            recorder.number(tensor)
        if call.watch.modules and internals.has_global_hooks():
            raise Refusal("a hook is set on all modules, which torch.compile would not notice")
        if hook := call.watch.foreign_hook():
            raise Unreplayable(f"a module has the forward hook {hook}")
    except Refusal as refusal:
        return Recording(call.run(), refusal)
    drawn, writes = randomness.states(call.watch.generators), _write_counts(call)
    try:
        with recorder.recording():
            result = call.run()
    except Exception as error:
        if recorder.askers and _write_counts(call) == writes and call.watch.holds():
            raise Abandoned(f"it fails only while it is recorded ({error})") from error
        raise
    try:
        if not call.watch.holds() and (name := call.watch.change()):
            raise Restless(f"the call changes its module's state ({name})")
        if recorder.refusal is not None:
            raise recorder.refusal
        if randomness.states(call.watch.generators) != drawn:
            raise Restless("it draws from Python's or NumPy's random numbers")
        if _write_counts(call) != writes:
            raise Unreplayable("a tensor is changed in place on another thread")
        after = Leaves()
        same_form = symbolic or after.form((call.args, call.kwargs)) == call.form
        if not same_form or not all(a is b for a, b in zip(after.tensors, call.tensors)):  # noqa: B905
            raise Unreplayable("it changes a container among its arguments")
        return _conclude(recorder, call, result)
    except Refusal as refusal:
        return Recording(result, refusal.with_traceback(None), frozenset(recorder.askers))


def _conclude(recorder: Recorder, call: Invocation, result: Any) -> Recording:
    leaves = Leaves(of_result=True)
    form = leaves.form(result)
    returned = [recorder.number(tensor) for tensor in leaves.tensors]
    given = {id(tensor()): -number for number, (tensor, _) in enumerate(recorder.inputs, 1)}
    for position, tensor in enumerate(leaves.tensors):
        if id(tensor) in given:  # As `x.to(x.dtype)` is, whatever operators it went through.
            returned[position] = given[id(tensor)]
        elif internals.storage_identity(tensor) in recorder.outside_storages:
            raise Unreplayable("a result is a view of an argument or of a weight")
        elif tensor.requires_grad:
            raise Unreplayable("it needs gradients: for inference, call it under torch.no_grad()")
    watched = {id(tensor): position for position, tensor in enumerate(call.watch.tensors)}
    inputs = [(tensor(), spec) for tensor, spec in recorder.inputs]
    made_here = {internals.identity(tensor) for tensor in leaves.tensors}.difference(
        internals.identity(one) for one in (*call.tensors, *call.watch.tensors)
    )
    if any(one is None or internals.identity(one) in made_here for one, _ in inputs):
        raise Unreplayable("a tensor comes from outside torch's operators or another thread")

    # Arguments, then the modules' tensors, then others: an order that no shape has a say in.
    count = len(call.tensors)
    later = sorted(range(count, len(inputs)), key=lambda n: watched.get(id(inputs[n][0]), 1 << 62))
    order = [*range(count), *later]
    numbers = {-1 - old: new for new, old in enumerate(order)}

    def renumbered(number: int) -> int:
        return numbers[number] if number < 0 else number + len(order)

    for step in recorder.steps:
        for argument in filter(is_value, flat(list(step.arguments.values()))):
            argument["value"] = renumbered(argument["value"])
    outputs = [number for number in returned if number >= 0]
    sources = [numbers[n] if n < 0 else len(order) + outputs.index(n) for n in returned]
    tensors: list[Any] = [inputs[old][0] for old in order]
    program = Program(
        [inputs[old][1] for old in order], count, recorder.steps, list(map(renumbered, outputs))
    )
    offsets = [*(tensor.storage_offset() for tensor in tensors), *recorder.offsets]
    askers = frozenset(recorder.askers)
    return Recording(result, None, askers, program, offsets, tensors[count:], form, sources)


def _write_counts(call: Invocation) -> list[int]:
    return [*call.watch.write_counts(), *map(internals.write_count, call.tensors)]
