"""Reads a region into OpenVINO, in a form that survives its export."""

from typing import Any

import onnx

from buildcache.engines.openvino_export import SEQUENCES
from buildcache.engines.openvino_reading import read_source
from buildcache.engines.openvino_running import dtype_of
from buildcache.engines.preparation import inline_functions, port_dtypes
from buildcache.engines.protocol import Region
from buildcache.errors import EngineError

_TIME_FIRST = [2, 1, 0, 3]


def read_region(api: Any, core: Any, region: Region, *, may_round: bool) -> Any:
    """Convert a region to an OpenVINO model that has the same ports in the same order."""
    graph = region.model.graph
    declared = port_dtypes([*graph.input, *graph.output], "openvino", "bfloat16")
    inlined = inline_functions(region.model)
    _separate_captured_outputs(inlined.graph)
    model = read_source(api, core, inlined.SerializeToString(), region.data_folder, may_round)

    converted = [dtype_of(port.element_type) for port in [*model.inputs, *model.outputs]]
    if converted != declared:
        raise EngineError(
            f"openvino changed the model's inputs and outputs from {', '.join(map(str, declared))} "
            f"to {', '.join(map(str, converted))}"
        )
    keep_sequence_transposes(api, model)
    _bound_dimensions(api, model, region)
    return model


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


def keep_sequence_transposes(api: Any, model: Any) -> None:
    """The CPU plugin drops the transposes around a recurrent operator, and leaves it a note to read
    time first. An export loses that note, so the second transpose is put where it is not seen."""

    def make(name: str, source: Any, values: list[int]) -> Any:
        constant = api.op.Constant(api.Type.i64, api.Shape([len(values)]), values)
        return api.NodeFactory("opset1").create(name, [source, constant.output(0)], {}).output(0)

    for node in model.get_ops():
        for body in _bodies(node):
            keep_sequence_transposes(api, body)
        if node.get_type_name() not in SEQUENCES:
            continue
        if node.get_attributes()["direction"] == "bidirectional":
            continue
        for reader in [port.get_node() for port in node.output(0).get_target_inputs()]:
            if reader.get_type_name() != "Transpose":
                continue
            if reader.input_value(1).get_node().get_vector().tolist() == _TIME_FIRST:
                swapped = make("Transpose", make("Squeeze", node.output(0), [1]), [1, 0, 2])
                reader.output(0).replace(make("Unsqueeze", swapped, [1]))


def _bodies(node: Any) -> list[Any]:
    if node.get_type_name() == "If":
        return [node.get_function(0), node.get_function(1)]
    return [node.get_function()] if node.get_type_name() in ("Loop", "TensorIterator") else []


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
