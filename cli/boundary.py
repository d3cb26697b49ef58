"""Turns every warning and error into one line, and every ending into an exit status."""

import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from buildcache.cli import terminal
from buildcache.cli.declaring import untyped
from buildcache.errors import BuildCacheError, BuildCacheWarning, CacheMiss, UsageError

FAILED, WRONG_USAGE, NOT_CACHED = 1, 2, 3


class Boundary(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return untyped(super().get_params(ctx))

    def main(self, args: Sequence[str] | None = None, *rest: Any, **settings: Any) -> NoReturn:
        words = sys.argv[1:] if args is None else args
        settings["standalone_mode"] = False
        try:
            with _warnings_as_lines():
                sys.exit(super().main(words, *rest, **settings))
        except typer.TyperException as error:
            cause, status = _with_hint(error), error.exit_code
        except UsageError as error:
            cause, status = str(error), WRONG_USAGE
        except CacheMiss as error:
            cause, status = str(error), NOT_CACHED
        except (BuildCacheError, OSError) as error:
            cause, status = str(error), FAILED
        except MemoryError:
            cause, status = "out of memory", FAILED
        terminal.complain("error", cause)
        if "--json" in takewhile(lambda word: word != "--", words):
            terminal.print_json({"error": cause})
        sys.exit(status)


@contextmanager
def tidy_termination() -> Iterator[None]:
    """Let other signals unwind as Ctrl-C does, so that no child or temporary file is left."""
    previous = {
        ending: signal.signal(ending, lambda number, _: sys.exit(128 + number))
        for ending in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)
        if signal.getsignal(ending) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for ending, handler in previous.items():
            signal.signal(ending, handler)


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """They wait for the end, since a progress line may be on the terminal until then."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BuildCacheWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                terminal.complain("warning", message)


def _with_hint(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "buildcache"
    return f"{error.format_message().rstrip('.')} (see '{command} --help')"
