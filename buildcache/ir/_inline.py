"""Splices the nodes of a graph into the place of one node."""

from collections.abc import Mapping
from typing import NamedTuple

from onnx_ir import Graph, Node, Value

from buildcache.errors import GraphError
from buildcache.ir._control import control_predecessors, control_successors
from buildcache.ir._copy import blank_copy
from buildcache.ir._edits import isolate, remove
from buildcache.ir._names import Names
from buildcache.ir._order import predecessors, sort, successors
from buildcache.ir._transaction import editing
from buildcache.ir._walk import (
    GE_DOMAIN,
    GE_INPUT_OPS,
    defined_values,
    graph_of,
    is_constant,
    is_ge,
    is_omitted,
    mention,
)


class Crossings(NamedTuple):
    """For each outer node with a control edge to a call, the inner nodes that it was meant for."""

    incoming: Mapping[Node, list[Node]]
    outgoing: Mapping[Node, list[Node]]


NO_CROSSINGS = Crossings({}, {})


def inline(call: Node, body: Graph, known: Crossings) -> list[Node]:
    """Put the nodes of `body`, which is ours to take apart, in the place of a node."""
    graph = graph_of(call)
    _check_ports(call, body)
    sort(body)
    results = _own_results(call, body)
    nodes = list(body)
    working = [node for node in nodes if not is_constant(node)] or nodes
    entries = [n for n in working if all(map(is_constant, predecessors(n)))]
    exits = [node for node in nodes if not successors(node)]

    given = [*call.inputs, *[None] * len(body.inputs)]
    for parameter, argument in zip(body.inputs, given, strict=False):
        if argument is not None or not parameter.is_initializer():
            for user, port in parameter.uses():
                user.replace_input_with(port, argument)
    _move_initializers(body, graph)
    # Control edges hold only while both ends are in one graph, as they are again after this.
    body.remove(nodes)
    graph.insert_before(call, nodes)
    consumers = successors(call)
    for output, result in zip(call.outputs, results, strict=False):
        if not is_omitted(output):
            _take_over(result, output)
    with editing(graph) as edit:
        edit.may_disorder = False
        for before in control_predecessors(call):
            for node in known.incoming.get(before, entries):
                edit.link(before, node)
        for after in control_successors(call):
            for node in known.outgoing.get(after, exits):
                edit.link(node, after)
        if not nodes:
            edit.order(control_predecessors(call), control_successors(call), call)
        edit.order((node for node in nodes if is_ge(node, "NetOutput")), consumers, call)
    remove(call)
    for node in nodes:
        is_entry = is_ge(node, *GE_INPUT_OPS) and any(node.inputs[:1])
        if is_entry or is_ge(node, "NetOutput"):
            isolate(node, [0][: len(node.outputs)] if is_entry else [])
            remove(node)
    return [node for node in nodes if node.graph is graph]


def _check_ports(call: Node, body: Graph) -> None:
    if any(call.inputs[len(body.inputs) :]) and not is_ge(call, "PartitionedCall"):
        raise GraphError(
            f"{mention(call)} has more than the {len(body.inputs)} inputs of the graph"
        )
    for output in call.outputs[len(body.outputs) :]:
        if output.uses() or output.is_graph_output():
            raise GraphError(f"the graph has no output for {output.name!r} of {mention(call)}")


def _own_results(call: Node, body: Graph) -> list[Value]:
    """Take a body's outputs, adding an Identity where one is an input, a constant or a repeat."""
    results: list[Value] = []
    for value in list(body.outputs):
        if value.producer() is None or value in results:
            domain = GE_DOMAIN if call.domain == GE_DOMAIN else ""
            body.append(Node(domain, "Identity", [value], outputs=[blank_copy(value)]))
            value = body[-1].outputs[0]
        results.append(value)
    body.outputs.clear()
    return results


def _move_initializers(body: Graph, graph: Graph) -> None:
    if not body.initializers:
        return
    names = Names()
    for value in defined_values(graph):
        names.claim(value.name or "")
    for value in [value for value in body.initializers.values() if value.uses()]:
        twin = blank_copy(value)
        twin.name = names.claim(value.name or "value")
        twin.const_value = value.const_value
        graph.initializers.add(twin)
        value.replace_all_uses_with(twin)


def _take_over(result: Value, output: Value) -> None:
    """What the call declared of its output is at least as exact as what a shared body can."""
    result.name = output.name
    result.type = output.type or result.type
    result.shape = result.shape if output.shape is None else output.shape
    result.metadata_props.update(output.metadata_props)
    output.replace_all_uses_with(result, replace_graph_outputs=True)
