"""Folding, binding and cutting keep low-precision rounding, and quantised operators fused."""

import numpy as np
import pytest
from onnx import TensorProto

from buildcache.engines.onnxruntime import OnnxRuntime
from tests.support.models import check, parse, random, since_onnxruntime
from tests.support.tasks import labels_of, retrained

FEEDS = {"x": random(4, 32)}
REWRITES = [
    {"weights": "bound"},
    {"partition": "blocks"},
    {"partition": "blocks", "weights": "bound"},
    {"partition": "nodes", "weights": "bound"},
]
each_rewrite = pytest.mark.parametrize("options", REWRITES, ids=lambda o: "-".join(o.values()))


def graph(body, opset=21, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    return parse(f"{header} g (float[4, 32] x) => (float[4, 32] y) {{ {body} }}", **initializers)


@pytest.fixture
def operators(monkeypatch):
    """Those that onnxruntime's optimiser left in each kernel."""
    found = []

    def recording(*arguments, real=OnnxRuntime.compile):
        binary = real(*arguments)
        found.extend(binary.info["operators"])
        return binary

    monkeypatch.setattr(OnnxRuntime, "compile", recording)
    return found


@each_rewrite
@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT8"])
def test_a_weight_quantised_in_the_graph(kind, options):
    quantise = f"q = QuantizeLinear<output_dtype={getattr(TensorProto, kind)}>(w, s)"
    body = f"{quantise} d = DequantizeLinear(q, s) y = MatMul(x, d)"
    check(graph(body, w=random(32, 32), s=np.float32(0.05)), FEEDS, **options)


@each_rewrite
@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "FLOAT8E4M3FN"])
@pytest.mark.parametrize("late", [False, True])
@since_onnxruntime("1.30", "aborts on one of these")
def test_a_weight_cast_down_and_up_is_rounded(kind, late, options):
    down = f"h = Cast<to={getattr(TensorProto, kind)}>(w) t = Transpose(h)"
    up = "f = CastLike(t, x)" if late else "f = Cast<to=1>(t)"
    check(graph(f"{down} {up} y = Add(x, f)", w=random(32, 4)), FEEDS, **options)


@each_rewrite
@pytest.mark.parametrize("start", ["w", "c", "h"], ids=["weight", "literal", "input"])
def test_a_chain_of_halves_is_rounded_only_where_the_engine_would(start, options):
    sources = "c = Constant<value=float16[1]{15001}>() h = Cast<to=10>(x)"
    chain = f"m = Mul({start}, {start}) s = Sin(m) a = Add(s, h) t = Tanh(a) y = Cast<to=1>(t)"
    check(graph(f"{sources} {chain}", w=random(32).astype(np.float16)), FEEDS, **options)


def test_weights_that_are_only_stored_as_halves_are_still_bound(compiles):
    for seed, outcome in enumerate(("built", "relinked")):
        weight = random(32, 32, seed=seed).astype(np.float16)
        model = graph("t = Transpose(w) f = Cast<to=1>(t) y = MatMul(x, f)", w=weight)
        check(model, FEEDS, outcome, weights="bound")
    assert compiles == [["MatMul"]]


def quantised_layers(dtype, seed=0, layers=3):
    def pair(source, result):
        levels = f"{result}q = QuantizeLinear({source}, s, z)"
        return f"{levels} {result} = DequantizeLinear({result}q, s, z)"

    body = [f"image = Reshape(x, square) {pair('image', 'a0')}"]
    constants = {"s": np.float32(0.05), "z": dtype(128 if dtype is np.uint8 else 0)}
    constants |= {"ws": np.float32(0.005), "wz": np.int8(0), "square": [1, 8, 4, 4]}
    for n in range(layers):
        constants[f"w{n}"] = (random(8, 8, 1, 1, seed=[seed, n]) * 20).astype(np.int8)
        body.append(f"d{n} = DequantizeLinear(w{n}, ws, wz) c{n} = Conv(a{n}, d{n})")
        body.append(pair(f"c{n}", f"a{n + 1}"))
    return graph(f"{' '.join(body)} y = Reshape(a{layers}, flat)", 19, **constants, flat=[4, 32])


@each_rewrite
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_convolutions_stay_fused(dtype, options, operators):
    check(quantised_layers(dtype), FEEDS, **options)
    convolutions = [name for name in operators if "Conv" in name]
    assert convolutions and all("QLinear" in name for name in convolutions)


def test_quantised_layers_are_still_blocks_that_other_weights_reuse():
    options = {"partition": "blocks", "weights": "bound"}
    built = check(quantised_layers(np.uint8, layers=6), FEEDS, "built", **options)
    assert len(labels_of(built)) >= 6 and built.report.kernels_compiled <= 3
    check(quantised_layers(np.uint8, seed=1, layers=6), FEEDS, "relinked", **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", REWRITES[:3], ids=str)
def test_openvino_is_shown_whole_quantised_operators(options, compiles, monkeypatch):
    from buildcache.engines.openvino import OpenVino

    bound = []

    def recording(self, region, folder, real=OpenVino.compile):
        bound.append(region.bound)
        return real(self, region, folder)

    monkeypatch.setattr(OpenVino, "compile", recording)
    session = {"engine": "openvino"}
    check(quantised_layers(np.uint8), FEEDS, session=session, tolerance=0.11, **options)
    assert not any(bound)
    assert all(ops.count("DequantizeLinear") >= 2 * ops.count("Conv") for ops in compiles)


@each_rewrite
@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
def test_a_matrix_that_alone_is_quantised(product, options):
    matrix = (random(32, 32) * 30).astype(np.int8)
    body = f"n = Neg(x) d = DequantizeLinear(w, s) y = {product}(n, d)"
    check(graph(body, w=matrix, s=np.float32(0.02)), FEEDS, **options)


@each_rewrite
@pytest.mark.parametrize(
    "middle",
    [
        "p = Gemm(a, w, b)",
        "p = Gemm(a, matrix, b)",
        "t = Transpose(w) m = Gemm(a, t) p = Relu(m)",
        "m = MatMul(a, w) p = Add(m, b)",
        "i = Dropout(a) m = Gemm(i, w, b) p = Cast<to=1>(m)",
        "i = Reshape(a, image) c = Conv(i, k) n = BatchNormalization(c, b, b, b, b) p = Flatten(n)",
        "i = Reshape(a, image) c = ConvTranspose(i, k, b) p = Flatten(c)",
        "i = Dropout(a) m = MatMul(i, matrix) p = LeakyRelu(m)",
        "i = LeakyRelu(a) m = Gemm(i, matrix) p = Cast<to=1>(m)",
        "i = LeakyRelu(a) m = Gemm(i, matrix) p = Sigmoid(m)",
    ],
)
def test_a_product_that_the_engine_quantises_by_what_surrounds_it(middle, options):
    """Each result is rounded finely, so that a weight which was quantised on one side shows."""
    first = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)"
    matrix = "matrix = DequantizeLinear(levels, fine, z)" * ("matrix" in middle)
    last = "r = QuantizeLinear(p, fine, z) y = DequantizeLinear(r, fine, z)"
    constants = {"s": np.float32(0.03), "fine": np.float32(0.01), "z": np.int8(0)}
    constants |= {"w": random(32, 32) / 8, "k": random(32, 32, 1, 1) / 8, "image": [4, 32, 1, 1]}
    constants |= {"b": abs(random(32)) + 0.5, "levels": (random(32, 32) * 20).astype(np.int8)}
    check(graph(f"{first} {matrix} {middle} {last}", 19, **constants), FEEDS, **options)


def test_a_scale_that_no_fusion_needs_is_still_bound():
    table = (random(4, 32) * 30).astype(np.int8)
    model = graph("d = DequantizeLinear(w, s) y = Add(x, d)", w=table, s=np.float32(0.02))
    check(model, FEEDS, "built", weights="bound")
    check(retrained(model), FEEDS, "relinked", weights="bound")
