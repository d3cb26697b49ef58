"""The names that arguments may hold, those in response files too."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from buildcache.disk import opened, read_file
from buildcache.frontends.command.command import Unknowable, place_of

MAX_DEPTH = 32
MAX_SIZE = 8 << 20
"""Of all of a command's response files together."""

STANDARD_INPUT = frozenset({"-", "/dev/stdin", "/dev/fd/0"})

_C_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".S")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n\0]+)', re.MULTILINE)
_RESPONSE_FLAGS = {"--flagfile", "-flagfile", "--options-file", "-optf"}
_WORD = re.compile(r"""(?:\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|[^\s'"])++""", re.DOTALL)


def possible_paths(arguments: Iterable[str]) -> Iterator[str]:
    """Each argument, and what follows `--flag=`, `-X` or `@`, or is listed with `,` or `:`."""
    for argument in arguments:
        yield argument
        yield argument.partition("=")[2]
        yield from re.split("[=@,:]", argument)
        if argument.startswith("-"):
            yield argument[2:]


def with_response_files(arguments: Iterable[str], folder: str) -> list[str]:
    """The possible paths of a command that runs in a folder. Raises Unknowable past a limit."""
    names: dict[str, None] = {}
    seen: set[str] = set()
    room = MAX_SIZE

    def visit(words: list[str], beside: str, depth: int) -> None:
        nonlocal room
        names.update((os.path.join(folder, name), None) for name in possible_paths(words) if name)
        for name in _response_files(words):
            # GCC looks for a nested one in the current folder, and Clang beside the outer one.
            for path in (os.path.join(folder, name), os.path.join(beside, name)):
                names[path] = None
                if not os.path.isfile(path) or (real := os.path.realpath(path)) in seen:
                    continue
                seen.add(real)
                if depth == MAX_DEPTH:
                    raise Unknowable(f"its response files are nested more than {MAX_DEPTH} deep")
                with opened(Path(path), "response file") as file:
                    data = file.read(room + 1)
                if (room := room - len(data)) < 0:
                    raise Unknowable(f"its response files hold more than {MAX_SIZE >> 20} MiB")
                visit(_words_in(data, path), os.path.dirname(path), depth + 1)

    visit(list(arguments), folder, 0)
    return list(names)


def included(names: list[str]) -> list[str]:
    """What the C-like sources among the names may include, from beside them or a named folder."""
    waiting = [name for name in names if name.endswith(_C_SUFFIXES) and os.path.isfile(name)]
    folders = list(filter(os.path.isdir, dict.fromkeys(names))) if waiting else []
    found: dict[str, None] = {}
    for source in waiting:
        for header in _INCLUDE.findall(read_file(Path(source), "input").lstrip(codecs.BOM_UTF8)):
            for folder in (os.path.dirname(source), *folders):
                if os.path.isfile(path := os.path.join(folder, os.fsdecode(header))):
                    path = os.path.relpath(place_of(path))
                    waiting += [] if path in found else [path]
                    found[path] = None
    return list(found)


def _response_files(words: list[str]) -> Iterator[str]:
    for before, word in pairwise(["", *words]):
        flag, _, value = word.partition("=")
        if before in _RESPONSE_FLAGS or flag in _RESPONSE_FLAGS:
            yield from (word if before in _RESPONSE_FLAGS else value).split(",")
        elif "@" in word:
            yield from (part[1:] for part in (word, value, *word.split(",")) if part[:1] == "@")


def _words_in(data: bytes, path: str) -> list[str]:
    """Programs split these files in different ways, so the words of every way count."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    text = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
    if "\0" in text:
        raise Unknowable(f"its response file {path} is not UTF-8, or UTF-16 with a byte-order mark")
    lines, quoted = text.splitlines(), _WORD.findall(text)
    ways = (
        [_unquoted(word) for word in quoted],  # GCC and Clang
        [word.replace('"', "").replace("\\", "/") for word in quoted],  # Windows
        [_unquoted(word) for line in lines for word in _WORD.findall(line)],  # with comments
        lines,  # argparse
        [line.strip() for line in lines],
        text.split(),
    )
    return [word for way in dict.fromkeys(map(tuple, ways)) for word in way]


def _unquoted(word: str) -> str:
    def inside(found: re.Match[str]) -> str:
        return found[1] or found[2] or re.sub(r"\\(.)", r"\1", found[3] or "")

    return re.sub(r"""\\(.)|'([^']*)'|"((?:\\.|[^"\\])*+)\"""", inside, word, flags=re.DOTALL)
