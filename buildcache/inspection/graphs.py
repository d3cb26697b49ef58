"""Finds the graph that a name stands for: a file's, or an entry's with its regions."""

import os
from pathlib import Path
from typing import NamedTuple

from buildcache import ir
from buildcache.errors import CacheMiss, ModelError, UsageError
from buildcache.inspection import saved_files
from buildcache.inspection.roots import ROOT, NamedRoot
from buildcache.ir.toolkit import load_to_view
from buildcache.store import Entry, Store

_FILE_SUFFIXES = (".onnx", ".om", ".txt")
_GRAPH_ROLES = ("graph", "model")


class Marked(NamedTuple):
    model: ir.Model
    regions: list[ir.RegionMark]


def find_graph(store: Store, name: str, gear: int = 1) -> Marked:
    """A file comes before a graph key, whose last used entry comes before a fingerprint."""
    if os.path.isfile(name):
        _check_gear(name, gear, 1)
        return Marked(load_to_view(Path(name)), [])
    try:
        entry = store.resolve(name)[0]
    except CacheMiss:
        if os.path.lexists(name) or name.lower().endswith(_FILE_SUFFIXES):
            return Marked(load_to_view(Path(name)), [])  # It says what is wrong with the path.
        raise
    if ROOT in entry.blobs:
        return _of_root(NamedRoot(store, entry, name), entry, gear)
    _check_gear(entry.name, gear, 1)
    return Marked(load_to_view(saved_files.mapped(store, _graph_blob(entry))), [])


def _of_root(named: NamedRoot, entry: Entry, gear: int) -> Marked:
    root = named.root
    _check_gear(entry.name, gear, max(len(root.sub_models), 1))
    if not root.sub_models:
        return Marked(named.graph(root.generalizable_graph), [])
    sub_model = root.sub_models[gear - 1]
    regions = [
        ir.RegionMark(f"task {number}: {task.label}", list(task.nodes), task.reused)
        for number, task in enumerate(sub_model.tasks, 1)
    ]
    return Marked(named.graph(sub_model.graph), regions)


def _graph_blob(entry: Entry) -> str:
    if trees := saved_files.trees_of(entry):
        blobs = [saved_files.single_file(entry, tree) for tree in trees.values()]
        if len(blobs) == 1 and blobs[0] is not None:
            return blobs[0]
        raise ModelError(f"{entry.name} has no graph: it is stored as a folder or several files")
    for role in _GRAPH_ROLES:
        if role in entry.blobs:
            return entry.blobs[role]
    raise ModelError(f"{entry.name} has no graph: a {entry.kind} entry holds opaque bytes")


def _check_gear(name: str, gear: int, count: int) -> None:
    if not 1 <= gear <= count:
        raise UsageError(f"{name} has no gear {gear}: it has {count}, counted from 1")
