"""Cuts content into chunks, at places that stay the same when the content moves."""

from collections.abc import Callable, Iterable, Iterator

import numpy

from buildcache.digests import Bytes
from buildcache.errors import UsageError
from buildcache.spans import Span
from buildcache.store.codec import MAX_CHUNK
from buildcache.store.records import Piece

MIN_SPAN = 1024
"""A smaller tensor would cost more in rows than sharing it could save."""

_MIN_CUT = MAX_CHUNK // 8
_MIXER = numpy.uint32(0x9E3779B1)

Read = Callable[[int, int], Bytes]
"""Gives the bytes at an offset and a length."""


def cut_content(read: Read, size: int, spans: Iterable[Span] = ()) -> Iterator[Piece]:
    """Cut tensors from their own starts, and whatever lies between them by its content."""
    end = 0
    for span in sorted(spans):
        if span.offset < 0 or span.offset + span.length > size:
            raise UsageError(f"{span} lies outside a file of {size:,} bytes")
        if span.length < MIN_SPAN or span.offset < end:
            continue
        yield from _cut_opaque(read, end, span.offset)
        end = span.offset + span.length
        for start in range(span.offset, end, MAX_CHUNK):
            yield Piece(start, read(start, min(MAX_CHUNK, end - start)), span.float_width)
    yield from _cut_opaque(read, end, size)


def cut_pieces(size: int, pieces: Iterable[Piece]) -> Iterator[Piece]:
    end = 0
    for offset, data, float_width in pieces:
        view = as_bytes(data)
        if offset < end or offset + len(view) > size:
            raise UsageError(f"the piece at {offset:,} is out of order or outside {size:,} bytes")
        end = offset + len(view)
        for start in range(0, len(view), MAX_CHUNK):
            # Copied, since the caller may reuse its buffer for the next piece.
            yield Piece(offset + start, bytes(view[start : start + MAX_CHUNK]), float_width)


def as_bytes(data: Bytes) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def is_zeros(data: Bytes) -> bool:
    return not any(data[:16]) and not numpy.frombuffer(data, numpy.uint8).any()


def _cut_opaque(read: Read, start: int, end: int) -> Iterator[Piece]:
    while start < end:
        window = read(start, min(MAX_CHUNK, end - start))
        length = len(window) if start + len(window) == end else _cut_point(window)
        yield Piece(start, bytes(window[:length]))
        start += length


def _cut_point(window: Bytes) -> int:
    """Where the four bytes with the greatest hash lie.

    Two windows that mostly overlap mostly agree on that, so cuts fall back into step soon after
    an edit. Unlike a rolling hash, it takes a few vector operations and needs no threshold.
    """
    count = (len(window) - _MIN_CUT) // 4 - 1
    candidates = []
    for start in range(_MIN_CUT, _MIN_CUT + 4):
        hashes = numpy.frombuffer(window[start : start + 4 * count], "<u4") * _MIXER
        best = int(hashes.argmax())
        candidates.append((int(hashes[best]), start + 4 * best))
    return max(candidates)[1]
