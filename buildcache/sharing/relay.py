"""Makes a bucket's request in a new process, for a forked child in which obstore would hang.

obstore's threads do not survive a fork, and it has no way to start them again.
"""

import json
import os
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from buildcache.errors import CacheFault

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def relay(url: str, request: str, arguments: Sequence[object]) -> Any:
    """The request bounds its own waits, so the process ends."""
    try:
        answer = subprocess.run(
            [sys.executable, "-c", _PROGRAM, *map(os.fspath, sys.path)],
            input=_encode([url, request, arguments]),
            capture_output=True,
            check=True,
        ).stdout
        outcome, value = _decode(answer.rpartition(b"\n")[2])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise CacheFault(f"cannot use the remote {url}: the process to reach it failed") from error
    if outcome == "missing":
        raise FileNotFoundError
    if outcome == "fault":
        raise CacheFault(value)
    return value


def serve() -> None:
    from buildcache.sharing.bucket import Bucket

    url, request, arguments = _decode(sys.stdin.buffer.read())
    try:
        answer = ["done", getattr(Bucket(url), request)(*arguments)]
    except FileNotFoundError:
        answer = ["missing", None]
    except CacheFault as fault:
        answer = ["fault", str(fault)]
    sys.stdout.buffer.write(b"\n" + _encode(answer))


def _encode(message: object) -> bytes:
    return json.dumps(message, default=lambda data: {"bytes": b64encode(data).decode()}).encode()


def _decode(message: bytes) -> Any:
    return json.loads(message, object_hook=lambda found: b64decode(found["bytes"]))
