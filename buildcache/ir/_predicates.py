"""Yes-or-no questions about a whole graph."""

from onnx_ir import Graph, Model, Shape

from buildcache.ir._annotations import declared_type
from buildcache.ir._inference import inferred_types
from buildcache.ir._settle import IR_VERSION, settled
from buildcache.ir._walk import GE_DOMAIN, is_omitted

_SINGLE_OPERATOR = "_single_op_scene"


def has_unknown_shapes(scope: Model | Graph) -> bool:
    """Whether a rank or a size is open at a port of one of the graph's own nodes.

    Shapes that an ONNX model or its main graph does not declare are inferred.
    """
    model = settled(scope) if isinstance(scope, Model) else Model(scope, ir_version=IR_VERSION)
    ports = (value for node in model.graph for value in (*node.inputs, *node.outputs))
    shapes = {value: declared_type(value)[1] for value in ports if value and not is_omitted(value)}
    computed = [v for v, shape in shapes.items() if shape is None and v.producer() is not None]
    if computed and model.opset_imports.keys() - {GE_DOMAIN}:
        shapes |= {value: found.shape for value, found in inferred_types(model, computed).items()}
    return not all(map(_is_known, shapes.values()))


def is_single_operator(scope: Model | Graph) -> bool:
    """What `_single_op_scene` says in the graph's metadata, or else on the first node with it."""
    graph = scope.graph if isinstance(scope, Model) else scope
    if (flag := graph.metadata_props.get(_SINGLE_OPERATOR)) is not None:
        return flag == "1"
    bearers = (node for node in graph if _SINGLE_OPERATOR in node.attributes)
    return next((bool(node.attributes[_SINGLE_OPERATOR].value) for node in bearers), False)


def _is_known(shape: Shape | None) -> bool:
    # Some exporters write an unknown dimension as -1.
    return shape is not None and all(isinstance(dim, int) and dim >= 0 for dim in shape)
