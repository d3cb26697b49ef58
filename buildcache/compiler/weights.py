"""Tells weights from structural constants, and lays weights out in their segment."""

from collections.abc import Iterator

from buildcache import ir
from buildcache.compiler import constants, types
from buildcache.digests import Bytes, digest_bytes
from buildcache.formats.root import aligned
from buildcache.formats.root_pb2 import RootModel
from buildcache.ir.toolkit import tensor_bytes

# The inputs whose values decide the shape of an operator's output.
_SHAPE_INPUTS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (2, 3, 4),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
# The inputs that nobody trains, and whose values choose an engine's algorithm.
_SETTING_INPUTS = {"Clip": (1, 2), "Dropout": (1, 2), "OneHot": (2,), "Pad": (2,), "Pow": (1,)}
_SHAPE_ARITHMETIC = frozenset(
    {
        *("Add", "Cast", "Ceil", "Concat", "Div", "Floor", "Gather", "Identity", "Max", "Min"),
        *("Mul", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze"),
    }
)
_QUANTISED_BIAS_OPS = frozenset({"DequantizeLinear", "QGemm", "QLinearConv"})


def weights_of(model: ir.Model) -> set[ir.Value]:
    """The values that may be bound. Size cannot tell: scales are scalars, and masks are large."""
    return {value for value in model.graph.initializers.values() if _is_weight(value, model)}


def _is_weight(value: ir.Value, model: ir.Model) -> bool:
    tensor = value.const_value
    if tensor is None or not types.is_constant(value) or constants.is_literal(value):
        return False
    if not tensor.size or value.is_graph_output():
        return False
    uses = final_uses(value, model)
    if tensor.dtype is ir.DataType.INT32:
        users = {node.op_type for node, _ in uses}
        return bool(users) and users <= _QUANTISED_BIAS_OPS
    return tensor.dtype in types.FLOATS | types.NARROW_INTEGERS and not any(
        _decides_shape(node, index) or index in _SETTING_INPUTS.get(node.op_type, ())
        for node, index in uses
    )


def final_uses(value: ir.Value, model: ir.Model) -> Iterator[tuple[ir.Node, int]]:
    """Looks through calls and Identity, as an engine's optimiser removes both."""
    seen, pending = {value}, [value]
    while pending:
        for node, index in pending.pop().uses():
            if (function := model.functions.get(node.op_identifier())) is not None:
                onward = {*function.inputs[index : index + 1]} - seen
            elif node.op_type == "Identity":
                onward = {*node.outputs} - seen
            else:
                yield node, index
                continue
            seen |= onward
            pending += onward


def decides_shapes(graph: ir.Graph) -> set[ir.Value]:
    """The values that reach a shape, directly or through arithmetic."""
    pending = [
        value
        for node in ir.find_nodes(graph)
        for index, value in enumerate(node.inputs)
        if _decides_shape(node, index)
    ]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            producer = value.producer()
            if producer is not None and producer.op_type in _SHAPE_ARITHMETIC:
                pending += producer.inputs
    return found


def _decides_shape(node: ir.Node, index: int) -> bool:
    is_axes = index == 1 and node.op_type.startswith("Reduce")
    return is_axes or index in _SHAPE_INPUTS.get(node.op_type, ())


class WeightDigests:
    """Hashes each tensor of a build once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}

    def __call__(self, value: ir.Value) -> str:
        tensor = value.const_value
        assert tensor is not None
        if id(tensor) not in self._known:
            # Holding the tensor keeps its id from being used again.
            self._known[id(tensor)] = tensor, digest_bytes(tensor_bytes(tensor))
        return self._known[id(tensor)][1]


class WeightSegment:
    """Gives each distinct tensor an aligned offset. It only grows, so old offsets stay right."""

    def __init__(self, root: RootModel, digests: WeightDigests, placed: Bytes = b"") -> None:
        self._root, self._digests = root, digests
        self._offsets = {weight.digest: weight.offset for weight in root.segment}
        self._bytes: dict[str, Bytes] = {
            weight.digest: memoryview(placed)[weight.offset : weight.offset + weight.size]
            for weight in root.segment
        }

    def place(self, value: ir.Value) -> int:
        assert value.const_value is not None
        key = self._digests(value)
        if key not in self._offsets:
            data = self._bytes[key] = tensor_bytes(value.const_value)
            offset = self._offsets[key] = aligned(self._root.segment_size)
            self._root.segment.add(
                name=value.name,
                digest=key,
                type=types.type_of(value),
                offset=offset,
                size=len(data),
            )
            self._root.segment_size = offset + len(data)
        return self._offsets[key]

    def bytes_of(self, key: str) -> Bytes:
        return self._bytes[key]

    def pieces(self) -> Iterator[tuple[int, Bytes, int]]:
        """Each tensor's offset, its bytes, and the width of its elements if they are floats."""
        widths = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
        for weight in self._root.segment:
            yield weight.offset, self._bytes[weight.digest], widths.get(weight.type.dtype, 0)
