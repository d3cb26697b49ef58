"""Runs the command line: through typer's runner, or as a real process."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from buildcache.cli.app import app

PROGRAM = (sys.executable, "-m", "buildcache.cli")


def invoke(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def printed(*words):
    result = invoke(*words)
    assert result.stderr == ""
    return result.stdout


def answer(command, *words, status=0):
    return json.loads(invoke(command, "--json", *words, status=status).stdout)


def refusal(status, *words):
    """The one line of an error."""
    result = invoke(*words, status=status)
    [line] = result.stderr.splitlines()
    assert result.stdout == "" and line.startswith("buildcache: error: ")
    return line


def process(*words, status=0, **how):
    how = {"stdin": subprocess.DEVNULL} | how if "input" not in how else how
    done = subprocess.run([*PROGRAM, *words], capture_output=True, text=True, timeout=300, **how)
    assert done.returncode == status, done.stderr
    return done


def keys(*words):
    return sorted(key for entry in answer("list", *words)["entries"] for key in entry["keys"])
