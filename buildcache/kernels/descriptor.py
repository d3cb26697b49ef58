"""What a kernel was compiled for, and which requests it can serve."""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from buildcache.digests import digest
from buildcache.engines import Range

Shape = tuple[Range, ...] | None
"""The bounds of each dimension, or None for an unknown rank."""


class Descriptor(NamedTuple):
    family: str
    """The digest of all that must be equal bit for bit: the region's operators, attributes,
    constants, dtypes and formats, the engine, the target and the build options."""
    shapes: tuple[Shape, ...]
    """One for each port. Only these have wildcards."""

    @property
    def digest(self) -> str:
        return digest(self.family, self.shapes)

    @property
    def ranged(self) -> bool:
        return any(
            shape is None or any(low != high for low, high in shape) for shape in self.shapes
        )

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        family, shapes = json.loads(text)
        return cls(family, tuple(None if one is None else tuple(map(tuple, one)) for one in shapes))

    def serves(self, request: "Descriptor") -> bool:
        """Whether every shape that the request allows is one that this kernel allows."""
        return (
            self.family == request.family
            and len(self.shapes) == len(request.shapes)
            and all(map(_contains, self.shapes, request.shapes))
        )

    def breadth(self) -> tuple[int, int, int, int]:
        """Orders kernels from the most specific: one that another contains comes before it."""
        ranges = [bounds for shape in self.shapes for bounds in shape or ()]
        return (
            self.shapes.count(None),
            sum(high is None for _, high in ranges),
            math.prod(high - low + 1 for low, high in ranges if high is not None),
            -sum(low for low, _ in ranges),
        )


def best_match(request: Descriptor, candidates: Iterable[Descriptor]) -> Descriptor | None:
    serving = [candidate for candidate in candidates if candidate.serves(request)]
    return min(serving, key=lambda one: (one.breadth(), one.digest), default=None)


def _contains(outer: Shape, inner: Shape) -> bool:
    if outer is None or inner is None:
        return outer is None
    return len(outer) == len(inner) and all(
        low <= inner_low and (high is None or (inner_high is not None and inner_high <= high))
        for (low, high), (inner_low, inner_high) in zip(outer, inner, strict=True)
    )
