"""A whole graph's kernel serves a graph that declares more, and none that declares otherwise."""

import onnx
import pytest

from tests.support.models import check, mlp, parse, random

FEEDS = {"x": random(8, 16)}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("weights", ["baked", "bound"])
@pytest.mark.parametrize("declare", [lambda model: model, onnx.shape_inference.infer_shapes])
def test_an_open_kernel_serves_a_static_graph(engine, weights, declare, compiles):
    options = {"weights": weights, "session": {"engine": engine}}
    check(declare(mlp()), FEEDS, "built", **options)
    for batch in (8, "rows"):
        check(declare(mlp(batch=batch)), FEEDS, "relinked", **options)
    check(declare(mlp(batch=8)), FEEDS, "hit", **options)
    assert len(compiles) == 1


def test_a_static_kernel_does_not_serve_an_open_graph():
    check(mlp(batch=8), FEEDS, "built")
    check(mlp(), {"x": random(3, 16)}, "built")


def added(x, z):
    return parse(f"g (float[{x}, 4] x, float[{z}, 4] z) => (float[?, 4] y) {{ y = Add(x, z) }}")


@pytest.mark.parametrize(
    ("x", "z", "outcome"),
    [(8, 8, "relinked"), (8, 1, "built"), ("a", "b", "built"), ("?", "?", "built")],
)
def test_dimensions_of_one_name_must_be_equal(x, z, outcome):
    check(added("n", "n"), {"x": random(2, 4), "z": random(2, 4)}, "built")
    check(added(x, z), {"x": random(8, 4), "z": random(8 if z == 8 else 1, 4)}, outcome)


def test_a_kernel_that_believed_a_stale_shape_serves_no_other_graph():
    def measuring(rows, inner):
        body = "a = Neg(x) y = Shape(a)"
        model = parse(f"g (float[{rows}, 16] x) => (int64[2] y) {{ {body} }}")
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [inner, 16]))
        return model

    check(measuring("n", 1), {"x": random(1, 16)}, "built")
    assert check(measuring(8, 8), FEEDS, "built").run(FEEDS)["y"].tolist() == [8, 16]


def test_a_name_that_an_option_fixes_is_no_wildcard():
    options = {"engine_options": {"dimensions_by_name": {"batch": 2}}}
    check(mlp(), {"x": random(2, 16)}, "built", **options)
    check(mlp(batch=8), FEEDS, "built", **options)
