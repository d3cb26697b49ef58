from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import buildcache
from buildcache import Variable
from tests.support.models import parse

COUNTER = parse("g (float[n] c, float[n] step) => (float[n] next) { next = Add(c, step) }")
READER = parse("g (float[n] c) => (float[n] y) { y = Neg(c) }")


def counting(size=2, start=0, layout="ND"):
    return {"count": Variable("c", "next", np.full(size, start, np.float32), layout)}


def step(size=2):
    return {"step": np.ones(size, np.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "iree"])
def test_state_is_shared_by_name_and_can_be_read_and_written(engine):
    with buildcache.Session(engine=engine) as session:
        counter = session.build(COUNTER, variables=counting())
        counter.run(step())
        read_only = {"count": Variable("c", None, np.full(2, 50, np.float32))}
        reader = session.build(READER, variables=read_only)
        assert counter.run(step())["next"].tolist() == [2, 2]
        assert reader.run({})["y"].tolist() == [-2, -2]
        session.variables["count"][...] = 7  # a copy
        assert session.variables["count"].tolist() == [2, 2]
        session.variables["count"] = [10, 20]
        assert counter.run(step())["next"].tolist() == [11, 21]


def test_a_new_session_starts_from_the_initial_value_which_causes_no_compile(compiles):
    for start in (5, 8):
        buildcache.Session().build(COUNTER, key="k", variables=counting(start=start)).run(step())
        assert buildcache.Session().load("k").run(step())["next"].tolist() == [start + 1] * 2
    assert len(compiles) == 1


@pytest.mark.parametrize("partition", ["whole", "nodes"])
def test_a_failed_run_commits_nothing(partition):
    model = parse(
        """g (float[2] c, int64[1] at) => (float[2] next, float[1] y) {
            next = Add(c, c)
            y = Gather(next, at)
        }"""
    )
    session = buildcache.Session()
    built = session.build(model, variables=counting(start=1), partition=partition)
    with pytest.raises(buildcache.EngineError):
        built.run({"at": np.array([9])})
    assert session.variables["count"].tolist() == [1, 1]
    assert built.run({"at": np.array([0])})["y"].tolist() == [2]


def test_an_output_of_another_shape_is_refused():
    growing = parse("g (float[n] c) => (float[m] next) { next = Concat <axis = 0> (c, c) }")
    with pytest.raises(buildcache.InputError, match=r"is float32\[2\], but the model gave"):
        buildcache.Session().build(growing, variables=counting()).run({})


def test_one_key_holds_an_entry_for_each_state(compiles):
    for state in (counting(2), counting(3), counting(3, layout="NC")):
        assert buildcache.Session().build(COUNTER, key="k", variables=state).report.outcome != "hit"
    session = buildcache.Session()
    for size in (2, 3):
        session.variables["count"] = np.full(size, 4, np.float32)
        assert session.load("k").run(step(size))["next"].tolist() == [5] * size
    session.variables["count"] = np.zeros(2, np.float64)
    with pytest.raises(buildcache.CacheMiss, match=r"count float32\[2\] → float64\[2\]"):
        session.load("k")
    assert len(compiles) == 2


def test_a_model_refuses_a_variable_that_was_replaced():
    session = buildcache.Session()
    old = session.build(COUNTER, variables=counting(2))
    assert session.build(COUNTER, variables=counting(3)).run(step(3))["next"].tolist() == [1] * 3
    with pytest.raises(buildcache.InputError, match="no longer"):
        old.run(step(2))


def test_concurrent_runs_lose_no_update():
    session = buildcache.Session()
    models = [session.build(COUNTER, variables=counting(), partition=p) for p in ("whole", "nodes")]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda model: model.run(step()), models * 200))
    assert session.variables["count"].tolist() == [400, 400]
