"""Makes a call in a new process, for a forked child in which obstore would hang.

obstore's threads do not survive a fork, and it has no way to start them again. The pickles pass
only through pipes between the two processes.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ANSWER = b"\0buildcache answers\0"  # What comes before it, a sitecustomize has printed.


def relay(call: Callable[[], Any]) -> Any:
    """The call bounds its own waits, so the process ends. Raises OSError if that fails."""
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM, *map(os.fspath, sys.path)],
        input=pickle.dumps(call),
        capture_output=True,
    )
    if done.returncode:
        raise OSError("the process to reach it failed")
    value, error = pickle.loads(done.stdout.partition(_ANSWER)[2])
    if error:
        raise error
    return value


def serve() -> None:
    call = pickle.load(sys.stdin.buffer)
    answer: tuple[Any, Exception | None]
    try:
        answer = (call(), None)
    except Exception as error:
        answer = (None, error)
    sys.stdout.buffer.write(_ANSWER + pickle.dumps(answer))
