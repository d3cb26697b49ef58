"""Describes a compiled model: its signature, its sizes, and each task's nodes and addresses."""

from collections.abc import Sequence
from typing import Any

from buildcache import ir
from buildcache.engines import ReadMode
from buildcache.formats.root import shape_text, type_text
from buildcache.formats.root_pb2 import Argument, SubModel, Task, Type
from buildcache.inspection.roots import ROOT, NamedRoot
from buildcache.runtime.relocation import address_text
from buildcache.store import Entry, Store

_READ_MODES = {mode.value: mode.name.lower() for mode in ReadMode}


def describe(store: Store, entry: Entry, key: str) -> dict[str, Any]:
    named = NamedRoot(store, entry, key)
    root = named.root
    others = {role: blob for role, blob in entry.blobs.items() if role not in (ROOT, "weights")}
    kernels = store.kernels(entry.kernels).values()
    return {
        "inputs": {port.name: type_text(port.type) for port in root.inputs},
        "outputs": {port.name: type_text(port.type) for port in root.outputs},
        "variables": {variable.name: type_text(variable.type) for variable in root.variables},
        "sizes": {
            "root_model": store.size(entry.blobs[ROOT]),
            "kernels": sum(store.size(blob) for k in kernels for blob in (k.code, k.data) if blob),
            "bound_weights": root.segment_size,
            **{role: store.size(blob) for role, blob in others.items()},
        },
        "generalized": bool(root.generalizable_graph),
        "sub_models": [_sub_model(named, one) for one in root.sub_models],
    }


def _sub_model(named: NamedRoot, sub_model: SubModel) -> dict[str, Any]:
    root, nodes = named.root, list(named.graph(sub_model.graph).graph)
    accepted = zip(root.inputs, sub_model.accepts, strict=True)
    ports = {
        Argument.INPUTS: list(sub_model.accepts),
        Argument.OUTPUTS: [port.type for port in root.outputs],
    }
    return {
        "accepts": {port.name: shape_text(accepts) for port, accepts in accepted},
        "workspace_bytes": sub_model.workspace_size,
        "value_bytes": sub_model.workspace_values_size,
        "tasks": [_task(task, nodes, ports) for task in sub_model.tasks],
    }


def _task(task: Task, nodes: Sequence[ir.Node], ports: dict[Any, list[Type]]) -> dict[str, Any]:
    def described(arguments: Sequence[Argument]) -> list[dict[str, Any]]:
        return [_argument(argument, ports) for argument in arguments]

    origins = dict.fromkeys(one for position in task.nodes for one in ir.origins(nodes[position]))
    return {
        "label": task.label,
        "kernel": task.kernel,
        "reused": task.reused,
        "origins": [{"name": name, "operator": operator} for name, operator in origins],
        "inputs": described(task.inputs),
        "weights": described(task.weights),
        "outputs": described(task.outputs),
    }


def _argument(argument: Argument, ports: dict[Any, list[Type]]) -> dict[str, Any]:
    kind = ports[argument.segment][argument.symbol] if argument.segment in ports else argument.type
    return {
        "address": address_text(argument),
        "type": None if argument.segment == Argument.ENGINE else type_text(kind),
        "read_mode": _READ_MODES.get(argument.read_mode),
    }
