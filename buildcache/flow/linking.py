"""Loads a root model's kernels and relocates its tasks into a session."""

from collections.abc import Mapping, Sequence

import numpy as np

from buildcache.engines import Binary, Engine, Kernel
from buildcache.errors import EngineError
from buildcache.faults import KernelRefused
from buildcache.flow.context import Context
from buildcache.flow.lookup import Contents
from buildcache.model.relocation import Memory
from buildcache.model.root_pb2 import Argument, Details, RootModel
from buildcache.runtime.memory import allocate, map_weights
from buildcache.runtime.model import Model
from buildcache.runtime.program import Placement, Program
from buildcache.runtime.state import State


def link_stored(
    context: Context, engine: Engine, contents: Contents, details: Details, graph_id: int
) -> Model:
    weights = map_weights(contents.weights) if contents.weights else allocate(0)
    try:
        return link(context, engine, contents.root, contents.binaries, weights, details, graph_id)
    except EngineError as error:
        raise KernelRefused(f"a stored kernel does not load: {error}") from error


def link(
    context: Context,
    engine: Engine,
    root: RootModel,
    binaries: Mapping[str, Binary],
    weights: Memory,
    details: Details,
    graph_id: int,
) -> Model:
    kernels = load_kernels(engine, binaries)
    states = [
        context.variables.declare(one.name, one.type, details.initial_values[one.name])
        for one in root.variables
    ]
    placement = Placement(_segments(weights, states), context.session_id, graph_id)
    linked = [Program(root, one, kernels, placement, engine.alignment) for one in root.sub_models]
    return Model(root, details, linked, states, placement, engine.alignment)


def load_kernels(engine: Engine, binaries: Mapping[str, Binary]) -> dict[str, Kernel]:
    return {key: engine.load(binary._replace(tensors=())) for key, binary in binaries.items()}


def _segments(weights: Memory, states: Sequence[State]) -> dict[tuple[int, int], Memory]:
    variables: dict[tuple[int, int], Memory] = {
        (Argument.VARIABLES, symbol): state.value.reshape(-1).view(np.uint8)
        for symbol, state in enumerate(states)
    }
    return {(Argument.WEIGHTS, 0): weights, **variables}
