"""The commands that move entries between caches: export, import, push and pull."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from buildcache import settings
from buildcache.cli import options
from buildcache.cli.options import Common, switch, text
from buildcache.cli.wording import counted, size
from buildcache.errors import UsageError

if TYPE_CHECKING:
    from buildcache.sharing import Remote


def export(
    output: Annotated[str, text("--output", "FILE", "The bundle or pack to write.")],
    common: Common,
    names: options.NamesOrAll = None,
    kernels: Annotated[
        bool, switch("--kernels", "Write only the kernels, as a pack for --pack.")
    ] = False,
) -> None:
    """Write entries to a bundle, or their kernels to a pack.

    If BUILDCACHE_SECRET is set, it signs the file.

    \b
    Examples:
      buildcache export search --output search.bundle
      buildcache export search --kernels --output search.pack
    """
    from buildcache.artifacts.placing import output_file
    from buildcache.sharing import export_bundle, export_pack

    write = export_pack if kernels else export_bundle
    with common.store("Exporting") as store:
        moved = write(store, names or (), output_file(output, store.folder), secret=_secret())
    common.answer({**moved._asdict(), "path": output}, partial(_moved, f"wrote {output}"))


def import_(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A bundle, or a GE cache folder.")],
    common: Common,
    max_size: options.MaxSize = None,
) -> None:
    """Add all of a bundle or a GE cache folder, or none of it.

    If BUILDCACHE_SECRET is set, a bundle must be signed with it.

    \b
    Examples:
      buildcache import search.bundle
      buildcache import ./ge_cache
    """
    from buildcache.ge.folder import import_folder
    from buildcache.sharing import import_bundle

    source = Path(path).expanduser()
    if source.is_dir():
        with common.store("Importing", max_size) as store:
            keys = import_folder(store, source)
        common.answer({"keys": keys}, _imported_keys)
    else:
        with common.store("Importing", max_size) as store:
            moved = import_bundle(store, source, secret=_secret())
        common.answer(moved._asdict(), partial(_moved, f"imported {path}"))


def push(common: Common, names: options.NamesOrAll = None, remote: options.Remote = None) -> None:
    """Send entries to the remote; only missing chunks move.

    \b
    Examples:
      buildcache push search --remote s3://models/cache
      buildcache push --remote file:///mnt/shared/cache
    """
    target = _remote(remote)
    with common.store("Pushing") as store:
        moved = target.push(store, names or ())
    common.answer(moved._asdict(), partial(_moved, f"pushed to {target.url}"))


def pull(
    common: Common,
    names: options.NamesOrAll = None,
    remote: options.Remote = None,
    max_size: options.MaxSize = None,
) -> None:
    """Fetch entries from the remote, and verify them.

    \b
    Examples:
      buildcache pull search --remote s3://models/cache
    """
    source = _remote(remote)
    with common.store("Pulling", max_size) as store:
        moved = source.pull(store, names or ())
    common.answer(moved._asdict(), partial(_moved, f"pulled from {source.url}"))


def _secret() -> str | None:
    return settings.from_environment("SECRET")


def _remote(given: str | None) -> "Remote":
    from buildcache.sharing import Remote

    url = settings.from_environment("REMOTE") if given is None else given
    if not url:
        raise UsageError("there is no remote: give --remote URL, or set BUILDCACHE_REMOTE")
    return Remote(url, secret=_secret())


def _moved(what: str, moved: Mapping[str, Any]) -> Iterator[str]:
    held = f"{counted(moved['entries'], 'entry')}, {counted(moved['kernels'], 'kernel')}"
    yield f"{what}: {held}; {size(moved['bytes'])} in {counted(moved['chunks'], 'chunk')}"


def _imported_keys(result: Mapping[str, Any]) -> Iterator[str]:
    return (f"imported {key}" for key in result["keys"])
