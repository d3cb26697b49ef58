"""A hit and a miss leave what the bare command would, whoever else writes and whatever ends it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.command_line import PROGRAM
from tests.support.commands import program, quietly
from tests.support.trees import tree, write

STATES = {
    "absent": "",
    "file": "echo old >out",
    "link": "echo old >real; ln -s real out",
    "dangling": "ln -s real out",
    "folder": "mkdir out; echo old >out/a; echo other >out/b",
    "folder link": "mkdir real; echo other >real/b; ln -s real out",
    "inner link": "mkdir out; echo old >real; ln -s ../real out/a",
    "inner folder link": "mkdir out real; ln -s ../real out/sub",
}
SCRIPTS = [
    "cat in >out",
    "cp in new; mv new out",
    "ln -sfT in out",
    "cat in >>out",
    "mkdir -p out/sub out/empty; cat in >out/a; cp in out/sub/c; ln -sf ../a out/sub/l",
    "rm -rf out; mkdir out; cp in out/a",
    "mkdir -p out; cat in out/b >new; mv new out/c",
]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_tree_is_the_bare_commands_whatever_was_there(session, tmp_path, script):
    command, outcomes = ["sh", "-c", script], []

    def after(state, run):
        shutil.rmtree(folder := tmp_path / "place", ignore_errors=True)
        folder.mkdir()
        with contextlib.chdir(folder):
            subprocess.run(["sh", "-c", f"echo new >in; {STATES[state]}"], check=True)
            run()
            return tree(".")

    def cached():
        outcomes.append(quietly(session, command, outputs=["out"])[0].outcome)

    for state in STATES:
        bare = after(state, lambda: subprocess.run(command, capture_output=True))
        assert after(state, cached) == after(state, cached) == bare, (state, outcomes)
        assert outcomes[-1] != "built" or script.startswith("rm"), state
    assert "hit" in outcomes


@pytest.mark.parametrize(
    "script",
    ["cat out in >new; mv new out", "dd if=in of=out conv=notrunc status=none", "touch out"],
)
def test_a_result_that_rests_on_the_old_output_is_not_stored(session, script):
    write({"in": "new", "out": "old content"})
    program("tool", f"#!/bin/sh\n{script}")
    report, said = quietly(session, ["./tool"], outputs=["out"])
    assert report.outcome == "uncached" and "built on the old out" in said


def test_a_file_that_was_skipped_as_up_to_date_is_not_forgotten(session):
    program("tool", "#!/bin/sh\nmkdir -p $1; for n in 1 2; do cp -n in $1/part$n; done; true")
    write({"in": "one", "out/part1": "one"})
    quietly(session, ["./tool", "out"], outputs=["out"])
    shutil.rmtree("out")
    session.exec(["./tool", "out"], outputs=["out"])
    assert sorted(os.listdir("out")) == ["part1", "part2"]


def wait_for(name):
    deadline = time.monotonic() + 60
    while not os.path.exists(name):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def running(session, words, outputs):
    """Gives the future report of a command that writes, and then lasts as long as the block."""
    program("slow", '#!/bin/sh\n"$@"; touch started; until [ -e go ]; do sleep 0.01; done')
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore")
        future = pool.submit(lambda: session.exec(["./slow", *words], outputs=outputs).report)
        try:
            wait_for("started")
            yield future
        finally:
            Path("go").touch()


@pytest.mark.slow
@pytest.mark.parametrize("theirs", ["out", "out/sub", "out/sub/b", "link"])
@pytest.mark.parametrize("as_a_hit", [False, True])
def test_commands_that_share_a_folder_each_store_their_own(session, theirs, as_a_hit):
    write({"one": "1", "two": "2"})
    os.makedirs("out/sub")
    os.symlink("out", "link")

    def other():
        return session.exec(["cp", "two", "out/sub/b"], outputs=[theirs]).report.outcome

    if as_a_hit:
        other()
    with running(session, ["cp", "one", "out/a"], ["out"]) as first:
        assert other() == ("hit" if as_a_hit else "built")
    assert first.result().outcome == "built"
    write({"out/a": "stale", "out/sub/b": "fresh"})
    assert session.exec(["./slow", "cp", "one", "out/a"], outputs=["out"]).report.outcome == "hit"
    assert (Path("out/a").read_text(), Path("out/sub/b").read_text()) == ("1", "fresh")


@pytest.mark.parametrize(
    ("target", "content"), [("out/a", "theirs"), ("out/a", ""), ("out", "theirs")]
)
@pytest.mark.parametrize("by_exec", [False, True])
def test_a_file_whose_writer_is_in_doubt_is_not_stored(session, target, content, by_exec):
    write({"one": "1", "theirs": content})
    os.mkdir("out")
    other = ["cp", "theirs", "out"]
    with running(session, ["cp", "one", target], ["out"]) as first:
        session.exec(other, outputs=["out"]) if by_exec else subprocess.run(other, check=True)
    assert first.result().outcome == "uncached"
    write({"out/theirs": "fresh"})
    for outcome in ("built", "hit"):
        report = session.exec(["./slow", "cp", "one", target], outputs=["out"]).report
        assert (report.outcome, Path("out/theirs").read_text()) == (outcome, "fresh")


def test_an_unnamed_file_is_the_commands_own_once_it_recurs(session):
    program("tool", "#!/bin/sh\nmkdir -p out; echo >scratch; echo >$1; echo >out/con$(echo fig)")
    command = ["./tool", "out/model"]
    outcomes = [quietly(session, command, outputs=["out"])[0].outcome for _ in range(3)]
    assert outcomes == ["uncached", "built", "hit"]


@pytest.mark.slow
def test_a_command_keeps_what_the_cached_commands_within_it_write(session):
    write({"in": "one"})
    program("outer", '#!/bin/sh\nmkdir -p out; cp in out/a; "$@" exec --output out -- cp in out/b')
    for outcome in ("built", "hit"):
        shutil.rmtree("out", ignore_errors=True)
        assert session.exec(["./outer", *PROGRAM], outputs=["out"]).report.outcome == outcome
        assert sorted(os.listdir("out")) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL"])
def test_no_signal_during_a_run_loses_an_old_output(name):
    def as_in_a_terminal():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)

    write({"out/other": "other", "file": "old"})
    before = tree(".")
    words = ("exec", "--output", "out", "file", "--", "sh", "-c", "echo $$; exec sleep 60")
    with subprocess.Popen(
        [*PROGRAM, *words], stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal
    ) as run:
        child = int(run.stdout.readline())
        run.send_signal(signal.Signals[name])
    with contextlib.nullcontext() if name == "SIGKILL" else pytest.raises(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    assert tree(".") == before


def test_a_kill_during_a_restore_loses_nothing_and_the_next_command_tidies_up(session):
    command = ["cp", "a", "b", "out"]
    write({"a": "1", "b": "2", "out/other": "other"})
    session.exec(command, outputs=["out"])
    made = tree(".")
    write({"out/a": "old", "out/b": "old"})
    code = f"""if True:
        import buildcache, os, pathlib
        def replace(draft, target):
            os.replace(draft, target)
            os.kill(os.getpid(), 9)
        pathlib.Path.replace = replace
        buildcache.Session().exec({command}, outputs=["out"])
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert [Path("out", name).read_text() for name in ("a", "b", "other")] == ["1", "old", "other"]
    assert session.exec(command, outputs=["out"]).report.outcome == "hit"
    assert tree(".") == made
