"""Widens the shapes of one run to ranges, so that one kernel serves many."""

import bisect
from collections.abc import Sequence

from buildcache.engines import Engine, Range
from buildcache.errors import EngineError

# Where each bucket starts. The last has no end.
_BATCH = (2, 4, 8, 16, 32)
_OTHER = (2, 4, 16, 32, 64, 128, 192, 256, 512, 768, 1024)


def generalize(
    engine: Engine, declared: Sequence[Range] | None, sizes: Sequence[int], layout: str
) -> list[Range]:
    """The ranges to compile for an input of these sizes, within those that the model declares."""
    ranges = engine.generalize(sizes, layout) or buckets(sizes, layout)
    if len(ranges) != len(sizes) or not all(map(_holds, ranges, sizes)):
        raise EngineError(f"{engine.name} generalised the shape {list(sizes)} to {list(ranges)}")
    return list(map(_intersection, ranges, declared or [(0, None)] * len(sizes)))


def buckets(sizes: Sequence[int], layout: str) -> list[Range]:
    axes = layout if layout != "ND" and len(layout) == len(sizes) else "?" * len(sizes)
    return [_bucket(size, axis) for size, axis in zip(sizes, axes, strict=True)]


def _bucket(size: int, axis: str) -> Range:
    # Sizes 0 and 1 mean emptiness and broadcasting, and channels are the weights' shape.
    if size < 2 or axis == "C":
        return size, size
    starts = _BATCH if axis == "N" else _OTHER
    after = bisect.bisect_right(starts, size)
    return starts[after - 1], starts[after] - 1 if after < len(starts) else None


def _holds(bounds: Range, size: int) -> bool:
    return bounds[0] <= size and (bounds[1] is None or size <= bounds[1])


def _intersection(one: Range, other: Range) -> Range:
    highs = [high for _, high in (one, other) if high is not None]
    return max(one[0], other[0]), min(highs, default=None)
