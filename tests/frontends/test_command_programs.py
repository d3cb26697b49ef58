"""A command's key holds the program that does the work, and the files that it is told to read."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import buildcache
from buildcache import BuildCacheWarning
from buildcache.cache import FileDigests
from buildcache.frontends.command import arguments
from tests.support.commands import program, quietly
from tests.support.trees import listing, write

PYTHON = os.path.realpath(sys.executable)


@pytest.fixture(autouse=True)
def path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def assert_follows(session, command, install, output="out", **declared):
    """Each version is run once, and gives its own output ever after."""
    for version, outcome in (("1", "built"), ("2", "built"), ("1", "hit")):
        install(version)
        result = session.exec(command, outputs=[output], **declared)
        assert (result.report.outcome, Path(output).read_text()) == (outcome, version)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "env A=1 tool",
        "env -u B -i -- PATH=bin tool",
        "env - PATH=bin tool",
        "env --ignore-signal=PIPE -S 'A=1 nice tool'",
        "env -C bin ./tool",
        "nice -n 1 tool",
        "nice -10 nohup tool",
        "time -f %e -- tool",
        "timeout -k 5 --signal=TERM 60 tool",
        f"taskset -c {min(os.sched_getaffinity(0))} tool",
        "stdbuf -oL -e 0 tool",
        "ionice -tc 3 setsid -w tool",
        "flock -w 5 . -c tool",
        "chrt --batch 0 tool",
        "prlimit --core=0 tool",
        f"setarch {os.uname().machine} tool",
        "numactl --cpunodebind 0 tool",
        "fakeroot -u tool",
        "busybox env tool",
        "ccache tool",
        "sh -c tool",
        'bash -euo pipefail -c \'A=1 exec "$0" "$@"\' tool a',
        "sh -c 'true && (cd bin; ./tool) # other'",
        "sh -c 'T=to; echo $(${T}ol)'",
        "env timeout 60 sh -c 'nice env tool'",
        "unknown --quiet tool",
        "wrapper",
        "sh bin/wrapper",
        "./interpreted",
    ],
)
def test_the_program_behind_a_launcher_counts(session, line):
    program("bin/wrapper", '#!/bin/sh\nhere=$(dirname "$0")\nexec "$here/tool" "$@"\n')
    program("bin/unknown", f"#!{PYTHON}\nimport os, sys\nos.system(sys.argv[-1])")
    program("interpreted", "#!/usr/bin/env -S nice -n 1 tool\n")
    command, out = shlex.split(line), shlex.quote(os.path.abspath("out"))
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    assert_follows(session, command, lambda v: program("bin/tool", f"#!/bin/sh\nprintf {v} >{out}"))


def test_the_program_behind_a_version_managers_shim_counts(session):
    real = os.path.abspath("real")
    program("pyenv/bin/pyenv", f'#!/bin/sh\n[ $1 = which ] && echo "{real}" || "$(echo "{real}")"')
    program("pyenv/shims/tool", "#!/bin/sh\nexec pyenv/bin/pyenv exec tool")
    assert_follows(session, ["pyenv/shims/tool"], lambda v: program(real, f"printf {v} >out"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "changing"),
    [
        ("PYTHON -m tool", "tool.py"),
        ("PYTHON -Bu -X utf8 -mtool", "tool/__main__.py"),
        ("PYTHON -c 'import os, tool'", "tool.py"),
        ("PYTHON src/main.py", "src/tool/__init__.py"),
        ("PYTHON -m cProfile src/main.py", "src/tool.py"),
        ("env PYTHONPATH=lib PYTHON src/main.py", "lib/tool.py"),
        ("env PYTHONPATH=lib console", "lib/tool.py"),
        ("env PYTHONPATH=lib long", "lib/tool.py"),
    ],
)
def test_the_modules_that_python_imports_count(session, line, changing):
    write({"src/main.py": "import helper", "src/helper.py": "def f(): pass\nfrom tool import *"})
    program("bin/console", f"#!{PYTHON}\nimport tool")
    program("bin/long", f"#!/bin/sh\n'''exec' \"{PYTHON}\" \"$0\" \"$@\"\n' '''\nimport tool")
    command = [PYTHON if word == "PYTHON" else word for word in shlex.split(line)]
    assert_follows(session, command, lambda v: write({changing: f"open('out', 'w').write('{v}')"}))


def test_an_installed_package_counts_by_its_record_wherever_it_is(session, monkeypatch):
    def install(version):
        record = f"tool.py,sha256={version},1"
        code = f"open('out', 'w').write('{version}')"
        write({"site/tool.py": code, "site/other_name-1.dist-info/RECORD": record})

    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    assert_follows(session, [PYTHON, "-m", "tool"], install)


@pytest.mark.parametrize(
    "text",
    [
        "cat d/in >out",
        "cat <d/in | cat - >out",
        "cd d && cp in ../out",
        "(cd /); cat d/i* >out",
        "for f in d/in; do cp $f tmp; done; cp tmp out",
        'cp "$SOURCE" out',
        "env -C d cat in >out",
        "t=$(mktemp); cp d/in $t; mv $t out",
    ],
)
def test_the_files_that_shell_text_names_count(session, monkeypatch, text):
    monkeypatch.setenv("SOURCE", "d/in")
    assert_follows(session, ["sh", "-c", text], lambda v: write({"d/in": v}))


def test_a_variable_in_shell_text_counts_and_its_value_is_not_kept(session, cache, monkeypatch):
    def install(version):
        write({f"hunter{version}": version})
        monkeypatch.setenv("SOURCE", f"hunter{version}")

    assert_follows(session, ["sh", "-c", 'sh -c "cat $SOURCE" >out'], install)
    assert "hunter" not in repr(listing(cache))


def test_included_headers_count(session):
    write({"src/a.c": '#include "a.h"', "src/a.h": " # include <b.h>\n#include <stdio.h>"})
    program("bin/tool", "#!/bin/sh\ncp inc/b.h out")
    assert_follows(session, ["tool", "-Iinc", "src/a.c"], lambda v: write({"inc/b.h": v}))


@pytest.mark.parametrize(
    ("argument", "saved"),
    [
        ("@list", b"-O2 'my caf\xc3\xa9' -o out"),
        ("@list", b'--input="my caf\xc3\xa9"'),
        ("@list", b"my\\ caf\xc3\xa9"),
        ("@list", b"-O2\r\nmy caf\xc3\xa9\r\n"),
        ("@list", b"# don't edit\n'my caf\xc3\xa9'\n"),
        ("@list", "my café".encode("utf-8-sig")),
        ("@list", '"my café"\r\n'.encode("utf-16")),
        ("@list", b"@list @sub/outer"),
        ("-Wl,@list", b"@sub/inner"),
        ("--flagfile=list", b"--flagfile sub/inner"),
    ],
)
def test_the_files_that_a_response_file_names_count(session, argument, saved):
    write({"list": saved, "sub/outer": "@inner", "sub/inner": "'my café'"})
    program("bin/tool", "#!/bin/sh\ncp my* out")
    assert_follows(session, ["tool", argument], lambda v: write({"my café": v}))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("xargs true", "what xargs runs cannot be seen"),
        ("env nice --unheard-of true", "options of nice are not understood"),
        ("env absent", "was not found"),
        ("sh -c '$(echo true)'", "works out what to run"),
        ("sh -c 'cat $(echo 0)'", "works out what to run or to read"),
        ("env " * 40 + "true", "nested more than 32 deep"),
        ("true @0", "nested more than 32 deep"),
        ("true @large", "more than 8 MiB"),
        ("true @binary", "is not UTF-8"),
    ],
)
def test_what_cannot_be_known_runs_uncached_and_says_so(session, cache, line, cause):
    write({str(number): f"@{number + 1}" for number in range(40)} | {"binary": "a\0b\0"})
    with open("large", "wb") as large:
        large.truncate(arguments.MAX_SIZE + 1)
    command = shlex.split(line)
    with pytest.warns(BuildCacheWarning, match=cause):
        result = session.exec(command)
    bare = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stdout) == (bare.returncode, bare.stdout)
    assert result.report.outcome == "uncached" and listing(cache) == []


@pytest.mark.parametrize("setting", ["BUILDCACHE_READ_ONLY", "BUILDCACHE_DISABLE"])
def test_a_command_that_can_be_neither_found_nor_stored_is_not_hashed(monkeypatch, setting):
    write({"in": "one"})
    monkeypatch.setenv(setting, "1")
    monkeypatch.delattr(FileDigests, "of")
    with buildcache.Session() as session:
        report, said = quietly(session, ["cp", "in", "out"], outputs=["out"])
    assert (report.outcome, said, Path("out").read_text()) == ("uncached", "", "one")
