"""Releases 1 and 2 share a remote and bundles, as during a rolling upgrade."""

import json

import pytest

from buildcache.sharing import Remote, export_bundle
from tests.support import release1
from tests.support.cases import BUILT, HIT, build, case, load
from tests.support.stores import add, binding, data_of, fingerprint, keep_source, names, noise

pytest.importorskip("obstore")
pytestmark = pytest.mark.slow

_PREAMBLE = """
import sys
from pathlib import Path
from buildcache.sharing import Remote, import_bundle
from buildcache.store import Store
from tests.store.kit import *
store, where = Store(Path(sys.argv[1])), sys.argv[2]
"""


@pytest.fixture
def old(tmp_path):
    """Runs a line of release 1, with a `store` of this name."""
    return lambda name, where, code: release1.python(_PREAMBLE + code, tmp_path / name, where)


@pytest.fixture
def saved(ours):
    """A key with all that release 1 does not know of."""
    add(ours, "new", noise(0, 300_000), source="s", key="k", pin=True)
    with ours.writer() as writer:
        writer.publish(ours.entry(fingerprint("new"))._replace(notes={"check": "passed"}))
    ours.point_key("k", binding("new", "s").source, {"threads": 2})
    keep_source(ours, "s")
    return ours


def test_release_1_imports_a_bundle_without_its_source(saved, old, tmp_path):
    export_bundle(saved, [], tmp_path / "bundle")
    code = "import_bundle(store, where); print(names(store), loaded_by(store, 'k'))"
    assert old("old", tmp_path / "bundle", code) == "['new'] new"


def test_each_keeps_its_entries_on_a_shared_remote(url, saved, theirs, old):
    (remote := Remote(url)).push(saved)
    code = (
        "add(store, 'old', noise(0, 300_000), source='s', key='k'); "
        "print(Remote(where).push(store).bytes < 1000, Remote(where).pull(store).entries); "
        "Remote(where).push(store)"
    )
    assert old("builder", url, code) == "True 2"
    assert remote.fetch_key(theirs, "k") and names(theirs) == ["new", "old", "s.onnx"]
    assert data_of(theirs, "old") == data_of(theirs, "new") == noise(0, 300_000)

    add(saved, "unsaved")
    remote.push(saved)
    assert [entry.name for entry in remote.prune(max_size=0).entries] == ["unsaved"]
    code = "Remote(where).fetch_key(store, 'k'); print(names(store), *store.verify().problems)"
    assert old("server", url, code) == "['new', 'old']"


def test_both_hit_and_load_real_models_through_one_remote(folder, tmp_path):
    url, cases = folder.as_uri(), {"old": case(0), "new": case(1)}
    for name, one in cases.items():
        (tmp_path / f"{name}.onnx").write_bytes(one.source)

    def old(machine, *words):
        done = release1.command(
            *words, "--json", "--remote", url, "--cache-dir", tmp_path / machine
        )
        assert done.returncode == 0 and not done.stderr, done.stderr
        return json.loads(done.stdout)["outcome"]

    def save_with_release_1(machine, name):
        return old(machine, "save", tmp_path / f"{name}.onnx", "--key", cases[name].key)

    assert save_with_release_1("a", "old") == "built"
    assert load(cases["old"], tmp_path / "b", remote=url) == HIT
    assert build(cases["old"], tmp_path / "c", remote=url, pin=True) == HIT
    assert build(cases["new"], tmp_path / "c", remote=url, pin=True) == BUILT
    save_with_release_1("a", "new")
    assert Remote(url).prune(max_size=0).entries == []
    for name, one in cases.items():
        assert old(f"old {name}", "load", one.key) == "hit"
        assert load(one, tmp_path / f"loads {name}", remote=url) == HIT
        assert build(one, tmp_path / f"builds {name}", remote=url) == HIT
    assert old("d", "run", tmp_path / "old.onnx") == "hit"
