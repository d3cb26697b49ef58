import random
import subprocess
import sys

import numpy as np
import pytest

from buildcache import ir
from buildcache.errors import GraphError, ModelError
from buildcache.formats import ge_pb2
from buildcache.formats.om import describe_om
from tests.support.ge_files import DUMP, SAMPLES, definition, needs_samples, om, tasks
from tests.support.graphs import control_edges, names, node, value


def graph_of(*ops):
    return f"graph {{ {' '.join(f'op {{ {op} }}' for op in ops)} }}".encode()


SOURCES = {
    "text": DUMP.encode(),
    "text from Windows": DUMP.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide": om([(8, b"info"), (0, definition())]),
    "narrow": om([(0, definition()), (1, b"weights")], wide=False),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_graph_loads_with_its_edges_attributes_and_descriptors(source):
    model = ir.load(source)
    assert names(model.graph) == ["a:b", "early", "call", "out"]
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["a:b"], ["call:0"])
    assert control_edges(model) == {("early", "call"), ("data", "target"), ("target", "sub_out")}
    assert ir.describe(value(model, "a:b")) == ir.Descriptor(
        ir.DataType.FLOAT16,
        *("NC1HWC0", (None, 1, None), "NHWC", (None, 3)),
        ((1, 8), (1, 1), (2, None)),
    )
    assert ir.describe(value(model, "data")).shape is None
    convolution = node(model, "卷积")
    assert [given and given.name for given in convolution.inputs] == ["data:0", None, "k:0"]
    attributes = {name: attribute.value for name, attribute in convolution.attributes.items()}
    assert attributes == {
        "aipp.crop": 1,
        "engine": "core",
        "none": (),
        "pads": (1, 2),
        "scale": 0.5,
    }
    assert node(model, "k").attributes.get_tensor("value").numpy().tolist() == [1, -1]
    assert ir.fingerprint(ir.load(ir.to_proto(model))) == ir.fingerprint(model)


def test_unfolding_a_partitioned_call_keeps_the_order_that_its_data_node_imposed():
    model = ir.load(DUMP.encode())
    assert names(ir.unfold(model, node(model, "call"))) == ["k", "target", "卷积"]
    assert node(model, "卷积").inputs[0] is value(model, "a:b")
    assert node(model, "out").inputs[0] is value(model, "卷积") is model.graph.outputs[0]
    expected = {("early", "卷积"), ("early", "target"), ("a:b", "target"), ("target", "out")}
    assert control_edges(model) == expected


def test_a_description_counts_partitions_operators_and_tasks():
    submodel = definition('graph { name: "sub" }')
    data = om(
        [(0, definition()), (2, tasks(0, 29))], [(0, submodel), (2, tasks(29, 77)), (99, b"?")]
    )
    header, partitions, graphs, counted = describe_om(data)
    assert (header.name, header.version, header.dynamic, header.size) == (
        "tiny",
        2,
        True,
        len(data),
    )
    listed = [(each.model, each.name) for each in partitions]
    assert listed == [(0, "model"), (0, "tasks"), (1, "model"), (1, "tasks"), (1, "type 99")]
    assert [(name, sum(operators.values())) for name, operators in graphs] == [
        ("root", 4),
        ("sub", 5),
    ]
    assert counted == {"FFTS+": 2, "kernel": 1, "type 77": 1}


def test_a_flow_model_is_read_through_its_submodels():
    def flow(inner):
        return om([(6, b""), (7, ge_pb2.FlowSubmodel(om=inner).SerializeToString())], kind=3)

    data = flow(SOURCES["wide"])
    assert describe_om(data).header.kind == "flow"
    assert ir.fingerprint(ir.load(data)) == ir.fingerprint(ir.load(SOURCES["wide"]))
    with pytest.raises(ModelError, match="nested"):
        describe_om(flow(flow(flow(flow(data)))))


def patched(offset, content):
    data = SOURCES["wide"]
    return data[:offset] + content + data[offset + len(content) :]


BAD_FILES = {
    "not an .om": b"PK\x03\x04" + bytes(300),
    "ends within its header": SOURCES["wide"][:100],
    "truncated": SOURCES["wide"][:-1],
    "and states": SOURCES["wide"] + b"\0",
    "unknown version": patched(8, b"\xff"),
    "encrypted": patched(80, b"\1"),
    "table runs past": patched(256, b"\xff" * 4),
    "partition runs past": patched(280, b"\xff" * 8),
    "holds no graph": om([(1, b"weights")]),
    "graph cannot be read": om([(0, b"\xff\xff")]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_om_file_is_refused(message):
    with pytest.raises(ModelError, match=message):
        describe_om(BAD_FILES[message])


BAD_DUMPS = {
    "truncated or damaged": DUMP.encode()[:300],
    "no graph of operators": b'name: "a Caffe net" layer { type: "Convolution" }',
    "no operator produces 'gone:0'": graph_of('name: "a" input: "gone:0"'),
    "port number": graph_of('name: "a"', 'name: "b" input: "a:x"'),
    "no output 99999": graph_of('name: "a"', 'name: "b" input: "a:99999"'),
    "two operators": graph_of('name: "a"', 'name: "a"'),
    "cycle": graph_of('name: "a" input: "b:0"', 'name: "b" input: "a:-1"'),
    "is its own": b'graph { name: "g" op { name: "a" subgraph_name: "g" } }',
    "not in the model's table": graph_of(r'name: "a" attr { key: "\000\005" value { i: 1 } }'),
}


@pytest.mark.parametrize("message", BAD_DUMPS)
def test_a_bad_dump_is_refused(message):
    with pytest.raises(ModelError, match=message):
        ir.load(BAD_DUMPS[message])


def test_a_damaged_om_file_loads_or_raises_a_model_error():
    rng, refused = random.Random(0), 0
    for _ in range(400):
        data = patched(rng.randrange(256, len(SOURCES["wide"])), rng.randbytes(1))
        try:
            assert describe_om(data).graphs
            assert ir.to_text(ir.load(data))
        except ModelError:
            refused += 1
    assert refused > 100


def test_a_loop_closed_by_next_iteration_is_no_cycle():
    ops = (
        'name: "next" type: "NextIteration" input: "m:0"',
        'name: "m" type: "Merge" input: "next:0"',
    )
    model = ir.load(graph_of(*ops))
    assert names(model.graph) == ["m", "next"]
    assert ir.fingerprint(ir.copy(model)) == ir.fingerprint(model)


def attribute(name, content):
    return f'attr {{ key: "{name}" value {{ {content} }} }}'


def test_aliases_follow_ge_rules():
    ports = [
        attribute("reference", "b: true"),
        attribute("_input_name_key", 'list { s: ["value", "ref"] }'),
        attribute("_input_name_value", "list { i: [0, 1] }"),
        attribute("_output_name_key", 'list { s: "ref" }'),
        attribute("_output_name_value", "list { i: 0 }"),
    ]
    unpadded = [
        attribute(n, "b: true") for n in ("_no_padding_continuous_input", "_output_reuse_input")
    ]
    source = attribute("ref_var_src_var_name", 's: "state"')
    ops = [
        'name: "s" type: "Split"',
        'name: "merge" type: "Merge" input: "s:0" input: "s:1" output_desc {} output_desc {}',
        'name: "reshape" type: "Reshape" input: "s:2" output_desc {}',
        f'name: "assign" input: "s:3" input: "s:4" output_desc {{}} {" ".join(ports)}',
        'name: "reuse" input: "s:3" input: "s:5" '
        "output_desc { reuse_input: true reuse_input_index: 1 }",
        f'name: "concat" input: "s:6" output_desc {{}} {" ".join(unpadded)}',
        'name: "state" type: "RefData" output_desc {}',
        f'name: "update" output_desc {{ {source} }}',
    ]
    classes = ir.alias_classes(ir.load(graph_of(*ops)).graph)
    assert {name: names(members)[1:] for name, members in classes.items() if members[1:]} == {
        "state": ["state:0", "update:0"],
        "s:0": ["s:1", "merge:0"],
        "s:2": ["reshape:0"],
        "s:4": ["assign:0"],
        "s:5": ["reuse:0"],
        "s:6": ["concat:0"],
    }
    nested = ir.alias_classes(ir.load(DUMP.encode()).graph)
    assert names(nested["a:b"]) == ["a:b", "a:b:0", "data", "data:0"]
    assert names(nested["call:0"]) == ["call:0", "卷积:0"]


def test_in_place_follows_ge_rules():
    def pairs(other, pair="[0, 0]"):
        able = attribute(
            "_output_inplace_ability", f"list_list_int {{ list_list_i {{ list_i: {pair} }} }}"
        )
        ops = (
            'name: "p"',
            f'name: "other" {other}',
            f'name: "n" input: "p:0" output_desc {{}} {able}',
        )
        return [names(each) for each in ir.in_place_pairs(ir.load(graph_of(*ops)).graph)]

    assert pairs('input: "p:0"') == pairs('input: "p:0" stream_id: -1') == [["n:0", "p:0"]]
    assert pairs('input: "p:1" input: "n:-1"') == [["n:0", "p:0"]]
    assert pairs('input: "p:0" input: "n:-1"') == []
    assert pairs('input: "p:0" stream_id: 1') == []
    assert pairs(f'input: "p:0" {attribute("reference", "b: true")}') == []
    with pytest.raises(GraphError, match="not an"):
        pairs("", "[0, 0, 0]")


def test_file_constants_are_read_from_the_folder_of_the_dump_only(tmp_path):
    def constant(name, location, *more):
        settings = (
            attribute("_location_4_recover", f's: "{location}"'),
            attribute("_length_4_recover", "i: 8"),
        )
        described = "output_desc { dtype: DT_FLOAT shape { dim: 2 } }"
        return " ".join([f'name: "{name}" type: "FileConstant"', described, *settings, *more])

    folder = tmp_path / "dump"
    folder.mkdir()
    for place in (tmp_path, folder):
        np.array([1, 2], np.float32).tofile(place / "w.bin")
    recorded = (
        attribute("_origin_name_4_recover", 's: "bias"'),
        attribute("_origin_type_4_recover", 's: "Constant"'),
    )
    ops = (
        constant("a", "w.bin"),
        constant("b", folder / "w.bin", *recorded),
        constant("c", tmp_path / "w.bin"),
    )
    (folder / "ge_proto.txt").write_bytes(graph_of(*ops))
    model = ir.load(folder / "ge_proto.txt")
    found = [(each.name, each.op_type) for each in model.graph]
    assert found == [("a_Const", "Const"), ("bias", "Constant"), ("c", "FileConstant")]
    assert model.graph[0].attributes.get_tensor("value").numpy().tolist() == [1, 2]
    with pytest.raises(ModelError, match="outside"):
        ir.read_file_constants(model, folder)
    assert names(ir.read_file_constants(model, tmp_path)) == ["c_Const"]


def test_describing_does_not_import_onnx():
    code = "import sys, buildcache.formats.om; print({'onnx', 'onnx_ir'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@needs_samples
def test_the_static_sample():
    description = describe_om(SAMPLES / "root_model.om")
    assert [partition.type for partition in description.partitions] == [8, 0, 2]
    assert description.graphs == [("test_graph_cache", {"NetOutput": 1, "Data": 1, "FakeOpNpu": 1})]
    assert description.tasks == {}
    assert names(ir.load(SAMPLES / "root_model.om").graph) == ["_arg_0", "fused_op1", "Node_Output"]


@needs_samples
def test_the_dynamic_sample():
    path = SAMPLES / "dynamic_and_static_graph_without_unfold.om"
    description = describe_om(path)
    sizes = [(name, sum(operators.values())) for name, operators in description.graphs]
    assert (sizes, description.tasks) == ([("root", 6), ("sub_1", 4), ("sub_2", 4)], {"kernel": 3})
    model = ir.load(path)
    assert len(ir.find_nodes(model)) == 14
    assert node(model, "known_op").attributes.get_string("_kernelname") == "FakeKernelName"
    assert names(ir.unfold(model, node(model, "known_op"))) == ["const_1", "add"]
    assert node(model, "add").inputs[0] is value(model, "rank")


@needs_samples
@pytest.mark.parametrize(("number", "count", "format"), [(15, 465, "NCHW"), (46, 234, "FRACTAL_Z")])
def test_the_sample_dumps(number, count, format):
    [path] = SAMPLES.glob(f"ge_proto_{number:05}_*.txt")
    model = ir.load(path)
    position = {each: index for index, each in enumerate(model.graph)}
    assert len(position) == count
    assert all(position[a] < position[b] for b in position for a in b.predecessors())
    assert format in {ir.describe(v).format for each in position for v in each.outputs}
    assert ir.fingerprint(ir.load(ir.to_proto(model))) == ir.fingerprint(model)
