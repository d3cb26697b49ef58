"""Regions that GE's node cache would confuse each get their own kernel."""

import numpy as np
import onnx
import onnx_ir
import pytest

import buildcache
from buildcache import ir
from tests.support.models import assert_same, build, check, parse, random, reference
from tests.support.tasks import tasks_of

FEEDS = {"x": random(2, 3)}
each_partition = pytest.mark.parametrize("partition", ["whole", "nodes"])


def graph(body, result="float[2, 3] y", **initializers):
    return parse(f"g (float[2, 3] x) => ({result}) {{ {body} }}", **initializers)


def encoder(*keys):
    text = f"""<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 2]>
        g (string[2] x) => (int64[2] y) {{
            y = ai.onnx.ml.LabelEncoder <keys_strings = {list(keys)}, values_int64s = [1, 2]> (x)
        }}"""
    return parse(text.replace("'", '"'))


@each_partition
def test_strings_are_not_run_together(partition):
    feeds = {"x": np.array(["ab", "bc"], object)}
    for model in (encoder("ab", "c"), encoder("a", "bc")):
        check(model, feeds, "built", partition=partition)


def filled(value):
    body = f"s = Shape(x) y = ConstantOfShape <value = float[1] {{{value}}}> (s)"
    return graph(body)


def branch(op_type):
    then, otherwise = (f"b () => (float[2, 3] r) {{ r = {op}(x) }}" for op in (op_type, "Abs"))
    return graph(f"y = If <then_branch = {then}, else_branch = {otherwise}> (c)", c=np.array(True))


def normalised(epsilon):
    body = f"t = Mul(x, tiny) y = LayerNormalization <epsilon = {epsilon:.12f}> (t, w)"
    return graph(body, w=np.ones(3, np.float32), tiny=np.float32(1e-4))


def pooled(attributes):
    body = f"u = Unsqueeze(x, at) y = MaxPool <kernel_shape = [1, 1], {attributes}> (u)"
    return graph(body, "float[1, 1, a, b] y", at=np.array([0, 1]))


def split(used):
    return graph(f"a, b = Split(x) y = Neg({used})", "float[1, 3] y")


def quantised(code, dtype):
    return graph(f"y = Cast <to = {code}> (x)", f"{dtype}[2, 3] y")


LIMIT = np.float32(0.1)
PAIRS = {
    "where a list of numbers ends": (
        pooled("dilations = [1, 1], strides = [1, 2]"),
        pooled("dilations = [1, 2], strides = [1, 1]"),
    ),
    "a tensor attribute": (filled(1.0), filled(2.0)),
    "a graph attribute": (branch("Neg"), branch("Relu")),
    "floats closer than a millionth": (normalised(1e-7), normalised(2e-7)),
    "the type of an output": (quantised(6, "int32"), quantised(7, "int64")),
    "which output is used": (split("a"), split("b")),
    "the port of a constant": (graph("y = Sub(x, c)", c=LIMIT), graph("y = Sub(c, x)", c=LIMIT)),
    "the port of an optional input": (
        graph("y = Clip(x, c)", c=LIMIT),
        graph("y = Clip(x, , c)", c=LIMIT),
    ),
    "the sign of zero": (
        graph("y = Div(x, c)", c=np.float32(0.0)),
        graph("y = Div(x, c)", c=np.float32(-0.0)),
    ),
    "the operator set": tuple(
        parse("g (float[2, 3] x) => (float[2, 3] y) { y = Softmax <axis = 0> (x) }", opset)
        for opset in (11, 13)
    ),
}


@pytest.mark.slow
@each_partition
@pytest.mark.parametrize("difference", PAIRS)
def test_regions_that_differ_only_in(difference, partition):
    with buildcache.Session() as session:  # one session, so that the memory tier is asked too
        for model in PAIRS[difference]:
            built = session.build(model, partition=partition)
            assert built.report.outcome == "built"
            assert_same(built.run(FEEDS), reference(model, FEEDS))


def kernel_with(attribute):
    """The kernel of a call whose attribute the function ignores, so that it can be anything."""
    model = parse(
        """<ir_version: 9, opset_import: ["": 17, "local": 1]>
        g (float[2, 3] x) => (float[2, 3] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 17]>
        F <a> (v) => (r) { r = Neg(v) }"""
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("a", attribute))
    return tasks_of(check(model, FEEDS, partition="nodes"))[0].kernel


@pytest.mark.slow
def test_attributes_are_typed_and_nested_lists_are_framed():
    def nested(*rows):
        return [onnx.numpy_helper.from_array(np.array(row)) for row in rows]

    values = [1, 1.0, "1", [1], [1.0], ["1"], b"\xff", b"\xfe", nested([1])[0], nested([1])]
    values += [nested([1], [2, 3]), nested([1, 2], [3])]
    values += [nested([1.0], [2.0, 3.0]), nested([1.0, 2.0], [3.0])]
    assert len(set(map(kernel_with, values))) == len(values)


@each_partition
def test_later_edits_to_a_node_are_seen(partition):
    model = ir.load(graph("y = LeakyRelu <alpha = 0.1> (x)"))
    with buildcache.Session() as session:

        def compiled_afresh(feeds):
            built = session.build(model, partition=partition)
            assert built.report.kernels_compiled == 1
            assert_same(built.run(feeds), reference(ir.to_proto(model), feeds), 1e-3)

        compiled_afresh(FEEDS)
        model.graph[0].attributes["alpha"] = onnx_ir.AttrFloat32("alpha", 0.5)
        compiled_afresh(FEEDS)
        model.graph.inputs[0].dtype = model.graph.outputs[0].dtype = ir.DataType.FLOAT16
        compiled_afresh({"x": FEEDS["x"].astype(np.float16)})


@pytest.mark.parametrize(
    "annotation", [{"format": "NC"}, {"origin_format": "NC"}, {"origin_shape": (3, 2)}]
)
def test_formats_and_origin_shapes_count(annotation, compiles):
    model = ir.load(graph("y = Neg(x)"))
    build(model, partition="nodes")
    ir.annotate(model.graph.inputs[0], **annotation)
    build(model, partition="nodes")
    assert len(compiles) == 2


def test_build_options_count(compiles):
    for deterministic in (False, True):
        build(graph("y = Neg(x)"), engine_options={"use_deterministic_compute": deterministic})
    assert len(compiles) == 2


def test_a_fused_region_is_shared_across_graphs_and_sessions(compiles):
    layer = "p = MatMul({0}, w) q = Add(p, b) {1} = Relu(q)"
    weights = {"w": random(3, 3), "b": random(3)}
    check(graph(layer.format("x", "y"), **weights), FEEDS, "built", partition="blocks")
    other = graph(f"h = Tanh(x) i = Gemm(h, w) {layer.format('i', 'y')}", **weights)
    assert check(other, FEEDS, "built", partition="blocks").report.kernels_reused == 1
    assert compiles == [["MatMul", "Add", "Relu"], ["Tanh", "Gemm"]]
