"""Reads ONNX into the IR, exactly or not at all.

onnx-ir's own reader drops sparse initializers, refuses map types and strings that are not UTF-8,
invents values for undefined names and lets an output's declared shape replace an input's. So graphs
are walked here, and only types and plain attributes are left to it.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx_ir import (
    Attr,
    AttributeType,
    Function,
    Graph,
    Model,
    Node,
    OpaqueType,
    Shape,
    TensorType,
    TypeAndShape,
    TypeProtocol,
    Value,
    serde,
)

from buildcache.errors import GraphError, ModelError
from buildcache.ir._annotations import annotations, copy_type
from buildcache.ir._control import SAVED_AFTER, SAVED_ID, link
from buildcache.ir._onnx_tensors import WEIGHT_LEFT_OUT, TensorReader, external_locations, type_of
from buildcache.ir._order import sort
from buildcache.ir._walk import check_nesting, mention

__all__ = ["VERBATIM_TYPE", "external_locations", "from_proto", "parse", "restore_control_edges"]

# A type that onnx-ir has no class for (a map) is carried as an opaque type named by its bytes.
VERBATIM_TYPE = "buildcache.verbatim"

_A = AttributeType
_Scope: TypeAlias = ChainMap[str, Value]


def parse(data: bytes | memoryview, label: str) -> onnx.ModelProto:
    if not len(data):
        raise ModelError(f"{label} is empty")
    if bytes(data[:64]).startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer, not the model: run `git lfs pull`")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is truncated or damaged") from None
    _check_complete(proto, label)
    return proto


def from_proto(
    proto: onnx.ModelProto,
    external: Mapping[str, memoryview],
    *,
    label: str = "the model",
    weights_optional: bool = False,
) -> Model:
    """A sorted model that shares nothing with `proto`. External tensors are views of their files.

    With `weights_optional`, initializers that `without_weights` emptied load with no tensor.
    """
    _check_complete(proto, label)
    reader = _Reader(external, weights_optional)
    try:
        graph = reader.graph(proto.graph, ChainMap())
        graph.opset_imports.update(_opsets(proto.opset_import))
        functions = [reader.function(function) for function in proto.functions]
        _by_name([(function.identifier(), function) for function in functions], "function")
        for root in (graph, *(function.graph for function in functions)):
            sort(root)
        return Model(
            graph,
            ir_version=proto.ir_version,
            producer_name=_text(proto.producer_name) or None,
            producer_version=_text(proto.producer_version) or None,
            domain=_text(proto.domain) or None,
            model_version=proto.model_version or None,
            doc_string=_text(proto.doc_string) or None,
            functions=functions,
            metadata_props=_metadata(proto),
        )
    except GraphError as error:
        raise ModelError(f"cannot load {label}: {error}") from None


def _check_complete(proto: onnx.ModelProto, label: str) -> None:
    if not proto.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it has no graph")
    if not proto.opset_import:
        raise ModelError(f"{label} is truncated or not an ONNX model: it imports no opset")


class _Reader:
    def __init__(self, external: Mapping[str, memoryview], weights_optional: bool) -> None:
        self._tensors = TensorReader(external)
        self._weights_optional = weights_optional
        self._types: dict[bytes, TypeAndShape] = {}

    def graph(self, proto: onnx.GraphProto, outer: _Scope) -> Graph:
        check_nesting(len(outer.maps) - 1)
        inputs = [self._declare(Value(name=_text(info.name)), info) for info in proto.input]
        own: dict[str, Value] = _by_name([(value.name, value) for value in inputs], "input")
        constants = [self._initializer(tensor) for tensor in proto.initializer]
        constants += [_constant(self._tensors.sparse(each)) for each in proto.sparse_initializer]
        for name, constant in _by_name([(c.name, c) for c in constants], "initializer").items():
            own.setdefault(name, constant).const_value = constant.const_value
        scope = outer.new_child(own)
        nodes = self._nodes(proto.node, scope)
        for info in proto.output:
            if info.name not in own:
                if info.name not in outer:
                    raise GraphError(f"nothing defines the output {info.name!r}")
                # A value belongs to one graph, so a subgraph cannot return an outer one as it is.
                own[info.name] = Value(name=info.name)
                nodes.append(Node("", "Identity", [outer[info.name]], outputs=[own[info.name]]))
        given = {value.name for value in inputs}
        for info in (*proto.value_info, *proto.output):
            if info.name in own and info.name not in given:
                self._declare(own[info.name], info)
        return Graph(
            inputs,
            [own[info.name] for info in proto.output],
            nodes=nodes,
            initializers=[own[str(constant.name)] for constant in constants],
            name=_text(proto.name),
            doc_string=_text(proto.doc_string) or None,
            metadata_props=_metadata(proto),
        )

    def function(self, proto: onnx.FunctionProto) -> Function:
        own = _by_name([(name, Value(name=_text(name))) for name in proto.input], "input")
        inputs = list(own.values())
        nodes = self._nodes(proto.node, ChainMap(own, {}))
        for info in proto.value_info:
            if info.name in own:
                self._declare(own[info.name], info)
        for name in proto.output:
            if name not in own:
                raise GraphError(f"nothing defines the output {name!r} of function {proto.name!r}")
        body = Graph(
            inputs,
            [own[name] for name in proto.output],
            nodes=nodes,
            name=_text(proto.name),
            opset_imports=_opsets(proto.opset_import),
            doc_string=_text(proto.doc_string) or None,
            metadata_props=_metadata(proto),
        )
        attributes = [self._attribute(default, ChainMap()) for default in proto.attribute_proto]
        attributes += [Attr(_text(name), _A.UNDEFINED, None) for name in proto.attribute]
        identifier = _domain(proto.domain), _text(proto.name), _text(proto.overload)
        return Function(*identifier, graph=body, attributes=attributes)

    def _nodes(self, protos: Iterable[onnx.NodeProto], scope: _Scope) -> list[Node]:
        # Every output is defined first, as a node may come before those that feed it.
        own = scope.maps[0]
        results = []
        for proto in protos:
            results.append([Value(name=_text(name)) for name in proto.output])
            for value in results[-1]:
                if value.name and own.setdefault(value.name, value) is not value:
                    raise GraphError(f"the name {value.name!r} is given to two values")
        nodes = [self._node(*pair, scope) for pair in zip(protos, results, strict=True)]
        restore_control_edges(nodes)
        return nodes

    def _node(self, proto: onnx.NodeProto, outputs: list[Value], scope: _Scope) -> Node:
        try:
            inputs = [scope[name] if name else None for name in proto.input]
        except KeyError as error:
            raise GraphError(f"nothing defines {error}, an input of {proto.op_type}") from None
        is_constant = proto.op_type == "Constant" and not _domain(proto.domain)
        attributes = [
            Attr("value", _A.TENSOR, self._tensors.sparse(each.sparse_tensor))
            if is_constant and each.name == "sparse_value" and not each.ref_attr_name
            else self._attribute(each, scope)
            for each in proto.attribute
        ]
        node = Node(
            _text(proto.domain),
            _text(proto.op_type),
            inputs,
            attributes,
            overload=_text(proto.overload),
            outputs=outputs,
            name=_text(proto.name),
            doc_string=_text(proto.doc_string) or None,
            metadata_props=_metadata(proto),
        )
        if len(node.attributes) < len(attributes):
            raise GraphError(f"{mention(node)} has two attributes of one name")
        return node

    def _attribute(self, proto: onnx.AttributeProto, scope: _Scope) -> Attr:
        name, kind = _text(proto.name), _A(proto.type)
        if proto.ref_attr_name:
            return Attr(name, kind, None, _text(proto.ref_attr_name))
        value: object
        match kind:
            case _A.INT | _A.INTS | _A.FLOAT | _A.FLOATS:
                value = onnx.helper.get_attribute_value(proto)
            case _A.STRING:
                value = proto.s.decode("utf-8", "surrogateescape")
            case _A.STRINGS:
                value = [item.decode("utf-8", "surrogateescape") for item in proto.strings]
            case _A.TENSOR:
                value = self._tensors.dense(proto.t)
            case _A.TENSORS:
                value = [self._tensors.dense(item) for item in proto.tensors]
            case _A.GRAPH:
                value = self.graph(proto.g, scope)
            case _A.GRAPHS:
                value = [self.graph(item, scope) for item in proto.graphs]
            case _A.TYPE_PROTO:
                value = self._type(proto.tp)
            case _A.TYPE_PROTOS:
                value = [self._type(item) for item in proto.type_protos]
            case _:
                raise GraphError(f"attribute {name!r} has the unsupported type {kind.name}")
        return Attr(name, kind, value, doc_string=_text(proto.doc_string) or None)

    def _initializer(self, proto: onnx.TensorProto) -> Value:
        if WEIGHT_LEFT_OUT not in (_metadata(proto) or ()):
            return _constant(self._tensors.dense(proto))
        if not self._weights_optional:
            raise GraphError(f"it was saved without its weights, such as {proto.name!r}")
        dtype, dims = type_of(proto)
        return Value(name=_text(proto.name), type=TensorType(dtype), shape=Shape(dims))

    def _declare(self, value: Value, info: onnx.ValueInfoProto) -> Value:
        declared = self._type(info.type)
        if value.const_value is None:
            value.type = declared.type or value.type
            value.shape = value.shape if declared.shape is None else declared.shape
        value.doc_string = _text(info.doc_string) or None
        if info.metadata_props:
            value.metadata_props.update(_metadata(info) or {})
            annotations(value)
        return value

    def _type(self, proto: onnx.TypeProto) -> TypeAndShape:
        encoded = proto.SerializeToString()
        if (known := self._types.get(encoded)) is None:
            kind: TypeProtocol | None
            try:
                kind = serde.deserialize_type_proto_for_type(proto)
                shape = serde.deserialize_type_proto_for_shape(proto)
            except serde.SerdeError:
                kind, shape = OpaqueType(VERBATIM_TYPE, encoded.hex()), None
            known = self._types[encoded] = TypeAndShape(kind, shape)
        # The shape is frozen, but setting a value's dtype changes its type object.
        return TypeAndShape(copy_type(known.type), known.shape)


def _constant(tensor: Any) -> Value:
    kind = TensorType(tensor.dtype)
    return Value(name=_text(tensor.name), type=kind, shape=tensor.shape, const_value=tensor)


def restore_control_edges(nodes: list[Node]) -> None:
    marked = [node for node in nodes if SAVED_ID in node.metadata_props]
    sources = _by_name([(n.metadata_props.pop(SAVED_ID), n) for n in marked], "control edge source")
    for node in nodes:
        for source in node.metadata_props.pop(SAVED_AFTER, "").split():
            if source not in sources:
                raise GraphError(f"{mention(node)} has a control edge from a node that is gone")
            link(sources[source], node)


def _by_name(pairs: list[tuple[Any, Any]], what: str) -> dict[Any, Any]:
    named: dict[Any, Any] = {}
    for name, item in pairs:
        if not name:
            raise GraphError(f"an {what} has no name")
        if named.setdefault(name, item) is not item:
            raise GraphError(f"the name {name!r} is given to two {what}s")
    return named


def _opsets(protos: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of two imports of one domain the last counts, as in onnxruntime."""
    return {_domain(proto.domain): proto.version for proto in protos}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _metadata(proto: Any) -> dict[str, str] | None:
    entries = proto.metadata_props
    return {_text(entry.key): _text(entry.value) for entry in entries} if entries else None


def _text(field: str | bytes) -> str:
    if isinstance(field, bytes):
        raise GraphError(f"{field[:40]!r} is not UTF-8 text")
    return field
