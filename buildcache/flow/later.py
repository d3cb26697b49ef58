"""Compiles a generalised model's bucket when a run first needs it, and adds it to the entry."""

import time

import onnx

from buildcache import ir
from buildcache.compiler.gears import widened_shapes
from buildcache.compiler.weights import WeightDigests, WeightSegment
from buildcache.errors import CacheMiss
from buildcache.flow import publishing
from buildcache.flow.builder import Builder
from buildcache.flow.call import Call
from buildcache.flow.linking import load_kernels
from buildcache.flow.lookup import read_root, read_weights
from buildcache.ir._serialize import with_weights
from buildcache.model.relocation import Memory
from buildcache.model.root import shape_text
from buildcache.model.root_pb2 import Argument, RootModel
from buildcache.runtime.memory import allocate, assemble, map_weights
from buildcache.runtime.model import Shapes
from buildcache.runtime.program import Placement, Program
from buildcache.store import Entry


def compile_for(call: Call, own: RootModel, placement: Placement, shapes: Shapes) -> Program:
    context, engine, faults, report = call.context, call.engine, call.faults, call.report
    accepts = widened_shapes(own, shapes, engine)
    with call.only_builder_of(report.fingerprint):
        entry, root, weights = _latest(call, own, placement.segments[Argument.WEIGHTS, 0])
        digests = WeightDigests()
        with Builder(
            context,
            engine,
            faults,
            root,
            compile=call.compile,
            digests=digests,
            placed=weights.data,
        ) as builder:
            try:
                sub_model = builder.sub_model(_source(root, builder.segment), accepts, gear=False)
            except CacheMiss as miss:
                raise CacheMiss(
                    f"{miss} at the shapes {', '.join(map(shape_text, accepts))}"
                ) from None
            if root.segment_size > weights.nbytes:
                weights = assemble(root.segment_size, builder.segment.pieces())
            segments = {**placement.segments, (Argument.WEIGHTS, 0): weights}
            kernels = load_kernels(engine, builder.binaries)
            placement = placement._replace(segments=segments)
            program = Program(root, sub_model, kernels, placement, engine.alignment)
            builder.remember_kernels()
            is_new = all(list(one.accepts) != accepts for one in root.sub_models)
            if entry is not None and is_new and builder.storable:
                root.sub_models.append(sub_model)
                seconds = entry.build_seconds + time.perf_counter() - call.started
                with faults.contained():
                    publishing.publish(builder, entry._replace(build_seconds=seconds))
                    publishing.send(context, faults, entry.fingerprint)
    report.kernels_compiled += builder.compiled
    report.kernels_reused += builder.reused
    return program


def _latest(call: Call, own: RootModel, weights: Memory) -> tuple[Entry | None, RootModel, Memory]:
    """The stored entry, which others may have added to; failing that, a copy of the model's own."""
    store = call.context.store
    if call.faults.may_write:
        with call.faults.contained():
            if entry := store.entry(call.report.fingerprint):
                path = read_weights(store, entry)
                return entry, read_root(store, entry), map_weights(path) if path else allocate(0)
    return None, RootModel.FromString(own.SerializeToString()), weights


def _source(root: RootModel, segment: WeightSegment) -> ir.Model:
    placed = {weight.digest for weight in root.segment}
    weights = {
        w.name: segment.bytes_of(w.digest) for w in root.source_weights if w.digest in placed
    }
    return with_weights(onnx.load_model_from_string(root.generalizable_graph), weights)
