"""Adds, removes and replaces edges."""

from onnx_ir import Node, Value

from buildcache.errors import GraphError
from buildcache.ir._control import control_successors, unlink
from buildcache.ir._transaction import editing
from buildcache.ir._walk import all_graphs, graph_of, mention


def connect(value: Value, node: Node, port: int) -> None:
    """Feed a value to an input of a node, in place of whatever fed it. The port may be new."""
    if port < 0:
        raise GraphError(f"{mention(node)} has no input {port}")
    with editing(graph_of(node)) as edit:
        edit.set_input(node, port, value)
        edit.check_inputs(node)


def disconnect(node: Node, port: int) -> None:
    """Leave an input empty, as an omitted optional input is."""
    connected_input(node, port)
    node.replace_input_with(port, None)


def replace_uses(old: Value, new: Value) -> None:
    """Make all that used `old` use `new`, but for the node that computes `new`.

    Subgraphs that captured it follow, and so do the graph's outputs, which keep their names.
    """
    graph, home = old.graph, new.graph
    if graph is None or home is None or not any(inner is graph for inner in all_graphs(home)):
        raise GraphError(f"{new.name!r} cannot be seen from the graph of {old.name!r}")
    if new is old:
        return
    with editing(graph) as edit:
        producer = new.producer()
        edit.redirect(old, new, but=[] if producer is None else [producer])
        if home is not graph:
            for user in new.consumers():
                edit.check_inputs(user)


def add_control_edge(before: Node, after: Node) -> None:
    """Make one node wait for another of its graph. Adding an edge again changes nothing."""
    with editing(graph_of(before, after)) as edit:
        edit.link(before, after)


def remove_control_edge(before: Node, after: Node) -> None:
    if after not in control_successors(before):
        raise GraphError(f"there is no control edge from {mention(before)} to {mention(after)}")
    unlink(before, after)


def connected_input(node: Node, port: int) -> Value:
    value = node.inputs[port] if 0 <= port < len(node.inputs) else None
    if value is None:
        raise GraphError(f"{mention(node)} has no connected input {port}")
    return value
