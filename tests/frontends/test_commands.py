"""A command is run again exactly when something that it may depend on has changed."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import buildcache
from buildcache import BuildCacheError, BuildCacheWarning, CacheFault, UsageError
from tests.support.models import mlp, save
from tests.support.trees import damage, listing, tree, write


@pytest.fixture
def sh(session):
    """Runs a script, and holds the report to a count of its real runs."""

    def runs():
        return os.path.getsize("../runs")

    def run(script, *arguments, outputs=("out",), **declared):
        before = runs()
        command = ["sh", "-c", f"printf . >>../runs; {script}", "sh", *arguments]
        result = session.exec(command, outputs=outputs, **declared)
        assert runs() - before == result.report.kernels_compiled
        return result

    write({"../runs": "", "in": "one"})
    return run


def test_a_hit_restores_outputs_and_what_was_printed(sh, capfd):
    script = "mkdir -p d/sub; cp in d/sub/a; chmod +x d/sub/a; cp in out; echo o; echo e >&2"
    assert sh(script, outputs=["out", "d"]).report.outcome == "built"
    made = tree(".")
    shutil.rmtree("d")
    write({"out": "stale"})
    result = sh(script, outputs=["out", "d"])
    assert (*result[:3], result.report.outcome) == (0, b"o\n", b"e\n", "hit")
    assert tree(".") == made and capfd.readouterr() == ("o\no\n", "e\ne\n")


@pytest.mark.parametrize("argument", ["in", "--model=in", "-Iin", "@in", "a,in", "name:in", None])
def test_an_input_counts_by_its_content_however_it_is_named(sh, argument):
    def run():
        return sh("cp in out", argument) if argument else sh("cp in out", inputs=["in"])

    run()
    times = os.stat("in")
    write({"in": "two"})
    os.utime("in", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run().report.reasons == ["inputs: in changed"] and Path("out").read_text() == "two"
    write({"in": "one"})
    assert run().report.outcome == "hit" and Path("out").read_text() == "one"


def test_an_input_folder_counts_with_its_names_but_without_the_outputs_in_it(sh):
    def outcome():
        return sh("ls >out", inputs=["."]).report.outcome

    assert [outcome(), outcome()] == ["built", "hit"]
    os.rename("in", "renamed")
    assert outcome() == "built"


@pytest.mark.parametrize("name", ["m.onnx", "m" * 150 + ".bin"], ids=["short", "long"])
def test_the_external_data_of_an_onnx_input_counts(sh, name):
    path = save(mlp(), Path("sub", name), external=True)
    graph = path.read_bytes()
    sh("cat sub/*.data >out", path)
    assert save(mlp(seed=1), path, external=True).read_bytes() == graph
    assert sh("cat sub/*.data >out", path).report.outcome == "built"


def test_arguments_keep_their_borders_and_reach_no_shell(session):
    words = (["a b"], ["a", "b"], ["$HOME;*"])
    results = [session.exec(["printf", "%s|", *each]).stdout for each in words]
    assert results == [b"a b|", b"a|b|", b"$HOME;*|"]


def test_only_the_named_variables_count_and_no_value_is_stored(sh, cache, monkeypatch):
    def report():
        return sh("touch out", "--token=hunter2", env=["NAMED"]).report

    report()
    monkeypatch.setenv("OTHER", "1")
    assert report().outcome == "hit"
    for value in ("", "hunter2"):
        monkeypatch.setenv("NAMED", value)
        assert report().reasons == ["environment: NAMED changed"]
    assert not any(b"hunter2" in path.read_bytes() for path in cache.glob("cache.db*"))


def test_the_program_counts_and_so_does_the_package_behind_a_launcher(session):
    record = "env/lib/python3/site-packages/tool-1.dist-info/RECORD"
    write({"env/bin/tool": f"#!{sys.executable}\nprint(1)", record: "tool.py,sha256=1"})
    os.chmod("env/bin/tool", 0o755)
    assert [session.exec(["env/bin/tool"]).report.outcome for _ in range(2)] == ["built", "hit"]
    for upgrade in ({record: "tool.py,sha256=2"}, {"env/bin/tool": "#!/bin/sh\necho 2"}):
        write(upgrade)
        assert session.exec(["env/bin/tool"]).report.reasons == ["program: changed"]


def test_a_failure_is_not_stored_and_keeps_the_old_output(sh, cache):
    write({"out": "old"})
    result = sh("echo why >&2; exit 3")
    assert (result.returncode, result.stderr, result.report.outcome) == (3, b"why\n", "uncached")
    assert Path("out").read_text() == "old" and listing(cache) == []


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("cp in out; echo two >in", "in changed while it ran"),
        ("mv in kept; echo two >in; cp in out; cp kept in", "in changed while it ran"),
        ("cp in out; cp in undeclared", "undeclared changed while it ran"),
        ("true", "did not write the output out"),
    ],
)
def test_a_run_that_its_key_does_not_describe_is_not_stored(sh, cache, script, cause):
    write({"out": "stale"})
    with pytest.warns(BuildCacheWarning, match=cause):
        assert sh(script, "in", "undeclared").report.outcome == "uncached"
    assert listing(cache) == [] and os.path.exists("out")


def test_other_files_in_an_output_folder_are_neither_stored_nor_lost(sh):
    write({"out/theirs": "theirs", "out/a": "old"})
    for _ in range(2):
        sh("mkdir -p out; cp in out/a")
        assert tree("out") == {"theirs": (b"theirs", 0), "a": (b"one", 0)}
    shutil.rmtree("out")
    sh("mkdir -p out; cp in out/a")
    assert list(tree("out")) == ["a"]


def test_a_damaged_entry_is_run_again_and_replaced(sh, session):
    write({"in": os.urandom(999)})
    sh("cp in out", "in")
    damage(session, Path("in").read_bytes())
    with buildcache.Session(strict=True) as strict, pytest.raises(CacheFault):
        script = "printf . >>../runs; cp in out"
        strict.exec(["sh", "-c", script, "sh", "in"], outputs=["out"])
    with pytest.warns(BuildCacheWarning):
        assert sh("cp in out", "in").report.outcome == "built"
    os.remove("out")
    assert sh("cp in out", "in").report.outcome == "hit"
    assert Path("out").read_bytes() == Path("in").read_bytes()


def test_equal_commands_at_once_run_once(session):
    def run(_):
        command = ["sh", "-c", "printf . >>runs; sleep 0.2; echo made >out"]
        return session.exec(command, outputs=["out"]).report.outcome

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(run, range(4))) == ["built", "hit", "hit", "hit"]
    assert (Path("runs").read_text(), Path("out").read_text()) == (".", "made\n")


def test_a_remote_serves_another_cache_and_a_read_only_one_stores_nothing(tmp_path):
    def outcome(folder, **settings):
        with buildcache.Session(tmp_path / folder, **settings) as session:
            return session.exec(["echo", "a"]).report.outcome

    remote = (tmp_path / "remote").as_uri()
    assert [outcome(folder, remote=remote) for folder in "ab"] == ["built", "hit"]
    assert [outcome(folder, read_only=True) for folder in "bcc"] == ["hit", "uncached", "uncached"]


@pytest.mark.parametrize(
    ("command", "declared", "kind", "cause"),
    [
        ("cc -c a.c", {}, UsageError, "list of strings"),
        ([], {}, UsageError, "no command"),
        (["true"], {"outputs": "out"}, UsageError, "list of strings"),
        (["true"], {"outputs": [""]}, UsageError, "empty"),
        (["true"], {"outputs": ["."]}, UsageError, "current folder"),
        (["true"], {"inputs": ["d/a"], "outputs": ["d"]}, UsageError, "also declared"),
        (["true"], {"env": ["A=1"]}, UsageError, "without values"),
        (["d/a"], {}, BuildCacheError, "not an executable"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(session, cache, command, declared, kind, cause):
    write({"d/a": "a"})
    with pytest.raises(kind, match=cause):
        session.exec(command, **declared)
    assert not cache.exists()
