"""Seeded random models that onnxruntime can run, for property tests."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 18
_OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid("local", 1)]
_WIDTHS = (4, 6, 8)


class _Matrix(NamedTuple):
    """A float value of shape (batch, width)."""

    name: str
    width: int


def random_model(seed: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A model of 5 to 40 main nodes, and its feeds. Values stay near 1, and no branch is close."""
    maker = _Maker(np.random.default_rng(seed))
    rng = maker.rng
    rows = int(rng.integers(1, 5))
    batch = "batch" if rng.random() < 0.3 else rows
    inputs = [_Matrix(f"x{i}", maker.pick(_WIDTHS)) for i in range(rng.integers(1, 3))]
    feeds = {x.name: rng.uniform(-1, 1, (rows, x.width)).astype(np.float32) for x in inputs}

    nodes, pool = [], list(inputs)
    size = rng.integers(5, 36)
    while len(nodes) < size:
        pool.append(maker.step(nodes, pool, depth=0))

    used = {name for node in nodes for name in node.input}
    computed = pool[len(inputs) :]
    # Most unused values become outputs; the others stay as dead nodes.
    outputs = [v for v in computed[:-1] if rng.random() < (0.1 if v.name in used else 0.7)]
    outputs.append(computed[-1])
    declared = [_declare(x, batch) for x in inputs]
    if maker.has_flag:
        declared.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
        feeds["flag"] = np.array(rng.random() < 0.5)
    results = [_declare(y, batch) for y in outputs]
    graph = helper.make_graph(nodes, f"random_{seed}", declared, results, maker.weights)
    opsets, functions = (_OPSETS, _functions()) if maker.has_calls else (_OPSETS[:1], [])
    return helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=functions), feeds


class _Maker:
    def __init__(self, rng):
        self.rng = rng
        self.weights = []
        self.has_flag = self.has_calls = False
        self._count = 0

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def step(self, nodes, pool, depth):
        """Append a few nodes that compute one more matrix from those in the pool."""
        x = self.pick(pool[-3:] if self.rng.random() < 0.7 else pool)
        steps = [self._unary, self._binary, self._binary, self._matmul, self._matmul, self._bias]
        steps += [self._views, self._transposes, self._reshape_by_shape, self._call, self._split]
        if depth < 2:
            steps += [self._if, self._loop][: 2 - depth]
        return self.pick(steps)(nodes, pool, x, depth)

    def _name(self, stem):
        self._count += 1
        return f"{stem}_{self._count}"

    def _add(self, nodes, op_type, *inputs, **attributes):
        output = self._name(op_type.lower())
        nodes.append(helper.make_node(op_type, inputs, [output], self._name("n"), **attributes))
        return output

    def _constant(self, array):
        self.weights.append(numpy_helper.from_array(array, self._name("w")))
        return self.weights[-1].name

    def _weight(self, *shape):
        return self._constant((self.rng.uniform(-1, 1, shape) / shape[0] ** 0.5).astype(np.float32))

    def _peer(self, pool, x):
        return self.pick([other for other in pool if other.width == x.width])

    def _unary(self, nodes, pool, x, depth):
        op_type = self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Softmax", "LeakyRelu"])
        attributes = {"alpha": self.pick([0.1, 0.2])} if op_type == "LeakyRelu" else {}
        return x._replace(name=self._add(nodes, op_type, x.name, **attributes))

    def _binary(self, nodes, pool, x, depth):
        op_type, other = self.pick(["Add", "Sub", "Mul", "Max"]), self._peer(pool, x).name
        if op_type == "Mul":
            other = self._add(nodes, "Tanh", other)
        return x._replace(name=self._add(nodes, op_type, x.name, other))

    def _matmul(self, nodes, pool, x, depth):
        width = self.pick(_WIDTHS)
        fitting = [w.name for w in self.weights if list(w.dims) == [x.width, width]]
        shared = fitting and self.rng.random() < 0.3
        weight = self.pick(fitting) if shared else self._weight(x.width, width)
        return _Matrix(self._add(nodes, "MatMul", x.name, weight), width)

    def _bias(self, nodes, pool, x, depth):
        if self.rng.random() < 0.3:
            literal = numpy_helper.from_array(np.float32(self.rng.uniform(0.5, 1)))
            operand = self._add(nodes, "Constant", value=literal)
        else:
            operand = self._weight(x.width)
        return x._replace(name=self._add(nodes, self.pick(["Add", "Mul"]), x.name, operand))

    def _views(self, nodes, pool, x, depth):
        if self.rng.random() < 0.4:
            return x._replace(name=self._add(nodes, "Identity", x.name))
        target = self._constant(np.array([-1, 2, x.width // 2], np.int64))
        folded = self._add(nodes, "Reshape", x.name, target)
        if self.rng.random() < 0.5:
            folded = self._add(nodes, "Transpose", folded, perm=[0, 2, 1])
        return x._replace(name=self._add(nodes, "Flatten", folded))

    def _transposes(self, nodes, pool, x, depth):
        turned = self._add(nodes, "Tanh", self._add(nodes, "Transpose", x.name, perm=[1, 0]))
        return x._replace(name=self._add(nodes, "Transpose", turned, perm=[1, 0]))

    def _reshape_by_shape(self, nodes, pool, x, depth):
        flat = self._add(nodes, "Reshape", x.name, self._constant(np.array([-1], np.int64)))
        shape = self._add(nodes, "Shape", self._peer(pool, x).name)
        return x._replace(name=self._add(nodes, "Reshape", self._add(nodes, "Sin", flat), shape))

    def _split(self, nodes, pool, x, depth):
        halves = [self._name("half"), self._name("half")]
        nodes.append(helper.make_node("Split", [x.name], halves, axis=1, num_outputs=2))
        return x._replace(name=self._add(nodes, "Concat", *reversed(halves), axis=1))

    def _call(self, nodes, pool, x, depth):
        self.has_calls = True
        if self.rng.random() < 0.5:
            return x._replace(name=self._add(nodes, "Leak", x.name, domain="local", slope=0.3))
        other = self._peer(pool, x).name
        return x._replace(name=self._add(nodes, "Gate", x.name, other, domain="local"))

    def _body(self, pool, x, depth):
        """Nodes that capture from the pool, and their result, which is as wide as x."""
        nodes = []
        inner = self.step(nodes, pool, depth + 1)
        mixed = self._add(nodes, "MatMul", inner.name, self._weight(inner.width, x.width))
        result = self._add(nodes, "Tanh", self._add(nodes, "Add", mixed, x.name))
        return nodes, x._replace(name=result)

    def _if(self, nodes, pool, x, depth):
        self.has_flag = True
        branches = {}
        for branch in ("then_branch", "else_branch"):
            body, result = self._body(pool, x, depth)
            branches[branch] = helper.make_graph(body, self._name(branch), [], [_declare(result)])
        return x._replace(name=self._add(nodes, "If", "flag", **branches))

    def _loop(self, nodes, pool, x, depth):
        state, going = x._replace(name=self._name("state")), self._name("going")
        body, result = self._body([*pool, state], state, depth)
        still_going = self._add(body, "Identity", going)
        inputs = [
            helper.make_tensor_value_info(self._name("turn"), TensorProto.INT64, []),
            helper.make_tensor_value_info(going, TensorProto.BOOL, []),
            _declare(state),
        ]
        outputs = [
            helper.make_tensor_value_info(still_going, TensorProto.BOOL, []),
            _declare(result),
        ]
        graph = helper.make_graph(body, self._name("body"), inputs, outputs)
        turns = self._constant(np.array(self.rng.integers(1, 4), np.int64))
        start = self._constant(np.array(True))
        return x._replace(name=self._add(nodes, "Loop", turns, start, x.name, body=graph))


def _declare(matrix, batch=None):
    return helper.make_tensor_value_info(matrix.name, TensorProto.FLOAT, [batch, matrix.width])


def _functions():
    leaky = helper.make_node("LeakyRelu", ["x"], ["y"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    gate = [
        helper.make_node("Leak", ["a"], ["leaked"], domain="local", slope=0.05),
        helper.make_node("Sigmoid", ["b"], ["open"]),
        helper.make_node("Mul", ["leaked", "open"], ["y"]),
    ]
    return [
        helper.make_function("local", "Leak", ["x"], ["y"], [leaky], _OPSETS[:1], ["slope"]),
        helper.make_function("local", "Gate", ["a", "b"], ["y"], gate, _OPSETS),
    ]
