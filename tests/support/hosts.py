"""Runs programs that know nothing of buildcache, with `wrap` and without."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

from tests.support.command_line import PROGRAM, answer, invoke
from tests.support.models import LJSPEECH, MINILM, download
from tests.support.stores import flip


def plain(program, *arguments, before=(), status=0, **env):
    """`value` is the JSON of the last line that it prints, and `warnings` are ours."""
    command = [*before, sys.executable, "-c", textwrap.dedent(program), *arguments]
    env = {**os.environ, **{name: str(value) for name, value in env.items()}}
    done = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stderr
    warnings = [line for line in done.stderr.splitlines() if "BuildCacheWarning: " in line]
    value = json.loads(done.stdout.splitlines()[-1]) if status == 0 else None
    return SimpleNamespace(value=value, warnings=warnings, stderr=done.stderr)


def wrapped(program, *arguments, compile=None, before=(), warnings=0, **how):
    mode = ("--compile", compile) if compile else ()
    done = plain(program, *arguments, before=(*PROGRAM, "wrap", *mode, "--", *before), **how)
    assert warnings is None or len(done.warnings) == warnings, done.stderr
    return done


def wait():
    invoke("wait", "--timeout", "600")


def counts(kind):
    """Entries, hits and misses."""
    counted = answer("stats")["kinds"].get(kind, {})
    return tuple(counted.get(name, 0) for name in ("entries", "hits", "misses"))


def engines():
    return {(one["kind"], one["engine"].split()[0]) for one in answer("list")["entries"]}


def damage(*folders):
    """Flip a bit in every kilobyte of every file."""
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        size = path.stat().st_size
        for offset in range(min(size // 2, 40), size, max(1024, size // 64)):
            flip(path, offset)


def embedder():
    """The folder of a model for fastembed."""
    for name in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        download((MINILM[0], f"{name}.json"))
    return Path(download(MINILM)).parents[1]


def voice():
    download((LJSPEECH[0], f"{LJSPEECH[1]}.json"))
    return download(LJSPEECH)


def intel_python(folder):
    """What runs a command on an Intel CPU, and an interpreter that runs on one."""
    if "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        return (), sys.executable
    emulator, python = ("qemu-x86_64", "-cpu", "Haswell,check=off"), folder / "python"
    # So that a worker's own children are emulated too.
    (folder / "sitecustomize.py").write_text(f"import sys; sys.executable = {str(python)!r}")
    command = f'{" ".join(emulator)} "{sys.executable}" "$@"'
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec {command}\n')
    python.chmod(0o755)
    return emulator, python
