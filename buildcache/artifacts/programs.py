"""Finds the files that make a program what it is."""

import os
import shutil
from pathlib import Path

from buildcache.errors import BuildCacheError

_MAX_INTERPRETERS = 4
_RECORDS = "lib/python*/*-packages/*.dist-info/RECORD"


def find_program(name: str) -> Path:
    found = shutil.which(name)
    if found is None:
        cause = "it is not an executable file" if os.path.exists(name) else "no such program"
        raise BuildCacheError(f"cannot run {name}: {cause}")
    return Path(found).absolute()


def program_files(program: Path) -> list[Path]:
    """The executable, the interpreters behind it and, for Python, what is installed with it.

    A launcher such as `iree-compile` stays the same when its package is upgraded. The package's
    RECORD, which has a digest of each of its files, does not.
    """
    chain = [program]
    while len(chain) <= _MAX_INTERPRETERS and (interpreter := _interpreter(chain[-1])):
        chain.append(interpreter)
    # Where the path to Python is long or has spaces, pip's launchers reach it through /bin/sh.
    is_python = any(path.name.startswith(("python", "pypy")) for path in chain)
    if not is_python and b"\n'''exec' " not in _head(program):
        return chain
    prefixes = dict.fromkeys(path.parent.parent for path in (*chain, program.resolve()))
    return chain + [record for prefix in prefixes for record in sorted(prefix.glob(_RECORDS))]


def _interpreter(script: Path) -> Path | None:
    line = _head(script).partition(b"\n")[0]
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    found = shutil.which(words[0]) if words else None
    return Path(found) if found else None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)
