"""Adds, removes and replaces single edges."""

from onnx_ir import Node

from buildcache.errors import GraphError
from buildcache.ir._control import control_successors, link, unlink
from buildcache.ir._order import ancestors
from buildcache.ir._walk import graph_of, mention


def add_control_edge(before: Node, after: Node) -> None:
    """Make one node wait for another of its graph. Adding an edge again changes nothing."""
    graph_of(before, after)
    if after in ancestors([before]):
        raise GraphError(f"an edge from {mention(before)} to {mention(after)} would close a cycle")
    link(before, after)


def remove_control_edge(before: Node, after: Node) -> None:
    if after not in control_successors(before):
        raise GraphError(f"there is no control edge from {mention(before)} to {mention(after)}")
    unlink(before, after)
