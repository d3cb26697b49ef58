"""The types of graph values, as the root model records them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_ir

from buildcache import ir
from buildcache.engines import Range
from buildcache.formats.root import UNLIMITED
from buildcache.formats.root_pb2 import Dimension, Type
from buildcache.kernels.descriptor import Shape

_D = ir.DataType
FLOATS = frozenset({_D.FLOAT16, _D.FLOAT, _D.DOUBLE})
NARROW_INTEGERS = frozenset({_D.INT8, _D.UINT8, _D.INT16, _D.UINT16})
PLAIN = FLOATS | NARROW_INTEGERS | {_D.BOOL, _D.INT32, _D.UINT32, _D.INT64, _D.UINT64}
"""The dtypes that numpy and every engine can share by address."""
HALVES = frozenset({_D.FLOAT16, _D.BFLOAT16})
"""An engine may compute these in float32, and round only at the end of a chain of nodes."""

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


def declared_values(model: ir.Model) -> Iterator[ir.Value]:
    """The values whose shapes follow from the inputs', whatever the model says of them."""
    pending = [model.graph, *(function.graph for function in model.functions.values())]
    while pending:
        graph = pending.pop()
        if graph is not model.graph:
            yield from (value for value in graph.inputs if not value.is_initializer())
        for node in graph:
            yield from node.outputs
            # A generation operator, such as BeamSearch, takes its settings from its body's shapes.
            pending += ir.subgraphs(node) if node.domain == "" else ()


@contextmanager
def without_shapes(values: Iterable[ir.Value]) -> Iterator[dict[ir.Value, ir.Shape]]:
    """Hide the shapes of some values for a while. Gives those that had one."""
    shapes = {value: value.shape for value in values if value.shape is not None}
    for value in shapes:
        value.shape = None
    try:
        yield shapes
    finally:
        for value, shape in shapes.items():
            value.shape = shape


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
