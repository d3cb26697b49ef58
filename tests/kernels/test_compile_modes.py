"""`compile="never"` and `compile="always"`."""

import pytest

import buildcache
from buildcache.engines.onnxruntime import OnnxRuntime
from buildcache.store import Store
from tests.support.models import build, check, mlp, random

FEEDS = {"x": random(2, 16)}


def test_never_does_not_even_create_the_cache(cache, compiles):
    with pytest.raises(buildcache.CacheMiss, match="onnxruntime has no kernel for 6 nodes"):
        build(mlp(), compile="never")
    assert not cache.exists() and compiles == []


def test_never_names_what_is_missing_and_changes_nothing(cache, compiles):
    def contents():
        with Store(cache) as store:
            return store.listing(), store.stats().kernels, store.bindings_of_key("k")

    build(mlp(), key="k", partition="blocks")
    before = contents()
    edited = mlp()
    edited.graph.node[-1].op_type = "Tanh"
    with pytest.raises(buildcache.CacheMiss, match=r"for MatMul\+Add\+Tanh \(\w{12}\): structure"):
        build(edited, key="k", partition="blocks", compile="never")
    assert (contents(), len(compiles)) == (before, 2)


def test_never_still_hits_and_relinks(compiles):
    build(mlp(), weights="bound")
    check(mlp(), FEEDS, "hit", weights="bound", compile="never")
    check(mlp(seed=1), FEEDS, "relinked", weights="bound", compile="never")
    assert len(compiles) == 1


def test_always_rebuilds_and_replaces(cache, compiles, monkeypatch):
    def compile_marked(*arguments, compile=OnnxRuntime.compile):
        binary = compile(*arguments)
        return binary._replace(info={**binary.info, "mark": "new"})

    options = {"partition": "blocks", "weights": "bound"}
    with buildcache.Session() as session:
        session.build(mlp(), **options)
        monkeypatch.setattr(OnnxRuntime, "compile", compile_marked)
        report = session.build(mlp(), compile="always", **options).report
    assert (report.outcome, report.reasons) == ("built", ["a rebuild was asked for"])
    check(mlp(), FEEDS, "hit", **options)
    assert len(compiles) == 2  # equal blocks still compile once a build
    with Store(cache) as store:
        [row] = store.listing()
        assert [one.info["mark"] for one in store.kernels(row.entry.kernels).values()] == ["new"]
