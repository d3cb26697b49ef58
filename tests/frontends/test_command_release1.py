"""The commands that release 1 stored still hit, but for those that it may have got wrong."""

import os
import sys
from pathlib import Path

import pytest

import buildcache
from tests.support import release1
from tests.support.command_line import answer
from tests.support.commands import program, quietly
from tests.support.trees import write

SOUND = [
    ["cp", "in", "copy"],
    ["./script", "in", "scripted"],
    [sys.executable, "tool.py", "in", "from_python"],
    ["cp", "in", "out/alone"],
]
SOUND_BY_ITS_ARGUMENTS = ["sh", "-c", 'cp "$0" "$1"', "in", "from_shell"]
AFFECTED = [
    ["env", "script", "in", "launched"],
    ["sh", "-c", 'script in "$0"', "in_shell"],
    [sys.executable, "-m", "tool", "in", "from_module"],
    ["./script", "@list.rsp", "responded"],
    ["./script", "in", "shared/a"],
]


def outputs(command):
    return [command[-1].partition("/")[0]]


@pytest.mark.slow
def test_sound_entries_hit_and_affected_ones_are_reported_and_run_again(monkeypatch):
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    tool = "import shutil, sys\nshutil.copy(*sys.argv[1:])"
    write({"in": "one", "list.rsp": "in", "tool.py": tool, "out/x": "", "shared/x": ""})
    program("script", '#!/bin/sh\ncp in "$2"; [ $2 != shared/a ] || cp in shared/oth$(echo er)')
    commands = [*SOUND, SOUND_BY_ITS_ARGUMENTS, *AFFECTED]
    code = f"""
        import buildcache
        for command, outputs in {[(command, outputs(command)) for command in commands]}:
            print(buildcache.Session().exec(command, outputs=outputs).report.fingerprint)
    """
    stored = release1.python(code).split()
    listed = {one for fault in answer("verify")["faulty"] for one in fault["fingerprints"]}
    assert [one in listed for one in stored] == [command not in SOUND for command in commands]
    for read_only in (True, False):
        with buildcache.Session(read_only=read_only) as session:
            for command, fingerprint in zip(commands, stored, strict=True):
                for made in (command[-1], "shared/other"):
                    Path(made).unlink(missing_ok=True)
                report, _ = quietly(session, command, outputs=outputs(command))
                assert Path(command[-1]).read_text() == "one"
                is_old_hit = (report.outcome, report.fingerprint) == ("hit", fingerprint)
                assert is_old_hit == (command not in AFFECTED), (command, report)
                assert is_old_hit or "release 1 stored it" in " ".join(report.reasons)
