"""Makes a region a model of its own, and describes the kernel that it needs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buildcache import ir
from buildcache.compiler import prebuilt, types
from buildcache.compiler.claims import structure_and_claims
from buildcache.compiler.handing_over import WeightFiles, hand_over
from buildcache.compiler.inference import inferred_ranges
from buildcache.compiler.weights import WeightDigests
from buildcache.digests import digest
from buildcache.engines import Region
from buildcache.ir.toolkit import operands, structure, without_weights
from buildcache.kernels.descriptor import KernelDescriptor, Shape


class Unit(NamedTuple):
    """A region and its ports, which are values of the whole graph."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    weights: list[ir.Value]
    outputs: list[ir.Value]
    descriptor: KernelDescriptor

    @property
    def label(self) -> str:
        if len(self.nodes) <= 3:
            return "+".join(node.op_type for node in self.nodes)
        return f"{len(self.nodes)} nodes"


class _Piece(NamedTuple):
    model: ir.Model
    bound: int
    alone: bool
    identity: tuple[object, ...]
    """What its family is a digest of, besides the engine and the machine."""
    in_release_1: Callable[[], tuple[object, ...]] | None = None
    """Works out its identity there, if that was another."""


class UnitMaker:
    """Describes the regions of one graph, and keeps a model for each distinct kernel."""

    def __init__(
        self, model: ir.Model, bindable: set[ir.Value], context: str, digests: WeightDigests
    ) -> None:
        self._model, self._bindable = model, bindable
        self._context, self._digests = context, digests
        self._pieces: dict[KernelDescriptor, _Piece] = {}
        self._serialised = b""

    def whole(
        self,
        ranges: Sequence[Shape],
        names: list[object],
        fixed: Mapping[str, int],
        *,
        bind: bool,
        exact: object,
    ) -> Unit:
        """The graph as its author declared it, which is how the engine alone would get it."""
        graph = self._model.graph
        nodes = list(graph)
        inputs, outputs = list(graph.inputs), list(graph.outputs)
        region, weights = self._model, []
        if bind:
            used = _operands(ir.canonical_order(graph))
            weights = [value for value in used if value in self._bindable]
            region = self._region(nodes, inputs, weights, outputs)
        described, claims = structure_and_claims(region, self._digests, fixed)
        ports = [value.name for value in (*inputs, *outputs)]
        identity = described, len(weights), ports, exact
        descriptor = KernelDescriptor(digest(self._context, *identity), tuple(ranges), claims)

        def in_release_1() -> tuple[object, ...]:
            twin = copy_graph(region)
            return self._structure(twin, twin.graph.inputs[: len(inputs)]), len(weights), names

        self._pieces[descriptor] = _Piece(region, len(weights), True, identity, in_release_1)
        return Unit(nodes, inputs, weights, outputs, descriptor)

    def parts(self, regions: Sequence[list[ir.Node]]) -> list[Unit]:
        """The regions whose results are needed."""
        place = {node: index for index, nodes in enumerate(regions) for node in nodes}
        leaving = set(self._model.graph.outputs)
        for node, index in place.items():
            leaving.update(v for v in operands(node) if v and place.get(v.producer()) != index)  # type: ignore[arg-type]
        results = [[v for node in nodes for v in node.outputs if v in leaving] for nodes in regions]
        serials = itertools.count()
        pairs = zip(regions, results, strict=True)
        return [self._part(nodes, made, serials) for nodes, made in pairs if made]

    def _part(self, nodes: list[ir.Node], outputs: list[ir.Value], serials: Iterator[int]) -> Unit:
        inside = set(nodes)
        used = [value for value in _operands(nodes) if value.producer() not in inside]
        inputs = [value for value in used if not types.is_constant(value)]
        weights = [value for value in used if value in self._bindable]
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
        identity = self._structure(region, ports), len(weights), serial
        descriptor = KernelDescriptor(digest(self._context, *identity), tuple(ranges))
        self._pieces.setdefault(descriptor, _Piece(region, len(weights), False, identity))
        return Unit(nodes, inputs, weights, outputs, descriptor)

    def spellings(
        self, descriptor: KernelDescriptor, contexts: Sequence[str], *, release_1: bool
    ) -> Iterator[KernelDescriptor]:
        """The descriptors that the same kernel may be stored under, the given one first."""
        piece = self._pieces[descriptor]
        for context in contexts:
            yield descriptor._replace(family=digest(context, *piece.identity))
        if release_1 and piece.in_release_1:
            identity = piece.in_release_1()
            for context in contexts:
                yield KernelDescriptor(digest(context, *identity), descriptor.shapes)

    def may_be_prebuilt(self, descriptor: KernelDescriptor) -> bool | None:
        return prebuilt.may_be_prebuilt(self._pieces[descriptor].model)

    def for_engine(
        self,
        descriptor: KernelDescriptor,
        new_folder: Callable[[], Path],
        files: WeightFiles | None,
        *,
        prefer_file: bool,
    ) -> Region:
        model, bound, alone, *_ = self._pieces[descriptor]
        ir.dump_stage(model, "region")
        ranges = descriptor.shapes[: len(model.graph.inputs) - bound]
        proto, folder = hand_over(
            model, lambda: self.weightless(model), files, new_folder, prefer_file=prefer_file
        )
        return Region(proto, bound, ranges, folder, alone)

    def weightless(self, model: ir.Model) -> bytes:
        """The whole graph is serialised once, for the engine and for the entry."""
        if model is not self._model:
            return without_weights(model).SerializeToString()
        self._serialised = self._serialised or without_weights(model).SerializeToString()
        return self._serialised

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

    def _structure(self, region: ir.Model, ports: Sequence[ir.Value]) -> str:
        with types.without_shapes(ports):
            return structure(region, self._digests)[0]


def copy_graph(model: ir.Model) -> ir.Model:
    """A copy that shares its tensors, without the initializers and functions that nothing uses."""
    graph = model.graph
    twin = ir.copy_region(model, graph, graph.inputs, graph.outputs)
    for value, port in zip(graph.inputs, twin.graph.inputs, strict=True):
        if value.is_initializer():
            port.const_value = value.const_value
            twin.graph.register_initializer(port)
    return twin


def has_bound_default(value: ir.Value) -> bool:
    """Whether an input's initializer can come from the weights segment and not from a kernel."""
    return value.is_initializer() and types.is_plain(value) and bool(value.uses())


def _is_seeded(model: ir.Model) -> bool:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return any("seed" in node.attributes for graph in graphs for node in ir.find_nodes(graph))


def _operands(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    used = (value for node in nodes for value in (*node.inputs, *ir.captures(node)))
    return list(dict.fromkeys(value for value in used if value is not None))
