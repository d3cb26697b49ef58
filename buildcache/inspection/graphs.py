"""Finds the graph that a name stands for: a file's, or an entry's with its regions."""

import os
from typing import NamedTuple

from buildcache import ir
from buildcache.errors import CacheMiss, ModelError, UsageError
from buildcache.flow.lookup import read_root
from buildcache.inspection import contents
from buildcache.store import Entry, Store

_FILE_SUFFIXES = (".onnx", ".om", ".txt")


class Marked(NamedTuple):
    model: ir.Model
    regions: list[ir.RegionMark]


def find_graph(store: Store, name: str, gear: int = 1) -> Marked:
    """A file comes before a graph key, whose last used entry comes before a fingerprint."""
    if os.path.isfile(name):
        _check_gear(name, gear, 1)
        return Marked(ir.load(name), [])
    try:
        entry = store.resolve(name)[0]
    except CacheMiss:
        if os.path.lexists(name) or name.lower().endswith(_FILE_SUFFIXES):
            return Marked(ir.load(name), [])  # It says what is wrong with the path.
        raise
    return (_of_model if entry.kind == "model" else _of_file)(store, entry, gear)


def _of_model(store: Store, entry: Entry, gear: int) -> Marked:
    root = read_root(store, entry)
    _check_gear(entry.name, gear, max(len(root.sub_models), 1))
    if not root.sub_models:
        return Marked(ir.load(root.generalizable_graph), [])
    sub_model = root.sub_models[gear - 1]
    regions = [
        ir.RegionMark(f"task {number}: {task.label}", list(task.nodes), task.reused)
        for number, task in enumerate(sub_model.tasks, 1)
    ]
    return Marked(ir.load(sub_model.graph), regions)


def _of_file(store: Store, entry: Entry, gear: int) -> Marked:
    _check_gear(entry.name, gear, 1)
    blobs = [contents.single_file(entry, tree) for tree in contents.trees_of(entry).values()]
    if len(blobs) != 1 or blobs[0] is None:
        raise ModelError(f"{entry.name} has no graph: it is stored as a folder or several files")
    return Marked(ir.load(contents.mapped(store, blobs[0])), [])


def _check_gear(name: str, gear: int, count: int) -> None:
    if not 1 <= gear <= count:
        raise UsageError(f"{name} has no gear {gear}: it has {count}, counted from 1")
