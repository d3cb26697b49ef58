"""Follows a command through launchers, shells and interpreters to all that it runs."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from buildcache.errors import BuildCacheError
from buildcache.frontends.command import launchers, process, python
from buildcache.frontends.command.arguments import (
    STANDARD_INPUT,
    included,
    possible_paths,
    with_response_files,
)
from buildcache.frontends.command.command import Unknowable
from buildcache.frontends.command.launchers import LAUNCHERS, SHELLS, Start, name_set
from buildcache.frontends.command.shell import UNKNOWN, Shell, ShellCommand

MAX_DEPTH = 32
MAX_SCRIPT_SIZE = 1 << 20

PIP_LAUNCHER = "\n'''exec' "
"""Where the path to Python is long or has spaces, pip's launchers reach it through /bin/sh."""

_LEADING_WORDS = 16
_PROGRAM_NAME = re.compile(r"\w[\w.+-]*")
_VERSION_MANAGERS = ("pyenv", "rbenv", "nodenv", "asdf", "mise")
_READ_NOTHING = name_set(": [ [[ case cd echo exit printf read set sleep test trap wait")
_ONLY_WRITE = frozenset({"mkdir", "rm", "tee", "touch"})
_WRITE_LAST = frozenset({"cp", "install", "ln", "mv"})
_UTILITIES = name_set(
    "awk basename cat chmod cmp cut date dd dirname find grep head ls mktemp od readlink realpath"
    " rev rmdir sed seq sort tac tail tr true uname uniq wc"
).union(_ONLY_WRITE, _WRITE_LAST, SHELLS)


def find_program(name: str) -> Path:
    found = shutil.which(name)
    if found is None:
        cause = "it is not an executable file" if os.path.exists(name) else "no such program"
        raise BuildCacheError(f"cannot run {name}: {cause}")
    return Path(found).absolute()


def head(path: Path, size: int = 512) -> str:
    with path.open("rb") as file:
        return os.fsdecode(file.read(size))


class Programs:
    """What a command runs and names. Raises Unknowable.

    A script file counts with the programs that it plainly starts. The rest of it is its own
    business, as a binary's is, so nothing in it is unknowable or taken for an input.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.files: dict[Path, bool] = {}
        """The programs' files, each with whether another version may well give another result."""
        self.reads = with_response_files(arguments[1:], "")
        """The names that may be those of inputs."""
        self.unnamed_reads: list[str] = []
        """Those that may hold a variable's value, and so must not be stored."""
        self.mentions = list(self.reads)
        """The names that may be those of outputs."""
        self.appends: list[str] = []
        self.variables: set[str] = set()
        self.texts = list(arguments)
        """All that can name an output: the arguments and the scripts."""
        self._overwritten: set[str] = set()
        self._touched: set[str] = set()
        self._asked: set[object] = set()
        self._scripts: list[Path] = []
        self._follow(Start(arguments, os.environ), 0)
        self.unnamed_reads += included(self.reads + self.unnamed_reads) if self.variables else []
        self.reads += included(self.reads)

    def _follow(self, start: Start, depth: int, *, must_exist: bool = True) -> None:
        if depth > MAX_DEPTH:
            raise Unknowable(f"its launchers and scripts are nested more than {MAX_DEPTH} deep")
        program = next(iter(_candidates(start.words[0], start)), None)
        if program is None and must_exist:
            raise Unknowable("the program that it launches was not found")
        if program is None or str(program) in self._overwritten:
            return
        name, real_name = program.name, program.resolve().name
        is_plumbing = name in _UTILITIES | LAUNCHERS and str(program.parent) in ("/bin", "/usr/bin")
        self.files[program] = not is_plumbing
        top = head(program)
        if inner := launchers.launched(name, start) or _stands_for(program, top, start):
            if inner.folder != start.folder or not set(inner.words[1:]).issubset(start.words):
                self._may_read(inner.words[1:], inner.folder)
            self._follow(inner, depth + 1)
        elif top.startswith("#!"):
            line = top[2:].partition("\n")[0].strip().split(None, 1)
            self._follow(start._replace(words=[*line, str(program), *start.words[1:]]), depth + 1)
        elif name in SHELLS or real_name in SHELLS:
            self._shell(start, depth)
        elif launchers.is_python(name) or launchers.is_python(real_name):
            self._python(program, start)
        elif "\0" not in top:  # Launchers give a file with no #! line to the shell.
            self._script(program, start, depth)
        if not is_plumbing:  # It may be a launcher that is not known here.
            for word in filter(_PROGRAM_NAME.fullmatch, start.words[1:_LEADING_WORDS]):
                for other in _candidates(word, start)[:1]:
                    self.files.setdefault(other, False)

    def _python(self, interpreter: Path, start: Start) -> None:
        question = interpreter, *start.words, start.folder, start.environment.get("PYTHONPATH")
        if question in self._asked:
            return
        self._asked.add(question)
        files, records, uses_installed = python.modules_of(interpreter, start)
        paths = [Path(start.folder, name).absolute() for name in files]
        self.files |= dict.fromkeys(paths, True)
        for record in map(Path, records):
            self.files[record] = uses_installed or self.files.get(record, False)
        self.texts += [head(path, MAX_SCRIPT_SIZE) for path in paths[1:2]]

    def _shell(self, start: Start, depth: int) -> None:
        words, has_text = list(start.words[1:]), False
        while words and words[0].startswith(("-", "+")):
            option = words.pop(0)
            if re.fullmatch(r"--login|-\w*[li]\w*", option):
                raise Unknowable("a login or interactive shell runs start-up files of its own")
            has_text |= bool(re.fullmatch(r"-\w*c\w*", option))
            if re.fullmatch(r"[-+]\w*[oO]|--rcfile|--init-file", option):
                del words[:1]
        if words and has_text:
            self._text(words[0], start._replace(words=words[1:] or start.words[:1]), depth)
        elif words:
            self._source(start._replace(words=words), depth)

    def _source(self, start: Start, depth: int) -> None:
        name = start.words[0]
        for script in (Path(start.folder, name).absolute(), *_candidates(name, start)):
            if os.path.isfile(script) and str(script) not in self._overwritten:
                self._script(script, start, depth)
                break

    def _script(self, script: Path, start: Start, depth: int) -> None:
        self.files[script] = True
        question = script, *start.words, start.folder
        if script in self._scripts or question in self._asked:
            return
        self._asked.add(question)
        self.texts.append(text := head(script, MAX_SCRIPT_SIZE))
        if PIP_LAUNCHER in text[:512]:
            text = "\n".join(text.split("\n")[:2])
        self._scripts.append(script)
        self._text(text, start, depth)
        self._scripts.pop()

    def _text(self, text: str, start: Start, depth: int) -> None:
        shell = Shell(start)
        try:
            for step in shell.steps(text):
                self.variables |= set() if self._scripts else shell.inherited
                try:
                    self._step(step, depth + 1)
                except (Unknowable, OSError):
                    if not self._scripts:
                        raise
        except RecursionError:
            raise Unknowable("its shell text is nested too deeply") from None

    def _step(self, step: ShellCommand, depth: int) -> None:
        words, _, folder = start = step.start
        program, *arguments = words or [":"]
        name = os.path.basename(program)
        reads, overwrites = _operands(name, arguments)
        reads += [word for how, word in step.redirections if how in ("<", "<>")]
        overwrites += [word for how, word in step.redirections if how in (">", ">|")]
        appends = [word for how, word in step.redirections if how == ">>"]
        if UNKNOWN in "".join([program, folder, *reads]) or name == "eval":
            if not self._scripts:
                raise Unknowable("its shell text works out what to run or to read as it goes")
            if UNKNOWN in program + folder:
                return
            start = start._replace(words=[word for word in words if UNKNOWN not in word])

        def absolute(word: str) -> str:
            return os.path.abspath(os.path.join(folder, word))

        self._may_read(reads, folder)
        self.appends += [path for path in map(absolute, appends) if path not in self._touched]
        mentions = list(map(absolute, possible_paths([*arguments, *overwrites, *appends])))
        self.mentions += mentions
        self._touched.update(mentions)
        if name in (".", "source") and arguments:
            self._source(start._replace(words=arguments), depth)
        elif name not in _READ_NOTHING:
            self._follow(start, depth, must_exist=False)
        self._overwritten.update(map(absolute, overwrites))

    def _may_read(self, words: Sequence[str], folder: str) -> None:
        if not self._scripts:
            self.mentions += (names := with_response_files(words, folder))
            (self.unnamed_reads if self.variables else self.reads).extend(
                name
                for name in names
                if name not in STANDARD_INPUT and os.path.abspath(name) not in self._overwritten
            )


def _operands(name: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """The arguments that a program may read, and those that it writes without reading."""
    if name in _READ_NOTHING | _ONLY_WRITE:
        return [], list(arguments) if name in ("rm", "tee") and "-a" not in arguments else []
    if name in _WRITE_LAST and "-t" not in arguments:
        return arguments[:-1], arguments[-1:]
    at = arguments.index("-o") + 1 if "-o" in arguments else len(arguments)
    return arguments[:at] + arguments[at + 1 :], arguments[at : at + 1]


def _candidates(name: str, start: Start) -> list[Path]:
    """The programs of that name, of which the first is run."""
    folders = [""] if "/" in name else os.get_exec_path(start.environment)
    paths = (os.path.join(start.folder, folder, name) for folder in folders)
    return [Path(p).absolute() for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)]


def _stands_for(program: Path, top: str, start: Start) -> Start | None:
    """The real program behind a version manager's shim, or behind a link to ccache."""
    real = None
    if program.name != "ccache" == program.resolve().name:
        others = (p for p in _candidates(program.name, start) if p.resolve().name != "ccache")
        real = next(map(str, others), None)
    elif program.parent.name == "shims":
        for manager in _VERSION_MANAGERS:
            if manager in top or manager == program.resolve().name:
                own = program.parent.parent / "bin" / manager
                words = [str(own) if own.exists() else manager, "which", program.name]
                real = process.ask(start._replace(words=words), "which program it would run")
                break
    return start._replace(words=[real, *start.words[1:]]) if real else None
