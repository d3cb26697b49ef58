"""Builds regions and launches them as buildcache would, for the engines' tests."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from buildcache.engines import ReadMode, Region

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


def parse(text, opset=18, **initializers):
    """A model from ONNX's text syntax, starting at the graph's signature."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> graph '
    model = onnx.parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def aligned(values, dtype=None):
    array = np.asarray(values, dtype)
    memory = np.empty(array.nbytes + 64, np.uint8)
    result = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    result[...] = array
    return result


def floats(*shape, seed=0):
    return aligned(np.random.default_rng(seed).standard_normal(shape), np.float32)


def compile_copy(engine, model, folder=None, **fields):
    """Compile, leaving the model as it was: an engine may edit its region."""
    return engine.compile(
        Region(onnx.load_from_string(model.SerializeToString()), **fields), folder
    )


def link(kernel, model, weights=()):
    return kernel.link(weights, [ReadMode.READ_LAST] * len(model.graph.input))


def launcher(engine, model, **fields):
    """A function from a model's inputs to its outputs."""
    launch = link(engine.load(compile_copy(engine, model, **fields)), model)
    return lambda *inputs: launch(inputs, [None] * len(model.graph.output))


def reference(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [port.name for port in model.graph.input]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def run_python(script, *arguments, cpu=None, env=None):
    """Run a script in a new process, which must end cleanly and quietly. Returns its output."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(
        [*(as_cpu(cpu) if cpu else ()), *command],
        env=os.environ | NO_TELEMETRY | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def as_cpu(name):
    """The start of a command that runs a program on an emulated CPU."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user on x86-64")
    # numpy's BLAS must choose its instructions by that CPU too.
    return ["qemu-x86_64", "-U", "OPENBLAS_CORETYPE", "-cpu", f"{name},check=off"]
