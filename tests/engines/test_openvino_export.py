"""What OpenVINO's export would lose, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from buildcache.engines import create_engine
from tests.support.kernels import aligned, assert_same, floats, launcher, parse, reference

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = floats(5, 2, 4)


def weights(op, directions=1):
    rows = 8 * GATES[op]
    return {"w": floats(directions, rows, 4, seed=1) / 2, "r": floats(directions, rows, 8) / 2}


def check(model, *inputs):
    run = launcher(create_engine("openvino", {}), model)
    assert_same(run(*inputs), reference(model, *inputs))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ["5, 2", "T, B"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_a_batch_of_sequences_survives_the_export(op, direction, sizes):
    text = f"""(float[{sizes}, 4] x) => (float[T, D, B, 8] y, float[D, B, 8] last) {{
        y, last = {op}<hidden_size = 8, direction = "{direction}">(x, w, r)
    }}"""
    check(parse(text, **weights(op, 2 if direction == "bidirectional" else 1)), X)


@pytest.mark.parametrize(
    "after",
    [
        "y = Squeeze(all, one)",
        "y = Relu(all)",
        "t = Transpose<perm = [0, 2, 1, 3]>(all) y = Reshape(t, flat)",
        "s = Squeeze(all, one) y = LSTM<hidden_size = 8>(s, r, r)",
        "s = Squeeze(all, one) y = Unsqueeze(s, one)",
    ],
)
def test_whatever_follows_a_sequence(after):
    text = f"(float[5, 2, 4] x) => (float[] y) {{ all = LSTM<hidden_size = 8>(x, w, r) {after} }}"
    check(parse(text, one=aligned([1]), flat=aligned([0, 0, -1]), **weights("LSTM")), X)


def test_a_sequence_inside_a_branch():
    text = """(float[5, 2, 4] x, bool flag) => (float[5, 1, 2, 8] y) {
        y = If(flag) <
            then_branch = a () => (float[5, 1, 2, 8] p) { p = LSTM<hidden_size = 8>(x, w, r) },
            else_branch = b () => (float[5, 1, 2, 8] q) {
                negated = Neg(x)
                q = LSTM<hidden_size = 8>(negated, w, r)
            }
        >
    }"""
    for flag in True, False:
        check(parse(text, **weights("LSTM")), X, aligned(flag))


@pytest.mark.parametrize("sizes", ["2, 4, 3", "B, 4, S"])
@pytest.mark.parametrize("attributes", ["interleaved = 0", "interleaved = 1"])
def test_a_rotary_embedding_keeps_its_half_tables(sizes, attributes):
    text = f"""(float[{sizes}, 32] x, int64[B, S] at) => (float[{sizes}, 32] y) {{
        y = RotaryEmbedding<{attributes}>(x, cos, sin, at)
    }}"""
    model = parse(text, opset=23, cos=floats(9, 16), sin=floats(9, 16, seed=1))
    model.graph.node[0].name = "rotación"
    check(model, floats(2, 4, 3, 32), aligned([[0, 4, 8], [1, 2, 3]]))


@pytest.mark.parametrize("half", ["16", "H"])
def test_a_rotation_that_is_spelled_out(half):
    text = f"""(float[1, 4, S, 32] x, float[1, 1, S, {half}] cos, float[1, 1, S, {half}] sin)
        => (float[1, 4, S, 32] y) {{
        a, b = Split<axis = -1>(x, halves)
        ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(b, cos) as = Mul(a, sin)
        first = Sub(ac, bs)
        second = Add(bc, as)
        y = Concat<axis = -1>(first, second)
    }}"""
    tables = floats(1, 1, 3, 16), floats(1, 1, 3, 16, seed=1)
    check(parse(text, halves=aligned([16, 16])), floats(1, 4, 3, 32), *tables)


def test_a_rotation_inside_attention():
    text = """(float[1, 3, 64] q, float[1, 3, 32] k, float[1, 3, 32] v, float[1, 1, P, 32] pk,
        float[1, 1, P, 32] pv, int32[1] last, int32 total)
        => (float[1, 3, 64] y, float[1, 1, T, 32] nk, float[1, 1, T, 32] nv) {
        y, nk, nv = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>(q, k, v, pk, pv, last, total, cos, sin)
    }"""
    model = parse(text, cos=floats(9, 16), sin=floats(9, 16, seed=1))
    model.opset_import.add(domain="com.microsoft", version=1)
    new, past = [floats(1, 3, 32, seed=seed) for seed in (1, 2)], [floats(1, 1, 0, 32)] * 2
    check(model, floats(1, 3, 64), *new, *past, aligned([2], np.int32), aligned(3, np.int32))


@pytest.mark.parametrize("size", ["3", "N"])
def test_bfloat16_goes_in_and_out(size):
    model = parse(f"""(bfloat16[{size}] x) => (float[{size}] wide, bfloat16[{size}] narrow) {{
        wide = Cast<to = 1>(x)
        doubled = Add(wide, wide)
        narrow = Cast<to = 16>(doubled)
    }}""")
    x = aligned([1.5, -3, 2.0**100], ml_dtypes.bfloat16)
    assert_same(launcher(create_engine("openvino", {}), model)(x), [x.astype(np.float32), x + x])
