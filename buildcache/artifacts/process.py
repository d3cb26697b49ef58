"""Runs a command with no shell, passing on what it prints and keeping a copy."""

import os
import selectors
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from buildcache.errors import BuildCacheError

_GRACE_SECONDS = 2


def run(arguments: Sequence[str], *, stdin: bool) -> tuple[int, bytes, bytes]:
    """The status, standard output and standard error. Without `stdin`, standard input is empty."""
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
            return process.wait(), bytes(stdout), bytes(stderr)
        except BaseException:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            raise


def echo(data: bytes, stream: TextIO) -> None:
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # A notebook's streams take only text.
        stream.write(data.decode(errors="replace"))
    stream.flush()
