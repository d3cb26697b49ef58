"""Programs whose job is to start another one."""

import getopt
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from buildcache.frontends.command.command import Unknowable


class Start(NamedTuple):
    """A program about to be started."""

    words: Sequence[str]
    environment: Mapping[str, str]
    folder: str = ""
    """Where it runs, from the current folder."""


class _Syntax(NamedTuple):
    short: str = ""
    long: str = ""
    """Both as getopt takes them."""
    operands: int = 0
    """How many come before the command."""


def name_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_SYNTAX = {
    "busybox": _Syntax(),
    "ccache": _Syntax(),
    "chrt": _Syntax("abdfiorRvT:P:D:", "batch deadline fifo idle other rr reset-on-fork", 1),
    "distcc": _Syntax(),
    "env": _Syntax(
        "0a:C:iS:u:v",
        "argv0= block-signal chdir= debug default-signal ignore-environment ignore-signal null"
        " split-string= unset=",
    ),
    "fakeroot": _Syntax("u"),
    "flock": _Syntax(
        "eE:Fnosuw:x",
        "close conflict-exit-code= exclusive no-fork nonblock shared timeout= wait=",
        1,
    ),
    "ionice": _Syntax("c:n:t", "class= classdata= ignore"),
    "nice": _Syntax("n:0123456789", "adjustment="),
    "nohup": _Syntax(),
    "numactl": _Syntax(
        "abC:i:lm:N:p:", "all cpunodebind= interleave= localalloc membind= physcpubind= preferred="
    ),
    "prlimit": _Syntax("", "as core cpu data fsize memlock nofile nproc rss stack"),
    "sccache": _Syntax(),
    "setarch": _Syntax("3BLR", "addr-no-randomize"),
    "setsid": _Syntax("cfw", "ctty fork wait"),
    "stdbuf": _Syntax("e:i:o:", "error= input= output="),
    "taskset": _Syntax("ac", "all-tasks cpu-list", 1),
    "time": _Syntax("af:o:pqv", "append format= output= portability quiet verbose"),
    "timeout": _Syntax("fk:ps:v", "foreground kill-after= preserve-status signal= verbose", 1),
}

# These choose the program, its files or its machine in ways that cannot be seen from here.
_OPAQUE = name_set(
    "apptainer bwrap chroot doas docker firejail gdb ltrace mpiexec mpirun npx nsenter parallel"
    " perf podman runuser singularity srun ssh strace su sudo systemd-run unshare uvx valgrind"
    " xargs xvfb-run"
)
_RUNNERS = name_set("conda hatch mamba micromamba pdm pipenv pipx pixi poetry rye uv")

LAUNCHERS = frozenset({*_SYNTAX, *_OPAQUE, *_RUNNERS})
SHELLS = frozenset({"ash", "bash", "dash", "ksh", "mksh", "sh", "zsh"})


def is_python(name: str) -> bool:
    return bool(re.fullmatch(r"(python|pypy)[\d.]*[dmt]?", name))


def launched(name: str, start: Start) -> Start | None:
    """What a launcher starts, if anything. Raises Unknowable."""
    words = list(start.words[1:])
    if name in _OPAQUE or (name in _RUNNERS and "run" in words):
        raise Unknowable(f"what {name} runs cannot be seen (put buildcache exec after it)")
    if name not in _SYNTAX or words in (["--version"], ["--help"]):
        return None
    if name == "setarch" and words and not words[0].startswith("-"):
        del words[0]
    try:
        if name == "env":
            start = _after_env(words, start)
        else:
            start = start._replace(words=_options(name, words)[1][_SYNTAX[name].operands :])
    except (getopt.GetoptError, ValueError):
        raise Unknowable(f"the options of {name} are not understood") from None
    if name == "flock" and start.words and start.words[0] in ("-c", "--command"):
        return start._replace(words=["/bin/sh", "-c", *start.words[1:]])
    return start if start.words else None


def _options(name: str, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    short, long, _ = _SYNTAX[name]
    flags = long.split()
    # getopt knows no optional values, as in --ignore-signal=PIPE.
    bare = [flag if (flag := word.partition("=")[0])[2:] in flags else word for word in words]
    options, rest = getopt.getopt(bare, short, flags)
    return options, words[len(words) - len(rest) :]


def _after_env(words: list[str], start: Start) -> Start:
    environment, folder = dict(start.environment), start.folder
    options, words = _options("env", words)
    for option, value in options:
        if option in ("-i", "--ignore-environment"):
            environment = {}
        elif option in ("-u", "--unset"):
            environment.pop(value, None)
        elif option in ("-C", "--chdir"):
            folder = os.path.join(start.folder, value)
        elif option in ("-S", "--split-string"):
            if "$" in value or "\\" in value:
                raise ValueError
            return _after_env([*shlex.split(value), *words], Start((), environment, folder))
    if words[:1] == ["-"]:
        environment, words = {}, words[1:]
    while words and "=" in words[0]:
        variable, _, value = words.pop(0).partition("=")
        environment[variable] = value
    return Start(words, environment, folder)
