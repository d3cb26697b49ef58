"""Prepares a graph for one set of input shapes, and cuts it into units."""

import math
from collections.abc import Callable, Sequence

from buildcache import ir
from buildcache.compiler import hoisting, regions, types
from buildcache.compiler.inference import bounded_shape, infer_and_fold
from buildcache.compiler.outline import port_names
from buildcache.compiler.units import Unit, UnitMaker
from buildcache.compiler.weights import WeightDigests, decides_shapes, weights_of
from buildcache.digests import digest
from buildcache.engines import Engine
from buildcache.ir._aliases import VIEW_OPS
from buildcache.keys.fingerprint import machine_parts
from buildcache.model.root import bounds
from buildcache.model.root_pb2 import Type


class Plan:
    """The units of one sub-model, in the order that they run."""

    def __init__(
        self,
        source: ir.Model,
        accepts: Sequence[Type],
        engine: Engine,
        digests: WeightDigests,
        *,
        bind: bool,
        partition: str,
    ) -> None:
        self.accepts, self.engine = accepts, engine
        self.whole = partition == "whole"
        self.defaults_in_kernel = self.whole and not bind
        self.model = ir.copy_region(source, source.graph, source.graph.inputs, source.graph.outputs)
        graph = self.model.graph
        for value, twin in zip(source.graph.inputs, graph.inputs, strict=True):
            if value.is_initializer():
                twin.const_value = value.const_value
                graph.register_initializer(twin)
        context = digest(machine_parts(engine), engine.options)
        self.maker = UnitMaker(self.model, bind, context, digests)
        self.aliases: dict[ir.Value, ir.Value] = {}
        if bind:
            hoisting.fold_batch_norms(self.model)
        if not self.defaults_in_kernel:
            hoisting.hoist(self.model)
        self.units = self._as_one() if self.whole else self._cut(partition)
        ir.dump_stage(self.model, "prepared")

    def split(self, unwanted: Callable[[Unit], bool]) -> None:
        """Give up the fusion of some regions, and make a region of each of their nodes."""
        cuts: list[list[ir.Node]] = []
        split = {unit.nodes[0] for unit in self.units if unwanted(unit)}
        for nodes in self._regions:
            cuts += regions.cut_nodes(nodes, self._can_cross) if nodes[0] in split else [nodes]
        self.units = self._units_of(cuts)

    def _as_one(self) -> list[Unit]:
        graph = self.model.graph
        names = port_names(graph)
        ranges = [bounds(accepted) for accepted in self.accepts]
        for value, accepted in zip(graph.inputs, self.accepts, strict=True):
            if bounds(accepted) != types.ranges_of(value) and accepted.kind == Type.TENSOR:
                sizes = [a.low if a.low == a.high else a.name or None for a in accepted.shape]
                value.shape = ir.Shape(sizes)
        return [self.maker.whole(ranges, names)]

    def _cut(self, partition: str) -> list[Unit]:
        graph = self.model.graph
        for value, accepted in zip(graph.inputs, self.accepts, strict=True):
            value.shape = bounded_shape(bounds(accepted)) if types.is_tensor(value) else None
        _give_outputs_producers(graph)
        declared = {value: value.shape for value in graph.outputs}
        infer_and_fold(self.model)
        # Such an engine needs the rank of a result that inference cannot reach.
        for value, shape in declared.items() if not self.engine.full_onnx else ():
            if value.shape is None and shape is not None and not value.uses():
                value.shape = ir.Shape([None] * len(shape))
        self._shape_operands = decides_shapes(graph)
        order = regions.live_order(graph)
        if partition == "blocks":
            weights = weights_of(self.model)
            return self._units_of(regions.cut_blocks(order, self._can_cross, weights))
        return self._units_of(regions.cut_nodes(order, self._can_cross))

    def _units_of(self, cuts: list[list[ir.Node]]) -> list[Unit]:
        """A region that only reshapes a value in the workspace needs no task."""
        self._regions = cuts
        units = []
        self.aliases = {}
        for unit in self.maker.parts(cuts):
            node = unit.nodes[0]
            is_view = len(unit.nodes) == 1 and node.domain == "" and node.op_type in VIEW_OPS
            source = node.inputs[0] if is_view else None
            size = source and workspace_size(source)
            if source and size is not None and size == workspace_size(node.outputs[0]):
                self.aliases[node.outputs[0]] = self.aliases.get(source, source)
            else:
                units.append(unit)
        return units

    def _can_cross(self, value: ir.Value) -> bool:
        # Sequences, optionals and narrow types stay inside a region, in the engine's own form.
        if self.engine.full_onnx:
            return types.is_plain(value) or (
                types.is_tensor(value) and value.dtype is ir.DataType.STRING
            )
        if not types.is_plain(value) or value.shape is None:
            return False
        # The other engines need every rank, and the length of a shape is one.
        return value.shape.is_static() or value not in self._shape_operands


def workspace_size(value: ir.Value) -> int | None:
    """The bytes that a value takes in the workspace, or None if it does not live there."""
    if value.producer() is None or value.is_graph_output() or not types.is_plain(value):
        return None
    if value.shape is None or not value.shape.is_static() or value.dtype is None:
        return None
    return math.prod(value.shape.numpy()) * int(value.dtype.itemsize) or None


def _give_outputs_producers(graph: ir.Graph) -> None:
    """An output that is an input, a constant or another output gets a node, and so a task."""
    seen: set[ir.Value] = set()
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in seen:
            copy = ir.Value(name=f"{value.name}.output{index}", type=value.type)
            graph.append(ir.Node("", "Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy
        seen.add(value)
