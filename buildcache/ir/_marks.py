"""What an edit notes for `settle`. These are metadata, so that a copy keeps them."""

from collections.abc import Iterable

from onnx_ir import Model, Node

from buildcache.ir._order import sorted_nodes
from buildcache.ir._walk import GE_DOMAIN, all_graphs, with_inner

# On a node that is new or has other inputs.
EDITED = "buildcache.edited"
# On a node that gave up its edges, and waits to be removed or connected again.
DETACHED = "buildcache.detached"
# On a value whose declaration is another's or a guess.
GUESSED = "buildcache.guessed"


def mark(nodes: Iterable[Node], how: str) -> None:
    for node in nodes:
        # ONNX has no rules for GE's operators.
        if node.domain != GE_DOMAIN:
            node.metadata_props[how] = "1"
            if how == EDITED and all(node.inputs):
                node.metadata_props.pop(DETACHED, None)


def detached_nodes(model: Model) -> set[Node]:
    """The detached nodes that no other needs, with those in their subgraphs."""
    found: set[Node] = set()
    for graph in all_graphs(model):
        if any(DETACHED in node.metadata_props for node in graph):
            for node in reversed(sorted_nodes(graph)):
                if DETACHED in node.metadata_props and all(
                    not value.is_graph_output() and found.issuperset(value.consumers())
                    for value in node.outputs
                ):
                    found.update(with_inner([node]))
    return found
