"""Spreads hashing and compression, which release the GIL, over a few threads."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = min(4, max(2, os.cpu_count() or 2))


def map_on_threads(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Unlike concurrent.futures, this costs no import and leaves no threads for a fork to lose."""
    pending = iter(range(len(items)))
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for index in pending:
                if errors:
                    return
                results[index] = work(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(min(_THREADS, len(items)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
