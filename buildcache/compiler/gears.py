"""Works out the input shapes that each sub-model accepts."""

from collections.abc import Sequence

from buildcache.compiler.types import dimension
from buildcache.engines import Engine
from buildcache.errors import UsageError
from buildcache.kernels.generalize import generalize
from buildcache.keys.request import Gear
from buildcache.model.root import admits, bounds, shape_text, static_shape
from buildcache.model.root_pb2 import RootModel, Type


def resolve_gears(root: RootModel, gears: Sequence[Gear]) -> list[list[Type]]:
    """The distinct gears, the most specific first, whatever order they were given in."""
    resolved = {
        repr(list(map(bounds, types))): types for types in (_resolve(root, g) for g in gears)
    }

    def breadth(key: str) -> tuple[int, int, int, str]:
        types = resolved[key]
        open_axes = sum(axis.low != axis.high for port in types for axis in port.shape)
        return sum(port.unknown_rank for port in types), open_axes, len(key), key

    return [resolved[key] for key in sorted(resolved, key=breadth)]


def declared_shapes(root: RootModel) -> list[Type]:
    return _resolve(root, {})


def widened_shapes(
    root: RootModel, shapes: Sequence[Sequence[int] | None], engine: Engine
) -> list[Type]:
    """The bucket that a run of these shapes belongs to."""
    types = declared_shapes(root)
    if not engine.uses_ranges:
        return types
    for port, accepted, sizes in zip(root.inputs, types, shapes, strict=True):
        if sizes is None or accepted.kind != Type.TENSOR:
            continue
        ranges = generalize(engine, bounds(accepted), sizes, accepted.format)
        if port.decides_shapes:
            ranges = [(size, size) for size in sizes]
        names = [axis.name for axis in accepted.shape] or [""] * len(sizes)
        accepted.unknown_rank = False
        del accepted.shape[:]
        accepted.shape.extend(map(dimension, ranges, names))
    return types


def _resolve(root: RootModel, gear: Gear) -> list[Type]:
    types = {port.name: Type.FromString(port.type.SerializeToString()) for port in root.inputs}
    named: dict[str, tuple[int, str]] = {}
    for name, sizes in gear.items():
        if name not in types:
            raise UsageError(f"shapes: the model has no input {name!r}, only {', '.join(types)}")
        _fix(name, types[name], sizes, named)
    for variable in root.variables:
        name = root.inputs[variable.input].name
        _fix(name, types[name], static_shape(variable.type), named)
    for port in types.values():
        for axis in port.shape if port.kind == Type.TENSOR else ():
            if axis.name in named:
                axis.low = axis.high = named[axis.name][0]
    return list(types.values())


def _fix(
    name: str, port: Type, sizes: Sequence[int | None], named: dict[str, tuple[int, str]]
) -> None:
    if port.kind != Type.TENSOR:
        raise UsageError(f"shapes: the input {name!r} is not a tensor")
    if port.unknown_rank:
        port.unknown_rank = False
        port.shape.extend(dimension((0, None)) for _ in sizes)
    filled = [
        axis.low if size is None else size for size, axis in zip(sizes, port.shape, strict=False)
    ]
    if len(sizes) != len(port.shape) or not admits(port, filled):
        given = [-1 if size is None else size for size in sizes]
        raise UsageError(f"shapes: the input {name!r} is {shape_text(port)}, and cannot be {given}")
    for size, axis in zip(sizes, port.shape, strict=True):
        if size is None:
            continue
        axis.low = axis.high = size
        earlier, where = named.setdefault(axis.name, (size, name)) if axis.name else (size, name)
        if earlier != size:
            raise UsageError(
                f"shapes: the dimension {axis.name!r} is {earlier} in {where!r} "
                f"and {size} in {name!r}"
            )
