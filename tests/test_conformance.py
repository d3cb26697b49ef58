"""ONNX's node conformance cases: a seeded sample, or all of them with --full."""

import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests

import buildcache

SAMPLE = 150
UNSEEDED = (b"Bernoulli", b"RandomUniformLike", b"RandomNormalLike", b"Multinomial")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_value(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def assert_conforms(outputs, expected, case):
    assert len(outputs) == len(expected)
    for output, wanted in zip(outputs, map(as_value, expected), strict=True):
        if isinstance(wanted, list):
            assert_conforms(output, wanted, case)
        elif wanted is not None and wanted.dtype.kind == "f":
            np.testing.assert_allclose(output, wanted, case.rtol, case.atol, strict=True)
        else:
            np.testing.assert_array_equal(output, wanted)


def plain_onnxruntime_passes(case, feeds, expected):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        assert_conforms(session.run(None, feeds), expected, case)
    except Exception:
        return False
    serialized = case.model.SerializeToString()
    return not any(name in serialized for name in UNSEEDED)


def is_float16_chain(case, feeds):
    """onnxruntime keeps these in float32 from node to node, and a cut rounds them to float16."""
    halves = any(getattr(value, "dtype", None) == np.float16 for value in feeds.values())
    return halves and len(case.model.graph.node) > 1


@pytest.mark.parametrize(
    "options", [{}, {"partition": "nodes", "weights": "bound"}], ids=["defaults", "nodes"]
)
def test_what_onnxruntime_passes_also_passes_through_a_build_and_a_hit(cases, full, options):
    passed, failed = 0, {}
    for case in cases if full else random.Random(2).sample(cases, SAMPLE):
        inputs, expected = case.data_sets[0]
        names = [port.name for port in case.model.graph.input]
        feeds = dict(zip(names, map(as_value, inputs), strict=False))
        if not plain_onnxruntime_passes(case, feeds, expected):
            continue
        if options and is_float16_chain(case, feeds):
            continue
        try:
            for mode in ("auto", "never"):
                with buildcache.Session(strict=True) as session:
                    model = session.build(case.model, compile=mode, **options)
                assert_conforms(list(model.run(feeds).values()), expected, case)
            assert (model.report.outcome, model.report.kernels_compiled) == ("hit", 0)
            passed += 1
        except Exception as error:
            failed[case.name] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(f"{passed} cases pass")
    assert not failed, "\n".join(f"{name}: {why}" for name, why in failed.items())
    assert passed > SAMPLE // 2
