"""Takes the large weights out of a model's bytes, so that protobuf need not copy them, twice."""

from collections.abc import Callable
from itertools import count

from buildcache.formats.wire import encoded, fields, sized

_GRAPH, _INITIALIZER, _RAW_DATA = sized(7), sized(5), sized(9)
_LEAST_BYTES = 4096
# A tensor with more has its elements in fields of their own.
_MAX_TENSOR_FIELDS = 256


def split_weights(data: memoryview) -> tuple[bytes | memoryview, dict[int, memoryview]]:
    """The model without its main graph's large `raw_data`, and views of that by initializer."""
    raw: dict[int, memoryview] = {}
    positions = count()

    def tensor(body: memoryview) -> bytes | memoryview:
        position, kept, found = next(positions), [], None
        if len(body) < _LEAST_BYTES:
            return body
        for number, (tag, start, content, end) in enumerate(fields(body, 0, len(body))):
            if number == _MAX_TENSOR_FIELDS:
                return body
            if tag == _RAW_DATA:
                found = body[content:end]
            else:
                kept.append(body[start:end])
        if found is None:
            return body
        raw[position] = found
        return b"".join(kept)

    try:
        return _rewrite(data, _GRAPH, lambda graph: _rewrite(graph, _INITIALIZER, tensor)), raw
    except ValueError:
        return data, {}  # Protobuf says what is wrong with it.


def _rewrite(
    message: memoryview, wanted: int, change: Callable[[memoryview], bytes | memoryview]
) -> bytes | memoryview:
    pieces: list[bytes | memoryview] = []
    done = 0
    for tag, start, content, end in fields(message, 0, len(message)):
        if tag == wanted and len(body := change(message[content:end])) < end - content:
            pieces += message[done:start], encoded(tag), encoded(len(body)), body
            done = end
    return b"".join([*pieces, message[done:]]) if pieces else message
