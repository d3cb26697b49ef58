"""Turns literals and what is computed from constants into initializers."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir
from numpy.typing import NDArray

from buildcache import ir
from buildcache.compiler import types
from buildcache.engines.onnxruntime import evaluate
from buildcache.errors import EngineError

# Some exporters keep weights in Constant nodes. A literal, such as an epsilon, is smaller.
_LARGEST_LITERAL = 1024
_LITERAL = "buildcache.literal"

# Random results must differ between runs, and engines fuse DequantizeLinear with what follows.
_NEVER_FOLDED = frozenset(
    {
        *("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike"),
        *("RandomUniform", "RandomUniformLike", "DequantizeLinear"),
    }
)
# These copy numbers, or round them once, whatever precision an engine computes in.
_EXACT_OPS = frozenset(
    {
        *("Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten"),
        *("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    }
)


def lift_large_literals(graph: ir.Graph) -> None:
    for node in list(graph):
        tensor = literal_of(node)
        if (
            tensor is not None
            and tensor.dtype is not ir.DataType.STRING
            and tensor.nbytes > _LARGEST_LITERAL
        ):
            replace_with(node, [tensor], literal=False)


def literal_of(node: ir.Node) -> onnx_ir.TensorProtocol | None:
    if node.op_type == "Constant" and "value" in node.attributes and may_fold(node):
        # as_tensor() checks a protocol, which takes longer than reading the node did.
        value = node.attributes["value"]
        return value.value if value.type is onnx_ir.AttributeType.TENSOR else None
    return None


def freeze_input(graph: ir.Graph, value: ir.Value) -> None:
    """Make a constant of an input that has an initializer."""
    graph.inputs.remove(value)
    take_type(value)


def may_fold(node: ir.Node) -> bool:
    return (
        node.domain == ""
        and node.op_type not in _NEVER_FOLDED
        and not any(value.is_graph_output() for value in node.outputs)
        and not (ir.subgraphs(node) or ir.control_predecessors(node) or ir.control_successors(node))
    )


def rounds_alike(node: ir.Node, dtypes: Iterable[ir.DataType | None]) -> bool:
    """Whether a node with ports of these types gives, folded, what it would inside a kernel."""
    return node.op_type in _EXACT_OPS or types.HALVES.isdisjoint(dtypes)


def compute(
    model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]
) -> list[NDArray[Any]] | None:
    """The values of constant nodes, or None if that must be left to the engine.

    The outputs must be of plain types: onnxruntime hands float8 over as bytes.
    """
    region = ir.copy_region(model, nodes, [], outputs)
    for node in region.graph:
        for value in node.outputs:
            value.type = value.shape = None
    try:
        return evaluate(ir.to_proto(region).SerializeToString())
    except EngineError:
        return None


def replace_with(
    node: ir.Node, tensors: Sequence[onnx_ir.TensorProtocol], *, literal: bool
) -> None:
    graph = node.graph
    assert graph is not None
    for value, tensor in zip(node.outputs, tensors, strict=True):
        make_constant(value, tensor, literal=literal)
    graph.remove(node, safe=True)


def make_constant(value: ir.Value, tensor: onnx_ir.TensorProtocol, *, literal: bool) -> None:
    """Give the users of a computed value an initializer in its place."""
    assert value.graph is not None
    constant = ir.Value(
        name=value.name, const_value=tensor, metadata_props=dict(value.metadata_props)
    )
    take_type(constant)
    constant.meta[_LITERAL] = literal
    value.graph.register_initializer(constant)
    value.replace_all_uses_with(constant)


def is_literal(value: ir.Value) -> bool:
    """Whether a constant comes from the model's code, and so is the same in every fine-tune."""
    return bool(value.meta.get(_LITERAL))


def take_type(value: ir.Value) -> None:
    assert value.const_value is not None
    value.type = onnx_ir.TensorType(value.const_value.dtype)
    value.shape = ir.Shape(value.const_value.shape.numpy())
