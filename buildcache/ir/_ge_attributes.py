"""Turns GE's attributes and tensor descriptors into the IR's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import (
    Attr,
    AttributeType,
    DataType,
    Graph,
    Shape,
    Tensor,
    TensorProtocol,
    TensorType,
    TypeAndShape,
    Value,
)

from buildcache.errors import GraphError
from buildcache.formats import ge_pb2
from buildcache.ir._aliases import REF_SOURCE, REUSED_INPUT
from buildcache.ir._annotations import annotate
from buildcache.ir._tensors import byte_size, tensor_view

_A = AttributeType
_UNKNOWN_RANK = [-2]
# The others have ONNX's names, or no counterpart there.
_RENAMED_DTYPES = {
    "BF16": "BFLOAT16",
    **{f"Q{name}": name for name in ("INT8", "INT16", "INT32", "UINT8", "UINT16")},
}
_DTYPES = {
    number: DataType.__members__.get(_RENAMED_DTYPES.get(name[3:], name[3:]), DataType.UNDEFINED)
    for name, number in ge_pb2.DataType.items()
}
_EMPTY_LISTS = {
    ge_pb2.AttrDef.List.VT_LIST_STRING: _A.STRINGS,
    ge_pb2.AttrDef.List.VT_LIST_FLOAT: _A.FLOATS,
}


class AttributeReader:
    """Reads attributes through a model's tables of compressed names and strings."""

    def __init__(self, model: ge_pb2.ModelDef) -> None:
        def table(name: str) -> ge_pb2.AttrDef.List:
            return model.attr.get(name, ge_pb2.AttrDef()).list

        self.has_tables = bool(table("attr_name_enum").s)
        self._names = list(map(_text, table("attr_name_enum").s))
        self._strings = list(table("attr_value_enum").s)
        self._uses_strings = list(table("attrs_use_string_value").b)

    def expanded(self, stored: Mapping[str, ge_pb2.AttrDef]) -> dict[str, ge_pb2.AttrDef]:
        pairs = (self._expand(name, stored[name]) for name in stored)
        return dict(sorted(pairs, key=lambda pair: pair[0]))

    def attributes(
        self, stored: Mapping[str, ge_pb2.AttrDef], graph: Callable[[ge_pb2.GraphDef], Graph]
    ) -> Iterator[Attr]:
        """What ONNX has no type for is spread over several names: `aipp.crop`, `rows.0`."""
        for name, attribute in self.expanded(stored).items():
            if field := attribute.WhichOneof("value"):
                yield from self._convert(name, field, getattr(attribute, field), graph)

    def describe(self, value: Value, descriptor: ge_pb2.TensorDescriptor) -> Value:
        declared = _declared(descriptor)
        value.type, value.shape = declared.type, declared.shape
        noted = self.expanded(descriptor.attr)
        origin_format = origin_shape = None
        if "origin_format" in noted:
            origin_format = _text(noted["origin_format"].s) or None
        is_set = "origin_shape_initialized" not in noted or noted["origin_shape_initialized"].b
        if "origin_shape" in noted and is_set:
            origin_shape = _dimensions(noted["origin_shape"].list.i)
        annotate(
            value,
            format=descriptor.layout or None,
            origin_format=origin_format,
            origin_shape=origin_shape,
            ranges=_ranges(noted.get("shape_range"), _dimensions(descriptor.shape.dim)),
        )
        if descriptor.reuse_input:
            value.metadata_props[REUSED_INPUT] = str(descriptor.reuse_input_index)
        if "ref_var_src_var_name" in noted:
            value.metadata_props[REF_SOURCE] = _text(noted["ref_var_src_var_name"].s)
        return value

    def _expand(self, name: str, attribute: ge_pb2.AttrDef) -> tuple[str, ge_pb2.AttrDef]:
        if not name.startswith("\0"):
            return name, attribute
        index = sum((ord(digit) - 1) * 127**place for place, digit in enumerate(name[1:9]))
        if not 0 <= index < len(self._names):
            raise GraphError("a compressed attribute name is not in the model's table")
        if index < len(self._uses_strings) and self._uses_strings[index]:
            if attribute.HasField("i"):
                attribute = ge_pb2.AttrDef(s=self._string(attribute.i))
            elif attribute.list.i:
                attribute = ge_pb2.AttrDef(list={"s": map(self._string, attribute.list.i)})
        return self._names[index], attribute

    def _string(self, index: int) -> bytes:
        if not 0 <= index < len(self._strings):
            raise GraphError("a compressed attribute value is not in the model's table")
        return self._strings[index]

    def _convert(
        self, name: str, field: str, content: Any, graph: Callable[[ge_pb2.GraphDef], Graph]
    ) -> Iterator[Attr]:
        match field:
            case "s":
                yield Attr(name, _A.STRING, _text(content))
            case "i" | "b" | "dt":
                yield Attr(name, _A.INT, content)
            case "f":
                yield Attr(name, _A.FLOAT, content)
            case "bt":
                yield Attr(name, _A.TENSOR, Tensor(np.frombuffer(content, np.uint8)))
            case "td":
                yield Attr(name, _A.TYPE_PROTO, _declared(content))
            case "t" if (tensor := _tensor(content)) is not None:
                yield Attr(name, _A.TENSOR, tensor)
            case "t":
                yield Attr(name, _A.TYPE_PROTO, _declared(content.desc))
            case "g":
                yield Attr(name, _A.GRAPH, graph(content))
            case "func" | "na":
                for member in self.attributes(content.attr, graph):
                    member.name = f"{name}.{member.name}"
                    yield member
            case "list_list_int":
                for index, row in enumerate(content.list_list_i):
                    yield Attr(f"{name}.{index}", _A.INTS, row.list_i)
            case "list_list_float":
                for index, row in enumerate(content.list_list_f):
                    yield Attr(f"{name}.{index}", _A.FLOATS, row.list_f)
            case "list":
                yield from self._list(name, content, graph)

    def _list(
        self, name: str, content: ge_pb2.AttrDef.List, graph: Callable[[ge_pb2.GraphDef], Graph]
    ) -> Iterator[Attr]:
        filled = [(f.name, items) for f, items in content.ListFields() if f.name != "val_type"]
        field, items = filled[0] if filled else ("", ())
        if not field:
            yield Attr(name, _EMPTY_LISTS.get(content.val_type, _A.INTS), ())
        elif field == "s":
            yield Attr(name, _A.STRINGS, map(_text, items))
        elif field in ("i", "b", "dt", "f"):
            yield Attr(name, _A.FLOATS if field == "f" else _A.INTS, items)
        else:
            for index, item in enumerate(items):
                yield from self._convert(f"{name}.{index}", field, item, graph)


def _declared(descriptor: ge_pb2.TensorDescriptor) -> TypeAndShape:
    dtype, dims = _DTYPES.get(descriptor.dtype), _dimensions(descriptor.shape.dim)
    return TypeAndShape(TensorType(dtype) if dtype else None, None if dims is None else Shape(dims))


def _tensor(proto: ge_pb2.TensorDef) -> TensorProtocol | None:
    """None if the bytes are not here: dumps may omit them, and an .om keeps weights apart."""
    dtype, dims, data = _DTYPES.get(proto.desc.dtype), tuple(proto.desc.shape.dim), proto.data
    if not dtype or dtype is DataType.STRING or min(dims, default=0) < 0 or not data:
        return None
    return tensor_view(data, dtype, dims) if len(data) == byte_size(dtype, dims) else None


def _dimensions(dims: Sequence[int]) -> list[int | None] | None:
    return None if list(dims) == _UNKNOWN_RANK else [None if dim < 0 else dim for dim in dims]


def _ranges(
    attribute: ge_pb2.AttrDef | None, dims: list[int | None] | None
) -> list[tuple[int, int | None]] | None:
    """GE leaves stale ranges behind when a shape changes, and those say nothing."""
    rows = [] if attribute is None else [row.list_i for row in attribute.list_list_int.list_list_i]
    if not dims or len(rows) != len(dims) or any(len(row) != 2 for row in rows):
        return None
    return [
        (max(low, 0), None if high < max(low, 0) else high) if dim is None else (dim, dim)
        for dim, (low, high) in zip(dims, rows, strict=True)
    ]


def _text(content: bytes) -> str:
    return content.decode("utf-8", "surrogateescape")
