"""Reads shell text well enough to list what it starts and names. Every branch counts."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from buildcache.frontends.command.launchers import Start, name_set

UNKNOWN = "\0"
"""Stands in a word for what only running the text would tell."""

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
_QUOTED = rf"""\\.|'[^']*+'|"(?:\\.|{_SUBSTITUTION}|[^"\\])*+\""""
_EXPANSION = rf"{_SUBSTITUTION}|\$\{{[^}}]*+\}}|\$[A-Za-z_]\w*|\$[\d@*#?$!]"
_TOKEN = re.compile(
    rf"#[^\n]*|(?P<redirection>\d?[<>][<>&|]*)|(?P<end>[\n;&|()])"
    rf"|(?P<word>(?:{_QUOTED}|{_EXPANSION}|[^\s;&|()<>])++)",
    re.DOTALL,
)
_PIECE = re.compile(rf"{_QUOTED}|{_EXPANSION}", re.DOTALL)
_PIECE_IN_QUOTES = re.compile(rf"""\\["$`\\]|{_EXPANSION}""")
_HERE_DOCUMENT = re.compile(r"""<<-? *['"]?([A-Za-z_]\w*+)['"]?(.*\n)(?:.*\n)*?\t*\1$""", re.M)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OWN_FOLDER = re.compile(r"\$\{0%/\*\}|(?:\$\(|`)(?:cd \W*)?dirname .*(?:\$\{?0|BASH_SOURCE).*")
_NO_INPUT = re.compile(r"\$\(\(|\$[$?#!]|(?:\$\(|`)(?:date|mktemp|nproc|uname)\b")
_DECLARING = name_set("declare export local readonly")
_PREFIXES = _DECLARING | name_set("! { } builtin command do elif else exec if then until while")


class ShellCommand(NamedTuple):
    start: Start
    """It has no words if there are only redirections."""
    redirections: Sequence[tuple[str, str]]


class Shell:
    def __init__(self, start: Start) -> None:
        """The words are $0, $1 and so on."""
        self._positional, self._folder = list(start.words), start.folder
        self._earlier: list[str] = []
        self._variables = dict(start.environment)
        self._assigned = {"PATH", "PWD"}  # These count by the files that they lead to.
        self.inherited: set[str] = set()
        """The variables whose values the text took from its environment."""

    def steps(self, text: str) -> Iterator[ShellCommand]:
        words: list[str] = []
        redirections: list[tuple[str, str]] = []
        pending, outside = "", []
        for token in _TOKEN.finditer(_HERE_DOCUMENT.sub(r"\2", text.replace("\\\n", "")) + "\n"):
            if word := token["word"]:
                for inner in re.findall(_SUBSTITUTION, "" if word[0] == "'" else word):
                    if not inner.startswith("$(("):
                        yield from self._subshell(inner.removeprefix("$")[1:-1])
                if pending:
                    redirections.append((pending, self._expanded(word)))
                else:
                    words.append(word)
                pending = ""
            elif token["redirection"]:
                pending = token["redirection"].lstrip("0123456789")
            elif token["end"]:
                yield self._step(words, redirections)
                words, redirections, pending = [], [], ""
                if token["end"] == "(":
                    outside.append(self._folder)
                elif token["end"] == ")" and outside:
                    self._folder = outside.pop()

    def _subshell(self, text: str) -> list[ShellCommand]:
        folder, steps = self._folder, list(self.steps(text))
        self._folder = folder
        return steps

    def _step(self, written: list[str], redirections: list[tuple[str, str]]) -> ShellCommand:
        assigned: dict[str, str] = {}
        declares = False
        while written and (written[0].strip("'") in _PREFIXES or _ASSIGNMENT.match(written[0])):
            name, equals, value = written.pop(0).partition("=")
            declares |= name in _DECLARING
            assigned |= {name: self._expanded(value)} if equals else {}
        words = [] if declares else [field for word in written for field in self._fields(word)]
        known = {n: v for n, v in (self._variables | assigned).items() if UNKNOWN not in v}
        step = ShellCommand(Start(words, known, self._folder), redirections)
        match words:
            case []:
                self._assign(assigned)
            case ["cd", "-"] | ["popd"]:
                self._folder = self._earlier.pop() if self._earlier else UNKNOWN
            case ["cd" | "pushd", *_, folder]:
                self._earlier.append(self._folder)
                self._folder = os.path.join(self._folder, folder)
            case ["shift"]:
                del self._positional[1:2]
            case ["for", name, *_]:
                self._assign({name: ""})  # Its values are this step's words.
            case ["read", *names]:
                self._assign(dict.fromkeys(names, UNKNOWN))
        return step

    def _assign(self, values: dict[str, str]) -> None:
        self._variables |= values
        self._assigned.update(values)

    def _fields(self, word: str) -> list[str]:
        if word.strip('"') in ("$@", "${@}", "$*"):
            return self._positional[1:]
        text = self._expanded(word)
        unquoted = re.sub(_QUOTED, "", word)
        fields = text.split() if "$" in unquoted and unquoted == word else [text]
        if braces := "{" in unquoted and re.fullmatch(r"([^{]*)\{([^{}]*,[^{}]*)\}(.*)", text):
            fields = [braces[1] + each + braces[3] for each in braces[2].split(",")]
        if UNKNOWN in text + self._folder or not re.search(r"[*?]|\[.+\]", unquoted):
            return fields
        root = self._folder or None
        return [name for one in fields for name in sorted(glob.glob(one, root_dir=root)) or [one]]

    def _expanded(self, word: str) -> str:
        return _PIECE.sub(self._piece, re.sub("^~(?=/|$)", "$HOME", word))

    def _piece(self, found: re.Match[str]) -> str:
        piece = found[0]
        if piece[0] in "\\'":
            return piece[1:] if piece[0] == "\\" else piece[1:-1]
        if piece[0] == '"':
            return _PIECE_IN_QUOTES.sub(self._piece, piece[1:-1])
        if _OWN_FOLDER.fullmatch(piece):
            return os.path.dirname(os.path.join(os.getcwd(), self._folder, self._positional[0]))
        if piece in ("$PWD", "${PWD}", "$(pwd)"):
            return os.path.abspath(self._folder)
        if _NO_INPUT.match(piece):
            return "0"
        if not (variable := re.fullmatch(r"\$\{?(\w+)(?::?[-=](.*))?\}|\$(\w+)", piece)):
            return UNKNOWN
        name = variable[1] or variable[3]
        if name.isdecimal():
            value = "".join(self._positional[int(name) : int(name) + 1])
        else:
            value = self._variables.get(name, "")
            self.inherited |= {name} - self._assigned
        return value or self._expanded(variable[2] or "")
