"""The graph library: load, inspect, edit, compare, draw and save models.

See docs/graph-library.md. An edit that is refused raises `GraphError` and changes nothing.
"""

from onnx_ir import Attr, DataType, Function, Graph, Model, Node, Shape, Tensor, Value

from buildcache.ir._annotations import Descriptor, annotate, describe
from buildcache.ir._canonical import canonical_order, captures
from buildcache.ir._control import control_predecessors, control_successors
from buildcache.ir._copy import copy, copy_region
from buildcache.ir._dumps import dump_stage
from buildcache.ir._edges import add_control_edge, remove_control_edge
from buildcache.ir._files import load, save
from buildcache.ir._fingerprint import fingerprint
from buildcache.ir._order import sort
from buildcache.ir._serialize import to_proto
from buildcache.ir._walk import find_nodes, parent_node, subgraphs

__all__ = [
    "Attr",
    "DataType",
    "Descriptor",
    "Function",
    "Graph",
    "Model",
    "Node",
    "Shape",
    "Tensor",
    "Value",
    "add_control_edge",
    "annotate",
    "canonical_order",
    "captures",
    "control_predecessors",
    "control_successors",
    "copy",
    "copy_region",
    "describe",
    "dump_stage",
    "find_nodes",
    "fingerprint",
    "load",
    "parent_node",
    "remove_control_edge",
    "save",
    "sort",
    "subgraphs",
    "to_proto",
]
