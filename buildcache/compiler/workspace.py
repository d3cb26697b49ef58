"""Gives each value between tasks an offset in one workspace that is used again and again.

The graph library's `alias_classes` and `in_place_pairs` cannot serve here. They speak of nodes in
their stored order, and of all that may share memory. A plan needs tasks in the order that they
run, and what does share it: a view inside a kernel, or of an input, is a copy.
"""

import bisect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from buildcache.formats.root import aligned

V = TypeVar("V", bound=Hashable)


class Step(NamedTuple, Generic[V]):
    """What one task does to memory."""

    reads: Sequence[V]
    writes: Sequence[V]
    may_overwrite: Sequence[V] = ()
    """The inputs that its only output can be written over."""


@dataclass(eq=False)
class Buffer:
    """The memory of a value and its aliases."""

    size: int | None
    """None if it is not in the workspace."""
    reads: list[int] = field(default_factory=list)
    """The steps that read it, in order."""
    offset: int = 0
    overwritten: bool = False
    """Whether the last step that reads it writes its output over it."""


class MemoryPlan(NamedTuple, Generic[V]):
    buffers: dict[V, Buffer]
    size: int


def plan_memory(
    steps: Sequence[Step[V]], sizes: Mapping[V, int], aliases: Mapping[V, V]
) -> MemoryPlan[V]:
    """`sizes` has the values that belong in the workspace; `aliases` those that view another."""
    buffers = {value: Buffer(sizes.get(value)) for step in steps for value in step.writes}
    buffers |= {alias: buffers[owner] for alias, owner in aliases.items()}
    for index, step in enumerate(steps):
        for value in step.reads:
            if value in buffers:
                buffers[value].reads.append(index)

    free = _FreeList()
    for index, step in enumerate(steps):
        read = [buffers[value] for value in step.reads if value in sizes]
        written = [buffers[value] for value in step.writes if value in sizes]
        dying = [buffer for buffer in dict.fromkeys(read) if buffer.reads[-1] == index]
        candidates = [buffers[value] for value in step.may_overwrite if value in sizes]
        reusable = next((one for one in candidates if one in dying and read.count(one) == 1), None)
        if reusable is not None and written:
            written[0].offset, reusable.overwritten = reusable.offset, True
        else:
            for buffer in written:
                buffer.offset = free.take(aligned(buffer.size or 0))
        for buffer in (*dying, *(one for one in written if not one.reads)):
            if not buffer.overwritten:
                free.give(buffer.offset, aligned(buffer.size or 0))
    return MemoryPlan(buffers, free.end)


class _FreeList:
    """Best fit, with neighbours merged."""

    def __init__(self) -> None:
        self.end = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_at: dict[int, int] = {}
        self._start_at: dict[int, int] = {}

    def take(self, size: int) -> int:
        fit = bisect.bisect_left(self._by_size, (size, 0))
        if fit == len(self._by_size):
            start = self._start_at.get(self.end, self.end)  # a gap at the end can grow
            self._remove(start)
            self.end = start + size
            return start
        room, start = self._by_size[fit]
        self._remove(start)
        self.give(start + size, room - size)
        return start

    def give(self, start: int, size: int) -> None:
        if not size:
            return
        end = self._remove(start + size)
        start = self._start_at.get(start, start)
        self._remove(start)
        self._end_at[start], self._start_at[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        """Forget the gap that starts here, if there is one, and return where it ends."""
        end = self._end_at.pop(start, start)
        if end > start:
            del self._start_at[end]
            del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
