"""A source run by the engine alone."""

import numpy as np
import onnx
import pytest

from buildcache.engines import create_engine
from buildcache.engines.protocol import PlainPort
from buildcache.errors import EngineError
from tests.support.kernels import aligned, assert_same, floats, parse, run_python

ENGINES = ["onnxruntime", "openvino", pytest.param("iree", marks=pytest.mark.slow)]
W = floats(3, 512)


def layer():
    model = parse(
        """(float[N, 3] x, int64 unused) => (float[N, 512] y, float[N, 512] same) {
            y = MatMul(x, w)
            same = Identity(y)
        }""",
        w=W,
    )
    model.metadata_props.add(key="speakers", value="12")
    return model


@pytest.mark.parametrize("given", ["path", "bytes"])
@pytest.mark.parametrize("name", ENGINES)
def test_ports_metadata_and_results(name, given, tmp_path):
    path = tmp_path / "modèle 1.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights")
    files = sorted(tmp_path.iterdir())
    source = (path,) if given == "path" else (path.read_bytes(), tmp_path)
    plain = create_engine(name, {}).open_plain(*source)

    n = None if name == "openvino" else "N"
    assert plain.inputs == [PlainPort("x", "float32", (n, 3)), PlainPort("unused", "int64", ())]
    assert plain.outputs == [PlainPort(port, "float32", (n, 512)) for port in ("y", "same")]
    assert plain.metadata == {"speakers": "12"}
    x = floats(2, 3)
    assert_same(plain.launch([x, aligned(1)], [None, None]), [x @ W] * 2)
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "iree"])
def test_what_is_no_model_is_an_engine_error(name, tmp_path):
    for source in b"\xff no model", tmp_path / "missing.onnx":
        with pytest.raises(EngineError):
            create_engine(name, {}).open_plain(source)


def test_onnxruntime_has_defaults_sequences_and_strings():
    model = parse(
        """(seq(float[2]) parts, float[2] b, string[1] s) => (float[N] y, string[1] t) {
            joined = ConcatFromSequence<axis = 0>(parts)
            y = Add(joined, b)
            t = Identity(s)
        }""",
        b=floats(2),
    )
    plain = create_engine("onnxruntime", {}).open_plain(model.SerializeToString())
    assert plain.inputs == [
        PlainPort("parts", "float32", None, "sequence"),
        PlainPort("s", "string", (1,)),
        PlainPort("b", "float32", (2,), has_default=True),
    ]
    text = np.array(["é"], object)
    assert_same(plain.launch([[floats(2)], text, None], [None] * 2), [2 * floats(2), text])


def test_openvino_refuses_what_a_build_would():
    model = parse("(double[1] x) => (double[1] y) { y = Neg(x) }")
    with pytest.raises(EngineError, match="float64"):
        create_engine("openvino", {}).open_plain(model.SerializeToString())


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_we_parse_nothing(name, tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    script = """
        import pathlib, sys
        from buildcache.engines import create_engine
        create_engine(sys.argv[1], {}).open_plain(pathlib.Path(sys.argv[2]))
        print(sorted({"onnx", "onnx_ir", "google.protobuf"} & set(sys.modules)))
    """
    assert run_python(script, name, tmp_path / "m.onnx") == "[]"
