"""The store alone, on MiniLM's file, against diskcache and the zstd command."""

import filecmp
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import diskcache

import buildcache
from benchmarks.measure import Bench, run, seconds
from tests.support import models

Copy = Callable[[Path, Path], object]


def _diskcache_save(source: Path, store: Path) -> None:
    with diskcache.Cache(store) as cache, source.open("rb") as file:
        cache.set("model", file, read=True)


def _diskcache_load(store: Path, target: Path) -> None:
    with diskcache.Cache(store) as cache, cache.read("model") as file, target.open("wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 20)


def _save(source: Path, store: Path) -> None:
    with buildcache.Session(store) as session:
        session.save_file(source, key="model")


def _load(store: Path, target: Path) -> None:
    with buildcache.Session(store) as session:
        session.load_file("model", target)


_STORES: dict[str, tuple[Copy, Copy]] = {
    "zstd -3 -T0": (
        lambda source, store: run(["zstd", "-q3", "-T0", source, "-o", store / "model.zst"]),
        lambda store, target: run(["zstd", "-qd", store / "model.zst", "-o", target]),
    ),
    "diskcache": (_diskcache_save, _diskcache_load),
    "buildcache": (_save, _load),
}


def race(bench: Bench) -> None:
    source = Path(models.download(models.MINILM)).resolve()
    names = [name for name in _STORES if "zstd" not in name or shutil.which("zstd")]
    folders = {name: bench.new_folder() for name in names}

    def save(name: str) -> float:
        shutil.rmtree(folders[name])
        folders[name].mkdir()
        return seconds(partial(_STORES[name][0], source, folders[name]))

    def load(name: str) -> float:
        target = bench.folder / "restored"
        elapsed = seconds(partial(_STORES[name][1], folders[name], target))
        assert filecmp.cmp(source, target, shallow=False)
        target.unlink()
        return elapsed

    for title, action in (("Save MiniLM's file", save), ("Restore it", load)):
        bench.report(title, bench.sample({name: partial(action, name) for name in names}), "ms")
    sizes = {"the file": [float(source.stat().st_size)]}
    for name, folder in folders.items():
        sizes[name] = [sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())]
    bench.report("Size on disk", sizes, "MB")
