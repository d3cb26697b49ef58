"""Loads a model from whatever holds it, and saves it."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf import text_format
from onnx_ir import DataType, Model, Value

from buildcache.disk import external_path, read_file, replacing
from buildcache.errors import GraphError, ModelError, UsageError
from buildcache.formats.onnx_layout import external_locations
from buildcache.ir._copy import copy
from buildcache.ir._file_constants import read_file_constants
from buildcache.ir._names import value_names
from buildcache.ir._onnx import from_proto, restore_control_edges
from buildcache.ir._onnx_tensors import WEIGHT_LEFT_OUT
from buildcache.ir._order import operands, sort
from buildcache.ir._parse import parse, parse_text
from buildcache.ir._serialize import embed_weight, serialize, without_weights
from buildcache.ir._settle import settled
from buildcache.ir._tensors import byte_size, stored_type, tensor_bytes
from buildcache.ir._walk import all_graphs, mention

Source: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Model
)

# Protobuf stops at 2 GiB, and the graph needs room beside the weights.
MAX_EMBEDDED_BYTES = 3 << 29
# Shape inference cannot read external tensors, and the ones that it needs are small.
_MIN_EXTERNAL_BYTES = 1024
_MIN_EXTERNAL_INDICES = {DataType.INT32: 64 << 10, DataType.INT64: 64 << 10}
_EXTERNAL_ALIGNMENT = 4096
_TEXT_SUFFIXES = (".txt", ".textproto", ".txtpb", ".pbtxt")

_TEXT_START = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+"
_ONNX_TEXT = re.compile(_TEXT_START + rb"ir_version\s*:")
_GE_FILE = re.compile(
    rb"IMOD|%b(?:(?:name|(?:custom_)?version)\s*:|(?:graph|attr)\s*:?\s*\{)" % _TEXT_START
)


def load(source: Source) -> Model:
    """A sorted model from a path, bytes, an `onnx.ModelProto` or another model, which is copied.

    Paths and bytes may hold ONNX as binary or text, or GE's `.om` or `ge_proto` text: the content
    tells which, not the name.
    """
    if isinstance(source, Model):
        return _checked_copy(source)
    if isinstance(source, onnx.ModelProto):
        return from_proto(source, {}, weights_optional=True)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(memoryview(bytes(source)), None)
    if isinstance(source, str | os.PathLike):
        return _read(memoryview(read_file(Path(source))), Path(source))
    raise UsageError(f"a model is a path, bytes or a model object, not {type(source).__name__}")


def load_to_view(source: Path | memoryview) -> Model:
    """As `load`, but external weights, which may not fit in memory, get only types and shapes."""
    if isinstance(source, Path):
        return _read(memoryview(read_file(source)), source, external_weights=False)
    return _read(source, None, external_weights=False)


def to_proto(model: Model) -> onnx.ModelProto:
    """The model as valid ONNX, weights inside. Control edges and annotations become metadata."""
    return serialize(settled(model), embed_weight)


def save(
    model: Model,
    path: str | os.PathLike[str],
    *,
    weights: bool = True,
    external_data: bool | None = None,
) -> None:
    """Write ONNX: protobuf text if the name ends in .txt, .textproto, .txtpb or .pbtxt.

    With `external_data`, the default past 1.5 GiB, weights go to `<path>.data`. A model saved
    without `weights` loads again, with initializers that have only types and shapes.
    """
    model, path = settled(model), Path(path)
    if external_data is None:
        tensors = (value.const_value for value in model.graph.initializers.values())
        external_data = sum(t.nbytes for t in tensors if t is not None) > MAX_EMBEDDED_BYTES
    with ExitStack() as files:
        file = files.enter_context(replacing(path))
        if not weights:
            proto = without_weights(model)
        elif external_data:
            data_path = path.with_name(f"{path.name}.data")
            data_file = files.enter_context(replacing(data_path))
            proto = with_external_data(model, data_file, data_path.name)
        else:
            proto = serialize(model, embed_weight)
        if path.suffix in _TEXT_SUFFIXES:
            file.write(text_format.MessageToString(proto, as_utf8=True).encode())
        else:
            file.write(proto.SerializeToString())


def with_external_data(model: Model, file: BinaryIO, location: str) -> onnx.ModelProto:
    def write(value: Value, proto: onnx.TensorProto) -> None:
        dtype, dims = stored_type(value)
        least = _MIN_EXTERNAL_INDICES.get(dtype, _MIN_EXTERNAL_BYTES)
        is_small = dtype is DataType.STRING or byte_size(dtype, dims) < least
        if is_small or value.const_value is None:
            embed_weight(value, proto)
            return
        file.write(bytes(-file.tell() % _EXTERNAL_ALIGNMENT))
        offset = file.tell()
        length = file.write(tensor_bytes(value.const_value))
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, field in (("location", location), ("offset", offset), ("length", length)):
            proto.external_data.add(key=key, value=str(field))

    return serialize(model, write)


def _read(data: memoryview, path: Path | None, *, external_weights: bool = True) -> Model:
    label = "the model" if path is None else str(path)
    if _GE_FILE.match(data[:4096]):
        return _read_ge(data, path, label)
    if _ONNX_TEXT.match(data[:4096]):
        proto, raw = parse_text(data, onnx.ModelProto(), label), dict[int, memoryview]()
    else:
        proto, raw = parse(data, label)
    for tensor in () if external_weights else proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.ClearField("data_location")
            tensor.metadata_props.add(key=WEIGHT_LEFT_OUT, value="1")
    external = {}
    if path is not None:
        for name in external_locations(proto.SerializeToString()):
            external[name] = memoryview(read_file(external_path(path, name), "external data"))
    return from_proto(proto, external, raw, label=label, weights_optional=True)


def _read_ge(data: memoryview, path: Path | None, label: str) -> Model:
    from buildcache.formats.om import MAGIC
    from buildcache.ir import _ge

    model = _ge.from_om(data, label) if data[:4] == MAGIC else _ge.from_dump(data, label)
    if path is not None:
        read_file_constants(model, path.parent, missing_ok=True)
    return model


def _checked_copy(source: Model) -> Model:
    """Hold a model built in memory to what is asked of a file."""
    try:
        model = settled(copy(source, share_weights=True))
        for graph in all_graphs(model):
            restore_control_edges(list(graph))
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            for node in graph:
                for value in operands(node):
                    if value is not None and value.graph is not graph:
                        raise GraphError(f"nothing defines {value.name!r}, used by {mention(node)}")
            sort(graph)
        for value, name in value_names(model.graph, [])[0].items():
            is_interface = value.is_graph_input() or value.is_graph_output()
            if is_interface and value.name and name != value.name:
                raise GraphError(f"the name {value.name!r} is given to two values")
            value.name = name
    except GraphError as error:
        raise ModelError(f"cannot load the model: {error}") from None
    return model
