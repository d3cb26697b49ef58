"""Computes once, at link time, what an engine would have folded had it seen the weights."""

from collections.abc import Callable

import numpy as np

from buildcache import ir
from buildcache.compiler import constants, types
from buildcache.compiler.inference import element_types
from buildcache.compiler.weights import weights_of
from buildcache.ir.toolkit import post_order, predecessors, record_origins

# Their results can be far larger than what they are made from.
_GROWING_OPS = frozenset({"ConstantOfShape", "Expand", "OneHot", "Range", "Tile"})
# The nodes and their weights must fit in one protobuf message.
_MAX_HOISTED_BYTES = 1 << 30


def hoist(model: ir.Model) -> None:
    """Replace what depends on weights and constants alone by new weights."""
    weights = weights_of(model)
    if not (nodes := _derived(model.graph, weights, lambda _: True)):
        return
    dtypes = element_types(model, post_order(nodes, predecessors))

    def is_safe(node: ir.Node) -> bool:
        ports = filter(None, (*node.inputs, *node.outputs))
        return constants.rounds_alike(node, map(dtypes.get, ports))

    derived = dict.fromkeys(_derived(model.graph, weights, is_safe))

    def results_of(node: ir.Node) -> list[ir.Value]:
        return [v for v in node.outputs if any(user not in derived for user, _ in v.uses())]

    # A weight has a plain type, so a node that ends in another stays with the engine.
    for node in reversed(list(derived)):
        if not types.PLAIN.issuperset(map(dtypes.get, results_of(node))):
            del derived[node]
    nodes = list(derived)
    outputs = [value for node in nodes for value in results_of(node)]
    needed = post_order(nodes, predecessors)
    tensors = {v: v.const_value for node in needed for v in node.inputs if v and v.const_value}
    if not outputs or sum(tensor.nbytes for tensor in tensors.values()) > _MAX_HOISTED_BYTES:
        return
    results = constants.compute(model, needed, outputs)
    if results is not None:
        for value, result in zip(outputs, results, strict=True):
            constants.make_constant(value, ir.Tensor(result), literal=False)
        model.graph.remove(nodes, safe=True)


def _derived(
    graph: ir.Graph, weights: set[ir.Value], allowed: Callable[[ir.Node], bool]
) -> list[ir.Node]:
    """The nodes, in order, that need a weight and nothing that a run gives."""
    constant: set[ir.Node | None] = set()
    derived: dict[ir.Node, None] = {}
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        if (
            all(types.is_constant(value) or value.producer() in constant for value in inputs)
            and node.op_type not in _GROWING_OPS
            and constants.may_fold(node)
            and allowed(node)
        ):
            constant.add(node)
            if any(value.producer() in derived or value in weights for value in inputs):
                derived[node] = None
    return list(derived)


def fold_batch_norms(model: ir.Model) -> None:
    """Scale a convolution's weights by the batch normalisation that follows it."""
    graph, weights = model.graph, weights_of(model)
    for norm in [node for node in graph if node.op_type == "BatchNormalization"]:
        conv = _convolution_before(norm, weights)
        if conv is None:
            continue
        kernel, *bias = [_array(value) for value in conv.inputs[1:] if value is not None]
        gamma, beta, mean, variance = map(_array, norm.inputs[1:])
        scale = gamma / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
        folded = {
            "weight": kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1)),
            "bias": ((bias[0] if bias else 0) - mean) * scale + beta,
        }
        conv.resize_inputs(3)
        for index, (role, array) in enumerate(folded.items(), start=1):
            name = f"{norm.outputs[0].name}.{role}"
            while name in graph.initializers:
                name += "_"
            value = ir.Value(name=name, const_value=ir.Tensor(array))
            constants.take_type(value)
            graph.register_initializer(value)
            conv.replace_input_with(index, value)
        norm.outputs[0].replace_all_uses_with(conv.outputs[0])
        record_origins([conv], [conv, norm])
        graph.remove(norm, safe=True)


def _convolution_before(norm: ir.Node, weights: set[ir.Value]) -> ir.Node | None:
    source = norm.inputs[0] if norm.inputs else None
    conv = source.producer() if source is not None else None
    if source is None or conv is None or conv.op_type != "Conv" or len(source.uses()) > 1:
        return None
    if not (constants.may_fold(conv) and constants.may_fold(norm)) or len(norm.outputs) != 1:
        return None
    if norm.attributes.get_int("training_mode", 0) or len(norm.inputs) != 5 or len(conv.inputs) < 2:
        return None
    kernel, vectors = conv.inputs[1], [*filter(None, conv.inputs[2:]), *norm.inputs[1:]]
    if not all(v and v in weights and v.dtype is ir.DataType.FLOAT for v in (kernel, *vectors)):
        return None
    channels = _array(kernel).shape[:1]
    return conv if all(_array(value).shape == channels for value in vectors) else None


def _array(value: ir.Value | None) -> np.typing.NDArray[np.float32]:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()
