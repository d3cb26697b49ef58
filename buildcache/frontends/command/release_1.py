"""How release 1 keyed a command, and which of its entries may be wrong."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from buildcache.digests import digest
from buildcache.engines.cpu import cpu_target
from buildcache.frontends.command.arguments import possible_paths
from buildcache.frontends.command.command import Command
from buildcache.frontends.command.launchers import LAUNCHERS, SHELLS, is_python
from buildcache.frontends.command.programs import PIP_LAUNCHER, head
from buildcache.frontends.command.python import records_near
from buildcache.store import Entry

_RULES = "1"
_MAX_INTERPRETERS = 4
_RESPONSE_FILES = ("args", "arguments", "flags", "options", "opts", "params", "resp", "rsp")


def stored_it(entry: Entry) -> bool:
    return entry.kind == "command" and entry.parts.get("builder") == _RULES


def known_fault(entry: Entry) -> str | None:
    """Why an entry may be wrong, as far as can be told without its arguments."""
    if not stored_it(entry):
        return None
    inputs = [name.lower() for name in json.loads(entry.parts["inputs"])]
    script = ".py" if is_python(entry.name) else ".sh" if entry.name in SHELLS else None
    if entry.name in LAUNCHERS or (script and not any(one.endswith(script) for one in inputs)):
        return f"its key may lack the program that {entry.name} started"
    if any(name.removesuffix(".txt").endswith(_RESPONSE_FILES) for name in inputs):
        return "its key may lack the files that a response file names"
    files = Counter(role.partition("/")[0] for role in entry.blobs if "/" in role)
    if max(files.values(), default=0) > 1:
        return "its output folder may hold files that another process wrote"
    return None


def fingerprint(parts: Mapping[str, str]) -> str:
    return digest({**parts, "target": cpu_target(), "builder": _RULES})


def input_names(command: Command) -> set[str]:
    return {*command.inputs, *possible_paths(command.arguments[1:])}


def program_files(program: Path) -> list[Path]:
    """The executable, the interpreters behind it and, for Python, what is installed near it."""
    chain = [program]
    while len(chain) <= _MAX_INTERPRETERS and (interpreter := _interpreter(chain[-1])):
        chain.append(interpreter)
    has_python = any(path.name.startswith(("python", "pypy")) for path in chain)
    if has_python or PIP_LAUNCHER in head(program):
        return chain + records_near([*chain, program.resolve()])
    return chain


def _interpreter(script: Path) -> Path | None:
    line = head(script).partition("\n")[0]
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    found = shutil.which(words[0]) if words else None
    return Path(found) if found else None
