"""Carries the names of one source over to a graph that was compiled from another.

Sources with one fingerprint may name everything differently, but have the same canonical order.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from onnx_ir import Graph, Node, Value

from buildcache.errors import GraphError
from buildcache.ir._origins import identity, origins, set_origins


def source_names(order: Sequence[Node], weights: Sequence[Value]) -> bytes:
    """Of a main graph's nodes and used initializers, both in canonical order."""
    nodes = [(node.op_type, node.name or "", *[v.name for v in node.outputs]) for node in order]
    return zlib.compress(json.dumps([nodes, [value.name for value in weights]]).encode(), 1)


def take_names(graph: Graph, compiled_from: bytes, wanted: bytes) -> None:
    """Rename a stored graph, for display. Nodes that the compiler added get no origins."""
    (old_nodes, old_weights), (new_nodes, new_weights) = map(_decode, (compiled_from, wanted))
    values = dict(zip(old_weights, new_weights, strict=True))
    twins = {}
    for old, new in zip(old_nodes, new_nodes, strict=True):
        values.update(zip(old[2:], new[2:], strict=True))
        twins[_identity(old)] = new
    for node in graph:
        own, listed = twins.get(identity(node)), origins(node)
        node.name = node.name if own is None else own[1]
        for value in node.outputs:
            value.name = values.get(value.name, value.name)
        # A source may list origins of its own, which name none of its nodes.
        rows = [twins[origin] for origin in listed if origin in twins] or filter(None, [own])
        set_origins(node, map(_identity, rows))
    # All leave first, as two may swap names. An input has the same name in both sources.
    constants = [value for value in graph.initializers.values() if not value.is_graph_input()]
    for value in constants:
        del graph.initializers[str(value.name)]
    for value in constants:
        value.name = values.get(value.name, value.name)
        while value.name in graph.initializers:
            value.name = f"{value.name}_"
        graph.initializers.add(value)


def _identity(row: Sequence[str]) -> tuple[str, str]:
    return next(filter(None, row[1:]), ""), row[0]


def _decode(names: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(names))
    except (zlib.error, ValueError):
        raise GraphError("the stored names of a source's nodes are damaged") from None
