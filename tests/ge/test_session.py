"""GE's front end: the scenarios of its own build-cache tests, and its options."""

import ctypes
import os

import numpy as np
import onnx
import pytest

import buildcache
from buildcache import InputError, ModelError, UsageError, Variable, ge
from buildcache.formats.root_pb2 import Argument
from buildcache.sharing import export_pack
from buildcache.store import Store
from tests.support.models import assert_same, build, mlp, parse, random, reference, save
from tests.support.tasks import size_of

DIR, KEY = "ge.graph_compiler_cache_dir", "ge.graph_key"
WEIGHT = random(4)
ADD = parse("g (float[2, 4] x) => (float[2, 4] y) { y = Add(x, w) }", w=WEIGHT)
FEEDS = {"x": random(2, 4, seed=1)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "build_cache_dir").mkdir()
    return tmp_path / "build_cache_dir"


@pytest.fixture
def options(folder):
    return {DIR: str(folder), KEY: "graph_key-1"}


@pytest.fixture(autouse=True)
def the_default_cache_is_never_made(cache):
    yield
    assert not cache.exists()


def built(source, options, id=1, *, variables=None, **session):
    with ge.Session(**session) as opened:
        opened.add_graph(id, source, options, variables=variables)
        return opened.build_graph(id)


def entries(folder):
    with Store(folder) as store:
        return len(store.listing())


def resident(model, segment):
    """The address and the bytes there of each task argument in a segment."""
    tasks = [task for program in model._programs for task in program.tasks]
    arguments = [one for task in tasks for one in (*task.inputs, *task.weights)]
    return {
        one.address: ctypes.string_at(one.address, size_of(one))
        for one in arguments
        if one.segment == segment
    }


def assert_relocated(first, second, segment, *arrays):
    """The second model has the same values as the first, at addresses and ids of its own."""
    old, new = resident(first, segment), resident(second, segment)
    assert sorted(new.values()) == sorted(old.values()) == sorted(a.tobytes() for a in arrays)
    assert old.keys().isdisjoint(new)
    before, after = first._programs[0].tasks[0], second._programs[0].tasks[0]
    assert before.session_id != after.session_id and (before.graph_id, after.graph_id) == (1, 2)
    for task in (task for sub_model in second._root.sub_models for task in sub_model.tasks):
        assert not task.session_id and not any(one.address for one in (*task.inputs, *task.weights))


# The scenarios run on IREE, whose weights are bound and so have addresses to patch.


def test_a_second_session_hits_an_added_graph(options, folder, compiles):
    first = built(ADD, options, engine="iree")
    assert (first.report.outcome, entries(folder)) == ("built", 1)
    second = built(ADD, options, 2, engine="iree")
    assert (second.report.outcome, len(compiles)) == ("hit", 1)
    assert_same(second.run(FEEDS), reference(ADD, FEEDS))
    assert_relocated(first, second, Argument.WEIGHTS, WEIGHT)


def test_a_suspended_graph_hits_under_another_name(options, compiles):
    def suspended(name):
        model = onnx.ModelProto.FromString(ADD.SerializeToString())
        model.graph.name = name
        model.graph.metadata_props.add(key="_suspend_graph_original_name", value="original")
        return model

    first = built(suspended("first"), options, engine="iree")
    second = built(suspended("second"), options, 2, engine="iree")
    assert (second.report.outcome, len(compiles)) == ("hit", 1)
    assert_same(second.run(FEEDS), reference(ADD, FEEDS))
    assert_relocated(first, second, Argument.WEIGHTS, WEIGHT)


def test_a_graph_with_a_variable_hits_with_its_own_state(options, compiles):
    model = parse("g (float[4] v, float[4] x) => (float[4] y) { y = Add(v, x) }")
    state, step = {"total": Variable("v", "y", WEIGHT)}, np.ones(4, np.float32)
    first = built(model, options, variables=state, engine="iree")
    with ge.Session(options, engine="iree") as session:
        session.add_graph(2, model, variables=state)
        second = session.build_graph(2)
        assert (second.report.outcome, len(compiles)) == ("hit", 1)
        assert_relocated(first, second, Argument.VARIABLES, WEIGHT)
        assert_same(session.run_graph(2, {"x": step}), {"y": WEIGHT + step})
        assert session.variables["total"].tolist() == (WEIGHT + step).tolist()
    assert list(resident(second, Argument.VARIABLES).values()) == [(WEIGHT + step).tobytes()]
    assert list(resident(first, Argument.VARIABLES).values()) == [WEIGHT.tobytes()]


@pytest.mark.parametrize("key", ["abc/def/gh", "k" * 129, "a.b", "a b", "clé", ".."])
def test_a_key_that_ge_refuses(key, options, folder):
    with pytest.raises(UsageError, match="1 to 128 letters, digits, _ and -"):
        built(ADD, {**options, KEY: key}, engine="iree")
    assert os.listdir(folder) == []


def test_a_missing_folder(options, folder):
    with pytest.raises(UsageError, match="must be a folder that exists"):
        built(ADD, {**options, DIR: folder / "missing"}, engine="iree")
    assert os.listdir(folder) == []


def test_gears_added_to_a_cached_graph_compile_only_what_is_new(options, compiles):
    bias = random(1)
    model = parse("g (float[n, h, w, 1] x) => (float[n, h, w, 1] y) { y = Add(x, b) }", b=bias)
    built(model, {**options, "ge.inputShape": "x:2,2,2,1"}, engine="iree")
    geared = {**options, "ge.inputShape": "x:-1,-1,-1,1", "ge.dynamicDims": "2,2,2;10,10,10"}
    first = built(model, geared, engine="iree")
    assert (first.report.kernels_compiled, first.report.kernels_reused) == (1, 1)
    second = built(model, geared, 2, engine="iree")
    assert (second.report.outcome, len(compiles)) == ("hit", 2)
    for feeds in ({"x": random(size, size, size, 1)} for size in (2, 10)):
        assert_same(second.run(feeds), reference(model, feeds))
    assert_relocated(first, second, Argument.WEIGHTS, bias)
    with pytest.raises(InputError, match=r"only for x \[2, 2, 2, 1\]; x \[10, 10, 10, 1\]"):
        second.run({"x": random(3, 3, 3, 1)})


def test_a_model_with_no_graph_is_not_saved(options, folder):
    with pytest.raises(ModelError, match="graph"):
        built(onnx.ModelProto(ir_version=9, producer_name="flow"), options, engine="iree")
    assert entries(folder) == 0


def test_the_task_addresses_of_file_constants_are_patched(options, tmp_path, compiles):
    v, w = random(4, 4, seed=2), random(4, seed=3)
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, v) y = Add(h, w) }"
    path = save(parse(text, v=v, w=w), tmp_path / "model.onnx", external=True)
    first, second = (built(path, options, id, engine="iree") for id in (1, 2))
    assert (second.report.outcome, len(compiles)) == ("hit", 1)
    assert_same(second.run(FEEDS), reference(path, FEEDS))
    assert_relocated(first, second, Argument.WEIGHTS, v, w)


def test_a_changed_graph_is_not_served_by_its_key(options):
    feeds = {"x": random(1, 16)}
    for model in (mlp(), mlp(seed=1), mlp(activation="Tanh")):
        made = built(model, {**options, KEY: "k" * 128})
        assert made.report.outcome == "built"
        assert_same(made.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("kept", [(), (DIR,), (KEY,)])
def test_caching_needs_both_options(kept, options, folder):
    with ge.Session({name: options[name] for name in kept}) as session:
        for id in (1, 2):
            session.add_graph(id, ADD)
            assert_same(session.run_graph(id, FEEDS), reference(ADD, FEEDS))
            assert session.build_graph(id).report.outcome == "uncached"
    assert os.listdir(folder) == []


def test_the_default_cache_is_not_read_either(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDCACHE_DIR", str(tmp_path / "default"))
    build(ADD)
    assert built(ADD, {}).report.kernels_compiled == 1
    monkeypatch.setenv("BUILDCACHE_DIR", __file__)
    assert built(ADD, {}).report.outcome == "uncached"


def test_a_graph_s_options_win_over_the_session_s(options, folder, tmp_path):
    (tmp_path / "own").mkdir()
    with ge.Session({**options, "ge.exec.deviceId": "0"}) as session:
        session.add_graph(1, ADD, {DIR: tmp_path / "own"})
        session.build_graph(1)
    assert os.listdir(folder) == []
    with buildcache.Session(tmp_path / "own") as session:
        assert_same(session.load(options[KEY]).run(FEEDS), reference(ADD, FEEDS))


def test_the_life_of_a_graph(options, compiles):
    with ge.Session(options) as session:
        session.add_graph(7, ADD)
        with pytest.raises(UsageError, match="already added"):
            session.add_graph(7, ADD)
        with pytest.raises(UsageError, match="whole number"):
            session.add_graph(-1, ADD)
        [y] = session.run_graph(7, [FEEDS["x"]])
        assert_same({"y": y}, reference(ADD, FEEDS))
        assert session.build_graph(7) is session.build_graph(7)
        with pytest.raises(InputError, match="takes 1 inputs, not 0"):
            session.run_graph(7, [])
        session.remove_graph(7)
        for call in (session.build_graph, session.remove_graph):
            with pytest.raises(UsageError, match="has not been added"):
                call(7)
        session.add_graph(7, ADD)
        assert (session.build_graph(7).report.outcome, len(compiles)) == ("hit", 1)


def test_gears_fill_the_open_sizes_in_order(options):
    text = "g (float[1, m] a, float[1, n] b) => (float[1, k] y) { y = Concat <axis = 1> (a, b) }"
    shapes = {"ge.inputShape": " b:1, -1; a:1,-1;", "ge.dynamicDims": "2,3; 4,5"}
    model, feeds = built(parse(text), {**options, **shapes}), {"a": random(1, 5), "b": random(1, 4)}
    assert_same(model.run(feeds), reference(parse(text), feeds))
    with pytest.raises(
        InputError, match=r"only for a \[1, 3\], b \[1, 2\]; a \[1, 5\], b \[1, 4\]"
    ):
        model.run({"a": random(1, 2), "b": random(1, 3)})


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"ge.inputShape": "2,4"}, "must name each input once"),
        ({"ge.inputShape": "x:2,4;x:2,4"}, "must name each input once"),
        ({"ge.inputShape": "x:2x4"}, "'2x4' where sizes"),
        ({"ge.inputShape": "z:2,4"}, "no input 'z'"),
        ({"ge.inputShape": "x:-1,4", "ge.dynamicDims": "2,2"}, "has 2 sizes.* leaves 1 open"),
        ({"ge.inputShape": "x:-1,4", "ge.dynamicDims": "-1"}, "'-1' where sizes"),
        ({"ge.dynamicDims": "2"}, "leaves 0 open"),
        ({"ge.jit_compile": "3"}, "0, 1 or 2"),
        ({"ge.input_shape": "x:2,4"}, "it is spelled ge.inputShape"),
    ],
)
def test_wrong_options(wrong, cause, options):
    with pytest.raises(UsageError, match=cause):
        built(ADD, {**options, **wrong})


@pytest.mark.parametrize(
    ("jit", "prebuilt"),
    [("0", ["2,4", "-1,4", "-1,-1"]), ("2", ["-1,4", "-1,-1"]), ("1", ["-1,-1"])],
)
def test_jit_compile_says_which_shapes_may_take_a_prebuilt_kernel(jit, prebuilt, tmp_path):
    model, pack = parse("g (float[m, n] x) => (float[m, n] y) { y = Neg(x) }"), tmp_path / "pack"
    build(model, session={"cache_dir": tmp_path / "maker"})
    with Store(tmp_path / "maker") as store:
        export_pack(store, [], pack)
    for shape in ("2,4", "-1,4", "-1,-1"):
        made = built(model, {"ge.jit_compile": jit, "ge.inputShape": f"x:{shape}"}, packs=[pack])
        assert made.report.kernels_compiled == (shape not in prebuilt)
        assert_same(made.run(FEEDS), reference(model, FEEDS))


@pytest.mark.parametrize(
    ("first", "second", "jit", "compiled"),
    [("=1", "", "0", 1), ("=0", "=0", "1", 0), ("=0", "", "1", 1), ('="false"', "", "0", 0)],
)
def test_a_node_s_wish_comes_before_jit_compile(first, second, jit, compiled, tmp_path):
    def model(*wishes):
        one, other = (wish and f"<op_jit_compile{wish}>" for wish in wishes)
        return parse(
            f"g (float[2, 4] x) => (float[2, 4] y) {{ a = Neg{one}(x) y = Abs{other}(a) }}"
        )

    build(model("", ""), session={"cache_dir": tmp_path / "maker"})
    with Store(tmp_path / "maker") as store:
        export_pack(store, [], tmp_path / "pack")
    made = built(model(first, second), {"ge.jit_compile": jit}, packs=[tmp_path / "pack"])
    assert made.report.kernels_compiled == compiled
    assert_same(made.run(FEEDS), {"y": abs(FEEDS["x"])})


def test_a_wish_that_is_neither_yes_nor_no():
    model = parse('g (float[2] x) => (float[2] y) { y = Neg<op_jit_compile="maybe">(x) }')
    with pytest.raises(ModelError, match="op_jit_compile of a Neg must be 0 or 1"):
        built(model, {})


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("shape", "gears", "runs"),
    [
        ("-1,4", "2;10", [(2, 4), (10, 4)]),
        ("-1,4", "", [(7, 4)]),
        ("3,4", "", [(3, 4)]),
        ("-1,-1,4", "5,3", [(5, 3, 4)]),
    ],
)
def test_input_shape_overrides_static_shapes(shape, gears, runs, engine, options):
    body = "a = Add(x, w) s = Shape(a) n = Neg(a) y = Reshape(n, s)"
    model = parse(f"g (float[2, 4] x) => (float[2, 4] y) {{ {body} }}", w=WEIGHT)
    model = onnx.shape_inference.infer_shapes(model)
    options |= {"ge.inputShape": f"x:{shape}", "ge.dynamicDims": gears}
    for outcome in ("built", "hit"):
        made = built(model, options, engine=engine)
        assert made.report.outcome == outcome
        for x in (random(*sizes) for sizes in runs):
            assert_same(made.run({"x": x}), {"y": -(x + WEIGHT)})


def test_only_ge_overrides_a_static_shape(options, folder):
    built(ADD, {**options, "ge.inputShape": "x:3,4"})
    with pytest.raises(UsageError, match="cannot be"):
        build(ADD, session={"cache_dir": folder}, shapes={"x": (3, 4)})


@pytest.mark.parametrize(
    ("conf", "stored"),
    [
        (b'{"cache_debug_mode": true}', 0),
        (b'\xef\xbb\xbf{\r\n  "cache_debug_mode": "True"\r\n}\r\n', 0),
        ('{"cache_debug_mode": true}'.encode("utf-16"), 0),
        (b'{"cache_debug_mode": false, "cache_manual_check": true}', 1),
        (b"\n", 1),
    ],
)
def test_debug_mode_stores_no_root_model(conf, stored, options, folder):
    (folder / "cache.conf").write_bytes(conf)
    assert_same(built(ADD, options).run(FEEDS), reference(ADD, FEEDS))
    assert entries(folder) == stored


@pytest.mark.parametrize(
    ("conf", "cause"),
    [
        ("cache_debug_mode = true", "as JSON"),
        ("[true]", "must be a JSON object"),
        ('{"cache_debug_mode": "maybe"}', "true or false, not 'maybe'"),
    ],
)
def test_a_conf_that_cannot_be_understood(conf, cause, options, folder):
    (folder / "cache.conf").write_text(conf)
    with pytest.raises(UsageError, match=cause):
        built(ADD, options)
