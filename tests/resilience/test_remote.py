import shutil
import socket

import pytest

import buildcache
from buildcache.sharing import s3_bucket
from tests.support.cases import BUILT, HIT, Built, Worker, build, case, load, sql
from tests.support.s3 import free_ports, use_only, variables
from tests.support.stores import flip

pytest.importorskip("obstore")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote"


@pytest.fixture(params=["file", "s3"])
def url(request, folder):
    return request.getfixturevalue("s3").url if request.param == "s3" else folder.as_uri()


@pytest.mark.slow
def test_empty_caches_hit_through_the_remote(url, tmp_path):
    one = case()
    assert build(one, tmp_path / "first", remote=url) == BUILT
    assert build(one, tmp_path / "second", remote=url) == HIT
    assert load(one, tmp_path / "third", remote=url) == HIT
    assert load(one, tmp_path / "second") == HIT


@pytest.mark.slow
def test_a_forked_worker_uses_the_remote_that_its_parent_used(url, tmp_path):
    ours, theirs = case(0), case(1)
    build(ours, remote=url)
    worker = Worker(lambda: [build(one, tmp_path / "child", remote=url) for one in (ours, theirs)])
    assert [Built(*each) for each in worker.result()] == [HIT, BUILT]
    assert load(theirs, remote=url) == HIT


def test_a_read_only_remote_is_not_written(folder):
    assert build(case(), remote=f"{folder.as_uri()}?read_only=true") == BUILT
    assert not folder.exists()


def test_a_load_replaces_a_damaged_entry_from_the_remote(cache, folder):
    build(case(), remote=folder.as_uri())
    sql(cache, "UPDATE chunks SET data = x'00'")
    outcome, compiled, [_] = load(case(), remote=folder.as_uri())
    assert (outcome, compiled) == ("hit", 0) and load(case()) == HIT


@pytest.mark.parametrize("kind", ["entries", "chunks"])
def test_a_damaged_remote_costs_one_compile_which_heals_it(folder, tmp_path, kind):
    url = folder.as_uri()
    build(case(), remote=url)
    flip(next((folder / kind).iterdir()), 40)
    outcome, _, [warning] = build(case(), tmp_path / "second", remote=url)
    assert outcome == "built" and "refused" in warning
    assert build(case(), tmp_path / "third", remote=url) == HIT


@pytest.mark.parametrize(("signer", "cause"), [("", "not signed"), ("another", "signature")])
def test_a_secret_admits_only_what_it_signed(folder, tmp_path, monkeypatch, signer, cause):
    url, secret = folder.as_uri(), "correct horse battery"
    monkeypatch.setenv("BUILDCACHE_SECRET", signer)
    build(case(), remote=url)
    monkeypatch.setenv("BUILDCACHE_SECRET", secret)
    with pytest.raises(buildcache.CacheMiss, match=cause):
        load(case(), tmp_path / "second", remote=url)
    outcome, _, [warning] = build(case(), tmp_path / "second", remote=url)
    assert outcome == "built" and cause in warning and secret not in warning
    assert load(case(), tmp_path / "third", remote=url) == HIT
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)


def test_a_remote_that_is_down_costs_one_warning_and_no_local_hit(monkeypatch):
    use_only(variables(*free_ports(1)), monkeypatch)
    outcome, _, [warning] = build(case(), remote="s3://cache")
    assert outcome == "built" and "connection was refused" in warning
    assert build(case(), remote="s3://cache") == HIT


def test_a_remote_that_hangs_is_given_up_on(monkeypatch):
    monkeypatch.setattr(s3_bucket, "QUICK_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        use_only(variables(server.getsockname()[1]), monkeypatch)
        outcome, _, [warning] = build(case(), remote="s3://cache")
    assert outcome == "built" and "did not answer" in warning


def test_expired_remote_objects_are_a_miss(folder, tmp_path):
    build(case(), remote=folder.as_uri())
    shutil.rmtree(folder / "entries")
    with pytest.raises(buildcache.CacheMiss):
        load(case(), tmp_path / "second", remote=folder.as_uri())
    assert build(case(), tmp_path / "second", remote=folder.as_uri()) == BUILT
