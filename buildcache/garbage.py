"""Keeps the collector from walking a graph, or torch's heap, while many objects are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

WORTH_COLLECTING = 128 << 20
"""The bytes that garbage must hold for a full collection to be worth its time."""

_ALLOCATIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """The collector is slowed and never stopped, as the host's other threads depend on it."""
    young = gc.get_threshold()[0]
    if not 0 < young < _ALLOCATIONS:  # the host's choice, or another build's
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS:
            gc.set_threshold(young)
