"""Turns a region into the protobuf that an engine takes, copying as few weights as it can."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from buildcache import ir
from buildcache.digests import Bytes
from buildcache.errors import ModelError
from buildcache.ir.toolkit import MAX_EMBEDDED_BYTES, tensor_bytes, with_external_data

# Weights inside a model are copied four times on their way to the engine.
_WORTH_A_FILE = 16 << 20
# Engines read the values of small tensors while they infer shapes, and not from files.
_SMALLEST_EXTERNAL = 64 << 10


class WeightFiles(NamedTuple):
    """The build's own files that a model's tensors are views of, by their names in a folder."""

    folder: Path
    maps: Mapping[str, memoryview]

    def locate(self, data: Bytes) -> dict[str, object] | None:
        """ONNX's description of where these very bytes are."""
        for location, whole in self.maps.items() if len(data) >= _SMALLEST_EXTERNAL else ():
            offset = _address(data) - _address(whole)
            if 0 <= offset <= len(whole) - len(data):
                return {"location": location, "offset": offset, "length": len(data)}
        return None


def hand_over(
    model: ir.Model,
    weightless: Callable[[], bytes],
    files: WeightFiles | None,
    new_folder: Callable[[], Path],
    *,
    prefer_file: bool,
) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder of its external data. `weightless` serialises it without any."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    contents = [b"" if tensor is None else tensor_bytes(tensor) for tensor in tensors]
    places = [files.locate(data) if files and prefer_file else None for data in contents]
    size = sum(len(data) for data, place in zip(contents, places, strict=True) if not place)
    if size > (_WORTH_A_FILE if prefer_file else MAX_EMBEDDED_BYTES):
        try:
            folder = new_folder()
            with (folder / "weights").open("wb") as file:
                return with_external_data(model, file, "weights"), folder
        except OSError as error:
            if size > MAX_EMBEDDED_BYTES:
                raise ModelError(f"there is no room for the model's weights: {error}") from None
    proto = onnx.ModelProto.FromString(weightless())
    for tensor, data, place in zip(proto.graph.initializer, contents, places, strict=True):
        if tensor.metadata_props:  # which says that its bytes were left out
            tensor.ClearField("metadata_props")
            _fill(tensor, data, place)
    return proto, files.folder if files and any(places) else None


def _fill(tensor: onnx.TensorProto, data: Bytes, place: Mapping[str, object] | None) -> None:
    if place is None:
        tensor.raw_data = bytes(data)
        return
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _address(data: Bytes) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
