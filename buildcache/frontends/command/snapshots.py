"""What is at a command's outputs, seen without touching it."""

import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from buildcache.disk import TEMPORARY_PREFIX
from buildcache.frontends import trees
from buildcache.frontends.command.command import Output, Unknowable

_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class Node(NamedTuple):
    output: Output
    member: trees.Member
    """Its kind is empty for a device, a socket or a pipe."""
    inode: tuple[int, int]
    size: int
    times: tuple[int, int]
    link: tuple[int, int, str] | None
    """Tells the link at this path from any other. The rest may be about what it leads to."""

    @property
    def real(self) -> str:
        return str(self.output.real / self.member.path)


Snapshot = Mapping[str, Node]
"""By label, parents first."""


def take(outputs: Iterable[Output], before: Snapshot | None = None) -> Snapshot:
    """A command can write through a link that was there before it, so those are followed."""
    nodes: dict[str, Node] = {}

    def visit(output: Output, inner: str, above: tuple[tuple[int, int], ...]) -> None:
        label, path = str(Path(output.name, inner)), output.place / inner
        status, link = path.lstat(), None
        if stat.S_ISLNK(status.st_mode):
            link = status.st_ino, status.st_ctime_ns, os.readlink(path)
            is_old = before is None or (label in before and before[label].link == link)
            target = Path(os.path.realpath(path))
            is_seen_anyway = target.is_relative_to(output.real) or path.is_relative_to(target)
            if is_old and not (inner and is_seen_anyway):
                with suppress(OSError):
                    status = path.stat()
        kind, inode = trees.kind_of(status.st_mode), (status.st_dev, status.st_ino)
        member = trees.Member(inner, kind, link[2] if link and kind == trees.LINK else "")
        times = (0, 0) if kind == trees.FOLDER else (status.st_mtime_ns, status.st_ctime_ns)
        size = status.st_size if member.has_content else 0
        nodes[label] = Node(output, member, inode, size, times, link)
        if len(nodes) > trees.MAX_MEMBERS or len(above) > trees.MAX_DEPTH:
            raise Unknowable(
                f"{output.name} holds more than {trees.MAX_MEMBERS:,} files and folders, "
                f"or is more than {trees.MAX_DEPTH} deep"
            )
        for child in (
            sorted(os.listdir(path)) if kind == trees.FOLDER and inode not in above else ()
        ):
            if not child.startswith(TEMPORARY_PREFIX):
                with suppress(FileNotFoundError):
                    visit(output, f"{inner}/{child}" if inner else child, (*above, inode))

    try:
        for output in outputs:
            with suppress(FileNotFoundError, NotADirectoryError):
                visit(output, "", ())
    except OSError as error:
        raise Unknowable(f"{error.filename} cannot be read: {error.strerror}") from None
    return nodes


def leaves(snapshot: Snapshot) -> list[str]:
    """The files, the links and the empty folders."""
    parents = {os.path.dirname(label) for label, node in snapshot.items() if node.member.path}
    return [label for label in snapshot if label not in parents]


def let_the_clock_tick(snapshot: Snapshot) -> None:
    """A second write within one tick of the file system's clock would leave the same times."""
    newest = max((node.times[1] for node in snapshot.values()), default=0)
    tick = _TICK_SECONDS if newest % 1_000_000_000 else _COARSE_TICK_SECONDS
    time.sleep(min(max(newest / 1e9 + tick - time.time(), 0), tick))
