import os
import shutil
import socket
import sys
from collections import Counter

import pytest

from buildcache.errors import CacheFault, CacheMiss, UsageError
from buildcache.sharing import Remote, bucket, container
from buildcache.store import Store
from tests.s3 import free_ports, use_only, variables
from tests.store.kit import (
    MIB,
    add,
    binding,
    data_of,
    fingerprint,
    flip,
    fork,
    loaded_by,
    names,
    noise,
    run,
    snapshot,
    wait,
)

pytest.importorskip("obstore")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote é 缓存 ?#%"


@pytest.fixture(params=["file", "s3"])
def url(request, folder):
    return request.getfixturevalue("s3").url if request.param == "s3" else folder.as_uri()


def test_an_empty_remote_has_nothing(url, theirs, folder):
    remote = Remote(url)
    assert not remote.fetch(theirs, fingerprint("a")) and not remote.fetch_key(theirs, "k")
    assert remote.pull(theirs).entries == 0
    with pytest.raises(CacheMiss):
        remote.pull(theirs, ["abcdef"])
    assert not theirs.folder.exists() and not folder.exists()


def test_only_what_differs_moves_in_either_direction(url, ours, theirs):
    body = noise(0, 12 * MIB)
    add(ours, "base", body + noise(1, MIB))
    add(ours, "tuned", body + noise(2, MIB))
    assert Remote(url).send(ours, fingerprint("base")).bytes > 13 * MIB
    assert MIB < Remote(url).send(ours, fingerprint("tuned")).bytes < 2.1 * MIB
    assert Remote(url).push(ours) == (2, 2, 0, 0)
    assert Remote(url).fetch(theirs, fingerprint("tuned"))
    assert MIB < Remote(url).pull(theirs, [fingerprint("base")[:8]]).bytes < 2.1 * MIB
    assert data_of(theirs, "base") == body + noise(1, MIB)
    assert theirs.bindings_of_entry(fingerprint("tuned")) == [binding("tuned")]


def test_a_model_is_a_handful_of_requests(s3, ours, theirs, monkeypatch):
    calls = Counter()
    for name in ("tail", "size", "ranges", "put", "names"):

        def counted(*arguments, name=name, method=getattr(bucket.Bucket, name)):  # noqa: B008
            calls[name] += 1
            return method(*arguments)

        monkeypatch.setattr(bucket.Bucket, name, counted)
    add(ours, "a", noise(0, 40 * MIB), key="k")
    assert Remote(s3.url).push(ours).chunks > 40
    assert Remote(s3.url).fetch_key(theirs, "k")
    assert calls.total() < 20


def test_a_key_leads_to_its_latest_source_in_order_of_use(url, ours, theirs):
    remote, key = Remote(url), "org/模型:v2 ?#%"
    add(ours, "old", key=key)
    remote.push(ours)
    add(ours, "short", source="s", key=key)
    add(ours, "long", source="s", key=key)
    ours.record_hit(binding("short", "s"))
    remote.push(ours, [key])
    assert remote.fetch_key(theirs, key)
    assert names(theirs) == ["long", "short"] and loaded_by(theirs, key) == "short"
    assert remote.pull(theirs).entries == 3 and loaded_by(theirs, key) == "short"


def test_machines_add_to_each_others_entries_and_keys(url, ours, theirs, tmp_path):
    add(ours, "a", b"first", source="ours", key="k")
    add(theirs, "a", b"updated", source="theirs")
    add(theirs, "another target", source="ours", key="k")
    Remote(url).push(ours)
    Remote(url).push(theirs)
    assert Remote(url).fetch_key(third := Store(tmp_path / "third"), "k")
    assert len(third.bindings_of_key("k")) == 2 and data_of(third, "a") == b"updated"


def test_a_read_only_remote_is_never_written(url, ours, theirs):
    add(ours, "a")
    add(ours, "b")
    Remote(url).send(ours, fingerprint("a"))
    remote = Remote(f"{url}?read_only=true&anonymous=true")
    assert remote.send(ours, fingerprint("b")).entries == 0
    with pytest.raises(UsageError, match="read-only"):
        remote.push(ours)
    assert remote.pull(theirs).entries == 1


def test_a_remote_works_after_fork(url, ours, theirs):
    add(ours, "a")
    (remote := Remote(url)).push(ours)
    assert wait(fork(remote.pull, theirs)) == 0
    assert names(theirs) == ["a"]


def test_a_folder_can_be_named_as_typed(folder, ours, theirs):
    add(ours, "a")
    Remote(f"file://{folder}").push(ours)
    assert Remote(folder.as_uri()).fetch(theirs, fingerprint("a"))
    assert Remote(f"file://{folder}?read_only=true").read_only


@pytest.mark.parametrize("kind", ["chunks", "entries", "keys"])
@pytest.mark.parametrize("harm", [lambda path: flip(path, 40), lambda path: os.truncate(path, 40)])
def test_damage_is_refused_and_sending_again_heals_it(folder, ours, theirs, kind, harm):
    add(ours, "a", key="k")
    Remote(folder.as_uri()).push(ours)
    harm(next((folder / kind).iterdir()))
    remote = Remote(folder.as_uri())
    with pytest.raises(CacheFault, match="refused"):
        remote.fetch_key(theirs, "k")
    assert theirs.stats().entries == theirs.stats().stored_bytes == 0
    remote.send(ours, fingerprint("a"))
    assert Remote(folder.as_uri()).fetch_key(theirs, "k")
    assert data_of(theirs, "a") == noise("a", 3000)


def test_expired_chunks_are_sent_again(folder, ours, theirs):
    add(ours, "a")
    (remote := Remote(folder.as_uri())).push(ours)
    shutil.rmtree(folder / "chunks")
    with pytest.raises(CacheFault, match="is missing"):
        Remote(folder.as_uri()).fetch(theirs, fingerprint("a"))
    assert remote.push(ours).chunks == 3 and remote.fetch(theirs, fingerprint("a"))


def test_a_newer_object_is_neither_read_nor_replaced(folder, ours, monkeypatch):
    add(ours, "a")
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        Remote(folder.as_uri()).push(ours)
    before = snapshot(folder)
    for action in (Remote.fetch, Remote.send):
        with pytest.raises(CacheFault, match="newer release"):
            action(Remote(folder.as_uri()), ours, fingerprint("a"))
    assert snapshot(folder) == before


def test_a_secret_refuses_unsigned_missigned_and_renamed_objects(folder, ours, theirs):
    add(ours, "a")
    add(ours, "b")
    remote = Remote(folder.as_uri(), secret="the right secret")
    for signer, cause in [(None, "not signed"), ("wrong", "signature")]:
        Remote(folder.as_uri(), secret=signer).push(ours)
        with pytest.raises(CacheFault, match=cause):
            remote.fetch(theirs, fingerprint("a"))
    remote.push(ours)
    shutil.copy(folder / "entries" / fingerprint("a"), folder / "entries" / fingerprint("b"))
    with pytest.raises(CacheFault, match="was written as"):
        remote.fetch(theirs, fingerprint("b"))
    assert remote.fetch(theirs, fingerprint("a")) and names(theirs) == ["a"]
    assert not any(b"right secret" in path.read_bytes() for path in folder.glob("*/*"))


def test_a_server_that_is_down_is_a_fault(theirs, monkeypatch):
    use_only(variables(*free_ports(1)), monkeypatch)
    with pytest.raises(CacheFault, match="connection was refused"):
        Remote("s3://cache").fetch(theirs, fingerprint("a"))


def test_a_server_that_hangs_is_given_up_on_and_then_left_alone(theirs, monkeypatch):
    monkeypatch.setattr(bucket, "QUICK_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        use_only(variables(server.getsockname()[1]), monkeypatch)
        remote = Remote("s3://cache")
        for _ in range(3):
            with pytest.raises(CacheFault, match="did not answer"):
                remote.fetch(theirs, fingerprint("a"))
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()


def test_wrong_credentials_are_a_fault_that_does_not_quote_them(s3, ours, monkeypatch):
    add(ours, "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(CacheFault, match="SignatureDoesNotMatch") as caught:
        Remote(s3.url).push(ours)
    assert "a-wrong-secret" not in str(caught.value) and caught.value.__cause__ is None


def test_a_missing_bucket_is_a_fault(s3, theirs):
    with pytest.raises(CacheFault, match="NoSuchBucket"):
        Remote("s3://absent/prefix").fetch(theirs, fingerprint("a"))


def test_without_credentials_no_client_is_made(theirs, monkeypatch):
    use_only({}, monkeypatch)
    monkeypatch.setattr("obstore.store.S3Store", None)
    with pytest.raises(CacheFault, match="set AWS_ACCESS_KEY_ID"):
        Remote("s3://cache").fetch(theirs, fingerprint("a"))


@pytest.mark.parametrize(
    "bad",
    [
        "hunter2",
        "ftp://hunter2",
        "s3://",
        "s3://me:hunter2@b/p",
        "s3://b?token=hunter2",
        "file://a",
    ],
)
def test_bad_urls_are_refused_without_being_quoted(bad):
    with pytest.raises(UsageError) as caught:
        Remote(bad)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[remote\]"'):
        Remote("s3://cache")


def test_an_unused_remote_imports_nothing_heavy(folder):
    code = "import buildcache.sharing as s; s.Remote(folder.as_uri()); print(*sys.modules)"
    assert {"obstore", "sqlalchemy", "numpy"}.isdisjoint(run(code, folder).split())
