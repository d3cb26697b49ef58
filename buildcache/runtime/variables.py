"""Named state that lives in a session and is shared by its graphs."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from buildcache.forking import ForkSafeLock, between_forks

# A session imports numpy only after it has started to hash its first model.
if TYPE_CHECKING:
    from buildcache.formats.root_pb2 import Type
    from buildcache.runtime.state import State


class Variables(MutableMapping[str, Any]):
    """A session's variables by name. Reading gives a copy.

    Writing a value of another shape or dtype replaces the variable, and models that were built
    for the old one then refuse to run.
    """

    def __init__(self) -> None:
        self._states: dict[str, State] = {}
        self._lock = ForkSafeLock()

    def __getitem__(self, name: str) -> Any:
        state = self._states[name]
        with state.lock:
            return state.value.copy()

    def __setitem__(self, name: str, value: Any) -> None:
        from buildcache.runtime.state import written

        with self._lock:
            self._put(written(name, self._states.get(name), value))

    def __delitem__(self, name: str) -> None:
        with self._lock, between_forks:
            self._states.pop(name).replaced = True

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._states))

    def __len__(self) -> int:
        return len(self._states)

    def type_of(self, name: str) -> Type | None:
        state = self._states.get(name)
        return None if state is None else state.type

    def declare(self, name: str, wanted: Type, initial: bytes) -> State:
        """Share the variable if it has this type; otherwise start it from its initial value."""
        from buildcache.runtime.state import initial_state

        with self._lock:
            if self.type_of(name) != wanted:
                self._put(initial_state(name, wanted, initial))
            return self._states[name]

    def _put(self, state: State) -> None:
        old = self._states.get(state.name, state)
        with between_forks:
            old.replaced = old is not state
            self._states[state.name] = state
