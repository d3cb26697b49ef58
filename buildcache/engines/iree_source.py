"""Reads a source and its external data for IREE, whose importer takes a parsed model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from buildcache.engines.arrays import map_copy_on_write
from buildcache.engines.preparation import port_dtypes
from buildcache.engines.protocol import PlainPort, Region
from buildcache.errors import EngineError

# Shape inference reads the values of small tensors, so those go back into the model.
_LARGEST_INLINE = 64 * 1024


class Detached(NamedTuple):
    name: str
    data_type: int
    dims: list[int]
    content: NDArray[np.uint8]


def read_source(source: Path | bytes, data_folder: Path | None) -> Region:
    """The whole model as a region. An input that has an initializer is a constant."""
    try:
        if isinstance(source, Path):
            # A user's files are read and not mapped: they may be truncated meanwhile.
            model, data_folder = onnx.load_model(source, "protobuf"), None
        else:
            model = onnx.load_model_from_string(source)
    except (OSError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise EngineError(f"iree cannot read the model: {error}") from None
    constants = {tensor.name for tensor in model.graph.initializer}
    for index, port in reversed(list(enumerate(model.graph.input))):
        if port.name in constants:
            del model.graph.input[index]
    return Region(model, data_folder=data_folder)


def describe(model: onnx.ModelProto) -> tuple[list[PlainPort], list[PlainPort], dict[str, str]]:
    """A model's inputs, outputs and metadata."""
    metadata = {one.key: one.value for one in model.metadata_props}
    return list(map(_port, model.graph.input)), list(map(_port, model.graph.output)), metadata


def _port(port: onnx.ValueInfoProto) -> PlainPort:
    (dtype,), tensor = port_dtypes([port], "iree"), port.type.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return PlainPort(port.name, dtype.name, sizes if tensor.HasField("shape") else None)


def detach_external_data(region: Region) -> list[Detached]:
    """Turn large external initializers into trailing inputs, and read the other external data."""
    if region.data_folder is None:
        return []
    graph = region.model.graph
    files: dict[str, NDArray[np.uint8]] = {}
    detached = []
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if not uses_external_data(tensor):
            continue
        place = ExternalDataInfo(tensor)
        if place.location not in files:
            files[place.location] = map_copy_on_write(region.data_folder / place.location)
        content = files[place.location][place.offset :][: place.length]
        if content.size <= _LARGEST_INLINE:
            tensor.raw_data = content.tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            continue
        name, data_type, dims = tensor.name, tensor.data_type, list(tensor.dims)
        detached.append(Detached(name, data_type, dims, content))
        graph.input.append(onnx.helper.make_tensor_value_info(name, data_type, dims))
        del graph.initializer[index]
    onnx.load_external_data_for_model(region.model, str(region.data_folder))
    return detached
