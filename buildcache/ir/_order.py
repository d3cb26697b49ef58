"""Dependencies between the nodes of a graph, and its topological order."""

from collections.abc import Callable, Iterable, Sequence

from onnx_ir import Graph, Node, Value

from buildcache.errors import GraphError
from buildcache.ir._control import control_predecessors, control_successors
from buildcache.ir._walk import GE_DOMAIN, all_graphs, mention, subgraphs

# GE closes a TensorFlow-style loop with an edge from one of these, which orders nothing.
_BACK_EDGE_OPS = frozenset({"NextIteration", "RefNextIteration"})


def sort(graph: Graph) -> None:
    """Sort a graph and its subgraphs. Nodes move only to get ahead of one that needs them."""
    orders = [(each, sorted_nodes(each)) for each in all_graphs(graph)]
    for each, order in orders:
        if order != list(each):
            each.extend(order)


def sorted_nodes(graph: Graph) -> list[Node]:
    nodes = list(graph)
    # Most graphs are sorted already, which is quicker to see than to bring about.
    later = set(nodes)
    for node in nodes:
        for value in operands(node):
            if value is not None and value.producer() in later:
                return post_order(nodes, predecessors)
        if not later.isdisjoint(control_predecessors(node)):
            return post_order(nodes, predecessors)
        later.remove(node)
    return nodes


def predecessors(node: Node) -> list[Node]:
    """The nodes of its graph that a node waits for: by inputs, captures and control edges."""
    return producers(operands(node), node.graph) + control_predecessors(node)


def operands(node: Node) -> Sequence[Value | None]:
    """A node's inputs, then the outer values that its subgraphs use, with repeats."""
    held = subgraphs(node)
    return [*node.inputs, *outer_values(held)] if held else node.inputs


def outer_values(graphs: Iterable[Graph]) -> list[Value]:
    """What these graphs use at any depth and do not define, with repeats."""
    inner = dict.fromkeys(each for graph in graphs for each in all_graphs(graph))
    used = (value for graph in inner for user in graph for value in user.inputs)
    return [value for value in used if value is not None and value.graph not in inner]


def producers(values: Iterable[Value | None], graph: Graph | None) -> list[Node]:
    return [
        node
        for value in values
        if value is not None
        and (node := value.producer()) is not None
        and node.graph is graph
        and not (node.op_type in _BACK_EDGE_OPS and node.domain == GE_DOMAIN)
    ]


def successors(node: Node) -> list[Node]:
    """The nodes of its graph that wait for a node."""
    users = dict.fromkeys(user for value in node.outputs for user in value.consumers())
    direct = [user for user in users if user.graph is node.graph]
    if len(direct) < len(users) and node.graph is not None:
        # A subgraph does not know which node holds it.
        direct += (n for n in node.graph if subgraphs(n) and node in predecessors(n))
    return list(dict.fromkeys((*direct, *control_successors(node))))


def post_order(roots: Iterable[Node], before: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Depth first from each root in turn, on a stack of our own, as chains can be very long."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    for root in roots:
        if root in finished:
            continue
        finished[root] = False
        path = [(root, iter(before(root)))]
        while path:
            node, waiting = path[-1]
            for other in waiting:
                state = finished.get(other)
                if state is None:
                    finished[other] = False
                    path.append((other, iter(before(other))))
                    break
                if not state:
                    raise GraphError(f"the graph has a cycle through {mention(other)}")
            else:
                finished[node] = True
                order.append(node)
                path.pop()
    return order
