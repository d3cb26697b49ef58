"""Steps over the fields of protobuf's binary encoding, without reading what they hold."""

from collections.abc import Iterator
from typing import Protocol

_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_HEAD = 20  # a tag and a length


class Content(Protocol):
    """Bytes in memory, or a file that is read where it is sliced."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes | memoryview: ...


def sized(number: int) -> int:
    """The tag of a field of bytes, text or a message."""
    return number << 3 | 2


def fields(data: Content, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and the offsets of its start, its content and its end. Or ValueError."""
    while start < stop:
        head = data[start : start + _LONGEST_HEAD]
        tag, content = varint(head)
        if tag & 7 == 2:
            size, content = varint(head, content)
            end = content + size
        elif tag & 7 == 0:
            end = varint(head, content)[1]
        else:
            end = content + _FIXED_SIZES.get(tag & 7, stop)
        if tag < 8 or start + end > stop:
            raise ValueError
        yield tag, start, start + content, start + end
        start += end


def varint(data: bytes | memoryview, position: int = 0) -> tuple[int, int]:
    """A number, and the position after it."""
    number = shift = 0
    for byte in data[position : position + 10]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return number, position + shift // 7
    raise ValueError


def encoded(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + encoded(number >> 7)
    )
