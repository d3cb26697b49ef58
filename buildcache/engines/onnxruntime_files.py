"""Edits the optimised model that onnxruntime saves. Only a compile imports this."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from buildcache.spans import Span

# Smaller data goes into the model, which saves a file, a map and a checksum at each load.
_INLINE_BYTES = 256 << 10
# onnxruntime saves a long list of sizes in the file, where its shape inference cannot read it.
_INLINE_INDICES = 64 << 10
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_FLOAT_WIDTHS: dict[int, int] = {
    onnx.TensorProto.FLOAT16: 2,
    onnx.TensorProto.BFLOAT16: 2,
    onnx.TensorProto.FLOAT: 4,
    onnx.TensorProto.DOUBLE: 8,
}


def read_saved(path: Path, data: Path) -> tuple[onnx.ModelProto, list[Span]]:
    """Read a saved model and find its tensors in `data`, none if it needs no such file."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise OSError("onnxruntime saved only a part of the model") from None
    _drop_repeated_constants(model.graph)
    _rename_shadows(model.graph, {})
    size = data.stat().st_size if data.exists() else 0
    spans = set()
    for tensor in _tensors(model.graph):
        fields = {field.key: field.value for field in tensor.external_data}
        if fields.get("location") != data.name:
            continue
        span = Span(
            int(fields.get("offset", 0)),
            int(fields["length"]),
            _FLOAT_WIDTHS.get(tensor.data_type, 0),
        )
        if span.offset + span.length > size:
            raise OSError("onnxruntime saved only a part of the weights")
        may_decide_shapes = tensor.data_type in _INDEX_TYPES and span.length < _INLINE_INDICES
        if size >= _INLINE_BYTES and not may_decide_shapes:
            spans.add(span)
            continue
        with data.open("rb") as file:
            file.seek(span.offset)
            tensor.raw_data = file.read(span.length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model, sorted(spans)


def declare_constant(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Turn inputs into initializers with no bytes, to be given by address at each load.

    onnxruntime prepacks constants but not inputs, and that is most of what binding would cost.
    """
    graph = model.graph
    for index in reversed(range(len(graph.input))):
        port = graph.input[index]
        if port.name in names:
            tensor = graph.initializer.add(
                name=port.name,
                data_type=port.type.tensor_type.elem_type,
                dims=[dimension.dim_value for dimension in port.type.tensor_type.shape.dim],
                data_location=onnx.TensorProto.EXTERNAL,
            )
            # The location must exist. A folder does, and can never be misread as the weight.
            tensor.external_data.add(key="location", value=".")
            del graph.input[index]


def operator_counts(model: onnx.ModelProto) -> dict[str, int]:
    return dict(Counter(node.op_type for node in model.graph.node).most_common())


def _drop_repeated_constants(graph: onnx.GraphProto) -> None:
    """onnxruntime can save a nested graph's Constant both as a node and as an initializer."""
    saved = {tensor.name for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_repeated_constants(attribute.g)
        if node.op_type == "Constant" and node.output[0] in saved:
            del graph.node[index]


def _rename_shadows(graph: onnx.GraphProto, outer: Mapping[str, str]) -> None:
    """onnxruntime's inliner can give a subgraph's value an outer name, which its loader refuses."""
    given = [port.name for port in graph.input] + [tensor.name for tensor in graph.initializer]
    scope = {**outer, **{name: name for name in given}}
    for name in filter(None, (name for node in graph.node for name in node.output)):
        scope[name] = f"{outer[name]}/buildcache.inner" if name in outer else name
    for node in graph.node:
        if outer:
            node.input[:] = [scope.get(name, name) for name in node.input]
            node.output[:] = [scope.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_shadows(attribute.g, scope)
    for port in (*graph.output, *graph.value_info):
        port.name = scope.get(port.name, port.name)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)
