"""The fingerprint of a command line: all that is known to decide what it writes."""

import json
import os
import stat
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from buildcache.cache import FileDigests
from buildcache.digests import digest
from buildcache.disk import TEMPORARY_PREFIX, Sliced, opened
from buildcache.engines.requirements import Requirements
from buildcache.formats.onnx_layout import external_locations
from buildcache.frontends import trees
from buildcache.frontends.command import release_1
from buildcache.frontends.command.arguments import STANDARD_INPUT
from buildcache.frontends.command.command import Command, Unknowable, place_of
from buildcache.frontends.command.programs import Programs

_RULES = "2"
"""Raise this whenever what goes into a command's key changes."""


class _Input(NamedTuple):
    members: list[trees.Member]
    stamps: list[tuple[Path, object]]
    """Of each file whose content counts."""


class CommandKey:
    """A look at the programs, the inputs and the environment. Nothing is hashed until asked for.

    Raises Unknowable if the command may read what cannot be seen.
    """

    def __init__(self, command: Command, program: Path, cache: Path, digests: FileDigests) -> None:
        self._command, self._file_digests = command, digests
        self._digests: dict[Path, str] = {}
        self._cache = Path(os.path.realpath(cache))
        try:
            self.programs = Programs(command.arguments)
            self._former_files = release_1.program_files(program)
        except OSError as error:
            raise Unknowable(f"one of its programs cannot be read: {error.strerror}") from None
        files = [*self._former_files, *filter(self._counts, self.programs.files)]
        self._program_stamps = {path: trees.stamp(path) for path in files}
        self._inputs, self._unnamed = self._look()

    @cached_property
    def parts(self) -> dict[str, str]:
        # Arguments and values may be secrets, so only their digests are kept.
        inputs = {name: self._tree(tree) for name, tree in self._inputs.items()}
        if self._unnamed:
            inputs["what its variables name"] = digest(list(map(self._tree, self._unnamed)))
        return {
            "structure": structure(self._command),
            "outputs": _json([output.name for output in self._command.outputs]),
            "program": digest(list(map(self._file, self._program_stamps))),
            "inputs": _json(inputs),
            "environment": _environment({*self._command.env, *self.programs.variables}),
            "target": str(Requirements.native()),
            "builder": _RULES,
        }

    @cached_property
    def formerly(self) -> list[str]:
        """Release 1's fingerprint, unless that left out something that counts."""
        names = release_1.input_names(self._command)
        inputs = {name: tree for name, tree in self._inputs.items() if name in names}
        seen = [*self._former_files, *_files(inputs.values())]
        needed = [path for path in self._program_stamps if self.programs.files.get(path)]
        needed += _files([*self._inputs.values(), *self._unnamed])
        unseen = set(map(os.path.realpath, set(needed).difference(seen)))
        if unseen and not unseen.issubset(map(os.path.realpath, seen)):
            return []
        if self.programs.variables.difference(self._command.env).intersection(os.environ):
            return []
        former = {
            "program": digest(list(map(self._file, self._former_files))),
            "inputs": _json({name: self._tree(tree) for name, tree in inputs.items()}),
            "environment": _environment(self._command.env),
        }
        return [release_1.fingerprint(self.parts | former)]

    def change(self) -> str | None:
        """What has been written to since the look, if anything."""
        inputs, unnamed = self._look()
        for name in {**self._inputs, **inputs}:
            if inputs.get(name) != self._inputs.get(name):
                return name
        if any(trees.stamp(path) != then for path, then in self._program_stamps.items()):
            return "the program"
        return None if unnamed == self._unnamed else "a file that a variable names"

    def _look(self) -> tuple[dict[str, _Input], list[_Input]]:
        names = dict.fromkeys(self._command.inputs)
        names |= dict.fromkeys(filter(self._is_input_file, dict.fromkeys(self.programs.reads)))
        unnamed = filter(self._is_input_file, self.programs.unnamed_reads)
        return (
            {name: self._input(Path(name)) for name in names},
            [self._input(Path(name)) for name in unnamed if name not in names],
        )

    def _is_input_file(self, name: str) -> bool:
        is_stdin = name in STANDARD_INPUT
        try:
            mode = (os.fstat(0) if is_stdin else os.stat(name)).st_mode
        except (OSError, ValueError):
            return False
        if is_stdin and not stat.S_ISCHR(mode):  # neither a terminal nor /dev/null
            raise Unknowable("it may read standard input")
        if is_stdin or name in ("/dev/stdout", "/dev/stderr"):
            return False
        if stat.S_ISFIFO(mode):
            raise Unknowable(f"it may read the pipe {name}")
        return stat.S_ISREG(mode) and self._counts(Path(name))

    def _counts(self, path: Path) -> bool:
        """A file that is named counts even if an output links to it."""
        place = place_of(path)
        if any(place == output.place for output in self._command.outputs):
            return False
        return not self._skips(path) or any(place == one.real for one in self._command.outputs)

    def _skips(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return path.name.startswith(TEMPORARY_PREFIX) or any(
            map(real.is_relative_to, [self._cache, *(one.real for one in self._command.outputs)])
        )

    def _input(self, root: Path) -> _Input:
        members = trees.scan(root, self._skips)
        files = [root / member.path for member in members if member.has_content]
        if members[0].has_content:
            files += _external_data(root)
        return _Input(members, [(path, trees.stamp(path)) for path in files])

    def _tree(self, tree: _Input) -> str:
        return digest(tree.members, list(map(self._file, _files([tree]))))

    def _file(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = self._file_digests.of(path, "input")
        return self._digests[path]


def structure(command: Command) -> str:
    return digest(list(command.arguments))


def _files(inputs: Iterable[_Input]) -> list[Path]:
    return [path for tree in inputs for path, _ in tree.stamps]


def _environment(names: Iterable[str]) -> str:
    return _json({name: digest(name, os.environ.get(name)) for name in names})


def _external_data(model: Path) -> list[Path]:
    with opened(model, "input") as file:
        # A model starts with its IR version.
        is_onnx = file.read(1) == b"\x08" or model.suffix.lower() == ".onnx"
        locations = external_locations(Sliced(file)) if is_onnx else []
    # Compilers differ on whether a linked model's data is beside the link or beside its target.
    folders = [model.parent, *([model.resolve().parent] if model.is_symlink() else [])]
    paths = (folder / location for location in locations for folder in folders)
    return [path for path in paths if os.path.isfile(path)]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
