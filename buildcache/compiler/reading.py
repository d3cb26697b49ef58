"""Parses bytes or copies a graph, so that nobody else can change what is compiled."""

from collections.abc import Mapping

from buildcache import ir
from buildcache.digests import digest_bytes, frame
from buildcache.errors import ModelError
from buildcache.formats.root_pb2 import Details
from buildcache.ir.toolkit import content_digest, from_proto, parse, without_weights


def read_bytes(
    data: memoryview, external: Mapping[str, memoryview], label: str
) -> tuple[ir.Model, Details]:
    """The model's tensors are views of what is given."""
    proto, raw = parse(data, label)
    model = from_proto(proto, external, raw, label=label)
    details = _details(model)
    if proto.HasField("model_version"):
        details.version = proto.model_version
    return model, details


def read_graph(model: ir.Model) -> tuple[ir.Model, Details]:
    return ir.copy(model), _details(model)


def graph_digest(model: ir.Model) -> str:
    """Stands for the digest of a file, whatever the model's size."""
    weights = [content_digest(value) for value in model.graph.initializers.values()]
    if None in weights:
        raise ModelError("the model was saved without its weights")
    structure = without_weights(model).SerializeToString(deterministic=True)
    return digest_bytes(frame([structure, weights]))


def _details(model: ir.Model) -> Details:
    return Details(
        graph_name=model.graph.name,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        domain=model.domain,
        producer_name=model.producer_name,
        version=model.model_version,
        metadata=model.metadata_props,
    )
