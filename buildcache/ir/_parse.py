"""Parses protobuf's two formats, and says what a file is when it is not a model."""

import re
from typing import TypeVar

import onnx
from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from buildcache.errors import ModelError
from buildcache.ir._wire import split_weights

_Parsed = TypeVar("_Parsed", bound=Message)

# Asked only of what is not ONNX, whose producer's name could spell some of these.
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model: run `git lfs pull`",
    rb"....ORTM": "not an ONNX model: it is in onnxruntime's ORT format, which needs no cache",
    rb"....TFL3": "not an ONNX model: it is a TensorFlow Lite model",
    rb"GGUF": "not an ONNX model: it is a GGUF file",
    rb"...\0{5}\{": "not an ONNX model: it is a safetensors file, which has only weights",
    rb"\x89HDF": "not an ONNX model: it is an HDF5 file, as Keras saves",
    rb"PK\x03\x04": "not an ONNX model: it is a zip archive, as PyTorch and Keras save",
    rb"\x1f\x8b": "not an ONNX model: it is compressed with gzip",
    rb"<\?xml": "not an ONNX model: it is XML, as OpenVINO saves",
}


def parse(data: bytes | memoryview, label: str) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """A model without its large weights, and those as views of `data`, for `from_proto`."""
    if not len(data):
        raise ModelError(f"{label} is empty")
    proto, (rest, raw) = onnx.ModelProto(), split_weights(memoryview(data))
    try:
        proto.ParseFromString(rest)  # type: ignore[arg-type]
        check_complete(proto, label)
    except DecodeError:
        problem = f"{label} is not an ONNX model, or is truncated or damaged"
    except ModelError as error:
        problem = str(error)
    else:
        return proto, raw
    known = (what for start, what in _OTHER_FORMATS.items() if re.match(start, data, re.DOTALL))
    raise ModelError(next((f"{label} is {what}" for what in known), problem))


def check_complete(proto: onnx.ModelProto, label: str) -> None:
    if not proto.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it has no graph")
    if not proto.opset_import:
        raise ModelError(f"{label} is truncated or not an ONNX model: it imports no opset")


def parse_text(
    data: memoryview, message: _Parsed, label: str, *, allow_unknown_field: bool = False
) -> _Parsed:
    try:
        text = str(data, "utf-8-sig")
        return text_format.Parse(text, message, allow_unknown_field=allow_unknown_field)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = str(error)[:160].encode("unicode_escape").decode()
        raise ModelError(f"{label} is a truncated or damaged text dump: {cause}") from None


def as_text(field: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes, and takes none: spell those out."""
    return field if isinstance(field, str) else field.decode("utf-8", "backslashreplace")


def with_text(message: _Parsed) -> _Parsed:
    """A copy of a small message, with `as_text` applied to its single strings at every depth."""

    def mend(part: Message) -> None:
        for field, content in part.ListFields():
            if field.type == field.TYPE_STRING:
                setattr(part, field.name, as_text(content))
            elif field.type == field.TYPE_MESSAGE:
                for inner in [content] if isinstance(content, Message) else content:
                    mend(inner)

    copy = type(message).FromString(message.SerializeToString())
    mend(copy)
    return copy
