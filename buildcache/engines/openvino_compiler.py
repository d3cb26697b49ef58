"""Reads a region into OpenVINO, and finds the weights in what it exports."""

import re
import struct
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import onnx

from buildcache.engines.preparation import inline_functions, port_dtypes
from buildcache.engines.protocol import Region
from buildcache.errors import EngineError
from buildcache.spans import Span

# OpenVINO clamps integer constants to 32 bits. That is harmless in a bound, such as a slice's end.
_NEED_EXACT_INTEGERS = frozenset(
    {"Add", "Subtract", "Multiply", "Divide", "Mod", "FloorMod", "Equal", "NotEqual", "Result"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "Gather"}
)

# The CPU plugin exports the offset and size of three parts, then the parts: port names as plain
# XML, the weights, and the graph as XML under a repeating mask.
_HEADER = struct.Struct("<6Q")
_MASK = np.frombuffer(b"\x30\x60\x70\x02\x04\x08\x3f\x6f\x72\x74\x78\x7f", np.uint8)
_CONSTANT = re.compile(rb'element_type="(\w+)" shape="[^"]*" offset="(\d+)" size="(\d+)"')
_FLOAT_WIDTHS = {b"f16": 2, b"bf16": 2, b"f32": 4, b"f64": 8}
_SMALLEST_SPAN = 4096


def read_region(api: Any, core: Any, region: Region, *, may_round: bool) -> Any:
    """Convert a region to an OpenVINO model that has the same ports in the same order."""
    graph = region.model.graph
    declared = port_dtypes([*graph.input, *graph.output], "openvino")
    if np.dtype(np.float64) in declared and not may_round:
        raise EngineError(
            "openvino would compute float64 in float32: "
            "set the engine option INFERENCE_PRECISION_HINT to f32 to accept that"
        )
    inlined = inline_functions(region.model)
    _separate_captured_outputs(inlined.graph)
    model = _read(core, inlined.SerializeToString(), region.data_folder)

    converted = [port.element_type.to_dtype() for port in [*model.inputs, *model.outputs]]
    if converted != declared:
        raise EngineError(
            f"openvino changed the model's inputs and outputs from {', '.join(map(str, declared))} "
            f"to {', '.join(map(str, converted))}"
        )
    _refuse_wide_constants(api, model)
    _bound_dimensions(api, model, region)
    return model


def _read(core: Any, model: bytes, data_folder: Path | None) -> Any:
    if data_folder is None:
        return core.read_model(model, b"")
    # OpenVINO looks for external data only beside a model's file.
    with NamedTemporaryFile(suffix=".onnx", dir=data_folder) as file:
        file.write(model)
        file.flush()
        return core.read_model(file.name)


def _separate_captured_outputs(graph: onnx.GraphProto) -> set[str]:
    """OpenVINO takes an outer graph's output, if a branch reads it, for that branch's result.

    So such outputs get a node of their own. Returns the names that the graph reads at any depth.
    """
    inner = [one.g for node in graph.node for one in node.attribute if one.HasField("g")]
    captured = set[str]().union(*map(_separate_captured_outputs, inner))
    for index, port in enumerate(graph.output):
        if port.name in captured:
            source, port.name = port.name, f"{port.name}/buildcache.output{index}"
            graph.node.append(onnx.helper.make_node("Identity", [source], [port.name]))
    return captured.union(*(node.input for node in graph.node))


def _refuse_wide_constants(api: Any, model: Any) -> None:
    for node in model.get_ops():
        if node.get_type_name() != "Constant":
            continue
        if node.get_element_type() not in (api.Type.i64, api.Type.u64, api.Type.u32):
            continue
        users = {port.get_node().get_type_name() for port in node.output(0).get_target_inputs()}
        if users & _NEED_EXACT_INTEGERS and (node.data.astype(np.int32) != node.data).any():
            raise EngineError(
                "openvino computes integers in 32 bits, "
                f"and the constant {node.get_friendly_name()!r} does not fit"
            )


def _bound_dimensions(api: Any, model: Any, region: Region) -> None:
    shapes = {
        index: api.PartialShape(
            [api.Dimension(low, -1 if high is None else high) for low, high in bounds]
        )
        for index, bounds in enumerate(region.ranges)
        if bounds
    }
    if shapes:
        model.reshape(shapes)


def weight_spans(blob: bytes) -> list[Span]:
    """Where the large weights are in an exported model; nowhere, if its layout is unfamiliar."""
    start = blob.find(b"<?xml", 0, 4096) - _HEADER.size
    if start < 0:
        return []
    _, _, weights, weights_size, graph, graph_size = _HEADER.unpack_from(blob, start)
    if weights + weights_size != graph or start + graph + graph_size > len(blob):
        return []
    masked = np.frombuffer(blob, np.uint8, graph_size, start + graph)
    xml = (masked ^ np.tile(_MASK, graph_size // _MASK.size + 1)[:graph_size]).tobytes()
    spans = {
        int(offset): Span(start + weights + int(offset), int(size), _FLOAT_WIDTHS.get(kind, 0))
        for kind, offset, size in _CONSTANT.findall(xml)
        if _SMALLEST_SPAN <= int(size) <= weights_size - int(offset)
    }
    return sorted(spans.values())
