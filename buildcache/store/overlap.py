"""Lets threads prepare the next few batches while the caller uses the one before."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from buildcache.threads import Meanwhile

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AHEAD = min(4, max(3, os.cpu_count() or 0))


def overlapped(
    work: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """Like `map`. Closing it waits for its threads, and a single item needs none."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    running: deque[Meanwhile[_Result]] = deque()
    try:
        for item in chain((first.pop(0) for _ in range(2)), items):  # Popped, to be freed.
            running.append(Meanwhile(partial(work, item)))
            if len(running) > _AHEAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for unfinished in running:
            unfinished.__exit__()
