"""Reads and writes ONNX's types."""

import onnx
from onnx_ir import OpaqueType, Shape, TypeAndShape, TypeProtocol, serde

from buildcache.ir._annotations import copy_type
from buildcache.ir._parse import with_text

# A type that onnx-ir has no class for (a map) is carried as an opaque type named by its bytes.
_VERBATIM = "buildcache.verbatim"


class TypeReader:
    """Reads each distinct type once."""

    def __init__(self) -> None:
        self._known: dict[bytes, TypeAndShape] = {}

    def read(self, proto: onnx.TypeProto) -> TypeAndShape:
        encoded = proto.SerializeToString()
        if (known := self._known.get(encoded)) is None:
            kind: TypeProtocol | None
            proto = with_text(proto)
            try:
                kind = serde.deserialize_type_proto_for_type(proto)
                shape = serde.deserialize_type_proto_for_shape(proto)
            except serde.SerdeError:
                kind, shape = OpaqueType(_VERBATIM, encoded.hex()), None
            known = self._known[encoded] = TypeAndShape(kind, shape)
        # The shape is frozen, but setting a value's dtype changes its type object.
        return TypeAndShape(copy_type(known.type), known.shape)


def write_type(proto: onnx.TypeProto, kind: TypeProtocol | None, shape: Shape | None) -> None:
    if type(kind) is OpaqueType and kind.domain == _VERBATIM:
        proto.MergeFromString(bytes.fromhex(kind.name or ""))
        return
    if kind is not None:
        serde.serialize_type_into(proto, kind)
    elif shape is not None:
        proto.tensor_type.SetInParent()
    if shape is not None:
        serde.serialize_shape_into(proto, shape)
