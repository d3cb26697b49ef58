"""Holds builds and hits of random models, with random options, to the plain engine.

`python -m tests.support.against_plain CACHE FIRST END` tries those seeds, and prints each step. It
has a process of its own, since an engine may crash or stall on an odd model with no help from us.
A last argument `checked` leaves the check before publishing on, which must then find nothing.
"""

import copy
import functools
import signal
import subprocess
import sys
import warnings

import numpy as np
import onnxruntime

import buildcache
from buildcache.checking.comparison import Verdict
from buildcache.engines import create_engine
from buildcache.frontends.onnx.check import Check
from tests.support.kernels import aligned, launcher
from tests.support.random_layers import random_layers

_PATIENCE = 300
_ACCURATE = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def verdicts(cache, first, end):
    """For each seed "same", "skipped" if the plain engine fails, or else what went wrong."""
    found = {}
    while first < end:
        command = [sys.executable, "-m", __name__, str(cache), str(first), str(end)]
        done = subprocess.run(command, capture_output=True, text=True)
        steps = [line.split(" ", 1) for line in done.stdout.splitlines() if line[:1].isdigit()]
        assert steps, done.stderr
        found |= {int(seed): verdict for seed, verdict in steps}
        first = max(found) + 1
    return found


def options_of(seed, shape):
    rng = np.random.default_rng([seed, 1])
    engine = str(rng.choice(["onnxruntime", "openvino", "iree"], p=[0.877, 0.12, 0.003]))
    options = {
        "weights": str(rng.choice(["baked", "bound"])),
        "partition": str(rng.choice(["whole", "blocks", "nodes"][: 2 if engine == "iree" else 3])),
    }
    return engine, options | [{}, {}, {"shapes": {"x": shape}}, {"generalize": True}][seed % 4]


@functools.cache
def _core():
    import openvino

    return openvino.Core()


def _plain(engine, model, inputs):
    source = model.SerializeToString()
    if engine == "onnxruntime":
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(source, settings)
        return [session.run(None, feeds) for feeds in inputs]
    if engine == "openvino":
        compiled = _core().compile_model(_core().read_model(source, b""), "CPU", _ACCURATE)
        return [
            list(compiled([*feeds.values()][: len(compiled.inputs)]).values()) for feeds in inputs
        ]
    launch = launcher(create_engine(engine, {}), model)
    return [launch(*map(aligned, feeds.values())) for feeds in inputs]


def _with_input_shape(model, shape):
    fixed = copy.deepcopy(model)
    for dimension, size in zip(fixed.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = size
    return fixed


def _same(results, expected):
    return all(
        one.shape == other.shape and np.allclose(one, other, 1e-4, 1e-4, equal_nan=True)
        for one, other in zip(results, expected, strict=True)
    )


def _try(cache, seed):
    """Yields what to conclude if the process ends before the next yield."""
    model, shape, kinds = random_layers(seed)
    engine, options = options_of(seed, shape)
    rng = np.random.default_rng(seed)
    inputs = [
        {"x": rng.uniform(-1, 1, shape).astype(np.float32), "flag": np.array(turn % 2 == 0)}
        for turn in range(6)
    ]
    yield "skipped"
    try:
        expected = _plain(engine, model, inputs)
        other = expected if engine == "onnxruntime" else _plain("onnxruntime", model, inputs)
        if "shapes" in options:  # An optimiser may fail only once it knows the sizes.
            _plain(engine, _with_input_shape(model, shape), inputs[:1])
    except Exception:
        return
    # Where two plain engines differ, one has a fault of its own, and is no reference.
    if not all(map(_same, expected, other)):
        return
    case = f"{engine} {options} {kinds}"
    yield f"crashed: {case}"
    if engine == "onnxruntime":
        options["engine_options"] = {"intra_op_num_threads": 1}
    for mode in ("auto", "never"):
        try:
            with buildcache.Session(cache, engine=engine, strict=True) as session:
                built = session.build(model, compile=mode, **options)
                results = [list(built.run(feeds).values()) for feeds in inputs]
        except Exception as error:
            yield f"{' '.join(repr(error).split())[:400]}: {case}"
            return
        # One last bit can move a value to the next quantised level, but seldom twice.
        if sum(not _same(*pair) for pair in zip(results, expected, strict=True)) > 1:
            yield f"wrong outputs with compile={mode}: {case}"
            return
    yield "same" if built.report.outcome == "hit" else f"no hit: {case}"


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    if sys.argv[4:] != ["checked"]:  # The rewrites are on trial, and not the net under them.
        Check.start = lambda _check: Verdict(unchecked="this is a test of the rewrites")
    warnings.simplefilter("error", buildcache.BuildCacheWarning)
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        signal.alarm(_PATIENCE)
        for step in _try(sys.argv[1], number):
            print(number, step, flush=True)
