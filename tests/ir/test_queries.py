import random

import numpy as np
import onnx
import pytest

from buildcache import ir
from buildcache.errors import GraphError
from buildcache.ir._order import predecessors
from tests.support.graphs import (
    BRANCHES,
    X,
    add_random_control_edges,
    control_edges,
    load,
    names,
    node,
    parse,
    run,
    value,
)
from tests.support.random_graphs import random_model


def shared(graph):
    return [names(members) for members in ir.alias_classes(graph).values() if len(members) > 1]


def in_place(graph):
    return [(output.name, source.name) for output, source in ir.in_place_pairs(graph)]


def typed(body):
    return ir.load(onnx.shape_inference.infer_shapes(parse(body)))


def test_nodes_are_found_across_subgraphs():
    model = load(BRANCHES)
    [found] = ir.find_nodes(model, op_type="Abs")
    assert ir.parent_node(model, found.graph) is node(model, "y")
    assert ir.parent_node(model, model.graph) is None
    assert ir.find_nodes(model, name="q", op_type="Add") == []


def test_a_descriptor_has_defaults_and_keeps_what_was_set():
    x = load("y = Relu(x)", "(float[n,3] x) => (float[n,3] y)").graph.inputs[0]
    plain = ir.Descriptor(ir.DataType.FLOAT, "ND", ("n", 3), "ND", ("n", 3), ((0, None), (3, 3)))
    assert ir.describe(x) == plain
    ir.annotate(x, format="NC", ranges=[(1, 8), (3, 3)])
    ir.annotate(x, origin_format="CN", origin_shape=[3, None])
    assert ir.describe(x)[1:] == ("NC", ("n", 3), "CN", (3, None), ((1, 8), (3, 3)))


@pytest.mark.parametrize(
    "parts",
    [
        {"format": ""},
        {"ranges": [(1, 8)]},
        {"ranges": [(8, 1), (3, 3)]},
        {"ranges": [(1, 8), (4, None)]},
        {"origin_shape": [1.5]},
    ],
)
def test_a_wrong_annotation_is_refused(parts):
    x = load("y = Relu(x)", "(float[n,3] x) => (float[n,3] y)").graph.inputs[0]
    with pytest.raises(GraphError):
        ir.annotate(x, **parts)
    assert not x.metadata_props


def test_views_and_subgraph_boundaries_alias():
    model = load("f = Flatten(x) i = Identity(f) r = Relu(i) y = Identity(r)")
    assert {k: names(v) for k, v in ir.alias_classes(model.graph).items()} == {
        "x": ["x", "f", "i"],
        "r": ["r", "y"],
    }
    assert [sorted(members) for members in shared(load(BRANCHES).graph)] == [["p", "q", "y"]]
    loop = """y, all = Loop(, , x) <body = b (int64 i, bool go, float[2,2] s) =>
        (bool go, float[2,2] t, float[2,2] u) { t = Relu(s) u = Neg(s) }>"""
    assert shared(load(loop.replace("(, ,", '("", "",')).graph) == [["x", "y", "s", "t"]]


def test_only_the_last_user_of_scratch_memory_works_in_place():
    model = typed("a = Relu(x) b = Neg(a) c = Sin(a) d = MatMul(b, c) y = Add(x, d)")
    assert in_place(model.graph) == [("c", "a"), ("y", "d")]
    assert in_place(typed("a = Relu(x) v = Identity(a) b = Neg(a) y = MatMul(v, b)").graph) == []
    assert in_place(typed("v = Identity(x) y = Neg(v)").graph) == []
    assert in_place(typed("y = Relu(x) z = Neg(y)").graph) == []
    assert in_place(typed("a = ReduceSum(x) y = Add(a, x)").graph) == []
    assert in_place(typed(BRANCHES.replace("Neg(x)", "Neg(a)")).graph) == []
    captured = typed(BRANCHES.replace("q = Abs(b)", "v = Identity(b) q = Abs(v)"))
    assert in_place(ir.subgraphs(captured.graph[-1])[0]) == []


def is_acyclic(graph, group_of):
    edges = {(group_of[a], group_of[b]) for b in graph for a in predecessors(b)}
    edges = {(a, b) for a, b in edges if a != b}
    while sources := {a for a, _ in edges} - {b for _, b in edges}:
        edges = {(a, b) for a, b in edges if a not in sources}
    return not edges


@pytest.mark.parametrize("seed", range(25))
def test_the_cycle_detector_agrees_with_contracting_the_graph(seed):
    rng = random.Random(seed)
    model = ir.load(random_model(seed)[0])
    add_random_control_edges(model, rng)
    nodes, detector = list(model.graph), ir.CycleDetector(model.graph)
    group_of = {each: index for index, each in enumerate(nodes)}
    for _ in range(60):
        chosen = rng.sample(nodes, rng.randint(2, 3))
        joined = {group_of[each] for each in chosen}
        fused = {
            each: min(joined) if group in joined else group for each, group in group_of.items()
        }
        assert detector.creates_cycle(chosen) != is_acyclic(model.graph, fused)
        if detector.creates_cycle(chosen):
            with pytest.raises(GraphError, match="cycle"):
                detector.fuse(chosen)
        else:
            detector.fuse(chosen)
            group_of = fused


def test_a_builder_links_by_name_in_any_order():
    model = (
        ir.GraphBuilder()
        .node("y", "Mul", "halves:1", "w", after=["side"])
        .node("halves", "Split", "x", outputs=2, axis=0, num_outputs=2)
        .node("side", "Cos", "x")
        .constant("w", np.float32(2))
        .input("x", np.float32, [2, 2])
        .build("y")
    )
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert control_edges(model) == {("side", "y")}
    assert ir.describe(value(model, "y")).shape == (1, 2)
    np.testing.assert_array_equal(run(model)["y"], 2 * X[1:])

    ir.GraphBuilder().node("z", "Neg", "y", after=["side"]).add_to(model.graph, "z")
    np.testing.assert_array_equal(run(model)["z"], -2 * X[1:])


def test_a_builder_refuses_unknown_and_repeated_names():
    with pytest.raises(GraphError, match="no value named 'x'"):
        ir.GraphBuilder().node("y", "Relu", "x").build("y")
    with pytest.raises(GraphError, match="already taken"):
        ir.GraphBuilder().input("x", "float32").node("x", "Relu", "x")
    with pytest.raises(GraphError, match="cycle"):
        ir.GraphBuilder().node("a", "Relu", "b").node("b", "Relu", "a").build("a")


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        ("(float[2] x) => (float[2] y)", "a = Relu(x) y = Neg(a)", False),
        ("(float[n] x) => (float y)", "y = ReduceSum<keepdims = 0>(x)", True),
        ("(float[-1] x) => (float[2] y)", "y = Relu(x)", True),
        ("(float[2] x, float[n] idle) => (float[2] y)", "y = Relu(x)", False),
        ("(float[2] x) => (int64 y)", "a = NonZero(x) y = Size(a)", True),
        ("(float[2] x) => (float[2] y)", "a = local.Odd(x) y = Neg(a)", True),
        (
            "(float[2,2] x) => (float[2,2] y)",
            BRANCHES.replace("p = ", "z = NonZero(a) p = "),
            False,
        ),
    ],
)
def test_a_graph_has_unknown_shapes_if_one_of_its_own_nodes_has(signature, body, expected):
    model = load(body, signature)
    before = ir.to_text(model)
    assert ir.has_unknown_shapes(model) is ir.has_unknown_shapes(model.graph) is expected
    assert ir.to_text(model) == before


@pytest.mark.parametrize(
    ("on_graph", "on_nodes", "expected"),
    [
        (None, [], False),
        ("1", [0], True),
        ("0", [1], False),
        (None, [1, 0], True),
        (None, [0, 1], False),
    ],
)
def test_the_graph_says_if_it_is_a_single_operator_or_else_the_first_node(
    on_graph, on_nodes, expected
):
    builder = ir.GraphBuilder().node("silent", "NoOp", domain="ge")
    for index, flag in enumerate(on_nodes):
        builder.node(f"n{index}", "NoOp", domain="ge", _single_op_scene=flag)
    model = builder.build()
    if on_graph is not None:
        model.graph.metadata_props["_single_op_scene"] = on_graph
    assert ir.is_single_operator(model) is ir.is_single_operator(model.graph) is expected
