"""An edited model passes ONNX's checker, and declares what it really computes."""

import contextlib
import random

import numpy as np
import onnx
import onnx_ir
import pytest

from buildcache import ir
from buildcache.errors import GraphError
from tests.support.graphs import BRANCHES, load, node, run, value
from tests.support.random_graphs import random_model

WIDE = "(float[n,3] x) => (float[n,3] y)"
FEEDS = {"x": np.ones((2, 3), np.float32)}


def new(op_type, *inputs, domain="", **attributes):
    return ir.Node(domain, op_type, inputs, onnx_ir.convenience.convert_attributes(attributes))


def half():
    return new("Cast", to=onnx.TensorProto.FLOAT16)


def declared(port):
    return port.dtype.numpy().name, ir.describe(port).shape


def check(model, feeds=FEEDS):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert b"buildcache.edited" not in proto.SerializeToString()
    assert ir.fingerprint(ir.load(proto)) == ir.fingerprint(model)
    for port, result in zip(model.graph.outputs, run(proto, feeds).values(), strict=True):
        dtype, shape = declared(port)
        assert dtype == result.dtype.name
        assert all(a == b for a, b in zip(shape, result.shape, strict=True) if isinstance(a, int))


def annotated(*arguments):
    proto = ir.to_proto(load(*arguments))
    return ir.load(onnx.shape_inference.infer_shapes(proto))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (half, ("float16", ("n", 3))),
        (lambda: new("Transpose"), ("float32", (3, "n"))),
        (lambda: new("ArgMax", keepdims=0), ("int64", (3,))),
        (lambda: new("Gelu", domain="com.microsoft"), ("float32", (None, None))),
        (lambda: new("Binarizer", domain="ai.onnx.ml"), ("float32", ("n", 3))),
    ],
)
def test_a_node_after_an_output_declares_it_at_once(make, expected):
    model = load("y = Relu(x)", WIDE)
    ir.insert_after(model.graph.outputs[0], added := make())
    assert declared(model.graph.outputs[0]) == expected and added.domain in model.opset_imports
    check(model)


@pytest.mark.parametrize("make", [half, lambda: new("Transpose"), lambda: new("ReduceSum")])
@pytest.mark.parametrize("place", ["main graph", "before a call", "function"])
def test_a_change_reaches_all_that_follows(make, place):
    model = annotated("a = Relu(x) b = Neg(a) y = Abs(b)", WIDE)
    if place != "main graph":
        ir.extract(model, list(model.graph)[place == "before a call" :], "part")
    ir.insert_after(value(model, "a"), make())
    check(model)


def test_a_change_reaches_subgraphs_and_leaves_them():
    model = annotated(BRANCHES)
    ir.insert_after(model.graph.inputs[0], half())
    ir.insert_after(value(model, "p"), new("Gelu", domain="com.microsoft"))
    check(model, None)
    assert declared(model.graph.outputs[0])[0] == "float16"


def test_a_graph_may_be_ill_typed_between_two_edits():
    model = annotated("y = Add(x, x)", WIDE)
    ir.insert_before(node(model, "y"), 0, half())
    ir.disconnect(node(model, "y"), 1)
    assert "Cast" in ir.to_text(model)
    ir.connect(node(model, "y").inputs[0], node(model, "y"), 1)
    check(model)


def test_a_declaration_that_says_more_than_inference_stays():
    model = load("a = Relu(x) y = NonZero(a)", "(float[n,3] x) => (int64[2,found] y)")
    ir.insert_after(value(model, "a"), new("Abs"))
    check(model)
    assert declared(model.graph.outputs[0]) == ("int64", (2, "found"))


def test_added_outputs_are_declared():
    model = load("a = Shape(x) y = Relu(x)", WIDE)
    builder = ir.GraphBuilder().node("z", "Transpose", "y")
    builder.node("g", "Gelu", "z", domain="com.microsoft").add_to(model.graph, "a", "z", "g")
    assert list(map(declared, model.graph.outputs[1:3])) == [("int64", (2,)), ("float32", (3, "n"))]
    check(model)


def test_no_dtype_is_guessed_that_onnxruntime_would_refuse():
    builder = ir.GraphBuilder().input("x", np.float32, [2, 3]).constant("s", np.float32(1))
    builder.constant("zero", np.int8(0))
    builder.node("q", "QuantizeLinear", "x", "s", "zero", domain="com.microsoft")
    check(builder.build("q"))


def test_constants_are_put_where_onnx_allows_them():
    scaled = load("y = Mul(x, w)", f"{WIDE} <float w = {{2}}>").graph
    old, nested = load("y = Relu(x)", WIDE), load("y = Relu(x)", WIDE)
    old.ir_version = 3
    ir.extract(nested, nested.graph, "part")
    for model in (old, nested):
        ir.expand(model, node(model, "y"), scaled)
        check(model)


def test_detached_nodes_are_not_written_until_they_are_connected_again():
    model = load("a = Relu(x) b = Neg(a) y = Abs(b)", WIDE)
    a, b, _ = model.graph
    ir.isolate(a, [0])
    ir.replace_ports(b, new("Sin", None))
    check(model)
    assert [each.op_type for each in ir.load(model).graph] == ["Sin", "Abs"]
    ir.connect(model.graph.inputs[0], a, 0)
    assert len(model.graph) == 4 and len(ir.to_proto(model).graph.node) == 3


def random_edit(rng, model, floats):
    """An edit that asks for nothing ill-typed. `floats` names the nodes that give float32."""
    live = [n for n in ir.find_nodes(model) if n.name in floats and all(n.inputs)]
    some, graph, name = rng.choice(live), model.graph, f"new{rng.random()}"
    result, output = some.outputs[0], rng.choice(graph.outputs)
    keeping = rng.choice([new("Neg"), new("Gelu", domain="com.microsoft"), new("Identity")])
    changing = rng.choice([half(), new("Transpose"), new("Shape"), new("Flatten", axis=0)])
    body = "m = Mul(x, w) y = Neg(m)", "(float[7] x) => (float[7] y) <float w = {2}>"

    def insert_then(edit):
        ir.insert_after(result, keeping)
        edit()

    def expand():
        replacement = load(*body).graph
        replacement.opset_imports.clear()
        ir.expand(model, keeping, replacement)

    def after_an_output():
        builder = ir.GraphBuilder().node(name, "Identity", output.name)
        ir.insert_after(builder.add_to(graph, name)[0].outputs[0], changing)

    rng.choice(
        [
            lambda: ir.insert_after(result, keeping),
            lambda: insert_then(lambda: ir.isolate(keeping, [0])),
            lambda: insert_then(lambda: ir.replace_uses(keeping.outputs[0], result)),
            lambda: insert_then(
                lambda: ir.replace_ports(keeping, new("Abs", None), keep_order=True)
            ),
            lambda: insert_then(lambda: ir.insert_before(keeping, 0, new("Sin"))),
            lambda: insert_then(expand),
            after_an_output,
            lambda: ir.GraphBuilder().node(name, "Size", result.name).add_to(graph, name),
            lambda: ir.add_control_edge(some, rng.choice(list(some.graph))),
            lambda: ir.extract(model, [some, rng.choice(live)], name),
            lambda: ir.unfold(model, rng.choice(ir.find_nodes(graph))),
        ]
    )()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_edits_leaves_a_valid_model(seed):
    rng, (proto, feeds) = random.Random(seed), random_model(seed)
    typed = ir.load(onnx.shape_inference.infer_shapes(proto))
    model = typed if seed % 2 else ir.load(proto)
    floats = set()
    for index, pair in enumerate(zip(ir.find_nodes(model), ir.find_nodes(typed), strict=True)):
        pair[0].name = f"n{index}"
        if pair[1].outputs[0].type == onnx_ir.TensorType(ir.DataType.FLOAT):
            floats.add(pair[0].name)
    for _ in range(12):
        with contextlib.suppress(GraphError):
            random_edit(rng, model, floats)
        if rng.random() < 0.3:
            onnx.checker.check_model(ir.to_proto(model), full_check=True)
    check(model, feeds)
