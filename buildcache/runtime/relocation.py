"""Patches the stored addresses of tasks to the pointers of one session."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from buildcache.errors import CacheFault
from buildcache.formats.root import static_shape
from buildcache.formats.root_pb2 import Argument, SubModel, Task

Memory: TypeAlias = NDArray[np.uint8]
Segments: TypeAlias = Mapping[tuple[int, int], Memory]
"""This session's memory, by segment and symbol."""

RESIDENT = (Argument.WEIGHTS, Argument.VARIABLES, Argument.WORKSPACE)
"""The segments with addresses that outlast a run. The others get theirs at each run."""


def relocate(stored: SubModel, segments: Segments, session_id: int, graph_id: int) -> list[Task]:
    """Copy the tasks, with real addresses and ids."""
    tasks = []
    for original in stored.tasks:
        task = Task()
        task.CopyFrom(original)
        task.session_id, task.graph_id = session_id, graph_id
        for argument in (*task.inputs, *task.weights, *task.outputs):
            if argument.segment in RESIDENT:
                patch(argument, segments)
        tasks.append(task)
    return tasks


def patch(argument: Argument, segments: Segments) -> None:
    memory = segments.get((argument.segment, argument.symbol))
    shape = static_shape(argument.type)
    size = math.prod(shape) * np.dtype(argument.type.dtype).itemsize
    if memory is None or min(shape, default=0) < 0 or argument.offset + size > memory.nbytes:
        raise CacheFault(
            f"a task's address is outside its segment: {size} bytes at {address_text(argument)}"
        )
    argument.address = memory.ctypes.data + argument.offset


def array_at(argument: Argument, segments: Segments) -> NDArray[np.generic]:
    """The array whose first byte is at a patched address. It keeps its segment alive."""
    memory = segments[argument.segment, argument.symbol]
    start = argument.address - memory.ctypes.data
    return np.ndarray(static_shape(argument.type), np.dtype(argument.type.dtype), memory, start)


def address_text(argument: Argument) -> str:
    segment = Argument.Segment.Name(argument.segment).lower()
    if argument.segment in (Argument.WEIGHTS, Argument.WORKSPACE):
        return f"{segment}+{argument.offset:#x}"
    return f"{segment}[{argument.symbol}]"
