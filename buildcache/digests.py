"""BLAKE3 digests of bytes and of framed values."""

import struct
from collections.abc import Mapping
from typing import TypeAlias

from blake3 import blake3

Bytes: TypeAlias = bytes | bytearray | memoryview


def digest_bytes(data: Bytes) -> str:
    return blake3(data).hexdigest()


def digest(*values: object) -> str:
    """Digest nested plain values. Types and lengths count, and the order of a mapping does not."""
    return digest_bytes(frame(values))


def frame(value: object) -> bytes:
    """Encode a value so that no two different values share an encoding."""
    if isinstance(value, str):
        tag, body = b"s", value.encode("utf-8", "surrogatepass")
    elif isinstance(value, bool) or value is None:
        tag, body = b"c", repr(value).encode()
    elif isinstance(value, int):
        tag, body = b"i", b"%d" % value
    elif isinstance(value, list | tuple):
        tag, body = b"l", b"".join(map(frame, value))
    elif isinstance(value, bytes):
        tag, body = b"b", value
    elif isinstance(value, float):
        tag, body = b"f", struct.pack("<d", value)
    elif isinstance(value, Mapping):
        tag, body = b"m", b"".join(sorted(map(frame, value.items())))
    else:
        raise TypeError(f"cannot digest a {type(value).__name__}")
    return b"%b%d:%b" % (tag, len(body), body)
