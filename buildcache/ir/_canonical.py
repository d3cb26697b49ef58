"""An order of nodes that depends on the graph's structure alone."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from buildcache.digests import digest
from buildcache.ir._control import control_predecessors, control_successors
from buildcache.ir._order import post_order, producers
from buildcache.ir._signatures import Signatures, content_digest
from buildcache.ir._walk import check_nesting, is_omitted, subgraphs

_Operands: TypeAlias = Mapping[Node, Sequence[Value | None]]


def canonical_order(graph: Graph) -> list[Node]:
    """A topological order that depends on neither names nor the stored order.

    It is the depth-first post-order from the outputs, through inputs in port order, captures and
    control edges. Nodes that reach no output follow, ordered by their structure.
    """
    return _ordered(graph, 0)[0]


def captures(node: Node) -> list[Value]:
    """The outer values that a node's subgraphs use at any depth, in canonical order of use."""
    return _captures(node, 0)


def _captures(node: Node, depth: int) -> list[Value]:
    found: dict[Value, None] = {}
    for graph in subgraphs(node):
        order, operands = _ordered(graph, depth + 1)
        for user in order:
            for value in operands[user]:
                if value is not None and value.graph is not graph:
                    found[value] = None
    return list(found)


def _ordered(graph: Graph, depth: int) -> tuple[list[Node], _Operands]:
    check_nesting(depth)
    operands = {node: (*node.inputs, *_captures(node, depth)) for node in graph}
    roots = producers(graph.outputs, graph)
    live = post_order(roots, lambda node: producers(operands[node], graph))
    if len(live) == len(operands) and not any(map(control_predecessors, live)):
        return live, operands

    # Ports order data edges. Control edges and unused nodes have no order but what we give them.
    rank = _ranks(graph, live, operands)

    def before(node: Node) -> list[Node]:
        ordering = sorted(control_predecessors(node), key=rank.__getitem__)
        return producers(operands[node], graph) + ordering

    return post_order([*roots, *sorted(operands, key=rank.__getitem__)], before), operands


def _ranks(graph: Graph, live: list[Node], operands: _Operands) -> dict[Node, tuple[int, str, str]]:
    """Sort keys: a position for nodes whose data reaches an output, else a digest of surroundings.

    Nodes that still tie keep their stored order, which at worst gives one graph two fingerprints.
    """
    positions = {node: position for position, node in enumerate(live)}
    ranks = {node: (position, "", "") for node, position in positions.items()}
    if len(live) == len(operands):
        return ranks
    known: dict[Value | None, int] = {None: 0}
    for value in (*graph.inputs, *(v for node in live for v in (*operands[node], *node.outputs))):
        known.setdefault(value, len(known))
    for output in graph.outputs:
        known.setdefault(output, len(known))

    def before(node: Node) -> list[Node]:
        waits_for = producers(operands[node], graph) + control_predecessors(node)
        return [other for other in waits_for if other not in positions]

    rest = post_order((node for node in operands if node not in positions), before)
    plain = _colours(rest, positions, known, operands, lambda _: None)
    # Weights only break ties, so that the order is the same for a model with other weights.
    tied = len(set(plain.values())) < len(rest)
    weighted = _colours(rest, positions, known, operands, content_digest) if tied else plain
    return ranks | {node: (len(live), plain[node], weighted[node]) for node in rest}


def _colours(
    nodes: list[Node],
    positions: Mapping[Node, int],
    known: Mapping[Value | None, int],
    operands: _Operands,
    weight: Callable[[Value], str | None],
) -> dict[Node, str]:
    """Digest each node with what leads to it, then with what follows it, then once more down."""
    colours = {node: digest(_label(node)) for node in nodes}
    users: dict[Node | Value, list[tuple[Node, int]]] = {}
    sources: dict[Value, str] = {}
    for node in nodes:
        for port, value in enumerate(operands[node]):
            if value is not None and value not in known:
                users.setdefault(value, []).append((node, port))
                if value.producer() not in colours and value not in sources:
                    sources[value] = digest(Signatures().value(value), weight(value))

    def seen_from(others: list[Node]) -> list[str]:
        return sorted(colours.get(other) or str(positions[other]) for other in others)

    def uses(value: Value) -> list[tuple[str, int]]:
        return sorted((colours[user], port) for user, port in users.get(value, ()))

    def operand(value: Value | None) -> Hashable:
        if value is None or value in known:
            return known[value]
        producer = value.producer()
        return (colours[producer], value.index()) if producer in colours else sources[value]

    def spread_down() -> None:
        for node in nodes:
            given = [operand(value) for value in operands[node]]
            colours[node] = digest(colours[node], given, seen_from(control_predecessors(node)))

    spread_down()
    if len(set(colours.values())) < len(nodes):
        for node in reversed(nodes):
            taken = [uses(value) for value in node.outputs]
            colours[node] = digest(colours[node], taken, seen_from(control_successors(node)))
        sources.update({value: digest(sources[value], uses(value)) for value in sources})
        spread_down()
    return colours


def _label(node: Node) -> Hashable:
    def outline(graph: Graph) -> Hashable:
        return tuple(sorted(digest(_label(inner)) for inner in graph))

    signatures = Signatures()
    outputs = tuple(None if is_omitted(v) else signatures.value(v) for v in node.outputs)
    return node.op_identifier(), outputs, signatures.attributes(node.attributes.data, outline)
