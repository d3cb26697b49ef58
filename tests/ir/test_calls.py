import random

import numpy as np
import onnx
import pytest

from buildcache import ir
from buildcache.errors import GraphError
from tests.support.graphs import (
    BRANCHES,
    X,
    add_random_control_edges,
    assert_same,
    control_edges,
    load,
    names,
    node,
    run,
    snapshot,
    value,
)
from tests.support.random_graphs import random_model

HEAD = '<domain: "local", opset_import: ["": 18, "local": 1]>'


@pytest.mark.parametrize("seed", range(40))
def test_extract_keeps_the_outputs_and_unfold_then_restores_the_fingerprint(seed):
    rng = random.Random(seed)
    proto, feeds = random_model(seed)
    model = ir.load(onnx.shape_inference.infer_shapes(proto) if seed % 2 else proto)
    add_random_control_edges(model, rng, seed % 4)
    before = ir.fingerprint(model)
    nodes = list(rng.choice(ir.find_nodes(model)).graph)
    start = rng.randrange(len(nodes))
    call = ir.extract(model, nodes[start : start + rng.randint(1, 12)], "part")
    assert ir.fingerprint(model) != before
    onnx.checker.check_model(ir.to_proto(model))
    assert_same(run(model, feeds), run(proto, feeds))
    ir.unfold(model, call)
    assert ir.fingerprint(model) == before


def test_a_call_has_one_port_for_each_value_and_takes_the_crossing_control_edges():
    model = load("early = Cos(x) a = Relu(x) b = Add(a, x) c = Neg(b) y = Add(b, c) late = Sin(x)")
    ir.add_control_edge(node(model, "early"), node(model, "b"))
    ir.add_control_edge(node(model, "a"), node(model, "late"))
    call = ir.extract(model, [node(model, "b"), node(model, "a")], "part")
    assert (names(call.inputs), names(call.outputs)) == (["x"], ["b"])
    assert control_edges(model) == {("early", "part_call"), ("part_call", "late")}

    # A file holds only the edges of the call, so they then hold for all that was in it.
    loaded = ir.load(ir.to_proto(model))
    assert names(ir.unfold(loaded, node(loaded, "part_call"))) == ["a", "b"]
    assert control_edges(loaded) == {("early", "a"), ("b", "late")}


@pytest.mark.parametrize("seed", range(15))
def test_unfolding_every_call_keeps_the_outputs(seed):
    proto, feeds = random_model(seed)
    model = ir.load(proto)
    for call in ir.find_nodes(model.graph):
        if call.domain == "local":
            ir.unfold(model, call, nested=lambda _: True)
    assert {each.domain for each in ir.find_nodes(model.graph)} == {""}
    assert_same(run(model, feeds), run(proto, feeds))


def test_unfold_fills_in_defaults_omitted_inputs_and_passed_through_outputs():
    functions = f"""{HEAD} F <k: float = 0.5> (i, low) => (o, i) {{
        e = LeakyRelu<alpha: float = @k>(i) o = Clip(e, low) }}"""
    model = load("y, z = local.F(x)", "(float[2,2] x) => (float[2,2] y, float[2,2] z)", functions)
    ir.unfold(model, node(model, "y"))
    assert not model.functions
    assert_same(run(model), {"y": np.where(X < 0, X / 2, X), "z": X})


def test_a_function_that_calls_itself_cannot_be_unfolded_to_the_end():
    model = load("y = local.F(x)", functions=f"{HEAD} F (i) => (o) {{ o = local.F(i) }}")
    before = snapshot(model)
    with pytest.raises(GraphError, match="deep"):
        ir.unfold(model, model.graph[0], nested=lambda _: True)
    assert snapshot(model) == before


def test_expand_maps_ports_by_position_and_brings_initializers():
    signature = "(float[2,2] x) => (float[2,2] y) <float w = {3}>"
    model = load("early = Cos(x) y = Pow(x, w) late = Sin(x)", signature)
    ir.add_control_edge(node(model, "early"), node(model, "y"))
    ir.add_control_edge(node(model, "y"), node(model, "late"))
    signature = "(float[2,2] p, float q) => (float[2,2] r) <float w = {10}>"
    replacement = load("m = Mul(p, q) r = Add(m, w)", signature)
    before = snapshot(replacement)
    assert names(ir.expand(model, node(model, "y"), replacement.graph)) == ["m", "r"]
    np.testing.assert_array_equal(run(model)["y"], X * 3 + 10)
    assert control_edges(model) == {("early", "m"), ("r", "late")}
    assert snapshot(replacement) == before

    replacement.opset_imports[""] = 13
    with pytest.raises(GraphError, match="version 13"):
        ir.expand(model, node(model, "m"), replacement.graph)


def test_a_pipeline_compiles_stage_by_stage():
    model = load("a = Relu(x) y = Neg(a)")
    for name in ("a", "y"):
        ir.extract(model, [node(model, name)], f"stage_{name}")
    assert ir.independent_graphs(model) == [model.graph]
    model.graph.metadata_props["_pipeline_partitioned"] = "1"
    assert names(ir.independent_graphs(model)) == ["stage_a", "stage_y"]


def test_a_copy_shares_nothing():
    model = ir.load(random_model(1)[0])
    add_random_control_edges(model, random.Random(0))
    twin = ir.copy(model)
    assert snapshot(twin) == snapshot(model)
    assert set(ir.find_nodes(twin)).isdisjoint(ir.find_nodes(model))
    pairs = zip(model.graph.initializers.tensors(), twin.graph.initializers.tensors(), strict=True)
    assert [np.shares_memory(a.numpy(), b.numpy()) for a, b in pairs].count(True) == 0


def test_a_copy_can_leave_out_nodes_attributes_and_subgraphs():
    model = load(BRANCHES, "(float[2,2] x) => (float[2,2] y) <float[2,2] a>")
    partial = ir.copy(model, keep_node=lambda each: each.name != "a")
    assert names(partial.graph.inputs) == ["x", "a"]
    np.testing.assert_array_equal(run(partial, {"x": X, "a": X})["y"], 0 * X)
    pruned = ir.copy(model, keep_attribute=lambda _, attribute: attribute.name != "else_branch")
    assert names(ir.find_nodes(pruned)) == ["a", "b", "c", "y", "p"]
    with pytest.raises(GraphError, match="its subgraph needs it"):
        ir.copy(model, keep_node=lambda each: each.name != "p")


def test_a_region_stands_alone_with_only_what_it_needs():
    functions = f"""
        {HEAD} Inner (i) => (o) {{ o = Abs(i) }}
        {HEAD} Outer (i) => (o) {{ o = local.Inner(i) }}
        {HEAD} Other (i) => (o) {{ o = Neg(i) }}"""
    body = BRANCHES.replace("Add(a, b)", "local.Outer(a)").replace("Neg(x)", "Mul(x, w)")
    model = load(body, "(float[2,2] x) => (float[2,2] y) <float w = {2}, float[2,2] a>", functions)
    ir.add_control_edge(node(model, "a"), node(model, "b"))
    ir.add_control_edge(node(model, "b"), node(model, "c"))
    before = snapshot(model)
    nodes, inputs = list(model.graph)[1:], [value(model, "a"), model.graph.inputs[0]]
    region = ir.copy_region(model, nodes, inputs, model.graph.outputs)
    assert [function.name for function in region.functions.values()] == ["Inner", "Outer"]
    assert region.graph.initializers["w"].const_value is model.graph.initializers["w"].const_value
    assert control_edges(region) == {("b", "c")}
    np.testing.assert_array_equal(run(region, {"a": X, "x": X})["y"], abs(X))
    assert snapshot(model) == before
    with pytest.raises(GraphError, match="needs 'a'"):
        ir.copy_region(model, nodes, inputs[1:], model.graph.outputs)
