"""Makes a region a model of its own, and describes the kernel that it needs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from buildcache import ir
from buildcache.compiler import types
from buildcache.compiler.inference import inferred_ranges
from buildcache.compiler.weights import WeightDigests, weights_of
from buildcache.digests import digest
from buildcache.engines import Region
from buildcache.errors import ModelError
from buildcache.ir._files import MAX_EMBEDDED_BYTES, with_external_data
from buildcache.ir._fingerprint import structure
from buildcache.ir._order import operands
from buildcache.kernels.descriptor import Descriptor, Shape

# Weights inside a model are copied four times on their way to the engine.
_WORTH_A_FILE = 16 << 20


class Unit(NamedTuple):
    """A region and its ports, which are values of the whole graph."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    weights: list[ir.Value]
    outputs: list[ir.Value]
    descriptor: Descriptor

    @property
    def label(self) -> str:
        if len(self.nodes) <= 3:
            return "+".join(node.op_type for node in self.nodes)
        return f"{len(self.nodes)} nodes"


class UnitMaker:
    """Describes the regions of one graph, and keeps a model for each distinct kernel."""

    def __init__(self, model: ir.Model, bind: bool, context: str, digests: WeightDigests) -> None:
        self._model, self._bind, self._context, self._digests = model, bind, context, digests
        self._regions: dict[Descriptor, tuple[ir.Model, int, bool]] = {}

    def whole(self, ranges: Sequence[Shape], names: object) -> Unit:
        """The graph as its author declared it, which is how the engine alone would get it."""
        graph = self._model.graph
        nodes = list(graph)
        inputs, outputs = list(graph.inputs), list(graph.outputs)
        region, weights = self._model, []
        if self._bind:
            bindable = self._bindable()
            weights = [value for value in _operands(ir.canonical_order(graph)) if value in bindable]
            region = self._region(nodes, inputs, weights, outputs)
        ports = list(region.graph.inputs[: len(inputs)])
        descriptor = self._describe(region, ports, ranges, len(weights), names, alone=True)
        return Unit(nodes, inputs, weights, outputs, descriptor)

    def parts(self, regions: Sequence[list[ir.Node]]) -> list[Unit]:
        """The regions whose results are needed."""
        place = {node: index for index, nodes in enumerate(regions) for node in nodes}
        leaving = set(self._model.graph.outputs)
        for node, index in place.items():
            leaving.update(v for v in operands(node) if v and place.get(v.producer()) != index)  # type: ignore[arg-type]
        results = [[v for node in nodes for v in node.outputs if v in leaving] for nodes in regions]
        bindable, serials = self._bindable(), itertools.count()
        pairs = zip(regions, results, strict=True)
        return [self._part(nodes, made, bindable, serials) for nodes, made in pairs if made]

    def _part(
        self,
        nodes: list[ir.Node],
        outputs: list[ir.Value],
        bindable: set[ir.Value],
        serials: Iterator[int],
    ) -> Unit:
        inside = set(nodes)
        used = [value for value in _operands(nodes) if value.producer() not in inside]
        inputs = [value for value in used if not types.is_constant(value)]
        weights = [value for value in used if value in bindable]
        region = self._region(nodes, inputs, weights, outputs)
        for node in region.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.type = value.shape = None
        ports = [*region.graph.inputs[: len(inputs)], *region.graph.outputs]
        ranges = [inferred_ranges(value) for value in ports]
        for value, bounds in zip(ports, ranges, strict=True):
            # Dimensions with equal bounds need not be equal, so the engine must not see names.
            value.shape = (
                None if bounds is None else ir.Shape([a if a == b else None for a, b in bounds])
            )
        # A loaded kernel holds the state of its random generators, so tasks must not share one.
        serial = next(serials) if _is_seeded(region) else None
        descriptor = self._describe(region, ports, ranges, len(weights), serial, alone=False)
        return Unit(nodes, inputs, weights, outputs, descriptor)

    def for_engine(
        self, descriptor: Descriptor, new_folder: Callable[[], Path], *, prefer_file: bool
    ) -> Region:
        model, bound, alone = self._regions[descriptor]
        ir.dump_stage(model, "region")
        ranges = descriptor.shapes[: len(model.graph.inputs) - bound]
        tensors = (value.const_value for value in model.graph.initializers.values())
        size = sum(one.nbytes for one in tensors if one)
        if size > (_WORTH_A_FILE if prefer_file else MAX_EMBEDDED_BYTES):
            try:
                folder = new_folder()
                with (folder / "weights").open("wb") as file:
                    proto = with_external_data(model, file, "weights")
                return Region(proto, bound, ranges, folder, alone)
            except OSError as error:
                if size > MAX_EMBEDDED_BYTES:
                    raise ModelError(f"there is no room for the model's weights: {error}") from None
        return Region(ir.to_proto(model), bound, ranges, None, alone)

    def _bindable(self) -> set[ir.Value]:
        return weights_of(self._model) if self._bind else set()

    def _region(
        self,
        nodes: Sequence[ir.Node],
        inputs: Sequence[ir.Value],
        weights: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
    ) -> ir.Model:
        region = ir.copy_region(self._model, nodes, [*inputs, *weights], outputs)
        for value, twin in zip(inputs, region.graph.inputs, strict=False):
            if value.is_initializer() and not has_bound_default(value):
                twin.const_value = value.const_value
                region.graph.register_initializer(twin)
        return region

    def _describe(
        self,
        region: ir.Model,
        ports: list[ir.Value],
        ranges: Sequence[Shape],
        bound: int,
        identity: object,
        *,
        alone: bool,
    ) -> Descriptor:
        shapes = [value.shape for value in ports]
        for value in ports:
            value.shape = None
        family = digest(self._context, structure(region, self._digests)[0], bound, identity)
        for value, shape in zip(ports, shapes, strict=True):
            value.shape = shape
        descriptor = Descriptor(family, tuple(ranges))
        self._regions.setdefault(descriptor, (region, bound, alone))
        return descriptor


def has_bound_default(value: ir.Value) -> bool:
    """Whether an input's initializer can come from the weights segment and not from a kernel."""
    return value.is_initializer() and types.is_plain(value) and bool(value.uses())


def _is_seeded(model: ir.Model) -> bool:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return any("seed" in node.attributes for graph in graphs for node in ir.find_nodes(graph))


def _operands(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    used = (value for node in nodes for value in (*node.inputs, *ir.captures(node)))
    return list(dict.fromkeys(value for value in used if value is not None))
