"""A command line, with what its user declared about it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from buildcache.errors import UsageError
from buildcache.frontends import placing

Words = Iterable[str | os.PathLike[str]]


class Unknowable(Exception):
    """Says why what a command reads, or what it wrote, cannot be known."""


class Output(NamedTuple):
    name: str
    """As it was given."""
    place: Path
    """Absolute. It may be a link."""
    real: Path

    @classmethod
    def named(cls, name: str) -> "Output":
        return cls(name, place_of(name), Path(os.path.realpath(name)))


class Command(NamedTuple):
    arguments: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[Output]
    """Sorted by name."""
    env: Sequence[str]


def place_of(name: str | Path) -> Path:
    """The real path, but for a link at its very end."""
    path = Path(name)
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def checked(cache: Path, arguments: Words, inputs: Words, outputs: Words, env: Words) -> Command:
    names = sorted(set(_words("outputs", outputs)))
    command = Command(
        _words("the command", arguments),
        _words("inputs", inputs),
        [Output.named(name) for name in names],
        _words("env", env),
    )
    if not command.arguments:
        raise UsageError("there is no command to run")
    if "" in (*command.inputs, *names):
        raise UsageError("the name of an input or an output is empty")
    for name in command.env:
        if not name or "=" in name:
            raise UsageError("env takes the names of environment variables, without values")
    declared = [(name, Path(os.path.realpath(name))) for name in command.inputs]
    declared += [(output.name, output.place) for output in command.outputs]
    for name, place, _ in command.outputs:
        placing.check_replaceable(Path(name), cache)
        held = [other for other, path in declared if path.is_relative_to(place)]
        held.remove(name)
        if held:
            raise UsageError(f"the output {name} is or holds {held[0]}, which is also declared")
    return command


def _words(what: str, given: Words) -> list[str]:
    try:
        if not isinstance(given, str | bytes):
            words = [os.fsdecode(word) for word in given]
            if "\0" not in "".join(words):
                return words
    except TypeError:
        pass
    raise UsageError(f"{what} must be a list of strings or paths")
