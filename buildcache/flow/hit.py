"""`build` and `load`, as far as a hit takes them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from buildcache.digests import digest
from buildcache.engines import Engine, create_engine
from buildcache.errors import CacheFault, CacheMiss, EngineError, UsageError
from buildcache.flow import lookup
from buildcache.flow.background import Background
from buildcache.flow.call import Call
from buildcache.flow.garbage import rare_collections
from buildcache.flow.lookup import Candidate, Contents
from buildcache.keys.fingerprint import differences, machine_parts, suits
from buildcache.keys.request import Request
from buildcache.keys.source import Source
from buildcache.model.root import type_text
from buildcache.store import Store

if TYPE_CHECKING:
    from buildcache.runtime.model import Model


def build(call: Call, source: Source, request: Request, new_engine: Callable[[], Engine]) -> Model:
    store, wanted = call.context.store, request.digest
    may_hit = call.compile != "always" and call.faults.may_read
    with Background(lambda: _search(store, source, wanted) if may_hit else ([], None)) as search:
        call.engine = new_engine()
        import buildcache.flow.linking  # noqa: F401  (while the search goes on)
    model = None
    with call.faults.contained():
        model = _first_suitable(call, *search.result())
    if model is None:
        # Those who wait here need not parse the source: the holder leaves a binding for them.
        with call.only_builder_of(digest(source.main_digest(), wanted)):
            if may_hit and call.faults.may_read and call.damaged is None:
                with call.faults.contained():
                    model = _first_suitable(call, lookup.candidates(store, source, wanted), None)
            if model is None:
                with rare_collections():
                    from buildcache.flow.miss import build_from_source

                    model = build_from_source(call, source, request)
    if call.faults.may_write:
        source.remember_times()
    call.close()
    return model


def load(call: Call, key: str, engine_name: str | None) -> Model:
    store, refusals = call.context.store, list[str]()
    model = None
    for _ in range(2):  # The first try may run into damage, which is then repaired.
        with call.faults.contained():
            model = _load_stored(call, key, engine_name, refusals)
            break
    damaged = bool(call.faults.causes)
    if model is None and call.fetch(lambda remote: remote.fetch_key(store, key)):
        model = _load_stored(call, key, engine_name, refusals)
    if model is not None:
        call.close()
        return model
    if damaged:
        raise CacheFault(call.faults.causes[0])
    causes = "; ".join(dict.fromkeys([*refusals, *call.faults.causes]))
    if refusals:
        raise CacheMiss(f"no entry of the key {key!r} suits this session: {causes}")
    raise CacheMiss(f"the key {key!r} is not in the cache{causes and f' ({causes})'}")


def _search(
    store: Store, source: Source, request: str
) -> tuple[list[Candidate], Contents | CacheFault | None]:
    """Read the last used entry before the engine can say that it suits: it nearly always does."""
    found = lookup.candidates(store, source, request)
    try:
        return found, lookup.read_contents(store, found[0].entry) if found else None
    except CacheFault as fault:
        return found, fault


def _first_suitable(
    call: Call, found: list[Candidate], first: Contents | CacheFault | None
) -> Model | None:
    for position, candidate in enumerate(found):
        if suits(candidate.entry.parts, call.engine):
            return _serve(call, candidate, first if position == 0 else None)
    return None


def _serve(call: Call, candidate: Candidate, read: Contents | CacheFault | None) -> Model:
    from buildcache.flow.linking import link_stored

    binding, entry = candidate
    store = call.context.store
    call.damaged = entry.fingerprint  # until it has loaded
    if isinstance(read, CacheFault):
        raise read
    contents = read or lookup.read_contents(store, entry)
    details = lookup.read_details(store, binding)
    model = link_stored(call.context, call.engine, contents, details, call.graph_id)
    return call.finish_hit(model, entry, binding)


def _load_stored(
    call: Call, key: str, engine_name: str | None, refusals: list[str]
) -> Model | None:
    store = call.context.store
    for candidate in lookup.with_entries(store, store.bindings_of_key(key)):
        entry = candidate.entry
        if entry.kind != "model":
            raise UsageError(
                f"the key {key!r} holds a {entry.kind}, not a model: restore it to a path"
            )
        name = entry.parts["engine"].partition(" ")[0]
        refusal = list(_variable_changes(call, entry.parts["variables"]))
        if engine_name not in (None, name):
            refusal = [f"engine: {name} → {engine_name}"]
        if not refusal:
            with Background(partial(lookup.read_contents, store, entry)) as reading:
                try:
                    options = json.loads(entry.parts["options"])["engine_options"]
                    call.engine = create_engine(name, options)
                    refusal = differences(entry.parts, machine_parts(call.engine))
                except (EngineError, UsageError) as error:
                    refusal = [str(error)]
            if not refusal:
                call.damaged = entry.fingerprint  # until it has loaded
                return _serve(call, candidate, reading.result())
        refusals += refusal
    return None


def _variable_changes(call: Call, part: str) -> Iterator[str]:
    for name, (stored, *_) in json.loads(part).items():
        current = call.context.variables.type_of(name)
        if current is not None and type_text(current) != stored:
            yield f"variables: {name} {stored} → {type_text(current)}"
