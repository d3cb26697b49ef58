"""What is particular to the IREE engine."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from buildcache.engines import create_engine
from buildcache.errors import EngineError, UsageError
from tests.support.kernels import (
    aligned,
    assert_same,
    compile_copy,
    floats,
    launcher,
    link,
    parse,
    reference,
    run_python,
)
from tests.support.stores import fork, wait

DOUBLE = parse("(float[4] x) => (float[4] y) { y = Add(x, x) }")


@pytest.fixture(scope="module")
def engine():
    return create_engine("iree", {})


@pytest.mark.parametrize(
    "options", [{"driver": "cuda"}, {"flags": "--iree-opt-level=O2"}, {"flags": ["model.mlir"]}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        create_engine("iree", options)


def test_an_unknown_flag_gets_the_compilers_diagnosis():
    with pytest.raises(EngineError, match="Unknown command line argument '--no-such-flag'"):
        compile_copy(create_engine("iree", {"flags": ["--no-such-flag"]}), DOUBLE)


def test_a_flag_replaces_our_default():
    engine = create_engine("iree", {"flags": ["--iree-opt-data-tiling=false"]})
    flags = compile_copy(engine, DOUBLE).info["flags"]
    assert [flag for flag in flags if "tiling" in flag] == ["--iree-opt-data-tiling=false"]


def test_the_synchronous_driver_runs():
    run = launcher(create_engine("iree", {"driver": "local-sync"}), DOUBLE)
    assert_same(run(floats(4)), [floats(4) * 2])


def test_a_compiler_of_another_release_is_refused(engine, monkeypatch):
    monkeypatch.setattr("iree.compiler.version.VERSION", "0.1")
    with pytest.raises(EngineError, match=r"iree-base-compiler is 0\.1"):
        compile_copy(engine, DOUBLE)


def test_only_compiling_needs_the_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler.version", None)
    engine = create_engine("iree", {})
    with pytest.raises(EngineError, match=r"pip install \"\.\[iree\]\""):
        compile_copy(engine, DOUBLE)


def test_the_runtimes_package_is_left_for_the_user_to_import():
    script = """
        import sys
        from buildcache.engines import create_engine
        version = create_engine("iree", {}).version
        print("ml_dtypes" in sys.modules)
        import iree.runtime.version
        print(iree.runtime.version.VERSION == version)
    """
    assert run_python(script).split() == ["False", "True"]


def test_a_value_of_unknown_rank_is_refused(engine):
    model = parse(
        "(float[4] x, int64[N] to) => (float s) { y = Reshape(x, to) s = ReduceSum<keepdims=0>(y) }"
    )
    with pytest.raises(EngineError, match="rank of 'y'"):
        compile_copy(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "kind", "output", "indices"),
    [
        ("Gather<axis = -1>(x, i)", "int32[2]", "float[3, 2]", [-4, 3]),
        ("Gather(x, i)", "int64", "float[4]", 2),
        ("GatherElements(x, i)", "int64[1, 4]", "float[1, 4]", [[2, 0, -3, -1]]),
        ("GatherND(x, i)", "int64[2, 2]", "float[2]", [[2, 3], [-3, -4]]),
        ("ScatterElements(x, i, u)", "int64[1, 4]", "float[3, 4]", [[2, 0, -3, -1]]),
        ("ScatterND(x, i, u)", "int64[1, 1]", "float[3, 4]", [[2]]),
    ],
)
def test_an_index_out_of_range_is_an_error(engine, node, kind, output, indices):
    model = parse(f"(float[3, 4] x, {kind} i) => ({output} y) {{ y = {node} }}", u=floats(1, 4))
    run = launcher(engine, model)
    x, indices = floats(3, 4, seed=1), aligned(indices, kind[:5])
    assert_same(run(x, indices), reference(model, x, indices))
    for step in 1, -7, 2**30:
        with pytest.raises(EngineError, match="out of range"):
            run(x, aligned(indices + step, indices.dtype))


def test_dynamic_batches_that_differ_are_an_error(engine):
    model = parse("(float[N, 2, 3] a, float[M, 3, 2] b) => (float[K, 2, 2] y) { y = MatMul(a, b) }")
    run = launcher(engine, model)
    a, b = floats(4, 2, 3), floats(4, 3, 2)
    assert_same(run(a, b), [a @ b])
    for pair in (a, b[:1]), (a[:1], b):
        with pytest.raises(EngineError):
            run(*pair)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_task_still_launches_after_a_fork(engine):
    run, x = launcher(engine, DOUBLE), floats(4)
    run(x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(30)
            status = 0 if np.array_equal(run(x)[0], x * 2) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["local-task", "local-sync"])
def test_large_bound_matrices_are_tiled_once_for_each_task(driver):
    model = parse(
        """(float[4, 256] x, float[256] b, float[256, 256] w, float[256] c) => (float[4, 256] y) {
            shifted = Add(x, b)
            product = MatMul(shifted, w)
            y = Mul(product, c)
        }"""
    )
    engine = create_engine("iree", {"driver": driver})
    binary = compile_copy(engine, model, bound=3)
    assert binary.info["packed"] == [1]
    kernel, x = engine.load(binary), floats(4, 256)

    def weights(seed):
        return [floats(256, seed=seed), floats(256, 256, seed=seed), floats(256, seed=seed + 2)]

    launches = [link(kernel, model, weights(seed)) for seed in range(2)]
    gc.collect()

    def run(turn):
        b, w, c = weights(turn % 2)
        np.testing.assert_allclose(launches[turn % 2]([x], [None])[0], (x + b) @ w * c, atol=1e-3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(16)))
    assert wait(fork(lambda: run(0))) == 0
