import os
import random
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from buildcache import ir
from buildcache.errors import GraphError
from buildcache.ir._fingerprint import structure
from tests.support import release1
from tests.support.graphs import BRANCHES, add_random_control_edges, load, names, node, parse, value
from tests.support.random_graphs import random_model

PLAIN = "(float[2,2] x) => (float[2,2] y)"
FUNCTION = '<domain: "local", opset_import: ["": 18]> F <k: float = 1.0> (i) => (o) { %s }'
ELU = FUNCTION % "o = Elu<alpha: float = @k>(i)"


def scramble(model, rng):
    """Change all that must not count."""
    for graph in {each.graph for each in ir.find_nodes(model)}:
        graph.name = graph.doc_string = str(rng.random())
        graph.extend(rng.sample(list(graph), len(graph)))
        for each in graph:
            each.name = each.doc_string = each.metadata_props["note"] = str(rng.random())
            for name in rng.sample(list(each.attributes), len(each.attributes)):
                each.attributes[name] = each.attributes.pop(name)
        held = (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs))
        for each in rng.sample(held, len(held)):
            each.name = str(rng.random())
            if each.shape is not None:
                each.shape = ir.Shape(["rows" if dim == "batch" else dim for dim in each.shape])
    model.producer_name = model.metadata_props["note"] = "other"
    model.graph.register_initializer(ir.Value(name="unused", const_value=ir.Tensor(np.ones(1))))
    return ir.load(model)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_names_and_order_do_not_count(seed):
    rng = random.Random(seed)
    model = ir.load(random_model(seed)[0])
    add_random_control_edges(model, rng, seed % 5)
    assert ir.fingerprint(scramble(ir.copy(model), rng)) == ir.fingerprint(model)


@pytest.mark.parametrize("seed", range(10))
def test_the_order_of_unused_twins_does_not_count(seed):
    body = "y = Abs(x) a = Relu(x) b = Relu(x) c = Neg(a) d = Neg(b) e = Sin(a) f = Add(x, u)"
    model = load(f"{body} g = Add(x, v)", f"{PLAIN} <float u = {{1}}, float v = {{2}}>")
    assert ir.fingerprint(scramble(ir.copy(model), random.Random(seed))) == ir.fingerprint(model)


def test_every_difference_in_notation_counts():
    variants = [
        ("y = Relu(x)",),
        ("y = local.Relu(x)",),
        ("y = local.Relu:other(x)",),
        ("y = Relu(x) unused = Relu(x)",),
        ("a = Relu(x) y = Add(a, a)",),
        ("a = Relu(x) b = Relu(x) y = Add(a, b)",),
        ("a = Relu(x) y = Sub(a, x)",),
        ("a = Relu(x) y = Sub(x, a)",),
        ("a = Relu(x) y = Sub(x, a)", f"{PLAIN} <float[2,2] a>"),
        ("a = Relu(x) y = Sub(x, a)", f"{PLAIN} <float[1,2] a>"),
        ("y = Clip(x, x)",),
        ("y = Clip(x, , x)",),
        ("y, m = Dropout(x)",),
        ("m, y = Dropout(x)",),
        ("y = Dropout(x)",),
        ("y = Relu(x)", "(float[n,n] x) => (float[n,n] y)"),
        ("y = Relu(x)", "(float[n,m] x) => (float[n,m] y)"),
        ("y = Relu(x)", "(float[n,m] x) => (float[m,n] y)"),
        ("y = Relu(x)", "(float[?,?] x) => (float[?,?] y)"),
        ("y = Relu(x)", "(float[] x) => (float[] y)"),
        ("y = Relu(x)", "(float x) => (float y)"),
        ("y = Relu(x)", "(double x) => (double y)"),
        ("y = Relu(x)", "(seq(float) x) => (float y)"),
        ("y = Relu(x)", "(optional(float) x) => (float y)"),
        ("y = Relu(x)", "(map(int64, float) x) => (float y)"),
        ("y = Relu(x)", "(map(string, float) x) => (float y)"),
        ("y = Sub(x, w)", "(float x, float w) => (float y)"),
        ("y = Sub(x, w)", "(float w, float x) => (float y)"),
        ("y = Sub(x, w)", "(float x, float w = {1}) => (float y)"),
        ("y = Sub(x, w)", "(float x, float w = {2}) => (float y)"),
        ("y = Sub(x, w)", "(float x) => (float y) <float w = {1}>"),
        ("y = Sub(x, w)", "(float x) => (float y) <float[1] w = {1}>"),
        ("y = Sub(w, w)", "(float x) => (float y) <float w = {1}>"),
        ("y = Sub(v, w)", "(float x) => (float y) <float v = {1}, float w = {1}>"),
        ("y = Relu(x)", "(float x) => (float y, float x)"),
        ("y = Relu(x)", "(float x) => (float x, float y)"),
        (BRANCHES,),
        (BRANCHES.replace("Abs(b)", "Abs(a)"),),
        (BRANCHES.replace("Abs(b)", "Abs(x)"),),
        (BRANCHES.replace("{ q = Abs(b) }", "<float k = {1}> { q = Abs(k) }"),),
        (BRANCHES.replace("{ q = Abs(b) }", "<float k = {2}> { q = Abs(k) }"),),
        ("y = local.F(x)", PLAIN, ELU),
        ("y = local.F(x)", PLAIN, ELU.replace("1.0", "2.0")),
        ("y = local.F(x)", PLAIN, ELU.replace("@k", "@other")),
        ("y = local.F(x)", PLAIN, ELU.replace("18", "17")),
        ("y = local.F(x)", PLAIN, ELU.replace("Elu", "Selu")),
    ]
    fingerprints = {ir.fingerprint(ir.load(parse(*variant))) for variant in variants}
    assert len(fingerprints) == len(variants)


def test_every_bit_of_an_attribute_counts():
    def tensor(items, dtype=np.float32):
        return numpy_helper.from_array(np.array(items, dtype))

    other_nan = float(np.uint32(0x7FC00001).view(np.float32))
    contents = [
        *(0, 1, 0.0, -0.0, 1.0, float("nan"), other_nan, [0], [0.0], [-0.0], [0, 0]),
        *(b"", b"\xff", b"\xfe", "ÿ", [b"ab", b"c"], [b"a", b"bc"], [b"\xff"]),
        *(tensor(0), tensor([0]), tensor([-0.0]), tensor([0], np.int32), [tensor(0)]),
        *(tensor(["ab", "c"], object), tensor(["a", "bc"], object), tensor(["a", "bc\0"], object)),
        *(helper.make_tensor_type_proto(TensorProto.FLOAT, dims) for dims in (None, [], [1])),
    ]
    fingerprints = set()
    for content in contents:
        proto = parse("y = local.Odd(x)")
        proto.graph.node[0].attribute.append(helper.make_attribute("a", content))
        fingerprints.add(ir.fingerprint(ir.load(proto)))
    assert len(fingerprints) == len(contents)


def test_versions_annotations_and_control_edges_count():
    changes = [
        lambda model: None,
        lambda model: setattr(model, "ir_version", 9),
        lambda model: model.opset_imports.update({"": 17}),
        lambda model: model.graph.inputs[0].shape.set_denotation(0, "DATA_BATCH"),
        lambda model: ir.annotate(value(model, "a"), format="NHWC"),
        lambda model: ir.annotate(value(model, "a"), origin_format="NHWC"),
        lambda model: ir.annotate(value(model, "a"), origin_shape=[4]),
        lambda model: ir.annotate(value(model, "a"), ranges=[(1, 4)]),
        lambda model: ir.annotate(value(model, "a"), ranges=[(1, None)]),
        lambda model: ir.add_control_edge(node(model, "a"), node(model, "b")),
        lambda model: ir.add_control_edge(node(model, "b"), node(model, "a")),
    ]
    fingerprints = set()
    for change in changes:
        model = load(BRANCHES)
        change(model)
        fingerprints.add(ir.fingerprint(model))
    assert len(fingerprints) == len(changes)


def test_the_encoding_of_a_tensor_does_not_count():
    typed = parse("y = Add(x, w)", f"{PLAIN} <float[2] w = {{1, 2}}>")
    raw = parse("y = Add(x, w)")
    raw.graph.initializer.append(numpy_helper.from_array(np.array([1, 2], np.float32), "w"))
    assert ir.fingerprint(ir.load(typed)) == ir.fingerprint(ir.load(raw))


def test_structure_lists_weights_by_first_use_and_can_leave_out_their_bytes():
    def model(late):
        constants = f"<float late = {{{late}}}, float unused = {{0}}, float early = {{2}}>"
        return load(
            "a = Add(x, early) "
            + BRANCHES.replace("a = Relu(x)", "").replace("Abs(b)", "Abs(late)"),
            f"{PLAIN} {constants}",
        )

    digest, weights = structure(model(1), lambda _: None)
    assert names(weights) == ["early", "late"]
    assert structure(model(5), lambda _: None)[0] == digest != structure(model(1), lambda _: "")[0]
    assert ir.fingerprint(model(1)) != ir.fingerprint(model(5))


def test_a_subgraph_has_a_fingerprint_of_its_own():
    otherwise, then = ir.subgraphs(node(load(BRANCHES), "y"))
    same = ir.subgraphs(node(load(BRANCHES.replace("Abs(b)", "Abs(a)")), "y"))[0]
    assert ir.fingerprint(otherwise) == ir.fingerprint(same) != ir.fingerprint(then)


def test_the_hash_seed_does_not_count():
    code = (
        "from buildcache import ir; from tests.support.random_graphs import random_model;"
        "print(*(ir.fingerprint(ir.load(random_model(seed)[0])) for seed in range(8)))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [ir.fingerprint(ir.load(random_model(s)[0])) for s in range(8)]


@pytest.mark.slow
def test_the_digest_and_the_written_model_are_release_1s(tmp_path):
    """Stored entries are found by the one, and hold the other."""
    rng, now = random.Random(0), []
    for seed in range(60):
        proto = random_model(seed)[0]
        model = ir.load(onnx.shape_inference.infer_shapes(proto) if seed % 2 else proto)
        add_random_control_edges(model, rng, seed % 3)
        proto = ir.to_proto(model)
        nodes = rng.sample(list(proto.graph.node), len(proto.graph.node))
        proto.graph.ClearField("node")
        proto.graph.node.extend(nodes)
        onnx.save(proto, tmp_path / f"{seed:02}.onnx")
        model = ir.load(proto)
        now += ir.fingerprint(model), str(zlib.crc32(ir.to_proto(model).SerializeToString()))
    program = """
        import pathlib, sys, zlib
        from buildcache import ir
        for model in map(ir.load, sorted(pathlib.Path(sys.argv[1]).glob("*.onnx"))):
            print(ir.fingerprint(model), zlib.crc32(ir.to_proto(model).SerializeToString()))
    """
    assert release1.python(program, tmp_path).split() == now


def test_canonical_order_goes_depth_first_from_the_outputs():
    model = load("dead = Sin(x) b = Neg(x) first = Cos(x) a = Relu(x) y = Add(a, b)")
    ir.add_control_edge(node(model, "first"), node(model, "b"))
    assert names(ir.canonical_order(model.graph)) == ["a", "first", "b", "y", "dead"]


def test_captures_reach_any_depth():
    inner = "q = If(c) <then_branch = t2 () => (float[2,2] r) { r = Add(own, x) }>"
    model = load(BRANCHES.replace("q = Abs(b)", f"own = Abs(b) {inner}"))
    assert names(ir.captures(node(model, "y"))) == ["b", "c", "x", "a"]
    assert names(ir.captures(node(model, "q"))) == ["own", "x"]
    assert ir.captures(node(model, "a")) == []


def test_sorting_is_stable_and_all_or_nothing():
    model = load(BRANCHES)
    model.graph.append(node(model, "a"))
    ir.sort(model.graph)
    assert names(model.graph) == ["b", "c", "a", "y"]
    model.graph.append(node(model, "b"))
    node(model, "q").replace_input_with(0, value(model, "q"))
    with pytest.raises(GraphError, match="cycle through Abs node 'q'"):
        ir.sort(model.graph)
    assert names(model.graph) == ["c", "a", "y", "b"]


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    count = 5 * sys.getrecursionlimit()
    proto = parse(f"y = Identity(v{count}) v0 = Identity(x)")
    for index in reversed(range(count)):
        proto.graph.node.append(
            onnx.NodeProto(op_type="Neg", input=[f"v{index}"], output=[f"v{index + 1}"])
        )
    model = ir.load(proto)
    assert ir.canonical_order(model.graph) == list(model.graph)
    assert ir.fingerprint(ir.copy(model)) == ir.fingerprint(model)
