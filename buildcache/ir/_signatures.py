"""Reduces types, tensors and attributes to plain values that hold every bit and no name."""

from collections.abc import Callable, Hashable

import numpy as np
from onnx_ir import (
    Attr,
    AttributeType,
    Graph,
    OpaqueType,
    OptionalType,
    SequenceType,
    Shape,
    TensorProtocol,
    TypeProtocol,
    Value,
)

from buildcache.digests import digest_bytes
from buildcache.errors import GraphError
from buildcache.ir._annotations import ANNOTATION, annotations, declared_type, dimensions
from buildcache.ir._tensors import string_bytes, tensor_bytes

_A = AttributeType


class Signatures:
    """Numbers symbolic dimensions as they appear, so their equalities count and names do not."""

    def __init__(self) -> None:
        self._symbols: dict[str, int] = {}

    def value(self, value: Value) -> Hashable:
        declared = self._declared(*declared_type(value))
        if ANNOTATION not in value.metadata_props:
            return declared
        noted = annotations(value)
        if "origin_shape" in noted:
            noted["origin_shape"] = tuple(map(self._dimension, noted["origin_shape"]))
        return declared, "annotated", tuple(sorted(noted.items()))

    def attributes(
        self, attributes: dict[str, Attr], graph: Callable[[Graph], Hashable]
    ) -> Hashable:
        if not attributes:
            return ()
        return tuple([self._attribute(attributes[name], graph) for name in sorted(attributes)])

    def _attribute(self, attribute: Attr, graph: Callable[[Graph], Hashable]) -> Hashable:
        kind, value = attribute.type, attribute.value
        content: Hashable
        if value is None:
            content = None
        elif kind is _A.INT:
            content = int(value)
        elif kind is _A.INTS:
            content = np.array(value, "<i8").tobytes()
        elif kind is _A.FLOAT or kind is _A.FLOATS:
            content = np.array(value, "<f4").tobytes()
        else:
            listed = kind in (_A.STRINGS, _A.TENSORS, _A.GRAPHS, _A.TYPE_PROTOS)
            items = value if listed else [value]
            if kind in (_A.STRING, _A.STRINGS):
                content = tuple(map(string_bytes, items))
            elif kind in (_A.TENSOR, _A.TENSORS):
                content = tuple(map(tensor_signature, items))
            elif kind in (_A.GRAPH, _A.GRAPHS):
                content = tuple(map(graph, items))
            elif kind in (_A.TYPE_PROTO, _A.TYPE_PROTOS):
                content = tuple(self._declared(item.type, item.shape) for item in items)
            else:
                raise GraphError(f"attribute {attribute.name!r} has the unsupported type {kind}")
        return attribute.name, int(kind), attribute.ref_attr_name, content

    def _declared(self, kind: TypeProtocol | None, shape: Shape | None) -> Hashable:
        if shape is None:
            return _type(kind), None
        dims = tuple(map(self._dimension, dimensions(shape) or ()))
        # onnxruntime can fix a dimension by its denotation.
        denotations = tuple([shape.get_denotation(axis) or None for axis in range(len(dims))])
        return _type(kind), dims, denotations if any(denotations) else None

    def _dimension(self, dim: int | str | None) -> Hashable:
        if isinstance(dim, str):
            return (self._symbols.setdefault(dim, len(self._symbols)),)
        return dim


def tensor_signature(tensor: TensorProtocol) -> Hashable:
    return int(tensor.dtype), tensor.shape.numpy(), digest_bytes(tensor_bytes(tensor))


def content_digest(initializer: Value) -> str | None:
    tensor = initializer.const_value
    return None if tensor is None else digest_bytes(tensor_bytes(tensor))


def _type(kind: TypeProtocol | None) -> Hashable:
    if kind is None:
        return None
    # `isinstance` is slow on these classes, which derive from protocols.
    if type(kind) in (SequenceType, OptionalType):
        return type(kind).__name__, _type(kind.elem_type)  # type: ignore[arg-type]
    if type(kind) is OpaqueType:
        return "OpaqueType", kind.domain, kind.name
    return type(kind).__name__, int(kind.dtype or 0)
