import lzma
import os
import signal
from pathlib import Path

import pytest

from buildcache import migrations
from buildcache.store import Store
from tests.support import release1
from tests.support.stores import add, fork, mounted, run, snapshot, sql, start, wait

SAMPLE = Path(__file__).parents[1] / "formats/format1/cache.db.xz"
HIT = """
    store = Store(folder, read_only="read_only" in sys.argv)
    [binding] = store.bindings_of_key("baked")
    entry = store.entry(binding.fingerprint)
    assert store.read(entry.blobs["root"]) and entry.notes == store.settings_of_key("baked") == {}
    assert store.recall("job:a") is None and not store.record_hit(binding, key="baked")
    print("alembic" in sys.modules)
"""


@pytest.fixture
def old(store):
    store.folder.mkdir()
    (store.folder / "cache.db").write_bytes(lzma.decompress(SAMPLE.read_bytes()))
    sql(store, "INSERT OR REPLACE INTO counters VALUES ('seconds_saved', 21), ('misses', 3)")
    return store


def revision(store):
    return sql(store, "SELECT * FROM alembic_version")[0][0]


def test_an_upgrade_keeps_all_but_the_inflated_savings(old):
    with Store(old.folder, read_only=True) as reader:
        before, counts = reader.listing(), reader.stats()
    assert revision(old) == "0001" and len(before) == 3
    assert old.listing() == before and revision(old) == "0002"
    for stats in (counts, old.stats()):
        assert (stats.seconds_saved, stats.misses) == (0, 3)
    old.remember("job:a", "b")
    assert old.recall("job:a") == "b" and old.verify().problems == ()


@pytest.mark.slow
def test_of_processes_that_start_together_only_one_imports_alembic(old):
    processes = [start(f"\n    input(){HIT}", old.folder) for _ in range(4)]
    for process in processes:
        print(file=process.stdin, flush=True)
    results = sorted(process.communicate(timeout=120) for process in processes)
    assert results == [("False\n", "")] * 3 + [("True\n", "")]
    assert revision(old) == "0002" and old.verify().problems == ()


@pytest.mark.parametrize("how", ["read_only", "mounted"])
def test_a_folder_that_may_not_be_written_serves_hits_unchanged(old, how):
    before = snapshot(old.folder)
    prefix = mounted('mount --bind -o ro "$0"', old.folder) if how == "mounted" else ()
    assert run(HIT, old.folder, how, prefix=prefix) == "False"
    assert snapshot(old.folder) == before


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_format_1_whole(old, monkeypatch):
    import alembic.command  # noqa: F401  (so that the children need not each import it)

    upgrade = migrations.upgrade

    def die_at(step):
        statements = iter(range(step))

        def trace(_):
            if next(statements, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        def traced(connection):
            connection.set_trace_callback(trace)
            upgrade(connection)
            connection.set_trace_callback(None)

        monkeypatch.setattr(migrations, "upgrade", traced)
        old.source_of_key("baked")

    step = 0
    while status := wait(fork(die_at, step)):
        assert (status, revision(old)) == (-signal.SIGKILL, "0001")
        assert sql(old, "SELECT value FROM counters WHERE name = 'seconds_saved'") == [(21,)]
        step += 1
    assert step > 5 and revision(old) == "0002"
    assert old.verify()[::2] == (3, (), ())


def test_an_upgraded_database_can_be_salvaged_without_its_first_page(old):
    before = old.listing()
    old.close()
    with (old.folder / "cache.db").open("r+b") as file:
        file.write(bytes(100))
    old.recover()
    assert {each.keys for each in old.listing()} == {each.keys for each in before}


@pytest.mark.slow
def test_release_1_refuses_format_2_and_leaves_it_alone(store):
    add(store, "a", key="k")
    store.close()
    before = snapshot(store.folder)
    done = release1.command("verify", "--repair", "--cache-dir", store.folder)
    assert done.returncode and "newer release" in done.stderr and "Traceback" not in done.stderr
    assert snapshot(store.folder) == before
