"""Reads ONNX tensors in each of their encodings: raw, typed, external and sparse."""

import math
import os
from collections.abc import Mapping

import numpy as np
import onnx
from onnx_ir import DataType, Shape, StringTensor, Tensor, TensorProtocol, TensorProtoTensor

from buildcache.errors import GraphError
from buildcache.ir._parse import as_text
from buildcache.ir._tensors import byte_size, tensor_view

# A few bytes of sparse tensor can stand for any amount of memory.
MAX_DENSE_BYTES = 1 << 30

# Tensor metadata, on an initializer that was written without its bytes.
WEIGHT_LEFT_OUT = "buildcache.left_out"

_LAST_DTYPE = max(DataType)


class TensorReader:
    def __init__(self, external: Mapping[str, memoryview]) -> None:
        self._external = external
        self._dense_bytes = 0

    def dense(self, proto: onnx.TensorProto, raw: memoryview | None = None) -> TensorProtocol:
        """`raw` is its `raw_data`, if that was taken out."""
        name, (dtype, dims) = as_text(proto.name), type_of(proto)
        if proto.HasField("segment"):
            raise GraphError(f"tensor {name!r} is in segments, which are not supported")
        if dtype is DataType.STRING:
            if len(proto.string_data) != math.prod(dims):
                raise GraphError(f"tensor {name!r} has too many or too few strings for its shape")
            return StringTensor(list(proto.string_data), shape=Shape(dims), name=name)
        data: bytes | memoryview
        try:
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                data = self._external_bytes(proto, byte_size(dtype, dims))
            elif raw is not None:
                data = raw
            elif proto.HasField("raw_data"):
                data = proto.raw_data
            elif getattr(proto, onnx.helper.tensor_dtype_to_field(dtype)):
                data = TensorProtoTensor(proto).tobytes()
            else:
                data = b""
            return tensor_view(data, dtype, dims, name)
        except GraphError:
            raise
        except (ValueError, AssertionError):
            raise GraphError(f"the data of tensor {name!r} is damaged") from None

    def sparse(self, proto: onnx.SparseTensorProto) -> TensorProtocol:
        name, dims = as_text(proto.values.name), tuple(proto.dims)
        values = self.dense(proto.values)
        if min(dims, default=0) < 0:
            raise GraphError(f"sparse tensor {name!r} has a negative dimension")
        self._dense_bytes += math.prod(dims) * values.numpy().itemsize
        if self._dense_bytes > MAX_DENSE_BYTES:
            raise GraphError(
                f"sparse tensor {name!r} is too large: a model's sparse tensors are made dense, "
                f"and may then take {MAX_DENSE_BYTES >> 30} GiB in all"
            )
        is_text = values.dtype is DataType.STRING
        try:
            dense = np.full(math.prod(dims), b"" if is_text else 0, values.numpy().dtype)
            if values.size:
                indices = self.dense(proto.indices).numpy()
                if indices.ndim == 2:
                    indices = np.ravel_multi_index(tuple(indices.T), dims)
                if indices.shape != values.shape.numpy() or indices.min() < 0:
                    raise IndexError
                dense[indices] = values.numpy()
            dense = dense.reshape(dims)
        except (IndexError, ValueError, TypeError):
            raise GraphError(f"the indices of sparse tensor {name!r} do not fit it") from None
        return StringTensor(dense, name=name) if is_text else Tensor(dense, values.dtype, name=name)

    def _external_bytes(self, proto: onnx.TensorProto, size: int) -> memoryview:
        fields = {entry.key: os.fsdecode(entry.value) for entry in proto.external_data}
        location = fields.get("location", "")
        if location not in self._external:
            raise GraphError(
                f"tensor {proto.name!r} is in the external file {location!r}, "
                "which can be found only when the model is given by its path"
            )
        file = self._external[location]
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", 0)) or size
        if offset < 0 or length < 0 or offset + length > len(file):
            raise GraphError(
                f"tensor {proto.name!r} lies at bytes {offset} to {offset + length} "
                f"of {location!r}, which has only {len(file)}"
            )
        return file[offset : offset + length]


def type_of(proto: onnx.TensorProto) -> tuple[DataType, tuple[int, ...]]:
    dims = tuple(proto.dims[:])
    if min(dims, default=0) < 0:
        raise GraphError(f"tensor {proto.name!r} has a negative dimension")
    if not 0 < proto.data_type <= _LAST_DTYPE:
        raise GraphError(f"tensor {proto.name!r} has the unknown data type {proto.data_type}")
    return DataType(proto.data_type), dims
