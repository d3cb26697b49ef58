"""Parts what a whole graph computes from the shapes that it declares.

A kernel can then serve a graph that declares more, such as 8 where its own had `batch`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from buildcache import ir
from buildcache.compiler.types import without_shapes
from buildcache.compiler.weights import WeightDigests
from buildcache.ir.toolkit import structure
from buildcache.kernels.descriptor import Claims, Sizes


def structure_and_claims(
    model: ir.Model, digests: WeightDigests, fixed: Mapping[str, int]
) -> tuple[str, Claims]:
    """`fixed` has the sizes that a gear gave to named dimensions."""
    graph = model.graph
    ports = [*graph.inputs, *graph.outputs]
    inner = [value for node in ir.find_nodes(graph) for value in _defined_by(node)]
    with without_shapes((*ports, *inner)) as declared:
        order = ir.canonical_order(graph)
        described = structure(model, digests, order)[0]
        numbered = ports if declared.keys() <= set(ports) else [*ports, *_in_order(order)]
    shapes = {
        number: _sizes(declared[value], {} if number < len(graph.inputs) else fixed)
        for number, value in enumerate(numbered)
        if value in declared
    }
    return described, _grouped(shapes)


def _defined_by(node: ir.Node) -> list[ir.Value]:
    return [*node.outputs, *(value for body in ir.subgraphs(node) for value in body.inputs)]


def _in_order(nodes: list[ir.Node]) -> Iterator[ir.Value]:
    for node in nodes:
        yield from (value for value in _defined_by(node) if not value.is_graph_output())
        for body in ir.subgraphs(node):
            yield from (*body.outputs, *_in_order(ir.canonical_order(body)))


def _sizes(shape: ir.Shape, fixed: Mapping[str, int]) -> Sizes:
    sizes = (
        one if isinstance(one, int) else fixed.get(one.value or "", one.value) for one in shape
    )
    return tuple(None if one == "" or (isinstance(one, int) and one < 0) else one for one in sizes)


def _grouped(shapes: Mapping[int, Sizes]) -> Claims:
    """Names are replaced by numbers, and one that is used only once claims nothing."""
    uses = Counter(size for sizes in shapes.values() for size in sizes if isinstance(size, str))
    names = {name: str(at) if uses[name] > 1 else None for at, name in enumerate(uses)}
    groups: dict[Sizes, list[int]] = {}
    for number, sizes in shapes.items():
        plain = tuple(names[size] if isinstance(size, str) else size for size in sizes)
        groups.setdefault(plain, []).append(number)
    return tuple((sizes, tuple(numbers)) for sizes, numbers in groups.items())
