"""Importing the folder that GE's own cache wrote."""

import json
from pathlib import Path

import pytest

from buildcache import ModelError
from buildcache.frontends.files.ge_folder import import_folder
from buildcache.store import Store
from tests.support.ge_files import SAMPLES, definition, needs_samples, om
from tests.support.trees import listing, write

OLD, NEW = (om([(0, definition()), (1, weights)]) for weights in (b"old", b"new"))


def index(*items):
    fields = ("graph_key", "cache_file_name", "var_desc_file_name")
    return json.dumps({"cache_file_list": [dict(zip(fields, one, strict=False)) for one in items]})


def imported(cache):
    with Store(cache) as store:
        return import_folder(store, Path("ge"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_gets_its_last_model_and_every_file_is_kept(session, cache, encoding):
    listed = index(("g", "./elsewhere/g_1.om", ""), ("g", r"C:\ge\g_2.om", "/ge/g_2.rdcpkt"))
    files = {"g_1.om": OLD, "g_2.om": NEW, "g_2.rdcpkt": b"state", "g.idx": listed.encode(encoding)}
    write({f"ge/{name}": content for name, content in files.items()})
    write({"ge/._g.idx": b"\0\5\26\7", "ge/g.lock": "", "ge/h.idx": index(("h", "g_1.om"))})
    assert set(imported(cache)) == {"g", "h", "h/g_1.om", "h/h.idx", *(f"g/{n}" for n in files)}
    assert (session.load_bytes("g"), session.load_bytes("h")) == (NEW, OLD)
    assert {name: session.load_bytes(f"g/{name}") for name in files} == files
    assert all(one.pinned for one in listing(cache))


@needs_samples
def test_a_model_that_ge_wrote_comes_back_exactly(session, cache):
    content = (SAMPLES / "root_model.om").read_bytes()
    write({"ge/g.om": content, "ge/g.idx": index(("g", "g.om"))})
    imported(cache)
    assert session.load_bytes("g") == content


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "no cache_file_list"),
        ('{"cache_file_list": [1]}', "no cache_file_list"),
        (index(("z",)), "item 1 has no text for cache_file_name"),
        (index((7, "a.om")), "item 1 has no text for graph_key"),
        (index(("z" * 2000, "a.om")), "key"),
        (index(("z", "absent.om")), "not a file in its folder"),
        (index(("z", "../outside.om")), "not a file in its folder"),
        (index(("z", "a.om", "absent.rdcpkt")), "not a file in its folder"),
        (index(("z", "cut.om")), "truncated"),
        (index(("z", "a.idx")), "not an .om file"),
    ],
    ids=lambda value: value[-40:],
)
def test_one_bad_index_stops_the_whole_import(cache, listed, cause):
    write({"ge/a.om": OLD, "ge/a.idx": index(("a", "a.om")), "ge/z.idx": listed})
    write({"ge/cut.om": OLD[:-1], "outside.om": OLD})
    with pytest.raises(ModelError, match=cause):
        imported(cache)
    assert not cache.exists()
