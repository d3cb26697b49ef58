"""What the one cache gives to each front end."""

import shutil
import sys
import warnings
from pathlib import Path

import pytest

import buildcache
from buildcache import BuildCacheWarning, CacheFault, CacheMiss
from buildcache.cache import Call, open_cache
from buildcache.store import Store
from tests.support.cases import Worker, sql
from tests.support.models import assert_same, mlp, random, reference
from tests.support.stores import snapshot
from tests.support.toy import SortedWords


class Toy:
    """Each subject checks its result, and returns the report."""

    kind, compiles, reason = "words", 1, "options: reverse false → true"

    def obtain(self, folder, changed=False, how=None, **settings):
        with open_cache(folder, **settings) as cache, Call(cache, **how or {}) as call:
            words = call.obtain(SortedWords("b c a", changed))
        assert words == sorted("abc", reverse=changed)
        return call.report

    def load(self, folder, key, **settings):
        with open_cache(folder, **settings) as cache, Call(cache, key) as call:
            assert call.load(SortedWords("")) == ["a", "b", "c"]
        return call.report

    def explain(self, folder, changed=False, **settings):
        with open_cache(folder, **settings) as cache, Call(cache) as call:
            return call.explain(SortedWords("b c a", changed))


class Model:
    kind, compiles, reason, options = "model", 1, "weights: 4 of 4 changed", {}

    def obtain(self, folder, changed=False, how=None, **settings):
        with buildcache.Session(folder, **settings) as session:
            return self._run(session.build(mlp(int(changed)), **self.options, **how or {}), changed)

    def load(self, folder, key, **settings):
        with buildcache.Session(folder, **settings) as session:
            return self._run(session.load(key), False)

    def explain(self, folder, changed=False, **settings):
        with buildcache.Session(folder, **settings) as session:
            return session.explain(mlp(int(changed)), **self.options)

    def _run(self, model, changed):
        feeds = {"x": random(5, 16)}
        assert_same(model.run(feeds), reference(mlp(int(changed)), feeds))
        return model.report


class LaterShapes(Model):
    """One compile for the gear, and one when it is run on other shapes."""

    compiles, options = 2, {"shapes": {"x": (1, 16)}, "generalize": True}


class Command:
    kind, compiles, reason = "command", 1, "inputs: in.txt changed"

    def obtain(self, folder, changed=False, **settings):
        text = "new" if changed else "old"
        if not Path("in.txt").exists() or Path("in.txt").read_text() != text:
            Path("in.txt").write_text(text)
        with buildcache.Session(folder, **settings) as session:
            result = session.exec([shutil.which("cp"), "in.txt", "out.txt"], outputs=["out.txt"])
        assert Path("out.txt").read_text() == text
        return result.report


class Bytes:
    """Nothing makes them, so they are only saved and loaded."""

    kind = "file"

    def obtain(self, folder, how, **settings):
        with buildcache.Session(folder, **settings) as session:
            return session.save_bytes(b"some bytes", key=how["key"])

    def load(self, folder, key, **settings):
        with buildcache.Session(folder, **settings) as session:
            assert session.load_bytes(key) == b"some bytes"


def subjects(*kinds):
    return pytest.mark.parametrize("subject", [k() for k in kinds], ids=[k.__name__ for k in kinds])


made = subjects(Toy, Model, LaterShapes, Command)
keyed = subjects(Toy, Model, LaterShapes, Bytes)
SAVED = {"key": "k", "pin": True}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return (tmp_path / "remote").as_uri()


def damage(cache):
    sql(cache, "UPDATE chunks SET data = randomblob(length(data))")


def stats(cache):
    with Store(cache) as store:
        return store.stats()


def with_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BuildCacheWarning)
        return work(), [str(one.message) for one in caught if one.category is BuildCacheWarning]


@made
def test_a_miss_compiles_and_a_hit_does_not_and_both_are_counted(subject, cache):
    first, second = subject.obtain(cache), subject.obtain(cache)
    assert (first.outcome, first.kernels_compiled) == ("built", subject.compiles)
    assert (second.outcome, second.kernels_compiled) == ("hit", 0)
    assert first.fingerprint == second.fingerprint
    counted = {"entries": 1, "hits": 1, "misses": subject.compiles}
    assert stats(cache).kinds == {subject.kind: counted}


@made
def test_processes_that_start_together_compile_once(subject, cache, tmp_path):
    def start(number):
        (tmp_path / f"work{number}").mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path / f"work{number}")
            return subject.obtain(cache).kernels_compiled

    workers = [Worker(start, number) for number in range(4)]
    assert sum(worker.result() for worker in workers) == subject.compiles


def between_lookup_and_load(monkeypatch, interfere):
    real, pending = Call._serve, [interfere]

    def serve(call, reader, found):
        if pending:
            pending.pop()()
        return real(call, reader, found)

    monkeypatch.setattr(Call, "_serve", serve)


@made
def test_an_entry_that_is_removed_while_it_is_read_is_a_plain_miss(subject, cache, monkeypatch):
    fingerprint = subject.obtain(cache).fingerprint

    def remove():
        with Store(cache) as store:
            store.remove(fingerprint)

    between_lookup_and_load(monkeypatch, remove)
    assert subject.obtain(cache, strict=True).kernels_compiled == subject.compiles


def test_an_entry_that_is_replaced_while_it_is_read_is_a_hit(cache, monkeypatch):
    subject, feeds = LaterShapes(), {"x": random(5, 16)}
    with buildcache.Session(cache, strict=True) as session:
        model = session.build(mlp(), **subject.options)
        between_lookup_and_load(monkeypatch, lambda: subject.obtain(cache))
        assert_same(model.run(feeds), reference(mlp(), feeds))
    assert (model.report.kernels_compiled, model.report.kernels_reused) == (1, 1)


@made
def test_a_miss_names_what_changed(subject, cache):
    assert subject.obtain(cache).reasons == [f"no similar {subject.kind} is in the cache"]
    [reason] = subject.obtain(cache, changed=True).reasons
    assert reason.startswith(subject.reason)


@made
def test_damage_costs_one_warning_and_is_replaced(subject, cache):
    subject.obtain(cache)
    damage(cache)
    report, said = with_warnings(lambda: subject.obtain(cache))
    assert (report.kernels_compiled, len(said)) == (subject.compiles, 1)
    assert subject.obtain(cache).kernels_compiled == 0


@made
def test_damage_is_mended_from_the_remote(subject, cache, remote):
    subject.obtain(cache, remote=remote)
    damage(cache)
    report, said = with_warnings(lambda: subject.obtain(cache, remote=remote))
    assert (report.outcome, report.kernels_compiled, len(said)) == ("hit", 0, 1)
    assert subject.obtain(cache).kernels_compiled == 0


@made
def test_strict_raises_at_damage(subject, cache):
    subject.obtain(cache)
    damage(cache)
    with pytest.raises(CacheFault, match="damaged"):
        subject.obtain(cache, strict=True)


@made
def test_another_machine_hits_through_the_remote(subject, cache, tmp_path, remote):
    subject.obtain(cache, remote=remote)
    for settings in ({"remote": remote}, {}):
        report = subject.obtain(tmp_path / "other", **settings)
        assert (report.outcome, report.kernels_compiled) == ("hit", 0)


def test_later_shapes_ask_the_remote_for_an_entry_that_is_already_here(cache, tmp_path, remote):
    subject = LaterShapes()
    buildcache.Session(tmp_path / "other").build(mlp(), **subject.options)
    subject.obtain(cache, remote=remote)
    assert subject.obtain(tmp_path / "other", remote=remote).kernels_compiled == 0


@made
def test_read_only_serves_hits_and_changes_nothing(subject, cache):
    subject.obtain(cache)
    before = stats(cache)
    assert subject.obtain(cache, read_only=True).outcome == "hit"
    assert subject.obtain(cache, changed=True, read_only=True).outcome == "uncached"
    assert stats(cache) == before


@made
def test_a_disabled_cache_is_neither_read_nor_written(subject, cache, monkeypatch):
    subject.obtain(cache)
    before = snapshot(cache)
    monkeypatch.setenv("BUILDCACHE_DISABLE", " Yes ")
    report = subject.obtain(cache)
    assert (report.outcome, report.reasons) == ("uncached", ["caching is disabled"])
    assert snapshot(cache) == before


@made
def test_a_forbidden_compile_is_a_counted_miss_with_its_reason(subject, cache, monkeypatch):
    subject.obtain(cache)
    monkeypatch.setenv("BUILDCACHE_COMPILE", "NEVER")
    assert subject.obtain(cache).outcome == "hit"
    with pytest.raises(CacheMiss, match=subject.reason):
        subject.obtain(cache, changed=True)
    assert stats(cache).misses == subject.compiles + 1


def test_a_failed_command_is_a_counted_miss(cache):
    assert buildcache.Session().exec([sys.executable, "-c", "exit(3)"]).returncode == 3
    assert (stats(cache).misses, stats(cache).entries) == (1, 0)


@subjects(Toy, Model)
def test_explain_agrees_with_a_build_and_changes_nothing(subject, cache, tmp_path, remote):
    built, other = subject.obtain(cache, remote=remote), tmp_path / "other"
    before = stats(cache)
    assert subject.explain(cache).fingerprint == built.fingerprint
    assert subject.explain(other, remote=remote).outcome == "hit"
    assert subject.explain(other).outcome == "miss"
    missed = subject.explain(cache, changed=True)
    assert stats(cache) == before and not other.exists()
    assert missed.reasons == subject.obtain(cache, changed=True).reasons


@keyed
def test_a_saved_key_outlives_pruning_and_loads_elsewhere(subject, cache, tmp_path, remote):
    subject.obtain(cache, how=SAVED, remote=remote)
    with Store(cache) as store:
        store.prune(max_size=1)
    subject.load(cache, "k")
    subject.load(tmp_path / "other", "k", remote=remote)


@keyed
def test_a_damaged_key_is_a_fault_unless_the_remote_has_it(subject, cache, remote):
    subject.obtain(cache, how=SAVED, remote=remote)
    damage(cache)
    assert len(with_warnings(lambda: subject.load(cache, "k", remote=remote))[1]) == 1
    damage(cache)
    with pytest.raises(CacheFault, match="damaged"):
        subject.load(cache, "k")


@keyed
def test_an_unknown_key_is_a_counted_miss(subject, cache):
    subject.obtain(cache, how=SAVED)
    before = stats(cache).misses
    with pytest.raises(CacheMiss, match="'other' is not in the cache"):
        subject.load(cache, "other")
    assert stats(cache).misses == before + 1


@keyed
def test_a_pin_that_cannot_be_stored_is_an_error(subject, cache):
    with pytest.raises(CacheFault, match="nothing was saved: the cache is read-only"):
        subject.obtain(cache, how=SAVED, read_only=True)
