"""Makes names unique, which the IR does not need and every file format does."""

from collections.abc import Container, Iterable

from onnx_ir import Graph, Value

from buildcache.errors import GraphError
from buildcache.ir._walk import defined_values, is_omitted


class Names:
    """Hands out each name once. A name in `wanted` is never made up for something else."""

    def __init__(self, wanted: Iterable[str | None] = (), taken: Iterable["Names"] = ()) -> None:
        self._wanted = set(wanted)
        self._outer = list(taken)
        self._taken: set[str] = set()
        self._suffixes: dict[str, int] = {}

    def claim(self, name: str, *, may_hide: bool = False) -> str:
        if name not in self._taken and (may_hide or not self._outer):
            self._taken.add(name)
            return name
        unique = name
        while (
            unique in self._taken
            or (unique != name and unique in self._wanted)
            or any(unique in outer._taken for outer in self._outer)
        ):
            self._suffixes[name] = self._suffixes.get(name, 0) + 1
            unique = f"{name}_{self._suffixes[name]}"
        self._taken.add(unique)
        return unique


def value_names(
    graph: Graph, outer: list[Names], may_hide: Container[Value] = ()
) -> tuple[dict[Value, str], Names]:
    """A name for each value of a graph that hides no other. The interface has the first pick."""
    values = defined_values(graph)
    names = Names((value.name for value in values), outer)
    chosen: dict[Value, str] = {}
    defined = set(values)
    for value in (*graph.inputs, *graph.outputs, *values):
        if value not in defined:
            raise GraphError(f"nothing in its graph defines the output {value.name!r}")
        if value not in chosen:
            name = value.name
            if not name and is_omitted(value) and value.producer() is not None:
                chosen[value] = ""
            else:
                chosen[value] = names.claim(name or "value", may_hide=value in may_hide)
    return chosen, names
