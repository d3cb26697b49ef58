"""Properties of every partition and weight mode, on graphs with If, Loop and functions."""

import ctypes
import itertools

import numpy as np
import onnx
import pytest

from buildcache.compiler.tasks import emit
from buildcache.formats.root_pb2 import Argument
from tests.support.models import assert_same, build, check, reference, since_onnxruntime
from tests.support.random_graphs import random_model
from tests.support.tasks import copied, retrained, size_of, tasks_of

PARTITIONS = ("whole", "blocks", "nodes")


def graphs(full, sample, campaign):
    for seed in range(campaign if full else sample):
        print("seed", seed)
        yield random_model(seed)


def fixed(feeds):
    return {name: value.shape for name, value in feeds.items()}


def test_the_sample_has_branches_loops_and_calls():
    used = {node.op_type for model, _ in graphs(False, 12, 0) for node in model.graph.node}
    assert {"If", "Loop", "Gate", "Leak"} <= used


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["baked", "bound"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_every_mode_gives_the_uncached_outputs(partition, weights, full, compiles):
    """One cache serves all the graphs, so a kernel that matched too widely would show."""
    for model, feeds in graphs(full, 20, 300):
        check(model, feeds, partition=partition, weights=weights)
        compiles.clear()
        other_branch = {n: np.array(~v) if n == "flag" else v for n, v in feeds.items()}
        check(model, other_branch, "hit", partition=partition, weights=weights)
        if weights == "bound":
            check(retrained(model), feeds, partition=partition, weights=weights)
        assert compiles == []


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["baked", "bound"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_openvino_agrees(partition, weights, full):
    # OpenVINO 2026.5 alone miscomputes the next graph.
    for model, feeds in graphs(full, 5, 38):
        options = {"session": {"engine": "openvino"}, "partition": partition, "weights": weights}
        check(model, feeds, tolerance=1e-4, **options)


@pytest.mark.parametrize(("seed", "partition"), [(75, "whole"), (115, "blocks"), (213, "nodes")])
@since_onnxruntime("1.31", "cannot load one that it saved")
def test_graphs_that_onnxruntime_saves_with_a_name_defined_twice(seed, partition):
    for outcome in ("built", "hit"):
        check(*random_model(seed), outcome, partition=partition)


@pytest.mark.slow
def test_iree_agrees_on_graphs_with_no_loop(full):
    """IREE refuses most of these loops, whose state is declared with an open dimension."""
    modes = (
        list(itertools.product(PARTITIONS, ("baked", "bound"))) if full else [("blocks", "bound")]
    )
    for model, feeds in graphs(full, 1, 11):
        for partition, weights in modes if "Loop" not in onnx.printer.to_text(model) else ():
            options = {"session": {"engine": "iree"}, "partition": partition, "weights": weights}
            check(model, feeds, tolerance=1e-4, **options)


def poison_dead_buffers(model):
    """Fill each buffer with NaN once its last reader ends. Returns where, as it happens."""
    program, poisoned = model._programs[0], []

    def poisoning(launch, task):
        def launch_then_poison(inputs, outputs):
            results = launch(inputs, outputs)
            for argument in task.inputs:
                if argument.last_use and argument.segment == Argument.WORKSPACE:
                    ctypes.memset(argument.address, 0xFF, size_of(argument))
                    poisoned.append(argument.offset)
            return results

        return launch_then_poison

    program._launches = list(map(poisoning, program._launches, program.tasks))
    return poisoned


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "partition", "sample"),
    [("onnxruntime", "nodes", 20), ("onnxruntime", "blocks", 20), ("openvino", "nodes", 4)],
)
def test_garbage_in_dead_buffers_changes_nothing(engine, partition, sample, full):
    count = 0
    for model, feeds in graphs(full, sample, sample * 9):
        options = {"partition": partition, "weights": "bound", "shapes": fixed(feeds)}
        built = build(model, session={"engine": engine}, **options)
        poisoned = poison_dead_buffers(built)
        for _ in range(2):
            assert_same(built.run(feeds), reference(model, feeds), 1e-4)
        count += len(poisoned)
    assert count >= sample


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["blocks", "nodes"])
def test_live_buffers_never_overlap(partition, full, monkeypatch):
    plans, reads = [], 0
    monkeypatch.setattr(
        "buildcache.frontends.onnx.builder.emit",
        lambda plan, *rest: plans.append(plan) or emit(plan, *rest),
    )
    for model, feeds in graphs(full, 20, 300):
        built = build(model, partition=partition, weights="bound", shapes=fixed(feeds))
        plan = plans.pop()
        holder = np.zeros(built._root.sub_models[0].workspace_size, np.int64)
        for unit, task in zip(plan.units, tasks_of(built), strict=True):
            inputs = list(in_workspace(unit.inputs, task.inputs))
            outputs = list(in_workspace(unit.outputs, task.outputs))
            for value, span in inputs:
                assert (holder[span] == id(plan.aliases.get(value, value))).all()
            for (_, one), (_, other) in itertools.product(inputs, outputs):
                in_place = one == other and task.label in plan.engine.in_place_ops
                assert in_place or one.stop <= other.start or other.stop <= one.start
            for value, span in outputs:
                assert span.start % 64 == 0 and span.stop <= holder.size
                holder[span] = id(value)
            reads += len(inputs)
    assert reads > 10


def in_workspace(values, arguments):
    for value, argument in zip(values, arguments, strict=True):
        if argument.segment == Argument.WORKSPACE:
            yield value, slice(argument.offset, argument.offset + size_of(argument))


def disguised(model, rng):
    """The same graph, with other names for its nodes and inner values, in another stored order."""
    model = copied(model)
    ports = {port.name for port in (*model.graph.input, *model.graph.output)}
    names = {name: name for name in (*ports, "")}

    def new(name):
        return names.setdefault(name, f"v{rng.integers(1 << 60)}")

    def rename(graph):
        for item in (*graph.input, *graph.output, *graph.initializer):
            item.name = new(item.name)
        for node in graph.node:
            node.name = f"/layer.{rng.integers(1 << 60)}/"
            node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    rename(attribute.g)

    rename(model.graph)
    nodes = list(copied(model).graph.node)
    del model.graph.node[:]
    model.graph.node.extend(nodes[index] for index in rng.permutation(len(nodes)))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["blocks", "nodes"])
def test_cuts_depend_on_neither_names_nor_stored_order(partition, full, tmp_path):
    for model, feeds in graphs(full, 10, 100):
        twin = disguised(model, np.random.default_rng(0))
        one = build(model, partition=partition, session={"cache_dir": tmp_path / "one"})
        other = build(twin, partition=partition, session={"cache_dir": tmp_path / "other"})
        assert [task.kernel for task in tasks_of(one)] == [task.kernel for task in tasks_of(other)]
        assert_same(other.run(feeds), reference(model, feeds))
