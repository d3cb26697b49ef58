"""The fingerprint of a command line: all that is known to decide what it writes."""

import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from buildcache.artifacts import trees
from buildcache.artifacts.placing import TEMPORARY_PREFIX
from buildcache.artifacts.programs import find_program, program_files
from buildcache.digests import digest
from buildcache.engines.cpu import cpu_target
from buildcache.files import map_file

_RULES = "1"
"""Raise this whenever what goes into a command's key changes."""

_BLOCK_SIZE = 1 << 20
_NAMED_AT_MOST = 3
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")
# How ONNX encodes the entry that names a tensor's external data, with the name's length. Finding
# it needs no parser, and a chance match only adds a file to the key.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?)([\x00-\x7f])")


class Command(NamedTuple):
    arguments: Sequence[str]
    inputs: Sequence[str]
    outputs: Mapping[str, Path]
    """The real path of each, by its name as it was given."""
    env: Sequence[str]


class CommandKey:
    """A look at the program, the inputs and the environment as they are now."""

    def __init__(self, command: Command, cache: Path) -> None:
        self._not_inputs = [*command.outputs.values(), Path(os.path.realpath(cache))]
        self._stamps: dict[Path, object] = {}
        self._digests: dict[Path, str] = {}
        self.pipes: list[str] = []
        """What arguments name that cannot be read without taking it from the command."""
        self.program = find_program(command.arguments[0])
        inputs = {name: self._tree(Path(name)) for name in command.inputs}
        for name in _possible_paths(command.arguments[1:]):
            if name not in inputs and self._is_input_file(name):
                inputs[name] = self._tree(Path(name))
        # Arguments and values may be secrets, so only their digests are kept.
        self.parts = {
            "structure": digest(list(command.arguments)),
            "outputs": _json(sorted(command.outputs)),
            "program": digest([self._file(path) for path in program_files(self.program)]),
            "inputs": _json(inputs),
            "environment": _json({n: digest(n, os.environ.get(n)) for n in command.env}),
            "target": cpu_target(),
            "builder": _RULES,
        }
        self.fingerprint = digest(self.parts)

    def changes_in(self, later: "CommandKey") -> list[str]:
        touched = [str(p) for p, then in self._stamps.items() if later._stamps.get(p) != then]
        return differences(self.parts, later.parts) or [f"{path} changed" for path in touched[:1]]

    def _is_input_file(self, name: str) -> bool:
        is_stdin = name in _STANDARD_INPUT
        try:
            mode = (os.fstat(0) if is_stdin else os.stat(name)).st_mode
        except (OSError, ValueError):
            return False
        if is_stdin:
            if not stat.S_ISCHR(mode):  # neither a terminal nor /dev/null
                self.pipes.append("standard input")
            return False
        if name in ("/dev/stdout", "/dev/stderr"):
            return False
        if stat.S_ISFIFO(mode):
            self.pipes.append(f"the pipe {name}")
        return stat.S_ISREG(mode) and not self._skips(Path(name))

    def _skips(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return path.name.startswith(TEMPORARY_PREFIX) or any(
            map(real.is_relative_to, self._not_inputs)
        )

    def _tree(self, root: Path) -> str:
        members = trees.scan(root, self._skips)
        contents = [self._file(root / member.path) for member in members if member.has_content]
        if members[0].has_content:
            contents += map(self._file, _external_data(root))
        return digest(members, contents)

    def _file(self, path: Path) -> str:
        if path not in self._digests:
            self._stamps[path] = trees.stamp(path)
            hasher = blake3()
            with path.open("rb", buffering=0) as file:
                while block := file.read(_BLOCK_SIZE):
                    hasher.update(block)
            self._digests[path] = hasher.hexdigest()
        return self._digests[path]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """One line for each part that differs."""
    lines = []
    for part in (part for part in new if old.get(part) != new[part]):
        if part in ("inputs", "environment"):
            then, now = json.loads(old.get(part, "{}")), json.loads(new[part])
            names = [name for name in sorted({*then, *now}) if then.get(name) != now.get(name)]
            more = ", …" if len(names) > _NAMED_AT_MOST else ""
            lines.append(f"{part}: {', '.join(names[:_NAMED_AT_MOST])}{more} changed")
        else:
            lines.append(f"{'arguments' if part == 'structure' else part}: changed")
    return lines


def _possible_paths(arguments: Sequence[str]) -> Iterator[str]:
    """Each argument, and what follows `--flag=`, `-X` or `@`, or is listed with `,` or `:`."""
    for argument in arguments:
        yield argument
        yield argument.partition("=")[2]
        yield from re.split("[=@,:]", argument)
        if argument.startswith("-"):
            yield argument[2:]


def _external_data(model: Path) -> list[Path]:
    data = map_file(model, "input")
    if (
        bytes(data[:1]) != b"\x08" and model.suffix.lower() != ".onnx"
    ):  # It starts with its IR version.
        return []
    locations = set()
    for match in _LOCATION.finditer(data):
        low, high = match.groups()
        length = (low[0] & 0x7F | high[0] << 7) if low else high[0]
        locations.add(os.fsdecode(bytes(data[match.end() : match.end() + length])))
    # Compilers differ on whether a linked model's data is beside the link or beside its target.
    folders = [model.parent, *([model.resolve().parent] if model.is_symlink() else [])]
    paths = (folder / location for location in sorted(locations) for folder in folders)
    return [path for path in paths if os.path.isfile(path)]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
