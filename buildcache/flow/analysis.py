"""Parses a source to find its fingerprint, and says how that differs from what is stored."""

from collections.abc import Mapping
from typing import NamedTuple

from buildcache import ir
from buildcache.compiler.outline import Outline, outline
from buildcache.compiler.reading import Parsed, read_bytes, read_graph
from buildcache.digests import digest
from buildcache.engines import Engine
from buildcache.errors import GraphError, ModelError
from buildcache.flow.lookup import read_root, with_entries
from buildcache.keys.fingerprint import differences, model_parts
from buildcache.keys.request import Request
from buildcache.keys.source import Source
from buildcache.store import Binding, Entry, Store


class Analysis(NamedTuple):
    parsed: Parsed
    outline: Outline
    entry: Entry
    """With no blobs or kernels yet."""
    binding: Binding


def analyse(source: Source, request: Request, engine: Engine) -> Analysis:
    if source.graph is not None:
        parsed = read_graph(source.graph, source.main_digest())
    else:
        parsed = read_bytes(source.read(), source.label, source.map_external)
    ir.dump_stage(parsed.model, "source")
    try:
        outlined = outline(parsed.model, request, engine)
    except GraphError as error:
        raise ModelError(f"cannot load {source.label}: {error}") from None
    for variable in request.variables:
        parsed.details.initial_values[variable.name] = variable.initial
    parts = model_parts(outlined.structure, outlined.root, outlined.gears, request, engine)
    entry = Entry(digest(parts), "model", source.name, parts, {})
    binding = Binding(
        parsed.digest, request.digest, entry.fingerprint, parsed.main_digest, tuple(parsed.external)
    )
    return Analysis(parsed, outlined, entry, binding)


def why_missing(store: Store, analysis: Analysis, key: str | None) -> list[str]:
    """What differs from the nearest entry: one under the key, of this structure or of this name."""
    wanted = analysis.entry
    keyed = [entry for _, entry in with_entries(store, store.bindings_of_key(key) if key else [])]
    near = [*keyed, *store.similar(wanted.parts["structure"], wanted.name)]
    near = [one for one in near if one.kind == "model" and one.fingerprint != wanted.fingerprint]
    if not near:
        return ["no similar model is in the cache"]
    nearest = min(near, key=lambda entry: _distance(entry.parts, wanted.parts))
    weights = read_root(store, nearest).source_weights
    return differences(nearest.parts, wanted.parts, weights, analysis.outline.root.source_weights)


def _distance(one: Mapping[str, str], other: Mapping[str, str]) -> tuple[bool, int]:
    changed = [name for name in other if one.get(name) != other[name]]
    return "structure" in changed, len(changed)
