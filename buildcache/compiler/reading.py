"""Parses a source, and digests exactly the bytes that it parsed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from buildcache import ir
from buildcache.digests import digest, digest_bytes, frame
from buildcache.errors import ModelError
from buildcache.ir._onnx import external_locations, from_proto, parse
from buildcache.ir._serialize import without_weights
from buildcache.ir._signatures import content_digest
from buildcache.model.root_pb2 import Details


class Parsed(NamedTuple):
    model: ir.Model
    main_digest: str
    external: Mapping[str, memoryview]
    digest: str
    details: Details

    def unchanged(self) -> bool:
        """External data is mapped and not copied, so a write during the build shows through."""
        return self.digest == _source_digest(self.main_digest, self.external)


def read_bytes(data: bytes, label: str, map_external: Callable[[str], memoryview]) -> Parsed:
    proto = parse(data, label)
    external = {location: map_external(location) for location in external_locations(proto)}
    main = digest_bytes(data)
    whole = _source_digest(main, external)
    model = from_proto(proto, external, label=label)
    details = _details(model)
    if proto.HasField("model_version"):
        details.version = proto.model_version
    return Parsed(model, main, external, whole, details)


def read_graph(model: ir.Model, main_digest: str) -> Parsed:
    return Parsed(model, main_digest, {}, _source_digest(main_digest, {}), _details(model))


def snapshot(source: Any) -> tuple[ir.Model, bytes]:
    """A copy of a model in memory, and bytes that stand for all of it, whatever its size."""
    model = ir.load(source)
    weights = [content_digest(value) for value in model.graph.initializers.values()]
    if None in weights:
        raise ModelError("the model was saved without its weights")
    return model, frame([without_weights(model).SerializeToString(deterministic=True), weights])


def _source_digest(main: str, external: Mapping[str, memoryview]) -> str:
    return digest(main, [digest_bytes(data) for data in external.values()])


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
