"""Turns a plan into a sub-model: tasks, with an address and a read mode for each argument."""

import bisect
from collections.abc import Sequence

from buildcache import ir
from buildcache.compiler import types
from buildcache.compiler.plan import Plan, workspace_size
from buildcache.compiler.read_modes import read_mode
from buildcache.compiler.units import Unit, has_bound_default
from buildcache.compiler.weights import WeightSegment
from buildcache.compiler.workspace import Step, plan_memory
from buildcache.errors import UsageError
from buildcache.formats.root import tensor_type
from buildcache.formats.root_pb2 import Argument, RootModel, SubModel, Type

_MAX_BYTES = 1 << 62


def emit(
    plan: Plan, kernels: Sequence[tuple[str, bool]], root: RootModel, segment: WeightSegment
) -> SubModel:
    """`kernels` has, for each unit, its kernel's digest and whether that was already there."""
    graph = plan.model.graph
    addresses = _Addresses(plan, root, segment)
    if (values_size := sum(addresses.sizes.values())) > _MAX_BYTES:
        raise UsageError(f"at these shapes the model needs {values_size:,} bytes of memory")
    sub_model = SubModel(
        accepts=plan.accepts,
        workspace_size=addresses.memory.size,
        workspace_values_size=values_size,
        graph=plan.maker.weightless(plan.model),
    )
    positions = {node: position for position, node in enumerate(graph)}
    for index, (unit, (kernel, reused)) in enumerate(zip(plan.units, kernels, strict=True)):
        task = sub_model.tasks.add(kernel=kernel, label=unit.label, reused=reused)
        task.nodes.extend(positions[node] for node in unit.nodes)
        task.inputs.extend(addresses.read(value, index) for value in unit.inputs)
        task.weights.extend(addresses.read(value, index) for value in unit.weights)
        if plan.whole:  # by position, as an output may also be an input or another output
            for symbol in range(len(unit.outputs)):
                task.outputs.add(segment=Argument.OUTPUTS, symbol=symbol)
        else:
            task.outputs.extend(map(addresses.of, unit.outputs))
    for index, value in enumerate(graph.inputs):
        if has_bound_default(value) and not plan.defaults_in_kernel:
            sub_model.defaults[index].CopyFrom(addresses.weight(value))
    return sub_model


class _Addresses:
    def __init__(self, plan: Plan, root: RootModel, segment: WeightSegment) -> None:
        graph = plan.model.graph
        self._segment = segment
        self._symbols = {
            v: Argument(segment=Argument.OUTPUTS, symbol=n) for n, v in enumerate(graph.outputs)
        }
        self._symbols |= {
            v: Argument(segment=Argument.INPUTS, symbol=n) for n, v in enumerate(graph.inputs)
        }
        for symbol, variable in enumerate(root.variables):
            address = Argument(segment=Argument.VARIABLES, symbol=symbol, type=variable.type)
            self._symbols[graph.inputs[variable.input]] = address
        made = [*(value for unit in plan.units for value in unit.outputs), *plan.aliases]
        self.sizes = {value: size for value in made if (size := workspace_size(value)) is not None}
        steps = [Step(unit.inputs, unit.outputs, _overwritable(unit, plan)) for unit in plan.units]
        self.memory = plan_memory(steps, self.sizes, plan.aliases)

    def of(self, value: ir.Value) -> Argument:
        if types.is_constant(value):
            return self.weight(value)
        if value in self.sizes:
            offset = self.memory.buffers[value].offset
            return Argument(segment=Argument.WORKSPACE, offset=offset, type=types.type_of(value))
        if value not in self._symbols:
            self._symbols[value] = Argument(segment=Argument.ENGINE, symbol=len(self._symbols))
        return Argument.FromString(self._symbols[value].SerializeToString())

    def weight(self, value: ir.Value) -> Argument:
        return Argument(
            segment=Argument.WEIGHTS, offset=self._segment.place(value), type=_tensor_type(value)
        )

    def read(self, value: ir.Value, step: int) -> Argument:
        argument = self.of(value)
        next_read = None
        if argument.segment in (Argument.WORKSPACE, Argument.ENGINE):
            buffer = self.memory.buffers[value]
            later = bisect.bisect_right(buffer.reads, step)
            next_read = buffer.reads[later] - step if later < len(buffer.reads) else None
            argument.last_use = next_read is None and not buffer.overwritten
        argument.read_mode = read_mode(argument.segment, next_read)
        return argument


def _tensor_type(value: ir.Value) -> Type:
    assert value.const_value is not None
    return tensor_type(value.const_value.dtype.numpy().name, value.const_value.shape.numpy())


def _overwritable(unit: Unit, plan: Plan) -> list[ir.Value]:
    if len(unit.nodes) != 1 or len(unit.outputs) != 1:
        return []
    [node], [output] = unit.nodes, unit.outputs
    if node.domain != "" or node.op_type not in plan.engine.in_place_ops:
        return []
    return [v for v in unit.inputs if (v.dtype, v.shape) == (output.dtype, output.shape)]
