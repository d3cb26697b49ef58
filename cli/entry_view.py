"""What `show` prints."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from buildcache.cli.terminal import Styled, table
from buildcache.cli.wording import counted, duration, moment, short, size

Document: TypeAlias = Mapping[str, Any]

_ROLES = {"inputs": "in", "weights": "weight", "outputs": "out"}
_MAX_NODES = 8


def entries(document: Document) -> Iterator[str]:
    for number, entry in enumerate(document["entries"] + document["sources"]):
        if number:
            yield ""
        yield Styled(f"{entry['kind']} {entry['name']}")
        yield from table(_facts(entry), indent=2)
        yield from _section("Fingerprint parts", table(entry["parts"].items(), indent=2))
        if "sub_models" in entry:
            yield from _model(entry)
        elif "sizes" in entry:
            yield from _sizes(entry)
        for tree in entry.get("contents", ()):
            yield from _tree(tree)


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    yield from ("", Styled(title), *lines)


def _facts(entry: Document) -> Iterator[tuple[str, object]]:
    yield "fingerprint", entry["fingerprint"]
    for key, settings in entry["settings"].items():
        yield "key", key
        yield from (("  loads with", f"{name}={json.dumps(one)}") for name, one in settings.items())
    yield "pinned", "yes" if entry["pinned"] else "no"
    took = f", in {duration(entry['build_seconds'])}" if entry["build_seconds"] else ""
    yield "created", moment(entry["created"]) + took
    yield "last used", f"{moment(entry['last_used'])}, after {counted(entry['hits'], 'hit')}"
    yield "size", f"{size(entry['raw_bytes'])} raw, {size(entry['stored_bytes'])} stored"
    if entry["needs"]:
        yield "needs", entry["needs"]
    yield from ((name.replace("_", " "), note) for name, note in entry["notes"].items())


def _sizes(entry: Document) -> Iterator[str]:
    sizes = [(name.replace("_", " "), size(count)) for name, count in entry["sizes"].items()]
    return _section("Sizes", table(sizes, right=(1,), indent=2))


def _model(entry: Document) -> Iterator[str]:
    ports = [
        (side.removesuffix("s"), name, kind)
        for side in ("inputs", "outputs", "variables")
        for name, kind in entry[side].items()
    ]
    yield from _section("Signature", table(ports, indent=2))
    yield from _sizes(entry)
    for number, sub_model in enumerate(entry["sub_models"], 1):
        accepts = ", ".join(f"{name} {shape}" for name, shape in sub_model["accepts"].items())
        yield from _section(f"Sub-model {number}: {accepts}", _tasks(sub_model))
    if entry["generalized"]:
        yield from ("", "Other shapes are compiled at the first run that needs them.")


def _tasks(sub_model: Document) -> Iterator[str]:
    workspace, values = size(sub_model["workspace_bytes"]), size(sub_model["value_bytes"])
    yield f"  workspace: {workspace}, for {values} of values"
    for number, task in enumerate(sub_model["tasks"], 1):
        origin = "reused" if task["reused"] else "compiled"
        yield f"  task {number}: {task['label']}, kernel {short(task['kernel'])} ({origin})"
        if names := [one["name"] for one in task["origins"]]:
            more = f" and {len(names) - _MAX_NODES:,} more" if len(names) > _MAX_NODES else ""
            yield f"    from {', '.join(names[:_MAX_NODES])}{more}"
        rows = (
            (role, one["address"], one["type"] or "-", one["read_mode"] or "")
            for side, role in _ROLES.items()
            for one in task[side]
        )
        yield from table(rows, indent=4)


def _tree(tree: Document) -> Iterator[str]:
    rows = (
        (
            member["kind"],
            "" if member["bytes"] is None else size(member["bytes"]),
            f"{tree['name']}/{member['path']}".rstrip("/")
            + (f" -> {member['target']}" if member["target"] else ""),
        )
        for member in tree["members"]
    )
    yield from _section("Contents", table(rows, right=(1,), indent=2))
    if tree["om"]:
        yield from _om(tree["om"])


def _om(om: Document) -> Iterator[str]:
    header = [(name.replace("_", " "), value) for name, value in om["header"].items()]
    yield from _section("GE model", table(header, indent=2))
    partitions = [(one["model"], one["name"], size(one["size"])) for one in om["partitions"]]
    heading = ("MODEL", "TYPE", "SIZE")
    yield from _section("Partitions", table(partitions, heading, right=(2,), indent=2))
    for graph in om["graphs"]:
        yield from _counts(f"Graph {graph['name']}", "operator", graph["operators"])
    yield from _counts("All models", "task", om["tasks"])


def _counts(title: str, noun: str, counts: Mapping[str, int]) -> Iterator[str]:
    lines = table(counts.items(), right=(1,), indent=2)
    return _section(f"{title}: {counted(sum(counts.values()), noun)}", lines)
