"""Asks a Python interpreter which modules and packages a program would get."""

import ast
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from buildcache.frontends.command import process
from buildcache.frontends.command.launchers import Start

_RECORDS = "lib/python*/*-packages/*.dist-info/RECORD"
_OPTION = re.compile(r"-([a-bd-ln-zA-VYZ]*)(?:([cmWX])(.*))?", re.DOTALL)


class Modules(NamedTuple):
    files: list[str]
    """The real interpreter, the scripts, and what they import that no installer put there."""
    records: list[str]
    """One for each installed package. It has a digest of each of the package's files."""
    uses_installed: bool


def records_near(programs: list[Path]) -> list[Path]:
    prefixes = dict.fromkeys(path.parent.parent for path in programs)
    return [record for prefix in prefixes for record in sorted(prefix.glob(_RECORDS))]


def modules_of(interpreter: Path, start: Start) -> Modules:
    """Raises Unknowable if the interpreter gives no answer."""
    words, flags, code = list(start.words[1:]), "", None
    while code is None and words and words[0].startswith("-") and words[0] != "-":
        if option := _OPTION.fullmatch(words.pop(0)):
            flags += option[1]
            value = option[3] or (words.pop(0) if option[2] and words else "")
            code = {"c": value, "m": f"import {value}"}.get(option[2])
    scripts = words[:1] if code is None else []
    first = os.path.realpath(os.path.join(start.folder, *scripts))
    first = os.path.dirname(first) if os.path.isfile(first) else first
    if {"I", "P"} & set(flags) or ("E" not in flags and start.environment.get("PYTHONSAFEPATH")):
        first = ""
    # Profilers and distributed launchers run a further module or script.
    further = [f"import {name}" for flag, name in pairwise(words) if flag == "-m"]
    scripts += [word for word in words[len(scripts) :] if word.endswith(".py") and code]
    probe = Path(__file__).with_name("python_probe.py").read_text()
    options = "-B" + "".join(flag for flag in flags if flag in "EIsS")
    asked = [str(interpreter), options, "-c", probe, first, "\n".join([code or "", *further])]
    answer = process.ask(start._replace(words=[*asked, *scripts]), "which modules it would import")
    return Modules(*ast.literal_eval(answer))
