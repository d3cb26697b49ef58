"""GE's node attribute `op_jit_compile`, which says whether a kernel may come from a pack."""

from buildcache import ir
from buildcache.errors import GraphError

_ATTRIBUTE = "op_jit_compile"
_NOTE = "buildcache.prebuilt"
_ALLOWS_PREBUILT = {"0": "yes", "false": "yes", "1": "no", "true": "no"}


def note_wishes(model: ir.Model) -> bool:
    """Move the attribute, which engines refuse, to metadata. Returns whether any node had it."""
    nodes = [node for node in ir.find_nodes(model) if _ATTRIBUTE in node.attributes]
    for node in nodes:
        given = node.attributes.pop(_ATTRIBUTE).value
        if (allowed := _ALLOWS_PREBUILT.get(str(given).strip().lower())) is None:
            raise GraphError(f"{_ATTRIBUTE} of a {node.op_type} must be 0 or 1, not {given!r}")
        node.metadata_props[_NOTE] = allowed
    return bool(nodes)


def may_be_prebuilt(region: ir.Model) -> bool | None:
    """No if any node says so, yes if all do, and None to leave it to the session."""
    if any(node.metadata_props.get(_NOTE) == "no" for node in ir.find_nodes(region)):
        return False
    return all(node.metadata_props.get(_NOTE) for node in region.graph) or None
