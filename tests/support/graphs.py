"""Small models for the graph library's tests, and a real engine to run them."""

import numpy as np
import onnx
import onnxruntime

from buildcache import ir

X = np.array([[-1.0, 2.0], [3.0, -4.0]], np.float32)


def run(model, feeds=None):
    """The outputs by name, from onnxruntime."""
    if isinstance(model, ir.Model):
        model = ir.to_proto(model)
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model, options)
    results = session.run(None, {"x": X} if feeds is None else feeds)
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-5)


def parse(body, signature="(float[2,2] x) => (float[2,2] y)", functions=""):
    """A ModelProto from ONNX's own notation."""
    head = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
    return onnx.parser.parse_model(f"{head} g {signature} {{ {body} }} {functions}")


def load(*arguments, **options):
    """As `parse`, loaded, with each node named after its first output."""
    model = ir.load(parse(*arguments, **options))
    for each in ir.find_nodes(model):
        each.name = each.outputs[0].name
    return model


def node(model, name):
    [found] = ir.find_nodes(model, name=name)
    return found


def value(model, name):
    return node(model, name).outputs[0]


def names(items):
    return [item.name for item in items]


def control_edges(model):
    return {(a.name, b.name) for a in ir.find_nodes(model) for b in ir.control_successors(a)}


def snapshot(model):
    """All that a refused edit must leave alone."""
    uses = [len(v.uses()) for each in ir.find_nodes(model) for v in each.outputs]
    return ir.to_text(model), ir.fingerprint(model), uses


def add_random_control_edges(model, rng, count=4):
    nodes = list(model.graph)
    for _ in range(count):
        first, second = sorted(rng.sample(range(len(nodes)), 2))
        ir.add_control_edge(nodes[first], nodes[second])


BRANCHES = """
    a = Relu(x)
    b = Neg(x)
    c = Constant<value = bool {1}>()
    y = If(c) <then_branch = t () => (float[2,2] p) { p = Add(a, b) },
               else_branch = e () => (float[2,2] q) { q = Abs(b) }>
"""
