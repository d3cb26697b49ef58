"""The rest of a build, once its source's digest has led to no entry."""

import time
from contextlib import suppress

from buildcache import ir
from buildcache.compiler.gears import declared_shapes
from buildcache.errors import CacheFault, CacheMiss, EngineError
from buildcache.flow import publishing
from buildcache.flow.analysis import Analysis, analyse, why_missing
from buildcache.flow.builder import Builder
from buildcache.flow.call import Call
from buildcache.flow.linking import link, link_stored
from buildcache.flow.lookup import read_contents
from buildcache.ir._serialize import without_weights
from buildcache.keys.request import Request
from buildcache.keys.source import Source
from buildcache.runtime.memory import assemble
from buildcache.runtime.model import Model


def build_from_source(call: Call, source: Source, request: Request) -> Model:
    call.context.progress("Reading the model")
    analysis = analyse(source, request, call.engine)
    call.context.admit(analysis.outline.root)
    with call.only_builder_of(analysis.entry.fingerprint):
        model = None if call.compile == "always" else _hit_by_fingerprint(call, analysis)
        return model or _compile(call, analysis, request)


def _hit_by_fingerprint(call: Call, analysis: Analysis) -> Model | None:
    """Another source may mean the same, or the remote may have it."""
    context, faults, store = call.context, call.faults, call.context.store
    fingerprint, details = analysis.entry.fingerprint, analysis.parsed.details
    if not faults.may_read or fingerprint == call.damaged:
        return None
    with faults.contained():
        entry = store.entry(fingerprint)
        if entry is None and call.fetch(lambda remote: remote.fetch(store, fingerprint)):
            entry = store.entry(fingerprint)
        if entry is None:
            return None
        call.damaged = fingerprint  # until it has loaded
        contents = read_contents(store, entry)
        model = link_stored(context, call.engine, contents, details, call.graph_id)
        binding = analysis.binding
        if faults.may_write:
            with faults.contained():
                binding = publishing.bind(store, entry, binding, details, call.key)
        return call.finish_hit(model, entry, binding, changed=True)
    return None


def _compile(call: Call, analysis: Analysis, request: Request) -> Model:
    context, faults, report = call.context, call.faults, call.report
    root, digests = analysis.outline.root, analysis.outline.digests
    report.fingerprint = analysis.entry.fingerprint
    report.reasons = _reasons(call, analysis)
    mode = "always" if call.faults.kernel_refused and call.compile == "auto" else call.compile
    with Builder(context, call.engine, faults, root, compile=mode, digests=digests) as builder:
        report.reasons += builder.skipped_packs
        try:
            _add_sub_models(builder, analysis, request)
        except CacheMiss as miss:
            raise CacheMiss(f"{miss}: {'; '.join([*faults.causes, *report.reasons])}") from None
        try:
            model = _link_built(call, builder, analysis)
        except EngineError as error:
            builder.compile_unsaved(error)
            model = _link_built(call, builder, analysis)
        builder.remember_kernels()
        stored = _store(call, builder, analysis)
    if not stored:
        _forget_older_source(call, analysis.binding.source)
    report.kernels_compiled, report.kernels_reused = builder.compiled, builder.reused
    if builder.reused and not builder.compiled:
        report.outcome = "relinked"
    else:
        report.outcome = "built" if stored else "uncached"
    return call.finish(model)


def _reasons(call: Call, analysis: Analysis) -> list[str]:
    if call.compile == "always":
        return ["a rebuild was asked for"]
    if call.faults.causes and (call.damaged or not call.faults.may_read):
        return list(call.faults.causes)
    if not call.faults.may_read:
        return ["caching is off"]
    with suppress(CacheFault):  # another entry's damage is not this build's concern
        return why_missing(call.context.store, analysis, call.key)
    return ["no similar model in the cache can be read"]


def _add_sub_models(builder: Builder, analysis: Analysis, request: Request) -> None:
    model, root, _, gears, _ = analysis.outline
    for accepts in gears:
        root.sub_models.append(builder.sub_model(model, accepts, gear=True))
    declared = declared_shapes(root)
    is_static = all(not t.unknown_rank and all(a.low == a.high for a in t.shape) for t in declared)
    if request.generalize and not is_static and (gears or builder.engine.uses_ranges):
        # Later shapes are compiled without the source, so all of it goes into the entry.
        weights = {weight.name for weight in root.source_weights}
        for name in sorted(weights):
            if model.graph.initializers[name].dtype is not ir.DataType.STRING:
                builder.segment.place(model.graph.initializers[name])
        unused = {str(value.name) for value in model.graph.inputs} - weights
        root.generalizable_graph = without_weights(model, unused).SerializeToString()
    elif not gears:
        root.sub_models.append(builder.sub_model(model, declared, gear=False))


def _link_built(call: Call, builder: Builder, analysis: Analysis) -> Model:
    call.context.progress("Loading")
    root, details = builder.root, analysis.parsed.details
    weights = assemble(root.segment_size, builder.segment.pieces())
    return link(call.context, call.engine, root, builder.binaries, weights, details, call.graph_id)


def _store(call: Call, builder: Builder, analysis: Analysis) -> bool:
    context, faults = call.context, call.faults
    if not (faults.may_read and builder.storable and context.keeps_models) or context.read_only:
        return False
    if not faults.may_write:
        if builder.compiled:
            faults.note(f"the cache folder {context.store.folder} cannot be written")
        return False
    if not analysis.parsed.unchanged():
        faults.note("the model's external data changed during the build, so it is not stored")
        return False
    entry = analysis.entry._replace(build_seconds=time.perf_counter() - call.started)
    source = (analysis.binding, analysis.parsed.details)
    with faults.contained():
        publishing.publish(builder, entry, source, key=call.key, pin=call.pin)
        call.stored = True
        context.store.count("misses")
        publishing.send(context, faults, entry.fingerprint)
    return call.stored


def _forget_older_source(call: Call, source: str) -> None:
    """`load` must not give what the key held before a build that could not be stored."""
    store = call.context.store
    if call.key is not None and call.faults.may_write and not call.pin:
        with call.faults.contained():
            if any(binding.source != source for binding in store.bindings_of_key(call.key)):
                store.forget_key(call.key)
