"""Asks ONNX what types some values have, whatever was declared for them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import onnx
from onnx_ir import Model, Node, TypeAndShape, Value, serde

from buildcache.ir._copy import Copier
from buildcache.ir._marks import detached_nodes
from buildcache.ir._serialize import without_weights
from buildcache.ir._walk import find_nodes

# Shape inference reads small constants, such as the target of a Reshape.
_MAX_ELEMENTS = 64
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def inferred_types(model: Model, values: Collection[Value]) -> dict[Value, TypeAndShape]:
    """Of values outside functions. Those of which ONNX can say nothing are left out."""
    detached = detached_nodes(model)
    copier = Copier(keep_node=lambda node: node not in detached)
    draft = copier.model(model)
    opaque = {node for node in find_nodes(draft) if not _can_infer(node, draft)}
    for node in opaque:
        node.op_type = "buildcache.opaque"
    asked: dict[str, Value] = {}
    for value in values:
        twin = copier.values.get(value)
        if twin is not None and twin.name and twin.producer() not in opaque:
            twin.name, twin.type, twin.shape = f"buildcache.asked.{len(asked)}", None, None
            asked[twin.name] = value
    tensors = draft.graph.initializers.tensor_items()
    proto = without_weights(draft, {name for name, one in tensors if one.size <= _MAX_ELEMENTS})
    try:
        graphs = [onnx.shape_inference.infer_shapes(proto, data_prop=True).graph]
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    found = {}
    for graph in graphs:
        attributes = (attribute for node in graph.node for attribute in node.attribute)
        graphs += (attribute.g for attribute in attributes if attribute.HasField("g"))
        for info in (*graph.input, *graph.value_info, *graph.output):
            with suppress(serde.SerdeError):
                if (
                    info.name in asked
                    and (one := serde.deserialize_value_info_proto(info, None)).type
                ):
                    found[asked[info.name]] = TypeAndShape(one.type, one.shape)
    return found


def schema_of(node: Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """By the latest opset, if the node's domain is not among those given."""
    version = opsets.get(node.domain, onnx.defs.onnx_opset_version())
    try:
        return onnx.defs.get_schema(node.op_type, version, node.domain)
    except onnx.defs.SchemaError:
        return None


def inputs_of_same_dtype(output: Value) -> list[Value] | None:
    """By onnxruntime's schema of an operator that ONNX does not know. None if it has none."""
    node = output.producer()
    if node is None or (schema := _vendor_schemas().get((node.domain, node.op_type))) is None:
        return None
    wanted = schema.outputs[min(output.index() or 0, len(schema.outputs) - 1)].typeStr
    pairs = zip(node.inputs, schema.inputs, strict=False)
    return [value for value, port in pairs if value is not None and port.typeStr == wanted]


@cache
def _vendor_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(s.domain, s.name): s for s in get_all_operator_schema() if s.domain and s.outputs}


def _can_infer(node: Node, model: Model) -> bool:
    """Between two edits a node may lack an input, which ONNX's inference does not expect."""
    if (schema := schema_of(node, model.opset_imports)) is None:
        return node.op_identifier() in model.functions
    optional = {n for n, port in enumerate(schema.inputs) if port.option == _OPTIONAL}
    missing = {port for port, value in enumerate(node.inputs) if value is None}
    return len(node.inputs) >= schema.min_input and missing <= optional
