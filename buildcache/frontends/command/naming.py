"""Which files in its output folders a command says that it deals with."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildcache.frontends.command.command import Output
from buildcache.frontends.command.programs import Programs


class Naming:
    """A file's label is its output's name, then its path within that output."""

    def __init__(self, outputs: Sequence[Output], programs: Programs) -> None:
        self._outputs = outputs
        text = "\n".join(programs.texts)
        self._words = {*re.findall(r"[\w.+-]+", text), *map(os.path.basename, programs.mentions)}
        self._stems = set(map(stem, self._words))
        self._roots = {str(Path(output.name)) for output in outputs}
        self.labels = self._labels(programs.mentions)
        """What it names by its path, inside an output folder."""
        self.labels -= self._roots
        self.appends = self._labels(programs.appends)
        self.clears = bool(re.search(r"\brm +-\w*[rR]|\brm .*\*|rmtree", text))
        """Whether it looks as if it may empty a folder."""

    def names(self, label: str) -> bool:
        return label in self._roots or os.path.basename(label) in self._words

    def implies(self, label: str) -> bool:
        """Whether it names the file, a folder around it, or one like it: a.c for a.o."""
        around = map(str, Path(label).parents)
        like = stem(os.path.basename(label))
        return self.names(label) or like in self._stems or not self.labels.isdisjoint(around)

    def _labels(self, names: Iterable[str]) -> set[str]:
        paths = {os.path.abspath(name) + "/" for name in names if "\0" not in name}
        return {
            str(Path(output.name, path[len(root) :]))
            for output in self._outputs
            for root in {f"{one}/" for one in (os.path.abspath(output.name), *output[1:])}
            for path in paths
            if path.startswith(root)
        }


def stem(path: str) -> str:
    """Without any suffix."""
    return re.sub(r"(?<=[^/])\.[^/]*$", "", path)
