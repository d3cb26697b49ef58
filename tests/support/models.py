"""Small models made here, real ones from Hugging Face, and their reference outputs."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from packaging.version import Version

import buildcache

MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
QUANTISED = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
LJSPEECH = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
JOHN = ("rhasspy/piper-voices", "en/en_US/john/medium/en_US-john-medium.onnx")


@functools.cache
def download(model):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(*model)


def tokens(length=128):
    ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def phonemes(length=64):
    return {
        "input": np.random.default_rng(0).integers(1, 100, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise
    }


def parse(graph, opset=17, **initializers):
    """A model from ONNX's text syntax, with initializers by name."""
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(graph if graph.lstrip().startswith("<") else header + graph)
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def mlp(seed=0, layers=2, width=16, batch="batch", activation="Relu"):
    """x[batch, width] through equal layers of MatMul, Add and an activation, to y."""
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    body, weights = [], {}
    for n in range(layers):
        body.append(
            f"p{n} = MatMul({names[n]}, w{n}) s{n} = Add(p{n}, b{n}) "
            f"{names[n + 1]} = {activation}(s{n})"
        )
        weights[f"w{n}"] = random(width, width, seed=[seed, n, 0]) / np.float32(width**0.5)
        weights[f"b{n}"] = random(width, seed=[seed, n, 1])
    port = f"float[{batch}, {width}]"
    return parse(f"mlp ({port} x) => ({port} y) {{ {' '.join(body)} }}", **weights)


def save(model, path, external=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    path.with_suffix(".data").unlink(missing_ok=True)
    location = path.with_suffix(".data").name
    onnx.save(copy, path, save_as_external_data=external, location=location, size_threshold=0)
    return path


def since_onnxruntime(version, fault):
    """Skips a test on the releases that have this fault with no cache too."""
    older = Version(onnxruntime.__version__) < Version(version)
    return pytest.mark.skipif(older, reason=f"before {version}, onnxruntime {fault}")


def reference(model, feeds):
    """What plain onnxruntime gives, with no cache."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_same(outputs, expected, tolerance=1e-5):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            np.testing.assert_allclose(
                outputs[name], value, rtol=tolerance, atol=tolerance, err_msg=name, strict=True
            )
        else:
            np.testing.assert_equal(outputs[name], value, err_msg=name)


def build(source, *, session=None, **options):
    """Build in a session of its own, on the test's cache."""
    with buildcache.Session(**(session or {})) as opened:
        return opened.build(source, **options)


def check(model, feeds, outcome=None, *, tolerance=1e-5, **options):
    """Build, and hold the outputs to plain onnxruntime's."""
    built = build(model, **options)
    assert_same(built.run(feeds), reference(model, feeds), tolerance)
    assert outcome in (None, built.report.outcome), built.report
    return built
