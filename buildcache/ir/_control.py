"""Holds control edges, which impose an order on two nodes of one graph and carry no data."""

from dataclasses import dataclass, field

from onnx_ir import Node

_KEY = "buildcache.control"

# In a file, the edges are node metadata, which every ONNX reader ignores.
SAVED_ID = "buildcache.control.id"
SAVED_AFTER = "buildcache.control.after"


@dataclass(eq=False, repr=False)
class _Edges:
    # onnx-ir's `clone` hands this object to the clone, whose edges these are not.
    owner: Node
    incoming: dict[Node, None] = field(default_factory=dict)
    outgoing: dict[Node, None] = field(default_factory=dict)


def control_predecessors(node: Node) -> list[Node]:
    """The nodes that must run before this one, apart from those it takes data from."""
    edges = node.meta.data.get(_KEY)
    if edges is None or edges.owner is not node:
        return []
    return [other for other in edges.incoming if other.graph is node.graph]


def control_successors(node: Node) -> list[Node]:
    """The nodes that must run after this one, apart from those it gives data to."""
    edges = node.meta.data.get(_KEY)
    if edges is None or edges.owner is not node:
        return []
    return [other for other in edges.outgoing if other.graph is node.graph]


def link(before: Node, after: Node) -> None:
    """Add an edge that the caller knows to close no cycle."""
    _edges(before).outgoing[after] = None
    _edges(after).incoming[before] = None


def unlink(before: Node, after: Node) -> None:
    del _edges(before).outgoing[after]
    del _edges(after).incoming[before]


def unlink_all(node: Node) -> None:
    for before in control_predecessors(node):
        unlink(before, node)
    for after in control_successors(node):
        unlink(node, after)


def _edges(node: Node) -> _Edges:
    edges: _Edges | None = node.meta.data.get(_KEY)
    if edges is None or edges.owner is not node:
        edges = node.meta[_KEY] = _Edges(node)
    return edges
