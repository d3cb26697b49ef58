"""What reaches the terminal: help, completion, progress, and the user's own text."""

import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import typer
from rich.cells import cell_len

import buildcache
from buildcache.cli.app import app
from tests.support.command_line import PROGRAM, answer, invoke, keys, printed, process, refusal
from tests.support.models import parse, save

COMMANDS = typer.main.get_command(app).commands
TEXT = "[red]café 模型\u3000?#%s [/x] :smile:"


def imported_by(*words):
    log = process(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return set(re.findall(r"\| +(\w+)", log))


def on_terminal(*words):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*PROGRAM, *words], stdout=theirs, stderr=theirs, env=environment) as run:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):
            while data := screen.read(4096):
                shown += data
    assert run.returncode == 0, shown
    return shown.decode()


def test_help_and_a_hit_import_only_what_they_need():
    heavy = {"sqlalchemy", "alembic", "onnx", "onnx_ir", "rich", "pydantic"}
    assert not imported_by("--help") & {*heavy, "numpy", "sqlite3", "google"}
    printed("run", "model.onnx")
    for files in ((), ("--input", "in.npz", "--output", "out.npz")):
        assert imported_by("run", "model.onnx", *files) & {*heavy, "onnxruntime"} == {"onnxruntime"}


def test_the_version_and_the_list_of_commands():
    assert printed("--version") == f"buildcache {buildcache.__version__}\n"
    assert invoke(status=2).stderr == printed("-h")
    assert re.findall(r"^  (\w+)  +[A-Z].*[^.]\.$", printed("--help"), re.M) == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_the_common_flags_and_examples_that_parse(name):
    text = printed(name, "--help")
    assert "--cache-dir" in text and (
        "--json" in text or name == "wrap"
    )  # whose output is not ours
    examples = re.findall(rf"^ +buildcache {name}\b([^|\n]*)", text, re.MULTILINE)
    contexts = [COMMANDS[name].make_context(name, shlex.split(words)) for words in examples]
    assert contexts and not any(context.args for context in contexts)


def test_the_shell_completes_commands_flags_choices_and_keys(monkeypatch):
    def completions(line):
        monkeypatch.setenv("COMP_WORDS", f"buildcache {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        return printed().split()

    printed("save", "--file", "in.npz", "--key", "search")
    monkeypatch.setenv("_BUILDCACHE_COMPLETE", "complete_bash")
    assert completions("ex") == ["exec", "explain", "export"]
    assert completions("exec --ou") == ["--output"]
    assert completions("run m --weights bo") == ["bound"]
    assert completions("load se") == ["search"]
    assert completions("load --cache-dir in.npz se") == []


def test_the_completion_script_is_printed(monkeypatch):
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", "/bin/bash"))
    assert "_BUILDCACHE_COMPLETE=complete_bash" in printed("--show-completion")


def test_keys_and_paths_print_as_typed_and_columns_stay_aligned():
    folder = ("--cache-dir", TEXT.replace("/", ""))
    os.rename("model.onnx", name := f"{folder[1]}.onnx")
    assert TEXT in printed("save", name, "--key", TEXT, *folder)
    printed("save", "tuned.onnx", "--key", "plain", *folder)
    heading, plain, odd = printed("list", *folder).splitlines()
    assert odd.endswith(TEXT) and name in odd
    starts = [heading.removesuffix("KEYS"), plain.removesuffix("plain"), odd.removesuffix(TEXT)]
    assert len(set(map(cell_len, starts))) == 1
    assert TEXT in printed("show", TEXT, *folder) and TEXT in printed("list", "--json", *folder)
    assert folder[1] in printed("stats", *folder) and TEXT in refusal(3, "show", TEXT)
    assert answer("load", TEXT, *folder)["outcome"] == "hit"


def test_names_in_a_model_print_as_typed():
    save(parse(f'g (float[1] x) => (float[1] "{TEXT}") {{ "{TEXT}" = Neg(x) }}'), Path("m.onnx"))
    assert f"{TEXT}: float32[1] [-0.1]" in printed("run", "m.onnx")
    for style in ((), ("--dot",)):
        assert "[red]café 模型" in printed("graph", "m.onnx", *style)


def test_control_characters_and_bytes_that_are_not_text_are_spelled_out():
    name, key = os.fsdecode(b"caf\xe9.onnx"), "a\nb\x1b[2J"
    os.rename("model.onnx", name)
    printed("save", name, "--key", key)
    printed("save", "--file", name, "--key", name)
    assert keys() == [key, name]
    listing = printed("list")
    assert r"a\nb\x1b[2J" in listing and r"caf\udce9.onnx" in listing


def test_an_ascii_terminal_gets_escapes_and_json_stays_exact():
    printed("save", "--file", "in.npz", "--key", TEXT)
    narrow = {"env": os.environ | {"PYTHONIOENCODING": "latin-1"}, "errors": "replace"}
    assert r"\u6a21" in process("list", **narrow).stdout
    assert json.loads(process("list", "--json", **narrow).stdout)["entries"][0]["keys"] == [TEXT]


def test_a_terminal_sees_progress_for_a_build_and_none_for_a_hit():
    built, hit = (on_terminal("save", "model.onnx", "--key", TEXT) for _ in range(2))
    assert "Compiling kernel 1 of 1" in built and "\x1b[?25h" in built  # The cursor is back.
    assert "\x1b[?25l" not in hit and "\x1b[32m" in hit and TEXT in hit


def test_a_reader_that_leaves_early_causes_no_traceback():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROGRAM, "stats"], **pipes) as run:
        run.stdout.close()
        assert run.stderr.read() == b""
