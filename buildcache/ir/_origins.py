"""Which nodes of the source model a node stands for."""

import json
from collections.abc import Iterable

from onnx_ir import Node

from buildcache.errors import GraphError
from buildcache.ir._walk import mention

# Node metadata, so that copies and files keep it and fingerprints do not.
ORIGINS = "buildcache.origins"
_GE_NAMES, _GE_TYPES = "_datadump_original_op_names", "_datadump_original_op_types"


def origins(node: Node) -> list[tuple[str, str]]:
    """The name and operator of each source node that this one replaced, or else its own.

    A node without a name goes by its first output's.
    """
    if (text := node.metadata_props.get(ORIGINS)) is not None:
        try:
            return [(str(name), str(op_type)) for name, op_type in json.loads(text)]
        except (ValueError, TypeError, RecursionError):
            raise GraphError(f"the origins of {mention(node)} are damaged") from None
    names, types = (_strings(node, attribute) for attribute in (_GE_NAMES, _GE_TYPES))
    return list(zip(names, types + [""] * len(names), strict=False)) or [identity(node)]


def record_origins(new: Iterable[Node], old: Iterable[Node]) -> None:
    """Have each new node stand for all that the old ones stood for."""
    listed = [origin for node in old for origin in origins(node)]
    for node in new:
        set_origins(node, listed)


def set_origins(node: Node, listed: Iterable[tuple[str, str]]) -> None:
    node.metadata_props[ORIGINS] = json.dumps(list(dict.fromkeys(listed)))


def identity(node: Node) -> tuple[str, str]:
    return node.name or next((v.name for v in node.outputs if v.name), ""), node.op_type


def _strings(node: Node, name: str) -> list[str]:
    value = node.attributes[name].value if name in node.attributes else None
    return list(map(str, value)) if isinstance(value, tuple) else []
