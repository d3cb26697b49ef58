"""Names and text that ordinary models have, and that other ONNX tools trip over."""

import os

import numpy as np
import onnx
import pytest

import buildcache
from buildcache import ir
from tests.support.graphs import BRANCHES, X, load, names, node, parse, run

WAYS = [{}, {"weights": "bound"}, {"partition": "blocks"}, {"partition": "nodes"}]


def latin1(proto):
    return proto.SerializeToString().replace(b"QQQ", b"\xe9t\xe9")


def with_text_everywhere():
    function = (
        '<domain: "local", opset_import: ["": 18]> FQQQ (iQQQ) => (oQQQ) { oQQQ = Neg(iQQQ) }'
    )
    body = """[nQQQ] aQQQ = MatMul(x, wQQQ) c = Constant<value = bool kQQQ {1}>()
        bQQQ = If(c) <then_branch = tQQQ () => (float[nQQQ,2] pQQQ) { pQQQ = Abs(aQQQ) },
                      else_branch = e () => (float[nQQQ,2] q) { q = Sin(aQQQ) }>
        y = local.FQQQ(bQQQ)"""
    signature = "(float[nQQQ,2] x) => (float[nQQQ,2] y) <float[2,2] wQQQ = {1,2,3,4}>"
    proto = parse(body, signature, function)
    proto.producer_name = proto.domain = proto.graph.name = "QQQ"
    graph = proto.graph
    for part in (proto, graph, graph.node[0], graph.input[0], graph.initializer[0]):
        part.doc_string = "QQQ"
        part.metadata_props.add(key="QQQ", value="QQQ")
    graph.input[0].type.denotation = "QQQ"
    return proto


def built_then_hit(source, feeds, cache, **options):
    for outcome in ("built", "hit"):
        with buildcache.Session(cache) as session:
            model = session.build(source, **options)
            assert model.report.outcome == outcome
            yield model.run(feeds)


def test_text_that_is_not_utf8_is_spelled_out():
    model = ir.load(latin1(with_text_everywhere()))
    assert (model.graph[0].name, model.doc_string) == (r"n\xe9t\xe9", r"\xe9t\xe9")
    assert ir.describe(model.graph.inputs[0]).shape == (r"n\xe9t\xe9", 2)
    assert ir.fingerprint(ir.load(ir.to_proto(model))) == ir.fingerprint(model)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_model_with_text_that_is_not_utf8_builds_and_hits(options, cache):
    source = latin1(with_text_everywhere())
    for outputs in built_then_hit(source, {"x": X}, cache, **options):
        np.testing.assert_array_equal(outputs["y"], run(source)["y"])


def test_external_data_may_have_a_file_name_that_is_not_utf8(tmp_path, cache):
    proto = parse("y = MatMul(x, w)")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[2, 2], data_location=1)
    weight.external_data.add(key="location", value="QQQ")
    (tmp_path / os.fsdecode(b"\xe9t\xe9")).write_bytes(X.tobytes())
    (source := tmp_path / "m.onnx").write_bytes(latin1(proto))
    np.testing.assert_array_equal(run(ir.load(source))["y"], X @ X)
    for outputs in built_then_hit(source, {"x": X}, cache):
        np.testing.assert_array_equal(outputs["y"], X @ X)


def generator(operator, arguments):
    """The subgraph's ports have the names of outer values, as in exported models."""
    return onnx.parser.parse_model(f"""
    <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
    g (int32[B,S] input_ids) => (int32[] logits)
        <int32[1] longest = {{5}}, int32[1] one = {{1}}, int32[1] two = {{2}},
         float[1] unit = {{1}}, float[3,3] table = {{0,90,0, 0,0,90, 0,90,0}}> {{
      present_0 = com.microsoft.{operator} <eos_token_id = 0, pad_token_id = 0, model_type = 0,
        decoder = step (int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
                        float[2,B,1,P,1] past_0)
            => (float[B,S,3] logits, float[2,B,1,Q,1] present_0) {{
          logits = Gather(table, input_ids)
          ids = Cast <to = 1> (input_ids)
          axes = Constant <value = int64[3] {{0, 2, 4}}> ()
          half = Unsqueeze(ids, axes)
          fresh = Concat <axis = 0> (half, half)
          present_0 = Concat <axis = 3> (past_0, fresh)
        }}> (input_ids, {arguments})
      logits = Identity(present_0)
    }}""").SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize(
    "call",
    [("GreedySearch", "longest"), ("BeamSearch", "longest, one, two, one, unit, unit")],
    ids=str,
)
def test_generation_operators_find_their_subgraphs_ports(call, options, cache):
    source, feeds = generator(*call), {"input_ids": np.array([[1]], np.int32)}
    for outputs in built_then_hit(source, feeds, cache, **options):
        np.testing.assert_array_equal(outputs["logits"], run(source, feeds)["logits"])


def test_a_port_never_hides_a_value_that_its_subgraph_uses():
    model = load("y = local.Hold<body = b (float[2,2] i) => (float[2,2] o) { o = Add(i, x) }>(x)")
    ir.subgraphs(node(model, "y"))[0].inputs[0].name = "x"
    assert ir.to_proto(model).graph.node[0].attribute[0].g.node[0].input == ["x_1", "x"]


def test_the_ports_of_standard_operators_hide_nothing():
    model = load(BRANCHES)
    node(model, "p").outputs[0].name = "x"
    written = ir.load(ir.to_proto(model))
    assert names(node(written, "p").outputs) == ["x_1"]
