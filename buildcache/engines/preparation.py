"""Readies a region for a compiler that takes only numeric tensors, and no functions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from buildcache.engines.native import map_copy_on_write
from buildcache.engines.protocol import Region
from buildcache.errors import EngineError

# Shape inference reads the values of small tensors, so those go back into the model.
_LARGEST_INLINE = 64 * 1024


class Detached(NamedTuple):
    name: str
    data_type: int
    dims: list[int]
    content: NDArray[np.uint8]


def port_dtypes(ports: Iterable[onnx.ValueInfoProto], engine: str) -> list[np.dtype[Any]]:
    """The type of each port, which must be a tensor of one of numpy's own real types."""
    dtypes = []
    for port in ports:
        element = port.type.tensor_type.elem_type
        if not element:
            raise EngineError(f"{engine} needs {port.name!r} to be a tensor of a known type")
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
        if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
            kind = onnx.TensorProto.DataType.Name(element).lower()
            raise EngineError(f"{engine} cannot take or return {port.name!r} of type {kind}")
        dtypes.append(dtype)
    return dtypes


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise EngineError(f"cannot inline the model's functions: {cause}") from None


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
