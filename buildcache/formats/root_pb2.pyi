from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RootModel(_message.Message):
    __slots__ = ("format_version", "engine", "engine_options", "weights_mode", "partition", "inputs", "outputs", "variables", "sub_models", "source_weights", "segment", "segment_size", "generalizable_graph", "source_names")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_MODE_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SUB_MODELS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_SIZE_FIELD_NUMBER: _ClassVar[int]
    GENERALIZABLE_GRAPH_FIELD_NUMBER: _ClassVar[int]
    SOURCE_NAMES_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    engine: str
    engine_options: str
    weights_mode: str
    partition: str
    inputs: _containers.RepeatedCompositeFieldContainer[Port]
    outputs: _containers.RepeatedCompositeFieldContainer[Port]
    variables: _containers.RepeatedCompositeFieldContainer[Variable]
    sub_models: _containers.RepeatedCompositeFieldContainer[SubModel]
    source_weights: _containers.RepeatedCompositeFieldContainer[Weight]
    segment: _containers.RepeatedCompositeFieldContainer[Weight]
    segment_size: int
    generalizable_graph: bytes
    source_names: bytes
    def __init__(self, format_version: _Optional[int] = ..., engine: _Optional[str] = ..., engine_options: _Optional[str] = ..., weights_mode: _Optional[str] = ..., partition: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., sub_models: _Optional[_Iterable[_Union[SubModel, _Mapping]]] = ..., source_weights: _Optional[_Iterable[_Union[Weight, _Mapping]]] = ..., segment: _Optional[_Iterable[_Union[Weight, _Mapping]]] = ..., segment_size: _Optional[int] = ..., generalizable_graph: _Optional[bytes] = ..., source_names: _Optional[bytes] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("kind", "dtype", "unknown_rank", "shape", "format")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TENSOR: _ClassVar[Type.Kind]
        SEQUENCE: _ClassVar[Type.Kind]
        OPTIONAL: _ClassVar[Type.Kind]
        OTHER: _ClassVar[Type.Kind]
    TENSOR: Type.Kind
    SEQUENCE: Type.Kind
    OPTIONAL: Type.Kind
    OTHER: Type.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    kind: Type.Kind
    dtype: str
    unknown_rank: bool
    shape: _containers.RepeatedCompositeFieldContainer[Dimension]
    format: str
    def __init__(self, kind: _Optional[_Union[Type.Kind, str]] = ..., dtype: _Optional[str] = ..., unknown_rank: bool = ..., shape: _Optional[_Iterable[_Union[Dimension, _Mapping]]] = ..., format: _Optional[str] = ...) -> None: ...

class Dimension(_message.Message):
    __slots__ = ("low", "high", "name")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    low: int
    high: int
    name: str
    def __init__(self, low: _Optional[int] = ..., high: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Port(_message.Message):
    __slots__ = ("name", "type", "has_default", "decides_shapes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    HAS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    DECIDES_SHAPES_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: Type
    has_default: bool
    decides_shapes: bool
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., has_default: bool = ..., decides_shapes: bool = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("name", "type", "input", "output")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: Type
    input: int
    output: int
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., input: _Optional[int] = ..., output: _Optional[int] = ...) -> None: ...

class Weight(_message.Message):
    __slots__ = ("name", "digest", "type", "offset", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    type: Type
    offset: int
    size: int
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class SubModel(_message.Message):
    __slots__ = ("accepts", "tasks", "workspace_size", "workspace_values_size", "defaults", "graph")
    class DefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Argument
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Argument, _Mapping]] = ...) -> None: ...
    ACCEPTS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_SIZE_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_VALUES_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    accepts: _containers.RepeatedCompositeFieldContainer[Type]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    workspace_size: int
    workspace_values_size: int
    defaults: _containers.MessageMap[int, Argument]
    graph: bytes
    def __init__(self, accepts: _Optional[_Iterable[_Union[Type, _Mapping]]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., workspace_size: _Optional[int] = ..., workspace_values_size: _Optional[int] = ..., defaults: _Optional[_Mapping[int, Argument]] = ..., graph: _Optional[bytes] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("kernel", "inputs", "weights", "outputs", "label", "nodes", "reused", "session_id", "graph_id")
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    kernel: str
    inputs: _containers.RepeatedCompositeFieldContainer[Argument]
    weights: _containers.RepeatedCompositeFieldContainer[Argument]
    outputs: _containers.RepeatedCompositeFieldContainer[Argument]
    label: str
    nodes: _containers.RepeatedScalarFieldContainer[int]
    reused: bool
    session_id: int
    graph_id: int
    def __init__(self, kernel: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., weights: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., label: _Optional[str] = ..., nodes: _Optional[_Iterable[int]] = ..., reused: bool = ..., session_id: _Optional[int] = ..., graph_id: _Optional[int] = ...) -> None: ...

class Argument(_message.Message):
    __slots__ = ("segment", "symbol", "offset", "type", "read_mode", "address", "last_use")
    class Segment(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INPUTS: _ClassVar[Argument.Segment]
        OUTPUTS: _ClassVar[Argument.Segment]
        WEIGHTS: _ClassVar[Argument.Segment]
        VARIABLES: _ClassVar[Argument.Segment]
        WORKSPACE: _ClassVar[Argument.Segment]
        ENGINE: _ClassVar[Argument.Segment]
    INPUTS: Argument.Segment
    OUTPUTS: Argument.Segment
    WEIGHTS: Argument.Segment
    VARIABLES: Argument.Segment
    WORKSPACE: Argument.Segment
    ENGINE: Argument.Segment
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    READ_MODE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LAST_USE_FIELD_NUMBER: _ClassVar[int]
    segment: Argument.Segment
    symbol: int
    offset: int
    type: Type
    read_mode: int
    address: int
    last_use: bool
    def __init__(self, segment: _Optional[_Union[Argument.Segment, str]] = ..., symbol: _Optional[int] = ..., offset: _Optional[int] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., read_mode: _Optional[int] = ..., address: _Optional[int] = ..., last_use: bool = ...) -> None: ...

class Details(_message.Message):
    __slots__ = ("graph_name", "description", "graph_description", "domain", "producer_name", "version", "metadata", "initial_values", "source_names")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class InitialValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    GRAPH_NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    INITIAL_VALUES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_NAMES_FIELD_NUMBER: _ClassVar[int]
    graph_name: str
    description: str
    graph_description: str
    domain: str
    producer_name: str
    version: int
    metadata: _containers.ScalarMap[str, str]
    initial_values: _containers.ScalarMap[str, bytes]
    source_names: bytes
    def __init__(self, graph_name: _Optional[str] = ..., description: _Optional[str] = ..., graph_description: _Optional[str] = ..., domain: _Optional[str] = ..., producer_name: _Optional[str] = ..., version: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ..., initial_values: _Optional[_Mapping[str, bytes]] = ..., source_names: _Optional[bytes] = ...) -> None: ...
