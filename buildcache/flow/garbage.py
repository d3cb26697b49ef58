"""Keeps the garbage collector from walking a graph again and again while it is being made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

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
