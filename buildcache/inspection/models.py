"""Describes a compiled model: its signature, its sizes, and each task's addresses."""

from collections.abc import Sequence
from typing import Any

from buildcache.engines import ReadMode
from buildcache.flow.lookup import read_root
from buildcache.model.relocation import address_text
from buildcache.model.root import shape_text, type_text
from buildcache.model.root_pb2 import Argument, RootModel, SubModel, Task, Type
from buildcache.store import Entry, Store

_READ_MODES = {mode.value: mode.name.lower() for mode in ReadMode}


def describe(store: Store, entry: Entry) -> dict[str, Any]:
    root = read_root(store, entry)
    kernels = store.kernels(entry.kernels).values()
    return {
        "inputs": {port.name: type_text(port.type) for port in root.inputs},
        "outputs": {port.name: type_text(port.type) for port in root.outputs},
        "variables": {variable.name: type_text(variable.type) for variable in root.variables},
        "sizes": {
            "root_model": store.size(entry.blobs["root"]),
            "kernels": sum(store.size(blob) for k in kernels for blob in (k.code, k.data) if blob),
            "bound_weights": root.segment_size,
        },
        "generalized": bool(root.generalizable_graph),
        "sub_models": [_sub_model(root, one) for one in root.sub_models],
    }


def _sub_model(root: RootModel, sub_model: SubModel) -> dict[str, Any]:
    accepted = zip(root.inputs, sub_model.accepts, strict=True)
    ports = {
        Argument.INPUTS: list(sub_model.accepts),
        Argument.OUTPUTS: [port.type for port in root.outputs],
    }
    return {
        "accepts": {port.name: shape_text(accepts) for port, accepts in accepted},
        "workspace_bytes": sub_model.workspace_size,
        "value_bytes": sub_model.workspace_values_size,
        "tasks": [_task(task, ports) for task in sub_model.tasks],
    }


def _task(task: Task, ports: dict[Any, list[Type]]) -> dict[str, Any]:
    def described(arguments: Sequence[Argument]) -> list[dict[str, Any]]:
        return [_argument(argument, ports) for argument in arguments]

    return {
        "label": task.label,
        "kernel": task.kernel,
        "reused": task.reused,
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
