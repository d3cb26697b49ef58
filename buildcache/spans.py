"""Where tensors lie in a file: engines report it, and the store cuts its chunks there."""

from typing import NamedTuple


class Span(NamedTuple):
    offset: int
    length: int
    float_width: int = 0
    """Bytes per element of a floating-point tensor, which compresses best by byte plane; else 0."""
