"""Background jobs. Each is a folder, which its worker keeps locked for as long as it lives."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from buildcache.cache.cache import Cache
from buildcache.cache.recipe import Job
from buildcache.disk import replacing, temporary_beside
from buildcache.errors import CacheFault, ModelError
from buildcache.store import Store
from buildcache.store.locks import LockTimeout, folder_lock

MAX_WAITING = 32
MAX_STARTS = 3
RETRY_SECONDS = 24 * 3600
_ABANDONED_SECONDS = 3600
_AWAITED = "awaited"
# The fork leaves the caller no child to wait for. The worker then holds back for up to three
# seconds, as even one of low priority would slow down the start that queued it.
_PROGRAM = f"""
import os, sys, time
caller, awaited = "/proc/%d" % os.getppid(), os.path.join(sys.argv[1], "{_AWAITED}")
os.fork() and os._exit(0)
os.nice(10)
for _ in range(60):
    if os.path.exists(caller) and not os.path.exists(awaited):
        time.sleep(0.05)
sys.path[:] = sys.argv[2:]
from {__package__}.worker import main
main(sys.argv[1])
"""


def submit(cache: Cache, job: Job, plain_seconds: float | None) -> str | None:
    """Have a worker do a job, unless one is at it. Returns why none will, if so."""
    store = cache.store
    folder = store.folder / "jobs" / job.id
    failure = json.loads(store.recall(f"job:{job.id}") or "{}")
    if failure and time.time() - failure["time"] < RETRY_SECONDS:
        return f"its background build failed: {failure['error']}"
    if getattr(sys, "frozen", False) or not sys.executable:
        raise CacheFault("background builds need a Python interpreter to start")
    try:
        how = {
            "python": sys.executable,
            "path": [os.path.abspath(entry) for entry in sys.path],
            "cwd": os.getcwd(),
        }
        if not folder.is_dir():
            if len(pending(store)) >= MAX_WAITING:
                revive(store)
                return f"{MAX_WAITING} background builds are already waiting"
            cached = {"max_size": store.budget.max_size, "remote": cache.remote_url}
            _create(store, folder, job, {**how, **cached, "plain_seconds": plain_seconds})
        _start(store, folder, how)
    except (OSError, ModelError) as error:
        raise CacheFault(f"cannot start a background build: {error}") from error
    return None


def wait(store: Store, timeout: float | None = None) -> bool:
    """Returns whether no job is left. Those whose workers died are started again."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while store.writable and revive(store):
        for folder in pending(store):
            with suppress(OSError):
                (folder / _AWAITED).touch()
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def failures(store: Store) -> list[str]:
    failed = map(json.loads, store.remembered("job:").values())
    return [f"the background build of {one['name']} failed: {one['error']}" for one in failed]


def leave_warning(store: Store, cause: str) -> None:
    """Of a fault that a job worked around, such as a remote that refused its entry."""
    store.remember(f"warning:{cause}", cause)


def take_warnings(store: Store) -> list[str]:
    """Each is told once."""
    left = store.remembered("warning:")
    for name in left:
        store.forget(name)
    return [f"in a background build: {cause}" for cause in left.values()]


def forget_failure(store: Store, job_id: str) -> None:
    store.forget(f"job:{job_id}")


def pending(store: Store) -> list[Path]:
    return sorted(path for path in store.folder.glob("jobs/*") if path.name.isalnum())


def revive(store: Store) -> bool:
    """Returns whether there is any job."""
    folders = pending(store)
    for folder in folders:
        try:
            _start(store, folder, {})
        except (OSError, ModelError, ValueError, KeyError) as error:
            finish(store, folder, f"its worker cannot be started: {error}")
    return bool(folders)


def read_job(folder: Path) -> dict[str, Any]:
    job: dict[str, Any] = json.loads((folder / "job.json").read_bytes())
    return job


def finish(store: Store, folder: Path, error: str | None) -> None:
    if error is None:
        forget_failure(store, folder.name)
    elif folder.is_dir():  # or the whole cache was deleted
        name = folder.name[:12]
        with suppress(OSError, ValueError, KeyError):
            name = read_job(folder)["name"]
        failure = {"name": name, "error": error, "time": time.time()}
        store.remember(f"job:{folder.name}", json.dumps(failure))
    with suppress(OSError):
        shutil.rmtree(folder.rename(temporary_beside(folder)))


def _create(store: Store, folder: Path, job: Job, how: dict[str, Any]) -> None:
    store.database.create_folder()
    folder.parent.mkdir(exist_ok=True)
    for leftover in folder.parent.glob(".*"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    draft = temporary_beside(folder)
    draft.mkdir()
    try:
        job.write(draft)
        described = {"name": job.name, "function": job.function, "arguments": job.arguments}
        _write_job(draft, {**described, **how, "starts": 0})
        with suppress(OSError):  # Another caller was first.
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _start(store: Store, folder: Path, how: dict[str, Any]) -> None:
    """The worker inherits the lock and the environment."""
    with _unattended(folder) as lock:
        if lock is None:
            return
        job = read_job(folder) | how
        if job["starts"] >= MAX_STARTS:
            finish(store, folder, f"its worker died {MAX_STARTS} times")
            return
        _write_job(folder, job | {"starts": job["starts"] + 1})
        starter = subprocess.Popen(
            [job["python"], "-c", _PROGRAM, folder, *job["path"]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=job["cwd"] if os.path.isdir(job["cwd"]) else os.sep,
            pass_fds=[lock],
            start_new_session=True,
        )
        threading.Thread(target=starter.wait, name="buildcache", daemon=True).start()


@contextmanager
def _unattended(folder: Path) -> Iterator[int | None]:
    """The lock of a job that is still there and has no worker."""
    with ExitStack() as held:
        lock = None
        with suppress(LockTimeout, FileNotFoundError):
            lock = held.enter_context(folder_lock(folder, 0, exclusive=True))
        yield lock if folder.is_dir() else None


def _write_job(folder: Path, job: dict[str, Any]) -> None:
    with replacing(folder / "job.json") as file:
        file.write(json.dumps(job).encode())
