"""Makes large bound matrices IREE's parameters, which it tiles once and not in every run."""

import math
from collections.abc import Sequence
from typing import Any

import onnx

_SMALLEST_PACKED = 64 * 1024  # elements
_ELEMENTS: dict[int, str] = {onnx.TensorProto.FLOAT: "f32", onnx.TensorProto.FLOAT16: "f16"}


def worth_packing(graph: onnx.GraphProto, bound: int) -> list[int]:
    """Positions among the bound weights."""
    factors = {
        name for node in graph.node if node.op_type in ("Gemm", "MatMul") for name in node.input[:2]
    }
    return [
        position
        for position, port in enumerate(graph.input[len(graph.input) - bound :])
        if port.name in factors
        and port.type.tensor_type.elem_type in _ELEMENTS
        and math.prod(_sizes(port)) >= _SMALLEST_PACKED
    ]


def take_as_parameters(
    mlir: Any, module: Any, graph: onnx.GraphProto, bound: int, packed: Sequence[int]
) -> None:
    """Replace those arguments of `main` by parameters, each named by its position."""
    top = module.regions[0].blocks[0]
    main = next(one for one in top.operations if one.attributes["sym_name"].value == "main")
    body = main.regions[0].blocks[0]
    with module.context, mlir.Location.unknown():
        for position in reversed(packed):
            index = len(graph.input) - bound + position
            port, argument, name = graph.input[index], body.arguments[index], f"weight{position}"
            element = _ELEMENTS[port.type.tensor_type.elem_type]
            tensor = mlir.Type.parse(f"tensor<{'x'.join(map(str, _sizes(port)))}x{element}>")
            attributes = {
                "sym_name": mlir.StringAttr.get(name),
                "sym_visibility": mlir.StringAttr.get("private"),
                "type": mlir.TypeAttr.get(tensor),
                "initial_value": mlir.Attribute.parse(
                    f'#flow.parameter.named<"bound"::"{position}"> : {tensor}'
                ),
            }
            create = mlir.Operation.create
            create("util.global", attributes=attributes, ip=mlir.InsertionPoint(main))
            with mlir.InsertionPoint.at_block_begin(body):
                symbol = {"global": mlir.FlatSymbolRefAttr.get(name)}
                loaded = create("util.global.load", [tensor], attributes=symbol)
                value = create("torch_c.from_builtin_tensor", [argument.type], [loaded.result])
            argument.replace_all_uses_with(value.result)
            body.erase_argument(index)
        results = main.attributes["function_type"].value.results
        signature = mlir.FunctionType.get([one.type for one in body.arguments], results)
        main.attributes["function_type"] = mlir.TypeAttr.get(signature)


def _sizes(port: onnx.ValueInfoProto) -> list[int]:
    return [dim.dim_value for dim in port.type.tensor_type.shape.dim]
