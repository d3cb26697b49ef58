"""Tells whether fusing some nodes into one would close a cycle."""

from collections.abc import Iterable, Mapping

from onnx_ir import Graph, Node

from buildcache.errors import GraphError
from buildcache.ir._order import predecessors, sorted_nodes
from buildcache.ir._walk import mention


class CycleDetector:
    """Follows data, captures and control edges, as the graph was when this was made.

    It keeps a topological order of the fused groups and searches only between a group's ends, so
    its memory is linear in the graph, as a table of reachability would not be.
    """

    def __init__(self, graph: Graph) -> None:
        order = sorted_nodes(graph)
        self._positions = {node: position for position, node in enumerate(order)}
        self._fused_into = {node: node for node in order}
        self._before = {node: set(predecessors(node)) for node in order}
        self._after: dict[Node, set[Node]] = {node: set() for node in order}
        for node in order:
            for other in self._before[node]:
                self._after[other].add(node)

    def creates_cycle(self, nodes: Iterable[Node]) -> bool:
        """Whether a path leaves these nodes and comes back, given the fusions so far."""
        group = self._groups(nodes)
        return any(self._after[node] & group for node in self._reach(group, self._after))

    def fuse(self, nodes: Iterable[Node]) -> None:
        """Count these nodes, and any already fused with them, as one. The graph is not changed."""
        group = self._groups(nodes)
        if self.creates_cycle(group):
            raise GraphError("fusing these nodes would close a cycle")
        if len(group) < 2:
            return
        position = self._positions.__getitem__
        earlier = sorted(self._reach(group, self._before), key=position)
        later = sorted(self._reach(group, self._after), key=position)
        slots = sorted(map(position, (*earlier, *group, *later)))
        leader = max(group, key=lambda node: len(self._before[node]) + len(self._after[node]))
        self._positions.update(zip((*earlier, leader), slots, strict=False))
        self._positions.update(zip(reversed(later), reversed(slots), strict=False))
        for node in group - {leader}:
            self._fused_into[node] = leader
            for edges, opposite in ((self._before, self._after), (self._after, self._before)):
                for other in edges.pop(node) - group:
                    opposite[other].remove(node)
                    opposite[other].add(leader)
                    edges[leader].add(other)
                edges[leader].discard(node)

    def _groups(self, nodes: Iterable[Node]) -> set[Node]:
        leaders, fused_into = set(), self._fused_into
        for node in nodes:
            if node not in fused_into:
                raise GraphError(f"{mention(node)} is not in the graph")
            while fused_into[node] is not node:
                fused_into[node] = fused_into[fused_into[node]]
                node = fused_into[node]
            leaders.add(node)
        return leaders

    def _reach(self, group: set[Node], edges: Mapping[Node, set[Node]]) -> set[Node]:
        """The other nodes that these edges lead to, between the group's first node and its last."""
        positions = [self._positions[node] for node in group]
        first, last = min(positions, default=0), max(positions, default=0)
        found: set[Node] = set()
        pending = list(group)
        while pending:
            for other in edges[pending.pop()]:
                if first < self._positions[other] < last and not (other in group or other in found):
                    found.add(other)
                    pending.append(other)
        return found
