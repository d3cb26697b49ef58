"""The commands that maintain a cache: verify, prune, remove and unpin."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from buildcache.cli import options, parsing, terminal
from buildcache.cli.boundary import FAILED
from buildcache.cli.options import Common, switch, text
from buildcache.cli.wording import counted, short, size
from buildcache.errors import CacheMiss


def verify(
    common: Common,
    repair: Annotated[
        bool, switch("--repair", "Mend what can be mended, and remove entries that cannot.")
    ] = False,
) -> None:
    """Check every stored byte.

    The exit status is 1 if there is damage that was not repaired.

    \b
    Examples:
      buildcache verify
      buildcache verify --repair
    """
    with common.store("Verifying") as store:
        result = store.verify(repair)
    problems = [problem._asdict() for problem in result.problems]
    common.answer({**result._asdict(), "problems": problems}, _verified)
    if problems and not result.repaired:
        terminal.complain("error", "the cache is damaged: run 'buildcache verify --repair'")
        raise typer.Exit(FAILED)


def prune(
    common: Common,
    max_size: Annotated[
        str | None, text("--max-size", "SIZE", "Evict down to this; by default, to the cap.")
    ] = None,
    older_than: Annotated[
        str | None, text("--older-than", "AGE", "Evict what has lain unused this long.")
    ] = None,
    dry_run: Annotated[bool, switch("--dry-run", "Say what would go, and change nothing.")] = False,
) -> None:
    """Evict the least recently used, except what is pinned.

    \b
    Examples:
      buildcache prune --max-size 5GiB
      buildcache prune --older-than 30d --dry-run
    """
    from buildcache.inspection.entries import identity
    from buildcache.settings import parse_size

    limit = None if max_size is None else parse_size(max_size)
    age = None if older_than is None else parsing.seconds(older_than)
    with common.store("Pruning") as store:
        result = store.prune(limit, age, dry_run)
    entries = list(map(identity, result.entries))
    common.answer({**result._asdict(), "entries": entries, "dry_run": dry_run}, _pruned)


def remove(names: options.Names, common: Common) -> None:
    """Remove keys or entries, even pinned ones.

    A key's entries stay if another key leads to them.

    \b
    Examples:
      buildcache remove search
      buildcache remove 3fa94c 77be01
    """
    from buildcache.inspection.entries import identity

    removed = []
    with common.store("Removing") as store:
        store.fingerprints(names)  # One unknown name stops them all.
        for name in names:
            with suppress(CacheMiss):  # An earlier name took it along.
                removed += store.remove(name)
    common.answer({"entries": list(map(identity, removed))}, _removed)


def unpin(names: options.Names, common: Common) -> None:
    """Let saved entries be evicted again.

    \b
    Examples:
      buildcache unpin search
    """
    from buildcache.inspection.entries import identity

    with common.store() as store:
        entries = {entry.fingerprint: entry for name in names for entry in store.resolve(name)}
        for fingerprint in entries:
            store.unpin(fingerprint)
    common.answer(
        {"entries": list(map(identity, entries.values()))},
        lambda result: _each("unpinned", result["entries"]),
    )


def _each(verb: str, entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    return (f"{verb} {short(entry['fingerprint'])} {entry['name']}" for entry in entries)


def _verified(result: Mapping[str, Any]) -> Iterator[str]:
    for problem in result["problems"]:
        affected = ", ".join(map(short, problem["fingerprints"]))
        yield problem["cause"] + (affected and f" (affects {affected})")
    yield from (f"removed {short(fingerprint)}" for fingerprint in result["removed"])
    found = counted(len(result["problems"]), "problem") if result["problems"] else "no problems"
    checked = f"{counted(result['entries'], 'entry')}, {size(result['checked_bytes'])}"
    yield f"checked {checked}: {found}" + (", now repaired" if result["repaired"] else "")


def _pruned(result: Mapping[str, Any]) -> Iterator[str]:
    evict, free = ("would evict", "would free") if result["dry_run"] else ("evicted", "freed")
    yield from _each(evict, result["entries"])
    entries = counted(len(result["entries"]), "entry")
    files = counted(result["files"], "unpacked file")
    yield f"{free} {size(result['freed_bytes'])}: {entries} and {files}"


def _removed(result: Mapping[str, Any]) -> Iterator[str]:
    yield from _each("removed", result["entries"])
    if not result["entries"]:
        yield "removed the key, but no entry: other keys lead there"
