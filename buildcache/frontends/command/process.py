"""Runs a command with no shell, passing on what it prints and keeping a copy."""

import os
import selectors
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from buildcache.errors import BuildCacheError
from buildcache.frontends.command.command import Unknowable
from buildcache.frontends.command.launchers import Start

_GRACE_SECONDS = 2
_ANSWER_SECONDS = 60


class Ended(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    seconds: float
    process: int
    bytes_written: int | None
    """By it and its children, besides what they printed. None where the system does not count."""


def run(arguments: Sequence[str], *, stdin: bool) -> Ended:
    """Without `stdin`, standard input is empty."""
    started = time.perf_counter()
    try:
        process = subprocess.Popen(
            arguments,
            stdin=None if stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            close_fds=False,  # A shell's <(...) and make's job server are inherited descriptors.
        )
    except OSError as error:
        raise BuildCacheError(f"cannot run {arguments[0]}: {error.strerror}") from None
    assert process.stdout is not None and process.stderr is not None
    stdout, stderr = bytearray(), bytearray()
    with process, selectors.DefaultSelector() as selector:
        try:
            selector.register(process.stdout, selectors.EVENT_READ, (stdout, sys.stdout))
            selector.register(process.stderr, selectors.EVENT_READ, (stderr, sys.stderr))
            while selector.get_map():
                for ready, _ in selector.select():
                    kept, stream = ready.data
                    if data := os.read(ready.fd, 1 << 16):
                        kept += data
                        echo(data, stream)
                    else:
                        selector.unregister(ready.fileobj)
            wrote = _reap(process)
            wrote = None if wrote is None else wrote - len(stdout) - len(stderr)
            seconds = time.perf_counter() - started
            return Ended(process.wait(), bytes(stdout), bytes(stderr), seconds, process.pid, wrote)
        except BaseException:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            raise


def _reap(process: "subprocess.Popen[bytes]") -> int | None:
    """The bytes that a child wrote, which Linux adds to its parent's count as it is reaped."""

    def count() -> int:
        return int(Path("/proc/self/io").read_bytes().split()[3])

    with suppress(OSError, AttributeError):
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        before = count()
        process.wait()
        return count() - before
    return None


def ask(start: Start, question: str) -> str:
    """The last line that a program prints. Raises Unknowable."""
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(
            start.words,
            env=start.environment,
            cwd=start.folder or None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
            check=True,
        )
        return os.fsdecode(done.stdout.splitlines()[-1])
    raise Unknowable(f"{os.path.basename(start.words[0])} did not tell {question}")


def echo(data: bytes, stream: TextIO) -> None:
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # A notebook's streams take only text.
        stream.write(data.decode(errors="replace"))
    stream.flush()
