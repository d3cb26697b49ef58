"""Several static sub-models in one root model."""

import pytest

import buildcache
from buildcache.store import Store
from tests.support.models import assert_same, build, check, mlp, parse, random, reference


def gears(*counts, width=16):
    return [{"x": (rows, width)} for rows in counts]


def run_rows(built, *counts):
    for feeds in ({"x": random(rows, 16)} for rows in counts):
        assert_same(built.run(feeds), reference(mlp(), feeds))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "iree"])
def test_each_run_picks_its_gear_and_a_new_gear_compiles_alone(engine, compiles):
    session = {"engine": engine}
    run_rows(build(mlp(), shapes=gears(1, 4), session=session), 4, 1, 4)
    assert len(compiles) == 2
    more = build(mlp(), key="k", shapes=gears(1, 8, 4), session=session)
    assert (more.report.kernels_compiled, more.report.kernels_reused) == (1, 2)
    with buildcache.Session() as opened:
        run_rows(opened.load("k"), 8, 1, 4)
    assert len(compiles) == 3


def test_order_and_repeats_do_not_matter():
    build(mlp(), shapes=gears(1, 4))
    assert build(mlp(), shapes=gears(4, 1, 4)).report.outcome == "hit"


def test_the_most_specific_gear_runs():
    built = build(mlp(), shapes=gears(-1, 4))
    run_rows(built, 4, 5)
    sizes = {
        shapes[0][0]: one.stored.accepts[0].shape[0].high for shapes, one in built._chosen.items()
    }
    assert sizes == {4: 4, 5: -1}


def test_a_shape_outside_the_gears_is_an_error_that_lists_them():
    with pytest.raises(
        buildcache.InputError, match=r"x \[2, 16\], only for x \[1, 16\]; x \[4, 16\]"
    ):
        run_rows(build(mlp(), shapes=gears(1, 4)), 2)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_generalisation_takes_the_shapes_outside_the_gears(engine, compiles):
    for _ in range(2):
        built = build(mlp(), shapes=gears(1, 4), generalize=True, session={"engine": engine})
        run_rows(built, 1, 4, 5, 6)
        assert len(compiles) == 3


def test_a_named_dimension_is_fixed_in_every_input():
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    built = check(model, {"a": random(3), "b": random(3)}, shapes=[{"a": (3,)}, {"b": (5,)}])
    with pytest.raises(buildcache.InputError, match=r"only for a \[3\], b \[3\]; a \[5\], b \[5\]"):
        built.run({"a": random(3), "b": random(5)})
    with pytest.raises(buildcache.UsageError, match="'n' is 3 in 'a' and 5 in 'b'"):
        build(model, shapes={"a": (3,), "b": (5,)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "weights"),
    [("onnxruntime", "baked"), ("onnxruntime", "bound"), ("openvino", "baked")],
)
def test_gears_share_stored_weights(engine, weights, tmp_path):
    def stored_bytes(*counts):
        folder = tmp_path / str(len(counts))
        session = {"engine": engine, "cache_dir": folder}
        build(mlp(width=512), shapes=gears(*counts, width=512), weights=weights, session=session)
        with Store(folder) as store:
            return store.database.query("SELECT sum(length(data)) FROM chunks")[0][0]

    assert stored_bytes(1, 2, 4, 8) < 1.1 * stored_bytes(1)


@pytest.mark.parametrize("partition", ["whole", "blocks", "nodes"])
@pytest.mark.parametrize("weights", ["baked", "bound"])
@pytest.mark.parametrize("named", ["x", "b"])
def test_a_default_of_another_shape_than_its_gear(partition, weights, named):
    text = "g (float[n, 2] x, float[n, 2] b) => (float[n, 2] y) { m = Neg(b) y = Add(x, m) }"
    model, feeds = parse(text, b=random(1, 2, seed=1)), {"x": random(2, 2)}
    built = build(model, shapes={named: (2, 2)}, partition=partition, weights=weights)
    for given in (feeds, {**feeds, "b": random(2, 2, seed=2)}):
        assert_same(built.run(given), reference(model, given))


@pytest.mark.parametrize("size", [4_000_000_000, 40_000_000])
def test_shapes_that_no_memory_holds_get_one_clear_error(size):
    model = parse("g (float[n, n] x) => (float[n, n] y) { a = Relu(x) s = Size(a) y = Neg(a) }")
    with pytest.raises(buildcache.BuildCacheError, match="bytes of memory"):
        build(model, shapes={"x": (size, size)}, partition="nodes")
