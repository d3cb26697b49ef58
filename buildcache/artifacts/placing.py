"""Writes trees beside their targets, and moves them into place by rename."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from buildcache.artifacts import trees
from buildcache.artifacts.trees import Member
from buildcache.errors import ModelError, UsageError
from buildcache.store import Entry, Store, folders

TEMPORARY_PREFIX = ".buildcache-"


def temporary_beside(target: Path) -> Path:
    return target.parent / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def overlaps(one: Path, other: Path) -> bool:
    one, other = Path(os.path.realpath(one)), Path(os.path.realpath(other))
    return one.is_relative_to(other) or other.is_relative_to(one)


def check_replaceable(target: Path, cache: Path) -> None:
    place = Path(os.path.realpath(target))
    if overlaps(target, cache):
        raise UsageError(f"cannot write {target}: it overlaps the cache folder")
    if Path.cwd().is_relative_to(place):
        raise UsageError(f"cannot write {target}: it is or holds the current folder")
    if place.exists() and not (place.is_file() or place.is_dir()):
        raise UsageError(f"cannot write {target}: it is neither a regular file nor a folder")


def output_file(name: str, cache: Path) -> Path:
    """The path of a file that is about to be written by rename, if that can work."""
    path = Path(name).expanduser()
    if not name or path.is_dir():
        raise UsageError(f"cannot write {name!r}: it must name a file")
    check_replaceable(path, cache)
    if not path.parent.is_dir():
        raise ModelError(f"cannot write {path}: there is no folder {path.parent}")
    return path


@contextmanager
def staged(
    store: Store, entry: Entry, tree: str, members: Sequence[Member], target: Path
) -> Iterator[Path]:
    """The whole tree, verified, under a temporary name. What is left there is then removed."""
    root = temporary_beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for member in members:
            path = root / member.path
            if member.kind == trees.FOLDER:
                path.mkdir()
            elif member.kind == trees.LINK:
                path.symlink_to(member.target)
            else:
                mode = 0o777 if member.kind == trees.EXECUTABLE else 0o666
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    file.writelines(store.stream(entry.blobs[trees.role(tree, member)]))
        yield root
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            folders.remove(root)


def replace(new: Path, target: Path) -> None:
    """One rename replaces a file. A folder takes two, and the first is undone if need be."""
    if not os.path.lexists(target) or not (is_folder(new) or is_folder(target)):
        os.replace(new, target)
        return
    old = temporary_beside(target)
    try:
        target.rename(old)
        new.rename(target)
    except BaseException:
        if not os.path.lexists(target):
            old.rename(target)
        raise
    with suppress(OSError):
        folders.remove(old)


def merge(source: Path, target: Path, *, overwrite: bool) -> None:
    """Move a tree into another, whose other members stay."""
    if is_folder(source) and is_folder(target):
        for child in list(source.iterdir()):
            merge(child, target / child.name, overwrite=overwrite)
    elif overwrite or not os.path.lexists(target):
        replace(source, target)


@contextmanager
def set_aside(target: Path) -> Iterator[None]:
    """Hide what is at a path, and afterwards put back whatever was not written anew."""
    if not target.exists():
        yield
        return
    old = temporary_beside(target)
    target.rename(old)
    try:
        if old.is_dir():
            target.mkdir()
            target.chmod(old.stat().st_mode)
        yield
    finally:
        merge(old, target, overwrite=False)
        folders.remove(old)
