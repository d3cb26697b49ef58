"""Runs work that releases the GIL, such as hashing and compression, on a few threads.

Unlike concurrent.futures, this costs no import and leaves no threads for a fork to lose.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = min(4, max(2, os.cpu_count() or 2))


def map_on_threads(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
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


class Meanwhile(Generic[_Result]):
    """A call on its own thread, which has the GIL to itself for its first `lead` seconds."""

    def __init__(self, call: Callable[[], _Result], lead: float = 0.0) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name="buildcache")
        self._thread.start()
        self._thread.join(lead)

    def _run(self, call: Callable[[], _Result]) -> None:
        try:
            self._result = call()
        except BaseException as error:
            self._error = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.join()

    def result(self) -> _Result:
        self._thread.join()
        if self._error is not None:
            raise self._error
        return self._result
