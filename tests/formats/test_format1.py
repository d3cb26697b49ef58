"""What the first release wrote stays readable. `generate.py` made the samples."""

import lzma
from pathlib import Path

import numpy as np
import pytest

import buildcache
from buildcache.engines import create_engine
from buildcache.flow.lookup import read_contents
from buildcache.keys.fingerprint import suits
from buildcache.sharing import Pack, Remote, import_bundle
from buildcache.store import Store
from tests.formats.generate import SECRET
from tests.models import assert_same

SAMPLES = Path(__file__).parent / "format1"


@pytest.fixture(params=["database", "bundle", "remote"])
def store(request, cache):
    with Store(cache) as store:
        if request.param == "database":
            cache.mkdir()
            database = lzma.decompress((SAMPLES / "cache.db.xz").read_bytes())
            (cache / "cache.db").write_bytes(database)
        elif request.param == "bundle":
            import_bundle(store, SAMPLES / "all.bundle", secret=SECRET)
        else:
            pytest.importorskip("obstore")
            Remote((SAMPLES / "remote").as_uri(), secret=SECRET).pull(store)
        yield store


def test_every_entry_is_listed_and_verifies(store):
    listed = {each.keys: each.entry.kind for each in store.listing()}
    assert listed == {("baked",): "model", ("bound",): "model", ("文件",): "file"}
    verified = store.verify()
    assert (verified.entries, verified.problems) == (3, ())


@pytest.mark.parametrize("weights", ["baked", "bound"])
def test_root_models_decode_with_their_kernels_and_weights(store, weights):
    [entry] = store.resolve(weights)
    root, binaries, segment = read_contents(store, entry)
    assert (root.format_version, root.engine, root.weights_mode) == (1, "onnxruntime", weights)
    assert [port.name for port in (*root.inputs, *root.outputs)] == ["x", "y"]
    assert [task.kernel for task in root.sub_models[0].tasks] == list(binaries)
    assert (segment.stat().st_size if segment else 0) == root.segment_size
    assert bool(root.segment_size) == (weights == "bound")


def test_a_model_runs_where_it_suits_and_is_a_miss_elsewhere(store):
    [entry] = store.resolve("baked")
    with np.load(SAMPLES / "expected.npz") as arrays, buildcache.Session() as session:
        if suits(entry.parts, create_engine("onnxruntime", {})):
            model = session.load("baked")
        else:
            with pytest.raises(buildcache.CacheMiss, match="suits"):
                session.load("baked")
            model = session.build(SAMPLES / "model.onnx")
        assert_same(model.run({"x": arrays["x"]}), {"y": arrays["y"]})


def test_a_saved_file_comes_back_byte_for_byte(store, tmp_path):
    with buildcache.Session() as session:
        session.load_file("文件", tmp_path / "restored")
    assert (tmp_path / "restored").read_bytes() == (SAMPLES / "saved.bin").read_bytes()


def test_the_pack_holds_the_kernels_of_the_entries(store):
    stored = store.gather(store.fingerprints()).kernels
    with Pack(SAMPLES / "kernels.pack") as pack:
        assert len(stored) == 2 and pack.made_for[0]["engine"].startswith("onnxruntime")
        for kernel in stored:
            assert pack.kernels([kernel.digest]) == {kernel.digest: kernel}
            assert pack.read(kernel.code) == store.read(kernel.code)
