import random

import numpy as np
import pytest

from buildcache import ir
from buildcache.errors import GraphError
from buildcache.ir._order import sorted_nodes
from buildcache.ir._walk import all_graphs
from tests.support.graphs import BRANCHES, X, control_edges, load, names, node, run, snapshot, value
from tests.support.random_graphs import random_model

DIAMOND = "a = Relu(x) b = Neg(a) c = Sin(a) y = Add(b, c) side = Cos(x)"
RELU = np.maximum(X, 0)


def new(op_type, *inputs, name="new"):
    return ir.Node("", op_type, inputs, name=name)


def order(model, *edges):
    for before, after in edges:
        ir.add_control_edge(node(model, before), node(model, after))


def test_edges_are_added_replaced_and_removed():
    model = load("a = Relu(x) y = Sum(a) b = Neg(x)")
    ir.connect(value(model, "b"), node(model, "y"), 1)
    assert names(model.graph) == ["a", "b", "y"]
    np.testing.assert_array_equal(run(model)["y"], RELU - X)
    ir.connect(value(model, "a"), node(model, "y"), 1)
    np.testing.assert_array_equal(run(model)["y"], 2 * RELU)
    ir.disconnect(node(model, "y"), 1)
    assert node(model, "y").inputs[1] is None


def test_control_edges_order_nodes_and_are_not_repeated():
    model = load(DIAMOND)
    order(model, ("side", "a"), ("side", "a"))
    assert names(model.graph)[:2] == ["side", "a"]
    assert names(ir.control_predecessors(node(model, "a"))) == ["side"]
    ir.remove_control_edge(node(model, "side"), node(model, "a"))
    assert not control_edges(model)


def test_replaced_uses_include_captures_and_outputs():
    model = load(BRANCHES)
    ir.replace_uses(value(model, "b"), value(model, "a"))
    np.testing.assert_array_equal(run(model)["y"], 2 * RELU)
    ir.replace_uses(value(model, "p"), value(model, "b"))
    np.testing.assert_array_equal(run(model)["y"], -X)
    ir.replace_uses(model.graph.outputs[0], model.graph.inputs[0])
    np.testing.assert_array_equal(run(model)["y"], X)


def test_insert_after_rewires_listed_consumers_and_moves_control_edges():
    model = load(DIAMOND)
    order(model, ("a", "side"))
    ir.insert_after(value(model, "a"), new("Sqrt"), [node(model, "b")])
    np.testing.assert_allclose(run(model)["y"], np.sin(RELU) - np.sqrt(RELU), atol=1e-6)
    assert control_edges(model) == {("new", "side")}


def test_insert_after_an_output_or_an_input_keeps_the_interface():
    model = load("y = Relu(x)")
    ir.insert_after(model.graph.outputs[0], new("Neg"))
    ir.insert_after(model.graph.inputs[0], new("Neg", name="first"))
    np.testing.assert_array_equal(run(model)["y"], -np.maximum(-X, 0))


def test_insert_before_takes_one_input_and_the_control_edges():
    model = load("a = Relu(x) side = Cos(x) y = Sub(a, a)")
    order(model, ("side", "y"))
    ir.insert_before(node(model, "y"), 1, new("Neg"))
    np.testing.assert_array_equal(run(model)["y"], 2 * RELU)
    assert control_edges(model) == {("side", "new")}


def test_ge_nodes_keep_their_special_edges_and_pass_on_placement():
    builder = ir.GraphBuilder().input("x", "float32")
    builder.node("switch", "Switch", "x", domain="ge", _user_stream_label="s1", other=1)
    builder.node("clear", "MemSet", domain="ge")
    builder.node("use", "Relu", "switch", domain="ge", after=["switch", "clear"], _op_aicore_num=4)
    model = builder.build("use")
    ir.insert_after(value(model, "switch"), ir.Node("ge", "Cast", [], name="after"))
    assert control_edges(model) == {("switch", "use"), ("clear", "use")}
    ir.insert_before(node(model, "use"), 0, ir.Node("ge", "Cast", [], name="before"))
    assert control_edges(model) == {("switch", "before"), ("clear", "use")}
    assert list(node(model, "after").attributes) == ["_user_stream_label"]
    assert list(node(model, "before").attributes) == ["_op_aicore_num"]


def test_isolate_bridges_data_and_keeps_every_other_order():
    model = load("a = Relu(x) b = Neg(x) m = Add(a, b) y = Abs(m) early = Cos(x) late = Sin(x)")
    order(model, ("early", "m"), ("m", "late"))
    middle = node(model, "m")
    ir.isolate(middle, [0])
    assert middle.graph is model.graph and not any(middle.inputs)
    expected = {("b", "y"), ("early", "y"), ("a", "late"), ("b", "late"), ("early", "late")}
    assert control_edges(model) == expected
    ir.remove(middle)
    np.testing.assert_array_equal(run(model)["y"], RELU)


def test_isolate_orders_the_holder_of_a_capturing_subgraph():
    model = load(BRANCHES.replace("b = Neg(x)", "s = Sin(x) b = Add(x, s)"))
    ir.isolate(node(model, "b"), [0])
    assert control_edges(model) == {("s", "y")}


def test_isolate_joins_many_pairs_through_one_node():
    befores, afters = [f"p{i}" for i in range(40)], [f"s{i}" for i in range(30)]
    body = [*(f"{n} = Relu(x)" for n in befores), f"m = Sum(x, {','.join(befores)})"]
    model = load(" ".join([*body, *(f"{n} = Neg(m)" for n in afters), "y = Abs(s0)"]))
    ir.isolate(node(model, "m"), [0])
    ir.remove(node(model, "m"))
    expected = {(n, "m_noop") for n in befores} | {("m_noop", n) for n in afters}
    assert control_edges(model) == expected
    np.testing.assert_array_equal(run(model)["y"], abs(X))


def test_replace_ports_moves_data_and_copies_control_edges():
    model = load("side = Cos(x) a = Relu(x) y = Add(x, a) late = Sin(x)")
    order(model, ("side", "y"), ("y", "late"))
    old = node(model, "y")
    ir.replace_ports(old, new("Sub", None, None), inputs=[1, 0])
    assert control_edges(model) == {("side", "y"), ("y", "late"), ("side", "new"), ("new", "late")}
    ir.remove(old)
    np.testing.assert_array_equal(run(model)["y"], RELU - X)


def test_replace_ports_numbers_ports_across_nodes():
    model = load("side = Cos(x) a = Relu(x) y = Add(a, x)")
    order(model, ("side", "y"))
    olds = [node(model, "a"), node(model, "y")]
    first = new("Neg", None, name="first")
    second = new("Mul", first.outputs[0], None, name="second")
    ir.replace_ports(olds, [first, second], inputs=[0, None, 2], outputs=[None, 1])
    ir.remove(*olds)
    assert control_edges(model) == {("side", "first")}
    np.testing.assert_array_equal(run(model)["y"], -X * X)


@pytest.mark.parametrize(
    ("keep_order", "edges"), [(False, set()), (True, {("b", "new"), ("new", "late")})]
)
def test_replace_ports_can_keep_dropped_data_edges_as_control_edges(keep_order, edges):
    model = load("a = Relu(x) b = Neg(x) y, rest = local.Two(a, b) late = Sin(rest)")
    ir.replace_ports(node(model, "y"), new("Abs", None), keep_order=keep_order)
    assert control_edges(model) == edges


def test_origins_are_always_the_sources_nodes():
    model = load("a = Relu(x) b = Neg(a) y = Abs(b)")
    a, b, y = model.graph
    b.name = ""
    assert ir.origins(b) == [("b", "Neg")]
    ir.replace_ports([a, b], fused := new("Sin", None, name="fused"), outputs=[1])
    ir.remove(a, b)
    call = ir.extract(model, [fused, y], "all")
    source = [("a", "Relu"), ("b", "Neg"), ("y", "Abs")]
    assert ir.origins(call) == ir.origins(ir.load(ir.to_proto(model)).graph[0]) == source
    fused, y = ir.unfold(model, call)
    assert (ir.origins(fused), ir.origins(y)) == (source[:2], source[2:])
    for each in ir.expand(model, fused, load("m = Cos(x) y = Cos(m)").graph):
        assert ir.origins(each) == source[:2]
    assert "from a, b" in ir.to_text(model) and "from a, b" in ir.to_dot(model)


def test_a_functions_nodes_come_from_its_call_and_ge_lists_its_own_origins():
    function = '<domain: "local", opset_import: ["": 18]> F (i) => (o) { m = Neg(i) o = Abs(m) }'
    model = load("y = local.F(x)", functions=function)
    assert list(map(ir.origins, ir.unfold(model, model.graph[0]))) == [[("y", "F")]] * 2
    listed = {"_datadump_original_op_names": ["c", "r"], "_datadump_original_op_types": ["A", "B"]}
    model = ir.GraphBuilder().node("fused", "Conv2D", domain="ge", **listed).build()
    assert ir.origins(model.graph[0]) == [("c", "A"), ("r", "B")]


def test_remove_releases_what_subgraphs_captured():
    model = load(BRANCHES + "z = Abs(x)", "(float[2,2] x) => (float[2,2] z)")
    ir.remove(node(model, "y"))
    ir.remove(node(model, "a"), node(model, "b"), node(model, "c"))
    assert names(ir.find_nodes(model)) == ["z"]


def foreign():
    return load("y = Relu(x)").graph[0]


REFUSED = {
    "data cycle": lambda m: ir.connect(value(m, "y"), node(m, "a"), 1),
    "cycle through a capture": lambda m: ir.connect(value(m, "y"), node(m, "p"), 0),
    "inner value used outside": lambda m: ir.connect(value(m, "p"), node(m, "a"), 0),
    "sibling's value": lambda m: ir.connect(value(m, "p"), node(m, "q"), 0),
    "foreign value": lambda m: ir.connect(foreign().outputs[0], node(m, "a"), 0),
    "negative port": lambda m: ir.connect(value(m, "b"), node(m, "a"), -1),
    "no such edge": lambda m: ir.disconnect(node(m, "a"), 3),
    "control cycle": lambda m: ir.add_control_edge(node(m, "y"), node(m, "a")),
    "control loop": lambda m: ir.add_control_edge(node(m, "a"), node(m, "a")),
    "control across graphs": lambda m: ir.add_control_edge(node(m, "a"), node(m, "p")),
    "no such control edge": lambda m: ir.remove_control_edge(node(m, "b"), node(m, "a")),
    "uses into a cycle": lambda m: ir.replace_uses(m.graph.inputs[0], value(m, "y")),
    "output into a cycle": lambda m: ir.replace_uses(value(m, "p"), value(m, "y")),
    "insert a foreign node": lambda m: ir.insert_after(value(m, "a"), foreign(), input_port=1),
    "insert for no consumer": lambda m: ir.insert_after(value(m, "a"), new("Neg"), [node(m, "b")]),
    "insert into a cycle": lambda m: ir.insert_before(node(m, "a"), 0, node(m, "y"), input_port=1),
    "insert on no edge": lambda m: ir.insert_before(node(m, "c"), 0, new("Neg")),
    "overlong map": lambda m: ir.isolate(node(m, "a"), [0, 0]),
    "map to no input": lambda m: ir.isolate(node(m, "a"), [1]),
    "isolate an output": lambda m: ir.isolate(node(m, "y")),
    "overlong ports": lambda m: ir.replace_ports(node(m, "a"), new("Neg", None), inputs=[0, 0]),
    "port out of range": lambda m: ir.replace_ports(node(m, "a"), new("Neg", None), outputs=[2]),
    "replace into a cycle": lambda m: ir.replace_ports(node(m, "a"), node(m, "y"), inputs=[]),
    "remove what is captured": lambda m: ir.remove(node(m, "a")),
    "remove an output": lambda m: ir.remove(node(m, "y")),
    "remove a foreign node": lambda m: ir.remove(node(m, "a"), foreign()),
    "extract nothing": lambda m: ir.extract(m, [], "f"),
    "extract into a cycle": lambda m: ir.extract(m, [node(m, "a"), node(m, "y")], "f"),
    "extract from another model": lambda m: ir.extract(m, [foreign()], "f"),
    "unfold no call": lambda m: ir.unfold(m, node(m, "a")),
    "expand to no output": lambda m: ir.expand(m, node(m, "c"), ir.Graph([], [], nodes=[])),
    "build on no name": lambda m: ir.GraphBuilder().node("n", "Add", "a", "?").add_to(m.graph),
}


@pytest.mark.parametrize("edit", REFUSED.values(), ids=REFUSED)
def test_a_refused_edit_changes_nothing(edit):
    model = load(BRANCHES)
    order(model, ("a", "b"))
    before = snapshot(model)
    with pytest.raises(GraphError):
        edit(model)
    assert snapshot(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_any_edit_leaves_a_sorted_graph_or_the_same_one(seed):
    rng = random.Random(seed)
    model = ir.load(random_model(seed)[0])
    interface = names((*model.graph.inputs, *model.graph.outputs))

    def some():
        return rng.choice(ir.find_nodes(model.graph))

    def result():
        return rng.choice(some().outputs)

    edits = [
        lambda: ir.connect(result(), some(), 0),
        lambda: ir.replace_uses(result(), result()),
        lambda: ir.add_control_edge(some(), some()),
        lambda: ir.insert_after(result(), new("Neg")),
        lambda: ir.insert_after(result(), some(), input_port=2),
        lambda: ir.insert_before(some(), 0, new("Neg")),
        lambda: ir.isolate(some(), [0]),
        lambda: ir.replace_ports(some(), new("Add", None, None)),
        lambda: ir.replace_ports(some(), some()),
        lambda: ir.extract(model, [some(), some()], f"f{rng.random()}"),
        lambda: ir.unfold(model, some()),
        lambda: ir.expand(model, some(), load("y = Neg(x)", "(float x) => (float y)").graph),
    ]
    for _ in range(25):
        before = snapshot(model)
        try:
            rng.choice(edits)()
        except GraphError:
            assert snapshot(model) == before
        for graph in all_graphs(model):
            assert sorted_nodes(graph) == list(graph)
    written = ir.load(ir.to_proto(model))
    assert names((*written.graph.inputs, *written.graph.outputs)) == interface
    assert ir.fingerprint(written) == ir.fingerprint(model)
