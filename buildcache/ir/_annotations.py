"""What ONNX's types lack: a tensor's format, its origin format and shape, and dimension ranges."""

import copy
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnx_ir import DataType, Shape, TensorType, TypeProtocol, Value

from buildcache.errors import GraphError

# Value metadata, so that any ONNX tool carries it along. Defaults are never written.
ANNOTATION = "buildcache.tensor"

Dimension: TypeAlias = int | str | None
Range: TypeAlias = tuple[int, int | None]


class Descriptor(NamedTuple):
    """A tensor as the device holds it, and as its author wrote it (the origin).

    A dimension is a size, a name or None; a shape of unknown rank is None. Each dimension has an
    inclusive range, whose upper bound is None where there is none.
    """

    dtype: DataType | None
    format: str
    shape: tuple[Dimension, ...] | None
    origin_format: str
    origin_shape: tuple[Dimension, ...] | None
    ranges: tuple[Range, ...] | None


def describe(value: Value) -> Descriptor:
    """The origin defaults to the device's format and shape, and ranges to what the shape allows."""
    noted = annotations(value)
    kind, declared = declared_type(value)
    shape = dimensions(declared)
    format = noted.get("format", "ND")
    ranges = noted.get("ranges")
    if shape is not None:
        # A dimension may have been fixed since its range was noted.
        bounds = ranges if ranges and len(ranges) == len(shape) else [(0, None)] * len(shape)
        pairs = zip(shape, bounds, strict=True)
        ranges = tuple((dim, dim) if isinstance(dim, int) else bound for dim, bound in pairs)
    return Descriptor(
        dtype=None if kind is None else kind.dtype,
        format=format,
        shape=shape,
        origin_format=noted.get("origin_format", format),
        origin_shape=noted.get("origin_shape", shape),
        ranges=ranges,
    )


def annotate(
    value: Value,
    *,
    format: str | None = None,
    origin_format: str | None = None,
    origin_shape: Sequence[Dimension] | None = None,
    ranges: Sequence[Range] | None = None,
) -> None:
    """Set the given parts of a value's descriptor, and keep the others."""
    given = {
        "format": format,
        "origin_format": origin_format,
        "origin_shape": origin_shape,
        "ranges": ranges,
    }
    changes = {key: part for key, part in given.items() if part is not None}
    noted = annotations(value) | _checked(changes, value)
    shape = dimensions(declared_type(value)[1])
    if ranges is not None and shape is not None:
        if len(ranges) != len(shape):
            raise GraphError(f"{value.name!r} has {len(shape)} dimensions, not {len(ranges)}")
        for dim, (low, high) in zip(shape, ranges, strict=True):
            if isinstance(dim, int) and (dim < low or (high is not None and dim > high)):
                raise GraphError(f"dimension {dim} of {value.name!r} is outside ({low}, {high})")
    if noted.get("format") == "ND":
        del noted["format"]
    if noted:
        value.metadata_props[ANNOTATION] = json.dumps(noted, sort_keys=True)
    else:
        value.metadata_props.pop(ANNOTATION, None)


def annotations(value: Value) -> dict[str, Any]:
    """Only what was set, by the names of `annotate`'s arguments."""
    if (text := value.metadata_props.get(ANNOTATION)) is None:
        return {}
    try:
        noted = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise GraphError(f"the annotation of {value.name!r} is damaged") from None
    return _checked(noted, value)


def declared_type(value: Value) -> tuple[TypeProtocol | None, Shape | None]:
    """A constant's type is its tensor's, whatever else was declared for it."""
    tensor = value.const_value
    if tensor is not None and value.is_initializer() and not value.is_graph_input():
        return TensorType(tensor.dtype), Shape(tensor.shape.numpy())
    return value.type, value.shape


def copy_type(kind: TypeProtocol | None) -> TypeProtocol | None:
    if type(kind) is TensorType:
        return TensorType(kind.dtype, denotation=kind.denotation)
    return None if kind is None else copy.deepcopy(kind)


def dimensions(shape: Shape | None) -> tuple[Dimension, ...] | None:
    if shape is None:
        return None
    return tuple([dim if isinstance(dim, int) else dim.value or None for dim in shape])


def _checked(parts: Mapping[str, Any], value: Value) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for key, part in parts.items():
        try:
            if key == "ranges":
                checked[key] = tuple(_range(*bounds) for bounds in part)
            elif key == "origin_shape":
                checked[key] = tuple(
                    dim if isinstance(dim, str | None) else operator.index(dim) for dim in part
                )
            elif key in ("format", "origin_format") and isinstance(part, str) and part:
                checked[key] = part
            else:
                raise ValueError
        except (TypeError, ValueError):
            raise GraphError(f"{part!r} cannot be the {key} of {value.name!r}") from None
    return checked


def _range(low: int, high: int | None) -> Range:
    if low < 0 or (high is not None and high < low):
        raise ValueError
    return operator.index(low), None if high is None else operator.index(high)
