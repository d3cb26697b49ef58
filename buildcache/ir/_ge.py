"""Reads the graph of a GE `.om` file or `ge_proto` text dump.

Every operator becomes a node of the domain "ge", Data and NetOutput too. A graph's inputs feed its
Data nodes, its outputs are what NetOutput takes, and a node's subgraphs are its attribute
`subgraphs`. Input i of a subgraph stands for input i of its parent, and so for outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_ir import Attr, AttributeType, Graph, Model, Node, Value

from buildcache.errors import GraphError, ModelError
from buildcache.formats import ge_pb2
from buildcache.formats.om import read_om
from buildcache.ir._aliases import STREAM
from buildcache.ir._control import link
from buildcache.ir._copy import blank_copy
from buildcache.ir._ge_attributes import AttributeReader
from buildcache.ir._order import sort
from buildcache.ir._parse import parse_text
from buildcache.ir._walk import GE_DOMAIN, GE_INPUT_OPS, check_nesting, is_ge

_IR_VERSION = 10
_CONTROL_PORT = -1
_PARENT_PORT = "_parent_node_index"
# A dump may leave descriptors out, so ports can exceed them, but not without bound.
_MAX_UNDESCRIBED_PORTS = 256


def from_om(data: memoryview, label: str) -> Model:
    models = read_om(data, label)[1]
    return _convert([m.definition for m in models if m.definition and m.definition.graph], label)


def from_dump(data: memoryview, label: str) -> Model:
    definition = parse_text(data, ge_pb2.ModelDef(), label, allow_unknown_field=True)
    if not definition.graph or not definition.graph[0].op:
        raise ModelError(f"{label} is not a ge_proto dump: it has no graph of operators")
    return _convert([definition], label)


class _Stored(NamedTuple):
    graph: ge_pb2.GraphDef
    reader: AttributeReader


def _convert(definitions: Sequence[ge_pb2.ModelDef], label: str) -> Model:
    root_reader = AttributeReader(definitions[0])
    stored: dict[str, _Stored] = {}
    for definition in definitions:
        # A submodel with tables of its own was compressed by those first.
        own_reader = AttributeReader(definition)
        for graph in definition.graph:
            reader = own_reader if own_reader.has_tables else root_reader
            stored.setdefault(graph.name, _Stored(graph, reader))
    try:
        converter = _Converter(stored)
        root = converter.subgraph(definitions[0].graph[0].name, None, 0)
        sort(root)
    except GraphError as error:
        raise ModelError(f"cannot load {label}: {error}") from None
    root.opset_imports[GE_DOMAIN] = 1
    return Model(root, ir_version=_IR_VERSION, producer_name="GE")


class _Converter:
    def __init__(self, stored: dict[str, _Stored]) -> None:
        self._stored = stored
        self._taken: set[str] = set()

    def subgraph(self, name: str, parent: ge_pb2.OpDef | None, depth: int) -> Graph:
        if name not in self._stored or (parent is not None and not name):
            # A dump of one stage's graph names subgraphs that went to other files.
            return Graph([], [], nodes=[], name=name)
        if name in self._taken:
            raise GraphError(f"graph {name!r} has two parents, or is its own")
        self._taken.add(name)
        return self._graph(*self._stored[name], parent, depth)

    def _graph(
        self,
        proto: ge_pb2.GraphDef,
        reader: AttributeReader,
        parent: ge_pb2.OpDef | None,
        depth: int,
    ) -> Graph:
        check_nesting(depth)
        nodes: dict[str, Node] = {}
        for op in proto.op:
            if op.name in nodes:
                raise GraphError(f"the name {op.name!r} is given to two operators")
            nodes[op.name] = self._node(op, reader, depth)
        outputs: list[tuple[int, Value]] = []
        for op in proto.op:
            node = nodes[op.name]
            _connect(node, op, nodes, reader)
            if is_ge(node, "NetOutput"):
                outputs += _results(node, op, reader)
        if not outputs:
            listed = (_port(reference, nodes) for reference in proto.output)
            outputs = [(0, _output(node, port)) for node, port in listed if port >= 0]
        outputs.sort(key=lambda pair: pair[0])
        graph = Graph(
            _inputs(list(nodes.values()), parent),
            [value for _, value in outputs],
            nodes=nodes.values(),
            name=proto.name,
        )
        for name, attribute in reader.expanded(proto.attr).items():
            if (field := attribute.WhichOneof("value")) in ("b", "i"):
                graph.metadata_props[name] = str(int(getattr(attribute, field)))
            elif field == "s":
                graph.metadata_props[name] = attribute.s.decode("utf-8", "replace")
        return graph

    def _node(self, op: ge_pb2.OpDef, reader: AttributeReader, depth: int) -> Node:
        def inline_graph(proto: ge_pb2.GraphDef) -> Graph:
            return self._graph(proto, reader, None, depth + 1)

        attributes = list(reader.attributes(op.attr, inline_graph))
        if op.subgraph_name:
            held = [self.subgraph(name, op, depth + 1) for name in op.subgraph_name]
            attributes.append(Attr("subgraphs", AttributeType.GRAPHS, held))
        outputs = [
            reader.describe(Value(name=f"{op.name}:{port}"), descriptor)
            for port, descriptor in enumerate(op.output_desc)
        ]
        metadata = {"ge.id": str(op.id), STREAM: str(op.stream_id)}
        return Node(
            GE_DOMAIN,
            op.type,
            [],
            attributes,
            outputs=outputs,
            name=op.name,
            metadata_props=metadata,
        )


def _connect(node: Node, op: ge_pb2.OpDef, nodes: dict[str, Node], reader: AttributeReader) -> None:
    inputs: list[Value | None] = []
    for reference in op.input:
        if not reference:
            inputs.append(None)
            continue
        producer, port = _port(reference, nodes)
        if port == _CONTROL_PORT:
            link(producer, node)
            continue
        value = _output(producer, port)
        if value.type is None and value.shape is None and len(inputs) < len(op.input_desc):
            reader.describe(value, op.input_desc[len(inputs)])
        inputs.append(value)
    node.resize_inputs(len(inputs))
    for index, given in enumerate(inputs):
        node.replace_input_with(index, given)


def _port(reference: str, nodes: dict[str, Node]) -> tuple[Node, int]:
    name, _, port = reference.rpartition(":")
    if name not in nodes:
        raise GraphError(f"no operator produces {reference!r}")
    if port != str(_CONTROL_PORT) and not (port.isascii() and port.isdigit() and len(port) < 10):
        raise GraphError(f"{reference!r} does not end in a port number")
    return nodes[name], int(port)


def _output(node: Node, port: int) -> Value:
    described = len(node.outputs)
    if port >= described:
        if port >= _MAX_UNDESCRIBED_PORTS:
            raise GraphError(f"operator {node.name!r} has no output {port}")
        node.resize_outputs(port + 1)
        for index in range(described, port + 1):
            node.outputs[index].name = f"{node.name}:{index}"
    return node.outputs[port]


def _results(node: Node, op: ge_pb2.OpDef, reader: AttributeReader) -> list[tuple[int, Value]]:
    """What NetOutput takes, each with the output port of the parent that it stands for."""
    results = []
    for port, value in enumerate(node.inputs):
        noted = reader.expanded(op.input_desc[port].attr) if port < len(op.input_desc) else {}
        if value is not None:
            results.append((noted[_PARENT_PORT].i if _PARENT_PORT in noted else port, value))
    return results


def _inputs(nodes: list[Node], parent: ge_pb2.OpDef | None) -> list[Value]:
    """Make a graph input for each Data node, and feed it to that node."""

    def port_of(node: Node) -> int:
        names = ("index",) if parent is None else (_PARENT_PORT, "index")
        found = (node.attributes[name] for name in names if name in node.attributes)
        return next((a.as_int() for a in found if a.type is AttributeType.INT), 0)

    entries = [node for node in nodes if is_ge(node, *GE_INPUT_OPS) and not any(node.inputs)]
    inputs: list[Value] = []
    for node in sorted(entries, key=port_of):
        port = port_of(node)
        is_mapped = parent is not None and 0 <= port < len(parent.input)
        while is_mapped and len(inputs) < port:
            inputs.append(Value(name=f"unused_{len(inputs)}"))
        if not (is_mapped and port < len(inputs)):
            inputs.append(blank_copy(node.outputs[0]) if node.outputs else Value())
            inputs[-1].name = node.name
        node.resize_inputs(1)
        node.replace_input_with(0, inputs[port if is_mapped else -1])
    return inputs
