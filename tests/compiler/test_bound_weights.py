"""What binding takes out of a kernel's key, and what it must leave in."""

import numpy as np
import pytest

from tests.support.models import assert_same, build, check, mlp, parse, random, reference
from tests.support.tasks import retrained

FEEDS = {"x": random(4, 6)}
each_partition = pytest.mark.parametrize("partition", ["whole", "blocks", "nodes"])


def graph(body, **initializers):
    return parse(f"g (float[4, 6] x) => (float[a, b] y) {{ {body} }}", **initializers)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "iree"])
def test_other_weights_compile_nothing(engine, compiles):
    options, feeds = {"weights": "bound", "session": {"engine": engine}}, {"x": random(3, 16)}
    first = check(mlp(), feeds, "built", **options)
    second = check(mlp(seed=1), feeds, "relinked", **options)
    check(mlp(seed=1), feeds, "hit", **options)
    assert (len(compiles), second.report.kernels_compiled) == (1, 0)
    assert_same(first.run(feeds), reference(mlp(), feeds))


def test_baked_weights_are_in_the_key(compiles):
    for seed in (0, 1):
        check(mlp(seed), {"x": random(3, 16)}, "built", weights="baked")
    assert len(compiles) == 2


def literal(value):
    return graph(f"c = Constant <value = float {{{value}}}> () y = Mul(x, c)")


def reshape(*target):
    return graph("a = Neg(x) b = Reshape(a, to) y = Softmax(b)", to=np.array(target))


def cast_reshape(*target):
    body = "n = Cast <to = 7> (size) b = Reshape(x, n) y = Softmax(b)"
    return graph(body, size=np.array(target, np.float32))


def resize(*scales):
    return graph("y = Resize(x, , scales)", scales=np.array(scales, np.float32))


def power(exponent):
    return graph("y = Pow(x, e)", e=np.float32(exponent))


def gather(*rows):
    return graph("y = Gather(x, rows)", rows=np.array(rows))


@pytest.mark.slow
@each_partition
@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(literal(2.0), literal(3.0), id="literal"),
        pytest.param(reshape(3, 8), reshape(8, 3), id="Reshape target"),
        pytest.param(cast_reshape(3, 8), cast_reshape(8, 3), id="target from floats"),
        pytest.param(resize(1, 2), resize(2, 1), id="Resize scales"),
        pytest.param(power(2), power(3), id="exponent"),
        pytest.param(gather(0, 1), gather(3, 2), id="indices"),
    ],
)
def test_a_changed_structural_constant_is_compiled(old, new, partition):
    for model in (old, new):
        check(model, FEEDS, "built", weights="bound", partition=partition)


@each_partition
def test_a_weight_that_decides_a_shape_inside_a_function(partition):
    text = """<ir_version: 9, opset_import: ["": 17, "local": 1]>
        g (float[4, 6] x) => (float[a, b] y) { h = local.Grow(x, scales) y = Softmax(h) }
        <domain: "local", opset_import: ["": 17]>
        Grow (v, s) => (r) { r = Resize(v, , s) }"""
    for scales in ([1, 2], [2, 1]):
        model = parse(text, scales=np.array(scales, np.float32))
        check(model, FEEDS, weights="bound", partition=partition)


@each_partition
def test_tied_weights_and_untied_ones_are_not_confused(partition):
    v, w = random(6, 6, seed=1), random(6, 6, seed=2)
    body = "h = MatMul(x, v) y = MatMul(h, w)"
    tied = graph("h = MatMul(x, v) y = MatMul(h, v)", v=v)
    for model in (graph(body, v=v, w=v), graph(body, v=v, w=w), tied, graph(body, v=w, w=v)):
        check(model, FEEDS, weights="bound", partition=partition)


def test_weights_kept_in_constant_nodes_are_bound_too():
    def model(seed):
        values = ", ".join(map(str, random(6 * 64, seed=seed)))
        return graph(f"w = Constant <value = float[6, 64] {{{values}}}> () y = MatMul(x, w)")

    check(model(0), FEEDS, "built", weights="bound")
    check(model(1), FEEDS, "relinked", weights="bound")


def test_work_on_weights_alone_is_done_at_link_time(compiles):
    model = graph("t = Transpose(w) s = Mul(t, t) y = MatMul(x, s)", w=random(5, 6))
    check(model, FEEDS, "built", weights="bound")
    check(retrained(model), FEEDS, "relinked", weights="bound")
    assert compiles == [["MatMul"]]


@pytest.mark.parametrize("bias", ["", ", b"])
def test_a_batch_normalisation_is_folded_into_its_convolution(bias, compiles):
    body = f"c = Conv(x, w{bias}) n = BatchNormalization <epsilon = 0.1> (c, g, s, m, v) y = Neg(n)"
    for seed, outcome in enumerate(("built", "relinked")):
        vectors = {name: random(3, seed=[seed, ord(name)]) ** 2 for name in "bgsmv"}
        text = f"g (float[1, 2, 5, 5] x) => (float[1, 3, 3, 3] y) {{ {body} }}"
        model = parse(text, w=random(3, 2, 3, 3, seed=seed), **vectors)
        check(model, {"x": random(1, 2, 5, 5)}, outcome, weights="bound", tolerance=1e-4)
    assert compiles == [["Conv", "Neg"]]


@each_partition
@pytest.mark.parametrize("weights", ["baked", "bound"])
def test_an_input_with_a_default_can_still_be_given(partition, weights):
    for seed in (0, 1):
        text = "g (float[4, 6] x, float[6] b) => (float[4, 6] y) { n = Neg(b) y = Add(x, n) }"
        model = parse(text, b=random(6, seed=seed))
        built = build(model, weights=weights, partition=partition)
        for feeds in (FEEDS, {**FEEDS, "b": random(6, seed=9)}, FEEDS):
            assert_same(built.run(feeds), reference(model, feeds))
