"""The types of graph values, as the root model records them."""

import onnx_ir

from buildcache import ir
from buildcache.engines import Range
from buildcache.kernels.descriptor import Shape
from buildcache.model.root import UNLIMITED
from buildcache.model.root_pb2 import Dimension, Type

_D = ir.DataType
FLOATS = frozenset({_D.FLOAT16, _D.FLOAT, _D.DOUBLE})
NARROW_INTEGERS = frozenset({_D.INT8, _D.UINT8, _D.INT16, _D.UINT16})
PLAIN = FLOATS | NARROW_INTEGERS | {_D.BOOL, _D.INT32, _D.UINT32, _D.INT64, _D.UINT64}
"""The dtypes that numpy and every engine can share by address."""

_KINDS = {
    onnx_ir.TensorType: Type.TENSOR,
    onnx_ir.SequenceType: Type.SEQUENCE,
    onnx_ir.OptionalType: Type.OPTIONAL,
}


def is_tensor(value: ir.Value) -> bool:
    return type(value.type) is onnx_ir.TensorType


def is_plain(value: ir.Value) -> bool:
    return is_tensor(value) and value.dtype in PLAIN


def is_constant(value: ir.Value) -> bool:
    return value.is_initializer() and not value.is_graph_input()


def ranges_of(value: ir.Value) -> Shape:
    ranges = ir.describe(value).ranges if value.shape is not None else None
    # Some exporters write an unknown dimension as -1.
    return (
        None
        if ranges is None
        else tuple((0, None) if low < 0 else (low, high) for low, high in ranges)
    )


def dimension(bounds: Range, name: str = "") -> Dimension:
    return Dimension(low=bounds[0], high=UNLIMITED if bounds[1] is None else bounds[1], name=name)


def type_of(value: ir.Value) -> Type:
    kind = _KINDS.get(type(value.type), Type.OTHER)  # type: ignore[arg-type]
    holds_tensors = kind == Type.TENSOR or (
        kind != Type.OTHER and type(value.type.elem_type) is onnx_ir.TensorType  # type: ignore[union-attr]
    )
    described = ir.describe(value) if holds_tensors else None
    if described is None or not described.dtype:
        return Type(kind=kind, unknown_rank=True)
    dtype = "string" if described.dtype is _D.STRING else described.dtype.numpy().name
    ranges = ranges_of(value)
    result = Type(kind=kind, dtype=dtype, unknown_rank=ranges is None, format=described.format)
    for size, bounds in zip(described.shape or (), ranges or (), strict=True):
        result.shape.append(dimension(bounds, size if isinstance(size, str) else ""))
    return result
