import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import buildcache.store.writer  # noqa: F401  (so that forked children need not each import it)
from buildcache.errors import CacheFault
from buildcache.store import Store
from buildcache.store.locks import LockTimeout
from tests.support.stores import (
    MIB,
    add,
    binding,
    data_of,
    fingerprint,
    fork,
    names,
    noise,
    sql,
    start,
    wait,
)


@pytest.mark.slow
@pytest.mark.parametrize("round_", range(5))
def test_sixteen_processes_on_a_missing_folder_build_once(tmp_path, round_):
    gun, trigger = os.pipe()

    def build():
        os.read(gun, 1)
        with Store(tmp_path / "new" / "cache") as store:
            store.count("misses")
            with store.lock("model"):
                if data_of(store, "model") is None:
                    (tmp_path / f"built by {os.getpid()}").touch()
                    add(store, "model", b"data")
            [kernel] = store.kernels(store.entry(fingerprint("model")).kernels).values()
            assert store.unpacked(kernel.data).read_bytes() == b"data"
            store.record_hit(binding("model"), key=f"key {os.getpid()}")

    children = [fork(build) for _ in range(16)]
    os.write(trigger, bytes(16))
    assert list(map(wait, children)) == [0] * 16
    assert len(list(tmp_path.glob("built by *"))) == 1
    store = Store(tmp_path / "new" / "cache")
    assert len(store.listing()[0].keys) == 16 and not (store.folder / "damaged").exists()
    assert os.listdir(store.folder / "locks") == os.listdir(store.folder / "tmp") == []


def test_a_lock_excludes_threads_and_only_its_own_name(store):
    def take(name):
        with store.lock(name, timeout=0.05):
            return name

    with store.lock("a"), store.lock("b"), ThreadPoolExecutor() as pool:
        assert pool.submit(take, "c").result() == "c"
        with pytest.raises(CacheFault, match=r"waited 0\.05 s"):
            pool.submit(take, "a").result()


def test_errors_pass_through_a_lock_unchanged(store):
    with pytest.raises(FileNotFoundError), store.lock("a"):
        raise FileNotFoundError


def test_a_lock_dies_with_its_holder_though_a_forked_child_lives(store):
    code = """
        with Store(folder).lock("a"):
            if os.fork() == 0:
                print("held", flush=True)
            sys.stdin.read()
    """
    with start(code, store.folder) as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(LockTimeout), store.lock("a", timeout=0):
            pass
        holder.kill()
        holder.wait()
        add(store, "a")
        assert os.listdir(store.folder / "locks") == []
        with store.lock("a", timeout=0):
            assert len(os.listdir(store.folder / "locks")) == 1


@pytest.mark.slow
def test_forking_while_threads_use_the_store(store):
    add(store, "first")
    done = threading.Event()

    def hit():
        while not done.is_set():
            store.record_hit(store.bindings_of_entry(fingerprint("first"))[0])

    with ThreadPoolExecutor() as pool:
        hitters = [pool.submit(hit) for _ in range(2)]
        statuses = [wait(fork(add, store, f"child {number}")) for number in range(6)]
        done.set()
        assert [hitter.result() for hitter in hitters] == [None, None]
    assert statuses == [0] * 6 and len(names(store)) == 7
    assert store.verify().problems == ()


def test_short_lived_threads_leak_no_connections(store):
    add(store, "a")
    before = len(os.listdir("/dev/fd"))
    for _ in range(50):
        (thread := threading.Thread(target=data_of, args=(store, "a"))).start()
        thread.join()
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.slow
def test_writers_readers_and_eviction_race_safely(tmp_path):
    store = Store(tmp_path / "cache", max_size=4 * MIB)

    def content(name):
        return noise("shared", MIB) + noise(name, MIB // 2)

    def churn(seed):
        choices = random.Random(seed)
        for _ in range(12):
            name = choices.choice("abcdefg")
            blob = add(store, name, content(name))
            # Another process may evict it at any time, which is a fault and never wrong bytes.
            with suppress(CacheFault, FileNotFoundError):
                assert store.read(blob) == store.unpacked(blob).read_bytes() == content(name)
            if choices.random() < 0.2:
                store.prune(max_size=0)
        store.close()

    assert [wait(child) for child in [fork(churn, seed) for seed in range(4)]] == [0] * 4
    assert store.verify().problems == ()
    store.prune(max_size=0)
    assert sql(store, "SELECT count(*) FROM chunks") == [(0,)]


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_save_loses_nothing(store):
    add(store, "kept", b"kept", key="k")
    data = noise(0, MIB + 1)

    def save_and_die_at(step):
        statements = iter(range(step))

        def trace(_):
            if next(statements, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        with store.database.connection() as connection:
            connection.set_trace_callback(trace)
        store.unpacked(add(store, "new", data, key="k"))

    for step in range(0, 10_000, 5):
        status = wait(fork(save_and_die_at, step))
        assert data_of(store, "kept") == b"kept"
        published = store.bindings_of_key("k") == [binding("new")]
        assert data_of(store, "new") == (data if published else None)
        if status == 0:
            break
        assert status == -signal.SIGKILL
        store.record_hit(binding("kept"), key="k")
        if published:
            store.remove(fingerprint("new"))
        store.prune()
        assert store.stats().disk_bytes < MIB
        assert os.listdir(store.folder / "locks") == os.listdir(store.folder / "tmp") == []
    assert step > 100 and store.verify().problems == ()
