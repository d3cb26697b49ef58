"""What hits, and what must not."""

import gc
import mmap
import os
import shutil

import numpy as np
import onnx
import pytest

import buildcache
from buildcache import ir
from buildcache.engines.onnxruntime import OnnxRuntime
from tests.support.models import assert_same, build, check, mlp, parse, random, reference, save
from tests.support.processes import in_new_process

X = {"x": random(3, 16)}


@pytest.mark.slow
def test_a_copy_hits_in_a_new_process_under_any_hash_seed_and_imports_nothing_heavy(tmp_path):
    path = save(mlp(width=512), tmp_path / "a.onnx")
    feeds = {"x": random(3, 512)}
    options = {"intra_op_num_threads": 1, "enable_mem_pattern": False}
    first = in_new_process(path, feeds, env={"PYTHONHASHSEED": "1"}, engine_options=options)
    assert (first.outcome, first.kernels_compiled) == ("built", 1)

    copy = shutil.copy(path, tmp_path / "é b.onnx")
    reordered = dict(reversed(options.items()))
    second = in_new_process(copy, feeds, env={"PYTHONHASHSEED": "2"}, engine_options=reordered)
    assert (second.outcome, second.kernels_compiled, second.kernels_reused) == ("hit", 0, 1)
    assert not {"sqlalchemy", "alembic", "onnx", "onnx_ir"} & set(second.modules)
    assert_same(second.outputs, reference(path, feeds))

    renamed = onnx.load(path)
    renamed.doc_string = "parsed again, under a third seed"
    assert (
        check(renamed, feeds, "hit", engine_options=options).report.fingerprint == first.fingerprint
    )


def test_every_kind_of_source_is_one_entry(tmp_path, compiles):
    model = mlp()
    path = save(model, tmp_path / "m.onnx")
    external = save(model, tmp_path / "e.onnx", external=True)
    for source in (path, str(path), path.read_bytes(), model, ir.load(model), external):
        assert_same(build(source).run(X), reference(model, X))
    assert len(compiles) == 1


def test_an_edited_ir_model_is_another_source():
    model = ir.load(mlp())
    build(model)
    ir.find_nodes(model, op_type="Relu")[0].op_type = "Tanh"
    assert_same(build(model).run(X), reference(ir.to_proto(model), X))


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_changed_in_place_with_size_and_times_kept(tmp_path, external):
    model = mlp()
    path = save(model, tmp_path / "m.onnx", external)
    before = check(path, X, "built", key="k").run(X)
    holder = path.with_suffix(".data") if external else path
    status = holder.stat()
    with holder.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        at = content.find(model.graph.initializer[-1].raw_data)
        content[at : at + 4] = np.float32(100).tobytes()
    os.utime(holder, ns=(status.st_atime_ns, status.st_mtime_ns))

    after = check(path, X, "built", key="k")
    assert after.report.reasons == ["weights: 1 of 4 changed (b1)"]
    assert not np.array_equal(after.run(X)["y"], before["y"])


def variant(alpha=0.1, literal=2.0, dtype="float", shape="2, 2"):
    return parse(
        f"""g (float[4] x) => ({dtype}[?, ?] y) {{
            c = Constant <value = float {{{literal}}}> ()
            s = Constant <value = int64[2] {{{shape}}}> ()
            a = LeakyRelu <alpha = {alpha}> (x)
            m = Mul(a, c)
            r = Reshape(m, s)
            y = Cast <to = {getattr(onnx.TensorProto, dtype.upper())}> (r)
        }}"""
    )


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["whole", "nodes"])
@pytest.mark.parametrize("weights", ["baked", "bound"])
def test_any_change_gives_the_new_outputs_under_the_same_key(weights, partition):
    feeds = {"x": np.array([-1, 2, -3, 4], np.float32)}
    for change in ({}, {"alpha": 0.2}, {"literal": 3.0}, {"dtype": "double"}, {"shape": "4, 1"}):
        check(variant(**change), feeds, "built", key="k", weights=weights, partition=partition)


def test_a_sparse_initializer_counts():
    def sparse(value):
        model = parse("g (float[4] x) => (float[4] y) { y = Add(x, s) }")
        values = onnx.numpy_helper.from_array(np.array([value], np.float32), "s")
        indices = onnx.numpy_helper.from_array(np.array([2]))
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
        return model

    for value in (1, 2):
        check(sparse(value), {"x": random(4)}, "built")


def test_names_and_notes_cause_no_compile_but_metadata_is_the_callers(compiles):
    first, second = mlp(), mlp()
    onnx.helper.set_model_props(first, {"voice": "a"})
    onnx.helper.set_model_props(second, {"voice": "b"})
    second.doc_string = second.graph.name = second.graph.node[0].name = "other"
    second.graph.node[0].output[0] = second.graph.node[1].input[0] = "renamed"
    assert check(first, X, "built", key="a").metadata == {"voice": "a"}
    assert check(second, X, "hit", key="b").metadata == {"voice": "b"}
    assert [buildcache.Session().load(key).metadata["voice"] for key in "ab"] == ["a", "b"]
    assert len(compiles) == 1


def test_inputs_and_outputs_have_the_callers_names():
    for ports, node in (("a, float[2] b", "c = Sub(a, b)"), ("b, float[2] a", "d = Sub(b, a)")):
        model = parse(f"g (float[2] {ports}) => (float[2] {node[0]}) {{ {node} }}")
        check(model, {"a": random(2), "b": random(2, seed=1)})


def test_a_key_points_to_the_source_last_built_or_hit():
    with buildcache.Session() as session:
        for seed in (1, 2, 1):
            session.build(mlp(seed), key="org/model:v2 [red] 模型")
        assert_same(session.load("org/model:v2 [red] 模型").run(X), reference(mlp(1), X))


def test_load_takes_the_last_used_entry_that_suits_and_never_an_older_source(monkeypatch):
    with buildcache.Session() as session:
        session.build(mlp(1), key="k")
        session.build(mlp(1), key="k", shapes={"x": (3, 16)})
        assert (
            session.load("k").report.fingerprint
            == session.explain(mlp(1), shapes={"x": (3, 16)}).fingerprint
        )
        with monkeypatch.context() as other_machine:
            other_machine.setattr(OnnxRuntime, "version", "0.1")
            session.build(mlp(2), key="k")
        with pytest.raises(buildcache.CacheMiss, match=r"engine: 0\.1 → 1\."):
            session.load("k")


def test_a_build_that_is_not_stored_leaves_no_older_source_under_its_key():
    build(mlp(1), key="k")
    with pytest.warns(buildcache.BuildCacheWarning):
        build(mlp(2, width=1024), key="k", session={"max_size": "2MB"})
    with pytest.raises(buildcache.CacheMiss):
        buildcache.Session().load("k")


def test_load_needs_no_source_and_the_folder_can_move(tmp_path, cache):
    path = save(mlp(width=512), tmp_path / "m.onnx", external=True)
    feeds = {"x": random(3, 512)}
    expected = check(path, feeds, key="k").run(feeds)
    path.unlink()
    path.with_suffix(".data").unlink()
    moved = cache.rename(tmp_path / "moved ?#% é")
    assert_same(
        in_new_process(None, feeds, key="k", session={"cache_dir": moved}).outputs, expected
    )
    shutil.rmtree(moved / "unpacked")
    assert_same(buildcache.Session(moved).load("k").run(feeds), expected)


def test_explain_says_what_differs_and_compiles_nothing(compiles, monkeypatch):
    with buildcache.Session() as session:
        assert session.explain(mlp()).outcome == "miss"
        assert not session.cache_dir.exists()
        session.build(mlp())
        assert session.explain(mlp()).outcome == "hit"
        level = session.explain(mlp(), engine_options={"graph_optimization_level": "basic"})
        assert level.reasons == ["options: graph_optimization_level unset → basic"]
        assert session.explain(mlp(activation="Tanh")).reasons[0].startswith("structure: ")
        monkeypatch.setattr(OnnxRuntime, "version", "99")
        assert session.explain(mlp()).reasons[0].endswith(" → 99")
    assert len(compiles) == 1


def test_compile_never_names_what_is_missing_and_always_rebuilds(cache, compiles):
    with pytest.raises(buildcache.CacheMiss, match="no kernel for 6 nodes"):
        build(mlp(), compile="never")
    assert not cache.exists()
    check(mlp(), X, "built")
    check(mlp(), X, "hit", compile="never")
    check(mlp(), X, "built", compile="always")
    with pytest.raises(buildcache.CacheMiss, match="weights: 4 of 4 changed"):
        build(mlp(1), compile="never")
    assert len(compiles) == 2


def test_hugging_faces_layout_of_links(tmp_path):
    model = mlp(width=64)
    original = save(model, tmp_path / "model.onnx", external=True)
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for blob, file in enumerate((original, original.with_suffix(".data"))):
        file.rename(tmp_path / "blobs" / str(blob))
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    feeds = {"x": random(2, 64)}
    for outcome in ("built", "hit"):
        built = build(snapshot / "model.onnx")
        assert built.report.outcome == outcome
        assert_same(built.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("width", [300, 2304], ids=["embedded weights", "weights in a file"])
def test_a_long_list_of_sizes_stays_where_shape_inference_can_read_it(width):
    parts = [f"s{n}" for n in range(width // 2)]
    model = parse(
        f"g (float[1, {width}] x) => (float[1, 2] y) {{ h = MatMul(x, w) "
        f"{', '.join(parts)} = Split<axis=1>(h, sizes) y = Add(s0, {parts[-1]}) }}",
        w=random(width, width),
        sizes=np.full(len(parts), 2, np.int64),
    )
    for outcome in ("built", "hit"):
        check(model, {"x": random(1, width)}, outcome)


def test_a_build_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    assert build(mlp()).report.outcome == "built"
    with pytest.raises(buildcache.ModelError):
        build(b"not a model")
    assert gc.get_threshold() == before
