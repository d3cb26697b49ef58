"""Seeded random models of the layers that engines, exports and rewrites have trouble with."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

CHANNELS = 4


class Drawn(NamedTuple):
    model: onnx.ModelProto
    shape: tuple[int, ...]
    """Of the input `x`. The other input is the boolean `flag`."""
    kinds: list[str]


def random_layers(seed):
    """One to five layers, each from an image of any size to another. Values stay near 1."""
    rng = np.random.default_rng(seed)
    maker = _Maker(rng)
    shape = (maker.number(1, 3), CHANNELS, maker.number(4, 10), maker.pick([5, 10]))
    body, outputs = [], ["x"]
    for _ in range(maker.number(1, 5)):
        outputs.append(maker.layer(body, outputs[-1], depth=0))
    outputs = [name for name in outputs[1:-1] if rng.random() < 0.2] + outputs[-1:]
    n, c, h, w = shape
    declared = maker.pick([f"{n},{c},{h},{w}"] * 2 + [f"n,{c},{h},{w}", f"n,{c},h,w"])
    results = ", ".join(f"float[?,?,?,?] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {maker.pick([19, 21, 22])}]>'
        f"g (float[{declared}] x, bool flag) => ({results}) {{ {' '.join(body)} }}"
    )
    model.graph.initializer.extend(maker.weights)
    if rng.random() < 0.2:
        model = onnx.shape_inference.infer_shapes(model)
    return Drawn(model, shape, maker.kinds)


class _Maker:
    def __init__(self, rng):
        self.rng, self.weights, self.kinds = rng, [], []
        self._count = 0

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def layer(self, body, x, depth):
        kinds = ["conv", "pool", "resize", "recurrent", "quantised", "narrow", "by_shape"]
        kinds += ["transposed", "reversed", "residual"]
        self.kinds.append(self.pick(kinds if depth else [*kinds, "branch", "loop"]))
        return getattr(self, f"_{self.kinds[-1]}")(body, x)

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def _add(self, body, operator, *inputs):
        name = self._name()
        body.append(f"{name} = {operator}({', '.join(inputs)})")
        return name

    def _constant(self, values, dtype=np.int64):
        self.weights.append(numpy_helper.from_array(np.array(values, dtype), self._name()))
        return self.weights[-1].name

    def _weight(self, *shape, dtype=np.float32):
        return self._constant(self.rng.uniform(-1, 1, shape) / np.prod(shape[1:]) ** 0.5, dtype)

    def _conv(self, body, x):
        y = self._add(body, "Conv<pads=[1,1,1,1]>", x, self._weight(CHANNELS, CHANNELS, 3, 3))
        if self.rng.random() < 0.4:
            variance = self._constant(self.rng.uniform(0.5, 1, CHANNELS), np.float32)
            others = [self._weight(CHANNELS) for _ in range(3)]
            y = self._add(body, "BatchNormalization", y, *others, variance)
        return self._add(body, self.pick(["Relu", "Tanh"]), y)

    def _window(self):
        kernel, stride = self.number(2, 3), self.number(1, 3)
        pads = f"pads={[self.number(0, 1) for _ in range(4)]}"
        padding = self.pick([pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"'])
        return kernel, f"kernel_shape={[kernel] * 2}, strides={[stride] * 2}, {padding}"

    def _pool(self, body, x):
        settings = f"{self._window()[1]}, ceil_mode={self.number(0, 1)}"
        operator = self.pick(["MaxPool", "AveragePool", "LpPool"])
        return self._add(body, f"{operator}<{settings}, dilations=[1,{self.pick([1, 1, 2])}]>", x)

    def _transposed(self, body, x):
        kernel, settings = self._window()
        settings += self.pick(["", "", ", output_padding=[1,0]"])
        weight = self._weight(CHANNELS, CHANNELS, kernel, kernel)
        return self._add(body, f"ConvTranspose<{settings}>", x, weight)

    def _resize(self, body, x):
        mode = self.pick(["nearest", "linear"])
        if self.rng.random() < 0.7:
            scales = [1, 1, *(self.pick([0.5, 0.7, 0.9, 1.3, 2]) for _ in range(2))]
            scales = self._constant(scales, np.float32)
            return self._add(body, f'Resize<mode="{mode}">', x, '""', scales)
        policy = self.pick(["stretch", "not_larger", "not_smaller"])
        operator = f'Resize<mode="{mode}", axes=[2,3], keep_aspect_ratio_policy="{policy}">'
        return self._add(body, operator, x, '""', '""', self._constant([self.number(3, 8), 6]))

    def _recurrent(self, body, x):
        operator, gates = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction, ways = self.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        rows = self._add(body, "ReduceMean<keepdims=0>", x, self._constant([3]))
        steps = self._add(body, "Transpose<perm=[2,0,1]>", rows)
        weights = [self._weight(ways, gates * CHANNELS, CHANNELS) for _ in range(2)]
        weights += [self._weight(ways, 2 * gates * CHANNELS)] * self.number(0, 1)
        settings = f'hidden_size={CHANNELS}, direction="{direction}"'
        states = self._add(body, f"{operator}<{settings}>", steps, *weights)
        return self._add(body, "Transpose<perm=[2,3,0,1]>", states)

    def _through_levels(self, body, x, dtype):
        scale = self._constant(self.rng.uniform(0.01, 0.03), np.float32)
        zero = self._constant(128 if dtype is np.uint8 else 0, dtype)
        levels = self._add(body, "QuantizeLinear", x, scale, zero)
        return self._add(body, "DequantizeLinear", levels, scale, zero)

    def _quantised(self, body, x):
        dtype = self.pick([np.uint8, np.int8])
        shape = (CHANNELS, CHANNELS, 1, 1)
        if (form := self.rng.random()) < 0.2:
            weight = self._weight(*shape)
        elif form < 0.45:
            weight = self._through_levels(body, self._weight(*shape), np.int8)
        else:
            levels = self._constant(self.rng.integers(-60, 60, shape), np.int8)
            scale, zero = self._constant(0.01, np.float32), self._constant(0, np.int8)
            weight = self._add(body, "DequantizeLinear", levels, scale, zero)
        bias = [self._weight(CHANNELS)] * self.number(0, 1)
        y = self._add(body, "Conv", self._through_levels(body, x, dtype), weight, *bias)
        y = self._add(body, "Relu", y) if self.rng.random() < 0.5 else y
        return self._through_levels(body, y, dtype)

    def _narrow(self, body, x):
        if self.rng.random() < 0.5:
            to = self.pick([10, 16, 17, 19])  # float16, bfloat16 and two kinds of float8
            rounded = self._add(body, f"Cast<to={to}>", self._weight(CHANNELS, 1, 1))
            return self._add(body, "Mul", x, self._add(body, "Cast<to=1>", rounded))
        weight = self._weight(CHANNELS, 1, 1, dtype=np.float16)
        factor = self._add(body, "Exp", self._add(body, "Mul", weight, weight))
        scaled = self._add(body, "Mul", self._add(body, "Cast<to=10>", x), factor)
        return self._add(body, "Cast<to=1>", self._add(body, "Tanh", scaled))

    def _by_shape(self, body, x):
        if self.rng.random() < 0.5:
            count = self._add(body, "Cast<to=1>", self._add(body, "Size", x))
            return self._add(body, "Add", x, self._add(body, "Sin", count))
        flat = self._add(body, "Sin", self._add(body, "Flatten", x))
        return self._add(body, "Reshape", flat, self._add(body, "Shape", x))

    def _reversed(self, body, x):
        end = self.pick([-(1 << 31), (1 << 31) - 1])
        return self._add(body, "Slice", x, *(self._constant([one]) for one in (-1, end, 2, -1)))

    def _residual(self, body, x):
        return self._add(body, "Add", x, self._conv(body, x))

    def _branch(self, body, x):
        branches = []
        for name in ("then_branch", "else_branch"):
            inner = []
            y = self.layer(inner, x, depth=1)
            ports = f"{self._name()} () => (float[?,?,?,?] {y})"
            branches.append(f"{name} = {ports} {{ {' '.join(inner)} }}")
        return self._add(body, f"If<{', '.join(branches)}>", "flag")

    def _loop(self, body, x):
        turn, going, state, inner = self._name(), self._name(), self._name(), []
        y, still = self._conv(inner, state), self._add(inner, "Identity", going)
        ports = f"(int64 {turn}, bool {going}, float[?,?,?,?] {state})"
        graph = f"{self._name()} {ports} => (bool {still}, float[?,?,?,?] {y})"
        turns, start = self._constant(self.number(1, 3)), self._constant(True, bool)
        return self._add(body, f"Loop<body = {graph} {{ {' '.join(inner)} }}>", turns, start, x)
